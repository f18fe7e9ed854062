"""Random data, its product in f64, and how far a right answer may be from that."""

import math
from typing import Any

import ml_dtypes
import numpy as np

Array = np.ndarray[Any, Any]
_F32_STEP = 2.0**-23  # matrix units may truncate, so a sum can be out by a whole step rather than half of one


def normal(seed: int, *shape: int, dtype: Any = np.float16) -> Array:
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)).astype(dtype)


def matrices(m: int, n: int, k: int, layout: str = "rc", seed: int = 0) -> tuple[Array, Array]:
    """A and B in f16, each row- or column-major."""
    a = normal(seed, m, k) if layout[0] == "r" else normal(seed, k, m).T
    b = normal(seed + 1, k, n) if layout[1] == "r" else normal(seed + 1, n, k).T
    return a, b


def wide(values: Array) -> Array:
    return np.asarray(values).astype(np.float64)


def product(a: Array, b: Array) -> tuple[Array, Array]:
    """`a @ b`, and the error of summing it in f32, which grows as the root of K."""
    a, b = wide(a), wide(b)
    return a @ b, (math.sqrt(a.shape[-1]) + 4) * _F32_STEP * (np.abs(a) @ np.abs(b))


def assert_close(got: Array, exact: Array, error: Array | float = 0.0) -> None:
    """`got` is `exact`, give or take `error` and a few steps of an f32 epilogue, rounded once to its own dtype."""
    assert got.shape == exact.shape
    limits = ml_dtypes.finfo(got.dtype)
    error = error + 4 * _F32_STEP * np.abs(exact)
    allowed = error + (np.abs(exact) + error) * float(limits.eps) / 2 + float(limits.smallest_subnormal)
    wrong = np.argwhere(~(np.abs(wide(got) - exact) <= allowed))
    first = tuple(map(int, wrong[0])) if len(wrong) else ()
    assert not len(wrong), f"{len(wrong)} of {got.size} are wrong; {first} is {got[first]}, not {exact[first]}"
