"""A launch at one size after another along an axis, for which only what depends on that size is worked out again."""

import struct
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from gemmery.codegen.spec.axes import SCHEDULES
from gemmery.codegen.spec.expressions import evaluate, names_in
from gemmery.codegen.spec.operation import Operation
from gemmery.codegen.spec.record import ARGUMENT_BYTES, Argument, Map, Record
from gemmery.runtime.devices.base import Device, Dispatch, Image, TensorMap
from gemmery.runtime.launch import (
    FORMATS,
    WORKSPACE_ALIGNMENT,
    Maps,
    Runner,
    laid_out,
    map_field,
    read_by,
    within,
)
from gemmery.runtime.request import Request, Values

# It takes a value for each of `variables_of` its operation, then the workspace's address and a stream.
SizedLaunch = Callable[..., None]
_Part = Callable[[Values], object]


def variables_of(operation: Operation) -> list[str]:
    """The address of each tensor, then the value of each scalar. A scalar has one of the two, and the other is 0."""
    names = sorted(operation.tensors)
    return names + [f"{name}_value" for name in names if operation.tensors[name].is_scalar]


class Resizable:
    """An instance, bound to all of one ungrouped problem but its size along `axis`."""

    def __init__(self, device: Device, record: Record, image: Image, request: Request, axis: str, splits: int) -> None:
        self._device, self._record, self._image, self._request, self._axis = device, record, image, request, axis
        self._key, launch = record.build.sha256 if record.build else record.name, record.launch
        self._arrays = (*variables_of(request.operation), "workspace")
        self._values = values = Runner(device, record, image, request, splits).values
        self._changing, self._definitions = {axis, "splits"}, []
        for name, text in (("tiles", launch.tiles), *launch.definitions):
            if name in self._changing or self._changing & names_in(text):
                self._changing.add(name)
                self._definitions.append((name, text))
        self._offsets, end, _ = laid_out(launch.arguments)
        # The few that copy a matrix first, or add atomically, get a whole `Runner` at each size.
        plain = not launch.zeroed and not SCHEDULES[record.schedule].atomic
        self._plain = plain and all(one.value in self._arrays for one in launch.arguments if one.map)
        if not self._plain:
            return
        self._parts: list[object] = []
        self._open: list[tuple[int, _Part]] = []  # the parts that depend on the size
        layout, fixed, start, passed = "<", bytearray(end), 0, []
        for argument, offset in zip(launch.arguments, self._offsets, strict=True):
            kind, bits = argument.type, 8 * ARGUMENT_BYTES[argument.type] - 1
            if kind not in ("map", "pointer") and not argument.scalar and not self._changing & names_in(argument.value):
                struct.pack_into(f"<{FORMATS[kind]}", fixed, offset, within(argument.value, values, -(1 << bits), bits))
                continue
            if argument.map and self._is_always_empty(argument.map):
                continue
            if offset > start:
                layout += f"{offset - start}s"
                passed.append(self._add(bytes(fixed[start:offset])))
            layout, start = layout + FORMATS[kind], offset + ARGUMENT_BYTES[kind]
            passed.append(self._passed(argument, bits))
        passed.append(self._add(bytes(fixed[start:])))
        self._pack = struct.Struct(f"{layout}{end - start}s").pack
        self._make = _maker(len(self._parts), len(self._arrays), ", ".join(passed))

    def _is_always_empty(self, form: Map) -> bool:
        return any(not self._changing & names_in(text) and not evaluate(text, self._values) for text in form.sizes)

    def _add(self, part: object, changing: _Part | None = None) -> str:
        if changing:
            self._open.append((len(self._parts), changing))
        self._parts.append(part)
        return f"part{len(self._parts) - 1}"

    def _passed(self, argument: Argument, bits: int) -> str:
        """As source, in which nothing of the record's own text appears."""
        _, kind, text, form, scalar = argument
        if kind != "pointer" and not form and not scalar:
            return self._add(None, lambda values: within(text, values, -(1 << bits), bits))
        address = f"at{self._arrays.index(text)}" if text in self._arrays else "0"
        if text == "workspace":
            address = f"{address} + -{address} % {WORKSPACE_ALIGNMENT}"
        if not form:
            return address
        if self._changing.intersection(read_by(form)):
            return f"{self._add(None, self._maps_of(form))}({address})"
        field = map_field(self._device, form, text, self._values, self._arrays)
        assert field
        return f"{self._add(field.encode)}({address})"

    def _maps_of(self, form: Map) -> _Part:
        texts, rank, encoder = (*form.sizes, *form.strides, *form.box), len(form.sizes), self._device.encoder
        known = [within(text, self._values, 0, 63) for text in texts]
        changing = [(at, text) for at, text in enumerate(texts) if self._changing & names_in(text)]

        def maps(values: Values) -> object:
            own = known.copy()
            for at, text in changing:
                own[at] = within(text, values, 0, 63)
            if 0 in (sizes := tuple(own[:rank])):
                return _no_map
            strides, box = tuple(own[rank:-rank]), tuple(own[-rank:])
            return Maps(encoder(TensorMap(form.element_bytes, sizes, strides, box, form.swizzle_bytes))).__getitem__

        return maps

    def at(self, size: int, splits: int) -> tuple[SizedLaunch, int]:
        """With the bytes of workspace that it needs, at any address."""
        if not self._plain:
            return self._by_a_runner(size, splits)
        values, parts, launch = self._values.copy(), self._parts.copy(), self._record.launch
        values[self._axis], values["splits"] = size, int(splits)
        for name, text in self._definitions:
            values[name] = evaluate(text, values)
        for at, part in self._open:
            parts[at] = part(values)
        launchers = []
        for kernel, count, threads, lds, overlap, together in launch.steps:
            if blocks := within(count, values, 0, 31):
                cluster = within(together, values, 0, 8)
                dispatch = Dispatch(kernel, blocks, threads, lds, self._offsets, overlap, cluster)
                launchers.append(self._device.launcher(self._key, self._image, dispatch))
        scratch = within(launch.workspace, values, 0, 63)
        return self._make(self._pack, launchers, *parts), scratch and scratch + WORKSPACE_ALIGNMENT

    def _by_a_runner(self, size: int, splits: int) -> tuple[SizedLaunch, int]:
        request = self._request._replace(groups=({**self._request.groups[0], self._axis: size},))
        runner, names = Runner(self._device, self._record, self._image, request, splits), self._arrays[:-1]
        return lambda *given: runner([dict(zip(names, given, strict=False))], *given[-2:]), runner.workspace_bytes


def _no_map(address: int) -> bytes:
    """An empty tensor has no valid map, and no tile reads it."""
    return b""


@lru_cache(maxsize=256)
def _maker(parts: int, arrays: int, passed: str) -> Callable[..., SizedLaunch]:
    namespace: dict[str, Any] = {}
    source = f"""
def make(pack, launchers, {", ".join(f"part{at}" for at in range(parts))}):
    def launch({", ".join(f"at{at}" for at in range(arrays))}, stream):
        packed = pack({passed})
        for launcher in launchers:
            launcher(packed, stream)
    return launch
"""
    exec(compile(source, "<gemmery launch>", "exec"), namespace)
    make: Callable[..., SizedLaunch] = namespace["make"]
    return make
