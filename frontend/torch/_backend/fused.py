"""The operator `gemmery::fused`, which stands in a rewritten graph for one launch.

Its tensors are A, each B, and then the formula's operands x0, x1, ..., each of which reshapes to the axes of the
product that `axes` lists for it. Only Inductor's C++ wrapper calls it; the usual wrapper launches a plan itself.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gemmery._calls.gemm import gemm
from gemmery.torch._backend.placement import AXES


def product_shape(a: Sequence[Any], b: Sequence[Any]) -> list[Any]:
    return [*a[:-1], b[-1]]


def operand_shapes(shape: Sequence[Any], axes: str) -> list[list[Any]]:
    """With the product's rank, so that each broadcasts to it."""
    sizes = dict(zip(AXES[-len(shape) :], shape, strict=True))
    return [[size if axis in own else 1 for axis, size in sizes.items()] for own in axes.split(",") if own]


def result_buffers(shape: Sequence[Any], dtypes: str) -> list[tuple[list[Any], torch.dtype, int]]:
    """The shape and dtype of each, and how many results it holds. Those that `+` joins lie side by side along N."""
    buffers = [each.split("+") for each in dtypes.split(",")]
    return [([*shape[:-1], len(names) * shape[-1]], getattr(torch, names[0]), len(names)) for names in buffers]


def as_stored(dtype: torch.dtype) -> torch.dtype:
    return torch.int8 if dtype is torch.bool else dtype


def _results(tensors: list[Tensor], products: int, formula: str, axes: str, dtypes: str, device: str | None) -> Any:
    shape = product_shape(tensors[0].shape, tensors[1].shape)
    return [tensors[0].new_empty(own, dtype=dtype) for own, dtype, _ in result_buffers(shape, dtypes)]


def _run(tensors: list[Tensor], products: int, formula: str, axes: str, dtypes: str, device: str | None) -> Any:
    results = _results(tensors, products, formula, axes, dtypes, device)
    a, *others = (each.detach().view(as_stored(each.dtype)) for each in tensors)
    shape = product_shape(a.shape, others[0].shape)
    shaped = map(Tensor.reshape, others[products:], operand_shapes(shape, axes))
    gemm(
        a,
        others[0] if products == 1 else tuple(others[:products]),
        epilogue=formula,
        operands={f"x{at}": each for at, each in enumerate(shaped)},
        out=tuple(each.view(as_stored(each.dtype)) for whole in results for each in whole.split(shape[-1], -1)),
        device=device,
    )
    return results


_library = torch.library.Library("gemmery", "FRAGMENT")
_library.define("fused(Tensor[] tensors, int products, str formula, str axes, str dtypes, str? device) -> Tensor[]")
_library.impl("fused", _run, "CompositeExplicitAutograd")
torch.library.register_fake("gemmery::fused", _results, lib=_library)
FUSED = torch.ops.gemmery.fused.default
