"""From a call's arrays to the problem that they pose: sizes, strides and the operation."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, product
from typing import NamedTuple

import numpy as np

from gemmery.arrays import View
from gemmery.codegen.spec.definition import define
from gemmery.codegen.spec.dtypes import DType
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.operation import Operand, Operation
from gemmery.runtime.request import Values, tensor_values

Value = View | int | float  # an operand: an array, or a number that goes by value
Tensors = Mapping[str, Value]  # by a binding's keys
_MOST_READINGS = 64


class Axis(NamedTuple):
    size: int
    strides: Mapping[str, int]  # of each tensor along it; 0 where that is broadcast


@dataclass(frozen=True)
class Binding:
    """A call's shapes. Its tensors are keyed "a", "b", "out", "out1", ... and by ":" and each operand's name."""

    shape: tuple[int, ...]  # of each output
    outs: tuple[DType, ...]
    axes: Mapping[str, Axis]  # m, n, k and g
    outer: tuple[Axis, ...]  # batch axes that no single stride describes, each step of which is a launch
    dtypes: Mapping[str, DType]
    ranks: Mapping[str, int]  # of the operands; -1 for a number
    addresses: Mapping[str, int]
    epilogue: str | None
    grouping: str

    @property
    def empty(self) -> bool:
        return 0 in self.shape or not self.axes["g"].size

    def new_outputs(self, device: str) -> dict[str, Value]:
        """What the outputs look like when the caller gives none."""
        views = (View(0, dtype, self.shape, _packed(self.shape), device, True, None) for dtype in self.outs)
        return dict(zip(output_keys(len(self.outs)), views, strict=True))

    def readings(self) -> Hashable:
        """The ways to read each matrix's layout and each operand's kind. An axis of one element reads either way."""
        return self._all_layouts(), self._all_kinds(), self.outs, tuple(self.dtypes.items())

    def operations(self) -> Iterator[Operation]:
        """The operations that can serve the call, the likeliest first."""
        for kinds, layout in islice(
            product(product(*self._all_kinds()), product(*self._all_layouts())), _MOST_READINGS
        ):
            yield self._operation(kinds, layout)

    def widest(self, groups: Sequence["Binding"]) -> Operation:
        """The operation in which each operand varies along every axis that it does in any of the groups."""
        kinds = []
        for key in self.ranks:
            if len({group.ranks[key] < 0 for group in groups}) > 1:
                raise GemmeryError(f"operand {key[1:]!r} is a number for some groups only; make all of them arrays")
            varying = "".join(group._kinds(key)[0].axes for group in groups)
            kinds.append(Operand(self.dtypes[key], "".join(axis for axis in "mn" if axis in varying)))
        return self._operation(kinds, [layouts[0] for layouts in self._all_layouts()])

    def _operation(self, kinds: Sequence[Operand], layout: Sequence[str]) -> Operation:
        operands = {key[1:]: kind for key, kind in zip(self.ranks, kinds, strict=True)}
        return define(
            self.dtypes["a"], self.dtypes["b"], "".join(layout), self.epilogue, operands, self.outs, self.grouping
        )

    def _all_layouts(self) -> tuple[tuple[str, ...], ...]:
        matrices = (("a", "mk", "rc"), ("b", "kn", "cr"), ("out", "mn", "rc"))
        return tuple(tuple(self._layouts(*matrix)) for matrix in matrices)

    def _all_kinds(self) -> tuple[tuple[Operand, ...], ...]:
        return tuple(tuple(self._kinds(key)) for key in self.ranks)

    def keys(self, operation: Operation) -> dict[str, str]:
        """The key of each tensor that the operation's records name."""
        operands = dict(zip(operation.inputs, operation.names, strict=True))
        return {name: f":{operands[name]}" if name in operands else name for name in operation.tensors}

    def values(self, operation: Operation) -> Values:
        sizes = {"batch" if name == "g" else name: axis.size for name, axis in self.axes.items()}
        values = dict(sizes)
        for name, key in self.keys(operation).items():
            tensor = operation.tensors[name]
            strides = {name: axis.strides.get(key, 0) for name, axis in self.axes.items()}
            # Every launch of the call must be as aligned as the first.
            address = self.addresses.get(key, 0)
            for axis in self.outer:
                address |= axis.strides.get(key, 0) * tensor.dtype.size % 16
            values |= tensor_values(name, tensor.axes, sizes, strides, address)
        return values

    def _layouts(self, key: str, axes: str, preference: str) -> list[str]:
        inner = {"r": self.axes[axes[1]], "c": self.axes[axes[0]]}
        fitting = [letter for letter in preference if inner[letter].strides[key] == 1 or inner[letter].size <= 1]
        if key != "out":
            fitting.sort(key=lambda letter: inner[letter].size <= 1)
        return fitting or sorted(preference, key=lambda letter: abs(inner[letter].strides[key]) or np.inf)

    def _kinds(self, key: str) -> list[Operand]:
        dtype, rank = self.dtypes[key], self.ranks[key]
        if rank < 0:
            return [Operand(dtype, ""), Operand(DType.F32, "")][: 1 + dtype.is_integer]
        m, n = self.axes["m"], self.axes["n"]
        along_m, along_n = (
            [name, ""] if axis.size <= 1 and rank >= least else [name if axis.strides[key] else ""]
            for name, axis, least in (("m", m, 2), ("n", n, 1))
        )
        orders = {"r": "mn", "c": "nm"}
        return [
            Operand(dtype, axes)
            for both in map("".join, product(along_m, along_n))
            for axes in ([orders[letter] for letter in self._layouts(key, "mn", "rc")] if both == "mn" else [both])
        ]


def output_keys(count: int) -> list[str]:
    return [f"out{index or ''}" for index in range(count)]


def label(key: str) -> str:
    return f"operand {key[1:]!r}" if key.startswith(":") else key


def bind(
    a: View,
    b: View,
    outs: Sequence[View] | None,
    operands: Mapping[str, Value],
    epilogue: str | None,
    out_dtype: object,
    grouping: str = "none",
) -> Binding:
    shape, batch = _result_shape(a, b, grouping)
    m, n = shape[-2:]
    integers = a.dtype.is_integer and b.dtype.is_integer
    dtypes = {"a": a.dtype, "b": b.dtype} | {f":{name}": _dtype(value, integers) for name, value in operands.items()}
    out_dtypes = _out_dtypes(dtypes, epilogue, outs, out_dtype)

    # Each tensor's strides along the batch axes, then its rows and its columns.
    strides = {"a": _broadcast(a, (*batch, *a.shape[-2:])), "b": _broadcast(b, (*batch, *b.shape[-2:]))}
    addresses = {"a": a.address, "b": b.address}
    for index, key in enumerate(output_keys(len(out_dtypes))):
        if outs and outs[index].shape != shape:
            raise GemmeryError(f"out has shape {outs[index].shape} and the result {shape}; make them the same")
        strides[key] = (0,) * (len(batch) + 2 - len(shape)) + (outs[index].strides if outs else _packed(shape))
        addresses[key] = outs[index].address if outs else 0
    for name, value in operands.items():
        if isinstance(value, View):
            _check_operand(name, value, (*batch, m, n), shape)
            strides[f":{name}"], addresses[f":{name}"] = _broadcast(value, (*batch, m, n)), value.address

    def along(position: int, *absent: str) -> dict[str, int]:
        return {key: 0 if key in absent else each[position] for key, each in strides.items()}

    leading = [Axis(size, along(position)) for position, size in enumerate(batch)]
    rows = Axis(m, along(-2, "b"))
    if grouping == "none":
        leading, rows = _fold(leading, rows)
    axes = {
        "m": rows,
        "n": Axis(n, along(-1, "a")),
        "k": Axis(a.shape[-1], {"a": strides["a"][-1], "b": strides["b"][-2]}),
        "g": leading.pop(leading.index(max(leading, key=lambda axis: axis.size))) if leading else Axis(1, {}),
    }
    ranks = {f":{name}": len(value.shape) if isinstance(value, View) else -1 for name, value in operands.items()}
    return Binding(shape, out_dtypes, axes, tuple(leading), dtypes, ranks, addresses, epilogue, grouping)


def _result_shape(a: View, b: View, grouping: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The output's shape, and that of the batch or the groups."""
    wanted = {"packed": ((2, 3), "[T, K] and [G, K, N]"), "list": ((2, 2), "[M, K] and [K, N]")}.get(grouping)
    if wanted and (len(a.shape), len(b.shape)) != wanted[0]:
        raise GemmeryError(f"a and b have shapes {a.shape} and {b.shape}; give these groups as {wanted[1]}")
    for name, side, hint in (("a", a, "a[None, :]"), ("b", b, "b[:, None]")):
        if len(side.shape) < 2:
            raise GemmeryError(f"{name} has shape {side.shape} and must be a matrix; for a vector pass {hint}")
    if a.shape[-1] != b.shape[-2]:
        hint = "; if b is a Linear's weight, pass its transpose" if a.shape[-1] == b.shape[-1] else "; make them equal"
        raise GemmeryError(f"a has shape {a.shape} and b {b.shape}, so K is {a.shape[-1]} and {b.shape[-2]}{hint}")
    try:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise GemmeryError(
            f"the batch axes of a {a.shape} and b {b.shape} do not broadcast; make each equal or 1"
        ) from None
    return (*(() if grouping == "packed" else batch), a.shape[-2], b.shape[-1]), batch


def _dtype(value: Value, integers: bool) -> DType:
    """A Python int beside float matrices is a float, so that a change from 1 to 0.5 needs no other kernel."""
    if isinstance(value, View):
        return value.dtype
    return DType.I32 if integers and isinstance(value, int) else DType.F32


def _out_dtypes(
    dtypes: Mapping[str, DType], epilogue: str | None, outs: Sequence[View] | None, out_dtype: object
) -> tuple[DType, ...]:
    kinds = {key[1:]: Operand(dtype, "") for key, dtype in dtypes.items() if key.startswith(":")}
    operation = define(dtypes["a"], dtypes["b"], "rcr", epilogue, kinds, out_dtype, strict=True)
    if not outs:
        return operation.outs
    given = tuple(out.dtype for out in outs)
    if len(given) != len(operation.outs):
        raise GemmeryError(f"the epilogue has {len(operation.outs)} result(s) and out {len(given)}; give one for each")
    if out_dtype is not None and given != operation.outs:
        raise GemmeryError(f"out is {', '.join(given)} and out_dtype {', '.join(operation.outs)}; leave out_dtype out")
    return given


def _check_operand(name: str, operand: View, full: tuple[int, ...], shape: tuple[int, ...]) -> None:
    fits = all(size in (1, whole) for size, whole in zip(operand.shape[::-1], full[::-1], strict=False))
    if not fits or len(operand.shape) > len(full):
        hint = f"for one value a row pass {name}[:, None]" if operand.shape == shape[-2:-1] else "one axis means N"
        raise GemmeryError(f"operand {name!r} has shape {operand.shape}, which does not broadcast to {shape}; {hint}")


def _packed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _broadcast(view: View, shape: tuple[int, ...]) -> tuple[int, ...]:
    own = tuple(0 if size == 1 else stride for size, stride in zip(view.shape, view.strides, strict=True))
    return (0,) * (len(shape) - len(own)) + own


def _fold(leading: list[Axis], rows: Axis) -> tuple[list[Axis], Axis]:
    """Merge neighbouring axes wherever every tensor's strides allow, the last batch axes into M."""
    merged = [rows]
    for axis in reversed([axis for axis in leading if axis.size != 1]):
        inner = merged[-1]
        if inner.size == 1 and not axis.strides["b"]:
            merged[-1] = axis
        elif all(stride == inner.strides[key] * inner.size for key, stride in axis.strides.items()):
            merged[-1] = Axis(axis.size * inner.size, inner.strides)
        else:
            merged.append(axis)
    return merged[1:], merged[0]
