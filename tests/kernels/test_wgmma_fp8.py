"""Block-scaled fp8 on wgmma, with one weight or two, and results that wgmma's kernel quantises."""

import ml_dtypes
import numpy as np
import pytest

import gemmery
from gemmery._devices import open_device
from gemmery.codegen.expansion import default_instances
from gemmery.runtime.problem import request_of
from gemmery.runtime.selection import Family
from support.fuzzing import try_out
from support.hopper import HOPPER, choices, cover, faults
from support.low_bit import Arrays, assert_same_bits, quantised
from support.low_bit_products import Kind, LowBit
from support.rigs import on_gpu

BF16, ROWS, SQUARES = Kind("bf16"), Kind("e4m3/128", "f32"), Kind("e4m3/128x128", "f32")
CASES = {
    "blocks": (LowBit(ROWS, SQUARES), "none"),
    "blocks-packed": (LowBit(ROWS, SQUARES), "packed"),
    "rows-list": (LowBit(ROWS, ROWS), "list"),
    "squares-packed": (LowBit(SQUARES, SQUARES), "packed"),
    "pair": (LowBit(ROWS, SQUARES, pair=True), "none"),
    "pair-packed-to-e4m3": (LowBit(ROWS, SQUARES, pair=True, result="e4m3/128"), "packed"),
    "to-e4m3": (LowBit(BF16, BF16, result="e4m3/128"), "none"),
    "packed-to-mxfp4": (LowBit(BF16, BF16, result="mxfp4"), "packed"),
    "pair-list-to-mxfp8": (LowBit(BF16, BF16, pair=True, result="mxfp8"), "list"),
    "decoded-to-i4": (LowBit(BF16, Kind("mxfp4"), result="i4/64:f32"), "none"),
}


def instances(name):
    """Between them, they have each value of each axis, and each way to store with each schedule."""

    def facts(one):
        store, geometry = one.geometry.store, one.geometry
        return choices(one) | {(geometry.transposed, one.store, one.schedule), (store.parks, store.team)}

    case, grouping = CASES[name]
    return cover(default_instances(HOPPER, case.operation(grouping=grouping), range(1, 2**31)), facts)


@pytest.mark.parametrize(
    ("m", "fields"),
    [
        (4096, {"dtype": "bf16", "out_dtype": "e4m3/128"}),
        (1, {"dtype": "bf16", "out_dtype": "mxfp4"}),
        (16, {"dtype": "bf16 x i4/128", "out_dtype": "mxfp8"}),
        (4096, {"dtype": "e4m3/128 x e4m3/128x128", "epilogue": "silu(acc0) * acc1"}),
        (
            32768,
            {"dtype": "e4m3/128 x e4m3/128x128", "epilogue": "silu(acc0) * acc1", "out_dtype": "e4m3/128"}
            | {"groups": 32, "grouping": "dispatch", "top": 8},
        ),
    ],
)
def test_they_run_on_wgmma_with_no_kernel_after_it(m, fields):
    request = request_of(gemmery.Problem(m, 4096, 4096, target="sm_90a", **fields))
    family = Family(one.record for one in default_instances(HOPPER, request.operation, range(m, m + 1)))
    chosen = family.choose(request).instance
    assert (chosen.instruction, chosen.launch.steps[-1].kernel) == ("wgmma", "gemm")


@pytest.mark.wgmma
@pytest.mark.parametrize("name", CASES)
def test_they_compile_well(nvrtc, name):
    assert [fault for one in instances(name) for fault in faults(nvrtc, one)] == []


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_they_are_right_on_random_problems(name):
    device, case = open_device("cuda:0"), CASES[name][0]
    outcomes = [try_out(device, case, one, f"{name}-{at}", 4) for at, one in enumerate(instances(name))]
    assert outcomes
    assert [(instance, found) for instance, ran, found in outcomes if found or not ran] == []


@on_gpu
@pytest.mark.parametrize("m", [8, 2048])
def test_extreme_blocks_are_quantised_by_the_rules(rig, m):
    """A is the first rows of the identity, so the result's rows are B's."""
    b = np.random.default_rng(0).integers(-8, 9, (64, 2048)).astype(np.float32)
    b *= np.float32([0, 2**-110, 2**-45, 2**120, 1, 1, 1, 1] * 8)[:, None]
    a, wide = np.eye(64)[np.arange(m) % 64], ml_dtypes.bfloat16
    bias = np.zeros(2048, np.float32)
    bias[[5, 300]] = np.nan, -np.inf
    options = {"epilogue": "acc + bias", "operands": {"bias": rig.put(bias)}, "out_dtype": "e4m3/128"}
    got = Arrays.of(gemmery.gemm(rig.put(a.astype(wide)), rig.put(b.T.astype(wide, order="C")).mT, **options), rig.get)
    assert np.isnan(got.scales[:, 0]).all() and np.isinf(got.scales[:, 2]).all()
    expected = quantised((a @ b)[:, 384:] + 0.0, "e4m3/128")
    assert_same_bits(got._replace(data=got.data[:, 384:], scales=got.scales[:, 3:]), expected)
