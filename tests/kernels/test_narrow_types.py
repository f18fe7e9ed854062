"""A matrix whose elements are narrower than a byte."""

import numpy as np
import pytest
from pydantic import ValidationError

from gemmery._devices import open_device
from gemmery.codegen.expansion import default_instances
from gemmery.codegen.render import render
from gemmery.codegen.spec.definition import define
from gemmery.codegen.spec.dtypes import DType
from gemmery.codegen.spec.expressions import evaluate
from gemmery.codegen.spec.targets import find_target
from gemmery.runtime.launch import Runner
from gemmery.runtime.request import Request
from support.kernels import Edited, instance

F16, U4 = DType.F16, DType.U4


@pytest.mark.parametrize(
    ("dtype", "b_op", "k", "choices"),
    [
        (F16, "b - 8", 150, {"aligned": "none"}),
        (DType.I8, None, 160, {"aligned": "inputs", "pipeline": "double"}),
        pytest.param(F16, None, 160, {"aligned": "inputs", "pipeline": "skip_b_lds"}, marks=pytest.mark.sweep),
        pytest.param(F16, None, 160, {"aligned": "inputs", "pipeline": "direct_lds"}, marks=pytest.mark.sweep),
    ],
)
def test_nibbles_are_multiplied_low_one_first(dtype, b_op, k, choices):
    operation = define(dtype, U4, out_dtype="f32", b_op=b_op)
    one = instance(operation=operation, tile=(32, 32, 64), store="direct", **choices)
    random, (m, n) = np.random.default_rng(k), (5, 37)
    a, codes = random.integers(-8, 9, (m, k)).astype(dtype.numpy), random.integers(0, 16, (n, k), np.uint8)
    arrays = {"a": a, "b": codes[:, ::2] | codes[:, 1::2] << 4, "out": np.full((m, n), np.nan, np.float32)}
    values = {"m": m, "n": n, "k": k, "batch": 1, "a_m": k, "a_k": 1, "b_n": k, "b_k": 1, "out_m": n, "out_n": 1}
    values |= {key: 0 for name in arrays for key in (name, f"{name}_g")}

    def admits(**changes):
        return all(evaluate(rule.condition, values | changes) for rule in one.record.rules)

    assert admits()
    assert not any((admits(k=k - 1), admits(b_n=k + 1), admits(b_k=2))), "these would split a byte"
    device = open_device("sim:gfx942")
    runner = Runner(device, one.record, Edited(render(one)), Request(operation, device.target, 4, (values,)), 1)
    runner([{name: array.ctypes.data for name, array in arrays.items()}], 0, 0)
    np.testing.assert_array_equal(arrays["out"], a.astype(int) @ (codes.astype(int) - (8 if b_op else 0)).T)


def test_they_run_along_k_in_a_kernel_that_knows_them():
    with pytest.raises(ValidationError, match="u4 must run along K; transpose B"):
        instance(operation=define(F16, U4, "rrr"))
    for types, kinds in ((U4, F16), {"mma"}), ((F16, U4), {"mma", "wgmma"}):  # wgmma decodes only B
        assert {one.instruction for one in default_instances(find_target("sm_90a"), define(*types))} == kinds
