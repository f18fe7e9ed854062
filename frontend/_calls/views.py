"""Where an array's elements are, whatever its framework, and whether two arrays share any."""

import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from gemmery.codegen.spec.dtypes import DType
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.formats import Format, Stored

WIDEST_ACCESS = 16  # bytes; no kernel asks for more alignment than this
_OVERLAP_WORK = 100_000  # candidate solutions that numpy may try: a few milliseconds


class View(NamedTuple):
    address: int  # of the element whose indices are all zero
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    device: str  # "cpu", "cuda:0", "hip:0"
    writable: bool
    owner: object  # keeps the memory alive
    format: Format | None = None  # if this is a `Quantized`'s data

    @property
    def stored(self) -> Stored:
        return self.format or self.dtype


def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple([math.prod(shape[axis:]) for axis in range(1, len(shape) + 1)])


def host_array(view: View) -> np.ndarray[Any, Any]:
    """A numpy array over the very memory of a view that is on the CPU."""
    if view.device != "cpu":
        raise GemmeryError(f"an array on {view.device} cannot be read by the host; move it to the CPU")
    return _described(view).view(view.dtype.numpy)


def span(view: View) -> tuple[int, int]:
    """The lowest byte address of the view's elements, and one past the highest."""
    size = view.dtype.size
    low, high = view.address, view.address + size
    for extent, stride in zip(view.shape, view.strides, strict=True):
        if extent == 0:
            return view.address, view.address
        if stride < 0:
            low += (extent - 1) * stride * size
        else:
            high += (extent - 1) * stride * size
    return low, high


def overlap(x: View, y: View) -> bool:
    """Whether the two views share a byte. Strides too tangled to decide count as sharing."""
    if x.device != y.device:
        return False
    (x_low, x_high), (y_low, y_high) = span(x), span(y)
    return max(x_low, y_low) < min(x_high, y_high) and _share(_described(x), _described(y))


def self_overlaps(view: View) -> bool:
    """Whether two of the view's elements are in the same place."""
    if 0 in view.shape:
        return False
    reach = 0
    for stride, extent in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if extent > 1 and stride <= reach:
            break
        reach += (extent - 1) * stride
    else:
        return False  # each axis steps over all the finer ones
    # Two clashing elements first differ on some axis, and clash still when shifted so that one has index 0 there.
    elements = _described(view)
    slabs = (elements[(0,) * axis] for axis in range(elements.ndim))
    return any(_share(slab[:1], slab[1:]) for slab in slabs)


def _described(view: View) -> np.ndarray[Any, Any]:
    """The view as a numpy array of unsigned integers. Making it reads no memory, so any device will do."""
    size = view.dtype.size
    if 0 in view.shape:
        return np.empty(view.shape, f"u{size}")
    interface = {
        "version": 3,
        "data": (view.address, not view.writable),
        "typestr": np.dtype(f"u{size}").str,
        "shape": view.shape,
        "strides": tuple(stride * size for stride in view.strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=view.owner))


def _share(x: np.ndarray[Any, Any], y: np.ndarray[Any, Any]) -> bool:
    try:
        return np.shares_memory(x, y, max_work=_OVERLAP_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
