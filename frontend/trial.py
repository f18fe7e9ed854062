"""Runs instances on data made for the purpose, to check them and to time them.

The inputs lie on a coarse grid, so every sum is exact in f32 whatever its order. A plain GEMM must therefore match
the reference to the bit, and only an epilogue's own rounding needs a tolerance.
"""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gemmery.codegen.formula import convert, evaluate
from gemmery.codegen.spec.dtypes import DType
from gemmery.codegen.spec.operation import PLAIN, Operand
from gemmery.codegen.spec.record import Record
from gemmery.runtime.devices.base import Device, Image, Memory
from gemmery.runtime.launch import Runner
from gemmery.runtime.request import Request, Values

Array = np.ndarray[Any, Any]
_GUARD, _POISON = 256, 0xFF
_CHECKED_WORK = 2**32  # multiply-adds of the reference; a larger problem is checked on a sample of its rows
_ROTATED_BYTES = 200 << 20  # more than any L2 holds
_EPILOGUE_ERROR = 1e-5  # of f32 arithmetic and the fast functions, relative to a typical result


@dataclass
class _Tensor:
    """A tensor between guard bytes, with poison in every gap that its strides leave."""

    bytes: Array
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType

    def elements(self, buffer: Array) -> Array:
        strides = [stride * self.dtype.size for stride in self.strides]
        return np.ndarray(self.shape, self.dtype.numpy, buffer, self.start, strides)


class Trial:
    """One request's tensors on a device, and what its outputs should become."""

    def __init__(self, device: Device, request: Request, seed: int = 0) -> None:
        self._device, self._request, self._random = device, request, np.random.default_rng(seed)
        self._packed = request.operation.grouping == "packed"
        self._groups = [self._make_group(values) for values in request.groups]
        self._expected = [self._reference(group) for group in self._groups]
        self._copies = [self._upload()]

    @property
    def bytes(self) -> int:
        """What the problem reads and writes, each byte counted once."""
        return sum(int(np.prod(t.shape)) * t.dtype.size for group in self._groups for t in group.values())

    @property
    def flops(self) -> int:
        groups = self._request.groups
        return sum(2 * each["m"] * each["n"] * each["k"] * (1 if self._packed else each["batch"]) for each in groups)

    def check(self, record: Record, image: Image, splits: int) -> str | None:
        """What is wrong with the instance's result, if anything."""
        device, memories = self._device, self._copies[0]
        runner = Runner(device, record, image, self._request, splits)
        workspace = device.allocate(runner.workspace_bytes + _GUARD, 0)
        device.fill(workspace.address, _POISON, runner.workspace_bytes + _GUARD, 0)
        for group, memory in zip(self._groups, memories, strict=True):
            for name in self._request.operation.outputs:
                device.fill(memory[name].address, _POISON, group[name].bytes.size, 0)
        runner(self._addresses(memories), workspace.address, 0)
        if (self._download(workspace.address + runner.workspace_bytes, _GUARD) != _POISON).any():
            return "it wrote past its workspace"
        for group, memory, (rows, outputs) in zip(self._groups, memories, self._expected, strict=True):
            for name, expected in outputs.items():
                buffer = self._download(memory[name].address, group[name].bytes.size)
                result = group[name].elements(buffer)
                if fault := self._compare(result[:, rows], expected, group[name].dtype, rows):
                    return f"{name}{fault}"
                result[...] = group[name].elements(group[name].bytes)
                if (buffer != _POISON).any():
                    return f"it wrote outside {name}"
        return None

    def time(self, record: Record, image: Image, splits: int) -> float:
        """The median seconds of a call, on operands that are not in L2."""
        runner = Runner(self._device, record, image, self._request, splits)
        while len(self._copies) < min(_ROTATED_BYTES // max(self.bytes, 1) + 1, 64):
            self._copies.append(self._upload())
        workspace = self._device.allocate(runner.workspace_bytes, 0)
        sets = [self._addresses(copy) for copy in self._copies] * -(-10 // len(self._copies))
        calls = [lambda stream, live=live: runner(live, workspace.address, stream) for live in sets]
        return statistics.median(self._device.time(calls, 7))

    def _make_group(self, values: Values) -> dict[str, _Tensor]:
        operation = self._request.operation
        group = {name: self._make(name, tensor, values) for name, tensor in operation.tensors.items()}
        for name in ("a", "b", *operation.inputs):
            tensor = group[name]
            tensor.elements(tensor.bytes)[...] = self._draw(tensor.dtype, tensor.shape)
        if self._packed:
            group["offsets"] = ends = _tensor((values["batch"],), (1,), DType.I32, 0)
            cuts = np.sort(self._random.integers(0, values["m"] + 1, values["batch"] - 1))
            ends.elements(ends.bytes)[...] = [*cuts, values["m"]]
        return group

    def _make(self, name: str, tensor: Operand, values: Values) -> _Tensor:
        """Its shape is [batch, rows, columns], with 1 where it is broadcast."""
        axes = {"a": "mk", "b": "kn"}.get(name, "mn")
        shape = [values["batch"] if values[f"{name}_g"] else 1, *(values[x] if x in tensor.axes else 1 for x in axes)]
        strides = [values.get(f"{name}_{axis}", 0) for axis in ("g", *axes)]
        misalignment = values[name] % 16
        return _tensor(tuple(shape), tuple(strides), tensor.dtype, misalignment + -misalignment % tensor.dtype.size)

    def _draw(self, dtype: DType, shape: tuple[int, ...]) -> Array:
        if dtype.is_integer:
            return self._random.integers(-128, 128, shape, np.int8)
        steps = 2 if dtype.is_fp8 else 32
        grid = (np.arange(-2 * steps, 2 * steps + 1) / steps).astype(dtype.numpy)
        return grid.take(self._random.integers(0, grid.size, shape, np.uint8))

    def _reference(self, group: Mapping[str, _Tensor]) -> tuple[Array, dict[str, Array]]:
        operation = self._request.operation
        data = {name: tensor.elements(tensor.bytes) for name, tensor in group.items()}
        m = data["out"].shape[1]
        most = max(_CHECKED_WORK // max(data["b"].size, 1), 64)
        rows = np.arange(m) if m <= most else np.unique([0, m - 1, *self._random.integers(0, m, most)])

        def wide(name: str) -> Array:
            return np.asarray((data[name][:, rows] if data[name].shape[1] == m else data[name]).astype(np.float64))

        acc = np.matmul(data["a"][:, rows].astype(np.float64), data["b"].astype(np.float64))
        values = {PLAIN: acc} | {name: wide(name) for name in operation.inputs}
        if self._packed:
            owner, index = np.searchsorted(data["offsets"], rows, "right"), np.arange(rows.size)
            values = {name: v[owner % v.shape[0], index % v.shape[1]][None] for name, v in values.items()}
        kinds = {PLAIN: operation.accumulator} | {name: tensor.dtype for name, tensor in operation.inputs.items()}
        results = evaluate(
            operation.formula, {n: v.astype(np.int64) if kinds[n].is_integer else v for n, v in values.items()}
        )
        return rows, dict(zip(operation.outputs, results, strict=True))

    def _compare(self, result: Array, exact: Array, dtype: DType, rows: Array) -> str | None:
        exact = np.broadcast_to(exact, result.shape)
        got, low = result.astype(np.float64), convert(exact, dtype).astype(np.float64)
        high = low
        if self._request.operation.epilogue != PLAIN and exact.dtype.kind == "f":
            finite = np.abs(exact[np.isfinite(exact)])
            with np.errstate(invalid="ignore"):
                slack = np.nan_to_num(
                    _EPILOGUE_ERROR * (np.abs(exact) + (finite.mean() if finite.size else 0)), posinf=0
                )
            low, high = (convert(exact + sign * slack, dtype).astype(np.float64) for sign in (-1, 1))
        wrong = ~((low <= got) & (got <= high) | np.isnan(low) & np.isnan(got))
        if not wrong.any():
            return None
        at = tuple(np.argwhere(wrong)[0])
        return f"[{rows[at[1]]}, {at[2]}] is {got[at]}, not {exact[at]} ({wrong.sum()} of {wrong.size} are wrong)"

    def _upload(self) -> list[dict[str, Memory]]:
        copies = [{name: self._device.allocate(t.bytes.size, 0) for name, t in group.items()} for group in self._groups]
        for group, memories in zip(self._groups, copies, strict=True):
            for name, tensor in group.items():
                self._device.upload(memories[name].address, tensor.bytes.ctypes.data, tensor.bytes.size, 0)
        return copies

    def _addresses(self, copies: list[dict[str, Memory]]) -> list[dict[str, float]]:
        return [
            {name: memories[name].address + tensor.start for name, tensor in group.items()}
            for group, memories in zip(self._groups, copies, strict=True)
        ]

    def _download(self, address: int, size: int) -> Array:
        buffer = np.empty(size, np.uint8)
        self._device.download(buffer.ctypes.data, address, size, 0)
        return buffer


def _tensor(shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType, misalignment: int) -> _Tensor:
    extent = sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True)) + 1
    buffer = np.full(2 * _GUARD + misalignment + extent * dtype.size, _POISON, np.uint8)
    return _Tensor(buffer, _GUARD + misalignment, shape, strides, dtype)
