"""What a kernel should give, in numpy: a formula in f64 and i64, and the one rounding to the output's type."""

from collections.abc import Mapping

import ml_dtypes
import numpy as np

from gemmery.codegen.formula.binding import Formula
from gemmery.codegen.formula.functions import MEANINGS, Array
from gemmery.codegen.formula.tree import NAME, NUMBER, Kind
from gemmery.codegen.spec.dtypes import DType


def evaluate(formula: Formula, values: Mapping[str, Array]) -> tuple[Array, ...]:
    """The results, each of the shape to which all inputs broadcast. `values` holds the own names and d0, d1, ..."""
    arrays: list[Array] = []
    with np.errstate(all="ignore"):
        for node, kind in zip(formula.tree.nodes, formula.kinds, strict=True):
            if node.op == NAME:
                value = values[node.text]
            elif node.op == NUMBER:
                value = np.asarray(node.number)
            else:
                args = [arrays[arg] for arg in node.args]
                if kind is Kind.F32:
                    args = [arg.astype(np.float64, copy=False) for arg in args]
                value = MEANINGS[node.op].reference(*args)
            arrays.append(np.asarray(value).astype(np.float64 if kind is Kind.F32 else np.int64, copy=False))
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    return tuple(np.broadcast_to(arrays[result], shape).copy() for result in formula.tree.results)


def convert(values: Array, dtype: DType) -> Array:
    """Round once, to nearest even. Integers and fp8 saturate; NaN becomes 0 in an integer and stays NaN in a float."""
    values = np.asarray(values)
    with np.errstate(all="ignore"):
        if dtype is DType.F32:
            return values.astype(np.float32)
        wide = _to_f64(values)
        if dtype.is_integer:
            limits = np.iinfo(dtype.numpy)
            return np.asarray(np.clip(np.rint(np.nan_to_num(wide)), limits.min, limits.max)).astype(dtype.numpy)
        if dtype.is_fp8:
            largest = float(ml_dtypes.finfo(dtype.numpy).max)  # type: ignore[no-untyped-call]
            wide = np.clip(wide, -largest, largest)
        return _to_f32(wide).astype(dtype.numpy)


# Both steps down round to odd: an inexact value gets its last bit set, so that it cannot pass for a tie later on.
def _to_f64(values: Array) -> Array:
    if values.dtype == np.int64:
        low = 2**11 - 1
        values = np.where(np.abs(values) < 2**53, values, (values | ((values & low) + low)) & ~low)
    return values.astype(np.float64)


def _to_f32(values: Array) -> Array:
    nearest = np.asarray(values, np.float32)
    truncated = np.where(np.abs(nearest) > np.abs(values), np.nextafter(nearest, np.float32(0)), nearest)
    return np.asarray(truncated.view(np.uint32) | (truncated != values)).view(np.float32)
