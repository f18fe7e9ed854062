"""Launching an instance by its record."""

import ctypes
import math
import struct
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import ClassVar, NamedTuple
from weakref import WeakValueDictionary

from gemmery.codegen.spec.axes import SCHEDULES
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.expressions import evaluate, names_in, round_up
from gemmery.codegen.spec.record import ARGUMENT_BYTES, Argument, Map, Record, argument_offsets
from gemmery.runtime.devices.base import Device, Dispatch, Image, TensorMap
from gemmery.runtime.request import Request, Values, extents

Live = Mapping[str, float]  # what may change from call to call: addresses, and scalars that go by value
FORMATS = {"pointer": "Q", "i64": "q", "i32": "i", "f32": "f", "map": "128s"}
WORKSPACE_ALIGNMENT = 128
_MAPS_KEPT = 16384
_FORMS_KEPT = 2048


class Field(NamedTuple):
    """Something that a launch passes, which follows from one of its live values."""

    variable: str  # it is 0 where a launch lacks it, as a scalar that goes by value lacks an address
    offset: int = 0
    encode: Callable[[int], bytes] | None = None  # of a tensor map, from its tensor's address

    def of(self, live: Live) -> object:
        value = live.get(self.variable, 0)
        return self.encode(int(value) + self.offset) if self.encode else value + self.offset if self.offset else value


class Maps(dict[int, bytes]):
    """One tensor map, by address. A model's weights stay put, and a caching allocator has few buffers to hand out."""

    _kept: ClassVar = deque[tuple["Maps", int]]()  # of all maps, the oldest first

    def __init__(self, encode: Callable[[int], bytes]) -> None:
        self._encode = encode

    def __missing__(self, address: int) -> bytes:
        self[address] = encoded = self._encode(address)
        self._kept.append((self, address))
        if len(self._kept) > _MAPS_KEPT:
            dict.pop(*self._kept.popleft(), None)
        return encoded


# A weight's map does not depend on M, so a layer's runners share it, and all that has been encoded for it.
_shared_maps = WeakValueDictionary[tuple[object, ...], Maps]()


def within(text: str, values: Values, least: int, bits: int) -> int:
    """An instance's rules keep its values in range, unless its record is damaged."""
    value = values[text] if text in values else evaluate(text, values)
    if not least <= value < 1 << bits:
        raise GemmeryError(f"{text!r} is {value}, which cannot be launched; rebuild the catalog that holds it")
    return value


@lru_cache(maxsize=_FORMS_KEPT)
def laid_out(arguments: tuple[Argument, ...]) -> tuple[tuple[int, ...], int, int]:
    """Where each argument starts, where the last ends, and the size of them all as a struct."""
    offsets, end = argument_offsets(arguments)
    return offsets, end, round_up(end, max(ARGUMENT_BYTES[argument.type] for argument in arguments))


class Packer:
    """One list of arguments, as runs of bytes that a problem fixes and the fields between them."""

    def __init__(self, device: Device, arguments: tuple[Argument, ...], values: Values, arrays: Iterable[str]) -> None:
        self.offsets, end, self.size = laid_out(arguments)
        self.parts: list[bytes | Field] = []
        layout, fixed, start, arrays = "<", bytearray(end), 0, (*arrays, "workspace")
        for (_, kind, text, form, scalar), offset in zip(arguments, self.offsets, strict=True):
            size, field = ARGUMENT_BYTES[kind], None
            if form:
                field = map_field(device, form, text, values, arrays)
            elif kind == "pointer" or scalar:
                field = Field(text)
            else:
                bits = 8 * size - 1
                struct.pack_into(f"<{FORMATS[kind]}", fixed, offset, within(text, values, -(1 << bits), bits))
            if field:
                layout += f"{offset - start}s{FORMATS[kind]}" if offset > start else FORMATS[kind]
                self.parts += [bytes(fixed[start:offset]), field] if offset > start else [field]
                start = offset + size
        self.parts.append(bytes(fixed[start:]))
        self.pack = struct.Struct(f"{layout}{end - start}s").pack  # takes a value for each of the parts

    def __call__(self, live: Live) -> bytes:
        return self.pack(*[part if isinstance(part, bytes) else part.of(live) for part in self.parts])


def map_field(device: Device, form: Map, address: str, values: Values, arrays: tuple[str, ...]) -> Field | None:
    """`address` is that of a tensor, or of its copy in the workspace: one of `arrays`, and a fixed offset."""
    key = device, form, *map(values.get, read_by(form))
    if (maps := _shared_maps.get(key)) is None:
        if not all(sizes := _evaluated(form.sizes, values)):  # an empty tensor has no valid map, and no tile reads it
            return None
        strides, box = _evaluated(form.strides, values), _evaluated(form.box, values)
        encoder = device.encoder(TensorMap(form.element_bytes, sizes, strides, box, form.swizzle_bytes))
        maps = _shared_maps[key] = Maps(encoder)
    if address in arrays:
        return Field(address, 0, maps.__getitem__)
    origin = {**values, **dict.fromkeys(arrays, 0)}
    offset = within(address, origin, 0, 63)
    moving = next((name for name in arrays if evaluate(address, origin | {name: 1}) != offset), "")
    return Field(moving, offset, maps.__getitem__)


@lru_cache(maxsize=_FORMS_KEPT)
def read_by(form: Map) -> tuple[str, ...]:
    return tuple({name for text in (*form.sizes, *form.strides, *form.box) for name in names_in(text)})


def _evaluated(texts: Sequence[str], values: Values) -> tuple[int, ...]:
    return tuple([within(text, values, 0, 63) for text in texts])


def workspace_bytes(record: Record, request: Request, splits: int) -> int:
    """What a `Runner` of one problem asks for at most, whichever clusters its device holds."""
    launch, (problem,), most = record.launch, request.groups, 0
    for clusters in range(1, request.units + 1) if launch.counts_clusters and launch.workspace != "0" else (1,):
        values = {**problem, "tiles": evaluate(launch.tiles, problem)}
        values |= {"units": request.units, "splits": splits, "clusters": clusters}
        for name, text in launch.definitions:
            values[name] = evaluate(text, values)
        most = max(most, evaluate(launch.workspace, values))
    return most and most + WORKSPACE_ALIGNMENT


class Runner:
    """An instance, bound to a device and to a problem's sizes and strides.

    If it `clears`, the results are new, and rows that belong to no packed group are zeroed.
    """

    def __init__(
        self, device: Device, record: Record, image: Image, request: Request, splits: int, clears: bool = False
    ) -> None:
        key = record.build.sha256 if record.build else record.name
        launch, self._device = record.launch, device
        values, self.rows = dict(request.groups[0]), list[Packer]()
        tensors = request.operation.tensors
        if launch.row:
            tiles = 0
            for group in request.groups:
                self.rows.append(Packer(device, launch.row, {**group, "first_tile": tiles}, tensors))
                tiles += evaluate(launch.tiles, group)
            values |= {"tiles": tiles, "batch": len(request.groups), "k": max(group["k"] for group in request.groups)}
        else:
            values["tiles"] = evaluate(launch.tiles, values)
        values |= {"units": request.units, "splits": int(splits), "clears": int(clears)}
        if launch.counts_clusters:
            main = next(step for step in launch.steps if step.kernel == "gemm")
            one = Dispatch(main.kernel, math.prod(record.cluster), main.threads, main.dynamic_lds, ())
            values["clusters"] = device.resident_clusters(key, image, one)
        for name, text in launch.definitions:
            values[name] = evaluate(text, values)

        self.values, self.splits = values, values["splits"]
        self._scratch_bytes = within(launch.workspace, values, 0, 63)
        needed = self._scratch_bytes + sum(row.size for row in self.rows)
        self.workspace_bytes = needed and needed + WORKSPACE_ALIGNMENT  # so that any address will do
        self.adds_atomically = SCHEDULES[record.schedule].atomic and self._scratch_bytes > 0
        self.arguments = Packer(device, launch.arguments, values, tensors)
        self.launchers, offsets = [], self.arguments.offsets
        for step in launch.steps:
            if blocks := within(step.blocks, values, 0, 31):
                cluster = within(step.cluster, values, 0, 8)
                dispatch = Dispatch(step.kernel, blocks, step.threads, step.dynamic_lds, offsets, step.overlap, cluster)
                self.launchers.append(device.launcher(key, image, dispatch))
        # What is zeroed before the steps, and its bytes. With no kernel to clear its results, an instance has all
        # that it might leave unwritten zeroed here.
        fills = clears and all(step.kernel != "clear" for step in launch.steps)
        self.zeroed = []
        for name, out in request.operation.outputs.items() if fills else ():
            copies = 1 if "m" in out.axes else values["batch"]
            self.zeroed.append((name, out.dtype.bytes(copies * math.prod(extents(out, values).values()))))
        if (launch.zeroed or fills) and self._scratch_bytes:
            self.zeroed.append(("workspace", self._scratch_bytes))

    def __call__(self, groups: Sequence[Live], workspace: int, stream: int) -> None:
        workspace = round_up(workspace, WORKSPACE_ALIGNMENT) if self.workspace_bytes else 0
        live = {**groups[0], "workspace": workspace, "table": workspace + self._scratch_bytes}
        if self.adds_atomically:
            self._device.check_atomics(workspace)
        if self.rows:
            table = b"".join(row(own).ljust(row.size, b"\0") for row, own in zip(self.rows, groups, strict=True))
            buffer = ctypes.create_string_buffer(table, len(table))
            self._device.upload(int(live["table"]), ctypes.addressof(buffer), len(table), stream)
        for name, size in self.zeroed:
            self._device.fill(int(live[name]), 0, size, stream)
        arguments = self.arguments(live)
        for launcher in self.launchers:
            launcher(arguments, stream)
