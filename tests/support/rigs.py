"""Arrays that show up stray accesses, on whichever device a test runs.

Each lies between poisoned guard bytes, with poison in every gap that its strides leave. The poison reads as NaN, so a
stray read spoils the result, and a stray write is found afterwards.
"""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pytest

import gemmery
from gemmery._calls import execution, gemm, plans
from gemmery._calls.cache import forget_calls
from gemmery._devices import open_device
from gemmery.runtime.devices.sim import Simulator
from gemmery.runtime.launch import Runner
from gemmery.runtime.resizing import Resizable
from support.reference import Array

POISON = 0xFF
_GUARD = 256

on_gpu = pytest.mark.parametrize("rig", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
on_cdna = pytest.mark.parametrize("rig", ["sim:gfx942"], indirect=True)
on_cdna_and_gpu = pytest.mark.parametrize(
    "rig", ["sim:gfx942", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)


def allow_only_the_quick_way(monkeypatch: pytest.MonkeyPatch) -> None:
    """From here on, a call or a plan that reads its arrays in full fails."""
    for module in (gemm, plans):
        monkeypatch.setattr(module, "read", None)


def watch_launches(monkeypatch: pytest.MonkeyPatch) -> list[str]:
    """Gathers the epilogue of each GEMM that is launched from here on, by any way. Call `forget_calls` afterwards."""
    seen: list[str] = []

    def note(request: Any) -> None:
        # Equal operations share their caches, and a compiled graph may have called the bias x0 first.
        seen.append(request.operation.written.replace("x0", "bias"))

    class Watched(Runner):
        def __init__(self, device: Any, record: Any, image: Any, request: Any, *more: Any, **named: Any) -> None:
            super().__init__(device, record, image, request, *more, **named)
            self.launchers.append(lambda arguments, stream: note(request))

    def resized(self: Resizable, size: int, splits: int) -> Any:
        launch, workspace = at(self, size, splits)
        return lambda *given: (launch(*given), note(self._request)), workspace

    at = Resizable.at
    monkeypatch.setattr(execution, "Runner", Watched)
    monkeypatch.setattr(Resizable, "at", resized)
    forget_calls()
    return seen


class _Place(NamedTuple):
    """Where an array's elements are among its buffer's bytes."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    start: int
    strides: tuple[int, ...]  # in elements

    def within(self, buffer: Array) -> Array:
        strides = [stride * self.dtype.itemsize for stride in self.strides]
        return np.ndarray(self.shape, self.dtype, buffer, self.start, strides)


class Rig(ABC):
    """Makes arrays for one device, and reads them back."""

    def __init__(self, device: str) -> None:
        self.device = device
        self._made: list[tuple[Any, Array, _Place | None]] = []  # a buffer, its first bytes, and what may change

    def put(self, values: Array, strides: Sequence[int] | None = None, *, skew: int = 0, mutable: bool = False) -> Any:
        """An array of these values, column-major if they are, that starts `skew` elements past an aligned address."""
        if strides is None:
            strides = np.array(values.copy("K").strides, int) // values.itemsize
        steps = tuple(map(int, strides))
        reaches = [(size - 1) * step * values.itemsize for size, step in zip(values.shape, steps, strict=True)]
        size = sum(map(abs, reaches)) + values.itemsize if values.size else 0
        before, after = self._margins(size, skew * values.itemsize)
        start = before - (sum(reach for reach in reaches if reach < 0) if size else 0)
        place = _Place(values.shape, values.dtype, start, steps)
        image = np.full(before + size + after, POISON, np.uint8)
        place.within(image)[...] = values
        buffer, array = self._upload(image, place)
        self._made.append((buffer, image, place if mutable else None))
        return array

    def blank(self, shape: tuple[int, ...], dtype: Any = np.float16, strides: Sequence[int] | None = None) -> Any:
        """An output or a workspace, full of poison."""
        poison = np.full(shape, -1, f"i{np.dtype(dtype).itemsize}").view(dtype)
        return self.put(poison, strides, mutable=True)

    def run(self, a: Any, b: Any, out: Any, **options: Any) -> gemmery.Plan:
        """Plan a GEMM and run it, in a poisoned workspace of just the size that it asks for."""
        plan = gemmery.plan(a, b, out=out, device=self.device, **options)
        plan(a, b, out=out, workspace=self.blank((plan.workspace_bytes,), np.int8))
        return plan

    def check_guards(self) -> None:
        for buffer, image, place in self._made:
            now = self.get(buffer)
            if place:
                place.within(now)[...] = place.within(image)
            assert np.array_equal(now, image), f"bytes outside {place} were written" if place else "an input changed"

    @abstractmethod
    def get(self, array: Any) -> Array:
        """A copy on the host."""

    @abstractmethod
    def _margins(self, size: int, skew: int) -> tuple[int, int]:
        """The guard bytes before and after an array of `size` bytes."""

    @abstractmethod
    def _upload(self, image: Array, place: _Place) -> tuple[Any, Any]:
        """The bytes on the device, and the array within them."""


class SimulatorRig(Rig):
    """numpy arrays, one end of which touches a page that faults even when it is only read."""

    def __init__(self, device: str, fence_at_end: bool) -> None:
        super().__init__(device)
        self._at_end = fence_at_end

    def get(self, array: Any) -> Array:
        assert type(array) is np.ndarray
        return array.copy()

    def _margins(self, size: int, skew: int) -> tuple[int, int]:
        return (_GUARD, -(size + skew) % 16 if skew else 0) if self._at_end else (skew, _GUARD)

    def _upload(self, image: Array, place: _Place) -> tuple[Any, Any]:
        simulator = open_device(self.device)
        assert isinstance(simulator, Simulator)
        memory = simulator.fenced(image.size, self._at_end)
        mapped = (ctypes.c_ubyte * image.size).from_address(memory.address)
        mapped.owner = memory
        buffer = np.frombuffer(mapped, np.uint8)
        buffer[...] = image
        return buffer, place.within(buffer)


class TorchRig(Rig):
    """torch tensors, which cannot have negative strides."""

    def __init__(self, torch: Any, device: str, home: str) -> None:
        super().__init__(device)
        self.torch, self._home = torch, home

    def get(self, array: Any) -> Array:
        bits = array.view(getattr(self.torch, f"int{8 * array.element_size()}"))
        return bits.cpu().numpy().view(str(array.dtype).removeprefix("torch.")).copy()

    def _margins(self, size: int, skew: int) -> tuple[int, int]:
        return _GUARD + skew, _GUARD

    def _upload(self, image: Array, place: _Place) -> tuple[Any, Any]:
        buffer = self.torch.tensor(image, device=self._home)
        elements = buffer.view(getattr(self.torch, place.dtype.name))
        return buffer, elements.as_strided(place.shape, place.strides, place.start // place.dtype.itemsize)
