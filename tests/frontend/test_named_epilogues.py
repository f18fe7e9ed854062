"""Every named epilogue, at each of the types for which it is promised."""

import numpy as np
import pytest

from gemmery.codegen.formula import named_epilogues
from support.fusion import ALIGNED, ODD, Fusion, check, placed, sigmoid


def gelu_tanh(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


D, D0_D1, ALPHA_BETA = {"d": "mn"}, {"d0": "mn", "d1": "mn"}, {"alpha": 0.75, "beta": -1.5}
F16, BF16, I8 = "f16 f16 f16 f16", "bf16 bf16 bf16 bf16", "i8 i8 i8 f32"  # of A, B, the operands and the output
F16_I8, BF16_I8 = "f16 i8 f16 f16", "bf16 i8 bf16 bf16"
ROWS = {
    "bias_relu": (lambda v: np.maximum(v.acc + v.bias, 0), {"bias": "n"}, [F16, BF16]),
    "fastgelu": (lambda v: v.acc * sigmoid(1.702 * v.acc), {}, [BF16, F16]),
    "bilinear": (lambda v: 0.75 * v.acc - 1.5 * v.d, ALPHA_BETA | D, [I8, F16]),
    "product": (lambda v: v.acc * v.d0 * v.d1, D0_D1, [F16, I8]),
    "gated": (lambda v: v.acc * sigmoid(v.d0) + v.d1, D0_D1, [F16]),
    "weighted": (lambda v: 0.75 * v.acc - 1.5 * v.d0 * v.d1, ALPHA_BETA | D0_D1, [F16, I8]),
    "add": (lambda v: v.acc + v.d, D, [F16_I8, BF16_I8, F16]),
    "add_relu": (lambda v: np.maximum(v.acc + v.d, 0), D, [BF16_I8, F16_I8, F16]),
    "add_silu": (lambda v: (v.acc + v.d) * sigmoid(v.acc + v.d), D, [F16, F16_I8, BF16_I8]),
    "gelu_tanh": (lambda v: gelu_tanh(v.acc), {}, [F16]),
    "add_gelu_tanh": (lambda v: gelu_tanh(v.acc + v.d), D, [F16, BF16_I8]),
    "add_add_gelu_tanh": (lambda v: gelu_tanh(v.acc + v.d0 + v.d1), D0_D1, [F16]),
    "multiply": (lambda v: v.acc * v.d, D, [F16]),
    "add_multiply": (lambda v: (v.acc + v.d0) * v.d1, D0_D1, [F16]),
    "multiply_add": (lambda v: v.acc * v.d0 + v.d1, D0_D1, ["f16 fp8 f32 f16", "f16 i8 f32 f16", F16]),
    "quantize": (lambda v: np.clip(np.rint(v.acc / 1024), -128, 127), {"scale": 2.0**-10}, ["i8 i8 f32 i8"]),
}


def fusion_of(name, types):
    formula, operands, _ = ROWS[name]
    a, b, own, out = types.split()
    kinds = {key: f"{own} {kind}" if isinstance(kind, str) else kind for key, kind in operands.items()}
    return Fusion({"epilogue": name}, formula, kinds, f"{a} {b}", out)


def cases():
    for turn, (name, (_, _, listed)) in enumerate(ROWS.items()):
        for types in listed:
            for sizes in (ALIGNED, ODD):
                usual = (sizes == ODD) == (turn % 3 == 2)
                label = "-".join([name, *types.split()[:2], "odd" if sizes == ODD else "aligned"])
                quick = usual and types == listed[0]
                yield from placed(name, types, sizes, turn=turn, quick=quick, on_gpu=usual, name=label)


def test_every_named_epilogue_has_a_row():
    assert ROWS.keys() == named_epilogues().keys()


@pytest.mark.parametrize(("rig", "name", "types", "sizes"), list(cases()), indirect=["rig"])
def test_a_named_epilogue_is_its_formula(rig, name, types, sizes):
    plan = check(rig, fusion_of(name, types), sizes)
    assert (plan.instance.aligned in ("none", "copied")) == (sizes == ODD)
