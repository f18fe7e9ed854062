"""The GEMM that runs a quantised layer: on 8-bit matrices with their scales as operands, or else on formats."""

from collections.abc import Callable
from typing import NamedTuple

from gemmery._checkpoints import Encoding, Scheme
from gemmery._shapes.shape import Scales, Types
from gemmery.codegen.spec.dtypes import OFFERED, DType
from gemmery.codegen.spec.formats import ROW, TENSOR, Block, Format

_FP8 = tuple(dtype.value for dtype in OFFERED if dtype.is_fp8)


class Numbers(NamedTuple):
    """A layer's types, and how its sums are brought to scale."""

    dtypes: Types
    scales: Scales = (None, None)
    zeros: Scales = (None, None)
    scale_block: tuple[int, int, int] | None = None


def numbers_of(scheme: Scheme, own: DType) -> Numbers | None:
    """None if no GEMM takes the scheme. `own` is the model's type, in which results are written."""
    b, a = scheme
    if gemm := _GEMMS.get((a and _kind(a), _kind(b))):
        return gemm(scheme, Types(DType(a.element) if a else own, DType(b.element), own))
    types = as_formats(scheme, own)
    return types and Numbers(types)


def as_formats(scheme: Scheme, own: DType) -> Types | None:
    """As a call with `Quantized` arrays has them. None if there is no such format, or A's does not suit B's."""
    b, a = scheme.weights.holder(own), scheme.activations.format(own) if scheme.activations else own
    if a is None or b is None or (isinstance(a, Format) and a.element.is_integer and not b.element.is_integer):
        return None
    return None if isinstance(a, Format) and a.element.is_fp8 and b.element == DType.I8 else Types(a, b, own)


def recast(scheme: Scheme, a: DType, b: DType) -> Scheme:
    """With other elements under the same scales. A wide A is not quantised, and a newly narrow one is by rows."""

    def as_type(stored: Encoding, dtype: DType) -> Encoding:
        return Encoding(dtype.value, stored.block, stored.zero_point and dtype.is_integer)

    activations = scheme.activations or Encoding(a.value, Block(1, scheme.weights.block.depth))
    return Scheme(as_type(scheme.weights, b), as_type(activations, a) if a.size == 1 else None)


def _kind(stored: Encoding) -> str:
    element = "fp8" if stored.element in _FP8 and not stored.zero_point else stored.element
    return f"{element} by {'lines' if stored.block in (TENSOR, ROW) else 'blocks'}"


def _by_lines(scheme: Scheme, types: Types) -> Numbers:
    b, a = scheme
    a_axis, b_axis = "[m]" if a and a.block == ROW else "", "[n]" if b.block == ROW else ""
    zeros = f"i32{a_axis}" if a and a.zero_point else None, f"i8{b_axis}" if b.zero_point else None
    return Numbers(types, (a and f"f32{a_axis}", f"f32{b_axis}"), zeros)


def _by_blocks(scheme: Scheme, types: Types) -> Numbers | None:
    b, a = scheme
    assert a
    return Numbers(types, scale_block=(a.block[0], *b.block)) if a.block[1] == b.block[1] else None


# By the kinds of the activations and of the weights.
_GEMMS: dict[tuple[str | None, str], Callable[[Scheme, Types], Numbers | None]] = {
    ("fp8 by lines", "fp8 by lines"): _by_lines,
    ("i8 by lines", "i8 by lines"): _by_lines,
    (None, "fp8 by lines"): _by_lines,
    (None, "i8 by lines"): _by_lines,
    ("fp8 by blocks", "fp8 by blocks"): _by_blocks,
}
