"""Random formulas, each written once as text and once in numpy."""

import math
import random

import numpy as np

from support.fusion import Fusion, sigmoid

_erf = np.vectorize(math.erf, otypes=[float])
# None has a slope much above 1, so a value's error grows little on its way to the result.
UNARY = {
    "-({})": np.negative,
    "abs({})": np.abs,
    "relu({})": lambda x: np.maximum(x, 0),
    "leaky_relu({}, 0.25)": lambda x: np.where(x < 0, x / 4, x),
    "clamp({}, -1, 2.5)": lambda x: np.clip(x, -1, 2.5),
    "tanh({})": np.tanh,
    "erf({})": _erf,
    "sigmoid({})": sigmoid,
    "silu({})": lambda x: x * sigmoid(x),
    "gelu({})": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "exp(-abs({}))": lambda x: np.exp(-np.abs(x)),
    "log(abs({}) + 1)": lambda x: np.log(np.abs(x) + 1),
    "sqrt(abs({}) + 1)": lambda x: np.sqrt(np.abs(x) + 1),
    "rsqrt(abs({}) + 1)": lambda x: 1 / np.sqrt(np.abs(x) + 1),
}
BINARY = {
    "({} + {})": np.add,
    "({} - {})": np.subtract,
    "(tanh({}) * tanh({}))": lambda x, y: np.tanh(x) * np.tanh(y),
    "(erf({}) / (abs({}) + 1))": lambda x, y: _erf(x) / (np.abs(y) + 1),
    "min({}, {})": np.minimum,
    "max({}, {})": np.maximum,
}
# Steps are applied only to values that are exact, where a kernel and numpy must take the same side.
STEPS = {"round({})": np.rint, "trunc({})": np.trunc, "({} > 0.5)": lambda x: 1.0 * (x > 0.5), "{}": lambda x: x}
KINDS = (0.375, -2, "f16 n", "f32 n", "bf16 m1", "f16 mn", "f32 nm", "fp8 mn", "bf16 mn")
DEPTH = 3


def grow(choose, depth, operands, with_acc):
    """A formula's text, and the function that computes it from a namespace."""
    if depth == 0:
        name = "acc" if with_acc or choose.random() < 0.3 else f"d{choose.randrange(3)}"
        if name != "acc":
            operands.setdefault(name, choose.choice(KINDS))
        text, step = choose.choice([*STEPS.items()]) if choose.random() < 0.4 else ("{}", STEPS["{}"])
        return text.format(name), lambda v: step(getattr(v, name))
    first, left = grow(choose, depth - 1, operands, with_acc)
    if choose.random() < 0.35:
        text, unary = choose.choice([*UNARY.items()])
        return text.format(first), lambda v: unary(left(v))
    second, right = grow(choose, depth - 1, operands, False)
    if choose.random() < 0.2:
        return f"where(acc < 1, {first}, {second})", lambda v: np.where(v.acc < 1, left(v), right(v))
    text, binary = choose.choice([*BINARY.items()])
    return text.format(first, second), lambda v: binary(left(v), right(v))


def random_fusion(seed):
    choose, operands = random.Random(seed), {}
    text, value = grow(choose, DEPTH, operands, True)
    last, outs, results = choose.choice(
        [
            ("y", "f32", lambda y, v: y),
            ("y, y - acc", "f32 f16", lambda y, v: (y, y - v.acc)),
            ("row_max(y), y", "f32 bf16", lambda y, v: (y.max(-1, keepdims=True, initial=-np.inf), y)),
            ("y, col_min(y)", "f32 f32", lambda y, v: (y, y.min(-2, keepdims=True, initial=np.inf))),
        ]
    )
    # Terms may cancel, so the error is that of the largest: under 32, with 1e-6 of it lost at each level.
    error = DEPTH * 32 * 1e-6
    return Fusion({"epilogue": f"y = {text}; {last}"}, lambda v: results(value(v), v), operands, outs=outs, error=error)
