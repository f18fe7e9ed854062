"""An `out_dtype` that is a format. Sums are exact here, so a result has the very bits that the manual's rules give."""

from dataclasses import replace

import numpy as np
import pytest
from pydantic import ValidationError

import gemmery
from gemmery import GemmeryError
from gemmery._devices import open_device
from gemmery._measuring.verification import verify
from gemmery.codegen.expansion import default_instances
from gemmery.codegen.render import render
from gemmery.codegen.spec.definition import define, parse_dtypes
from gemmery.codegen.spec.targets import find_target
from support.kernels import Edited, instance
from support.low_bit import Arrays, assert_same_bits, quantised
from support.rigs import allow_only_the_quick_way, on_cdna_and_gpu

SIM, GATED = "sim:gfx942", "acc0 * acc1"


def grid(seed, *shape):
    return (np.random.default_rng(seed).integers(-8, 9, shape) / 4).astype(np.float16)


def product(a, b):
    return a.astype(np.float32) @ b.astype(np.float32).mT


@on_cdna_and_gpu
@pytest.mark.parametrize("format", ["e4m3/128", "mxfp4", pytest.param("mxfp8", marks=pytest.mark.sweep)])
def test_values_and_scales_come_from_one_launch(rig, format):
    x, gate, up = grid(0, 2, 19, 40), grid(1, 202, 40), grid(2, 202, 40)
    x[1, 3] = 0
    weights = rig.put(gate).mT, rig.put(up).mT
    options = {"epilogue": GATED, "out_dtype": format, "schedule": "tiles", "device": rig.device}
    h = gemmery.gemm(rig.put(x), weights, **options)
    assert (h.shape, h.format) == ((2, 19, 202), format)
    expected = quantised(product(x, gate) * product(x, up), format)
    assert_same_bits(Arrays.of(h, rig.get), expected)
    steps = gemmery.plan(rig.put(x), weights, **options).instance.launch.steps
    assert [step.kernel for step in steps if step.kernel != "copy"] == ["gemm"]  # that only aligns the inputs

    blanks = (rig.blank(each.shape, each.dtype, (9000, each.shape[-1] + 3, 1)) for each in expected[1:3])
    out = gemmery.Quantized(format, *blanks)
    assert gemmery.gemm(rig.put(x), weights, out=out, **options) is out
    assert_same_bits(Arrays.of(out, rig.get), expected)


def test_a_like_call_takes_the_quick_way(monkeypatch):
    def check(seed, out=None):
        x, gate, up = grid(seed, 19, 40), grid(1, 202, 40), grid(2, 202, 40)
        h = gemmery.gemm(x, (gate.T, up.T), epilogue=GATED, out_dtype="mxfp4", out=out, schedule="tiles", device=SIM)
        assert h.shape == (19, 202) and (out is None or h is out)
        assert_same_bits(Arrays.of(h), quantised(product(x, gate) * product(x, up), "mxfp4"))
        return h

    kept = check(4, check(3))
    allow_only_the_quick_way(monkeypatch)
    assert check(5) is not kept
    check(6, kept)


def test_rows_of_no_group_are_zero_and_other_results_keep_their_types():
    x, w = grid(0, 23, 32), grid(1, 2, 70, 32)
    h, plain = gemmery.grouped_gemm(
        x, w.mT, offsets=np.int32([5, 17]), epilogue="acc, acc", out_dtype=("mxfp4", "f32"), device=SIM
    )
    expected = np.vstack([product(x[:5], w[0]), product(x[5:17], w[1]), np.zeros((6, 70), np.float32)])
    np.testing.assert_array_equal(plain, expected)
    assert_same_bits(Arrays.of(h), quantised(plain, "mxfp4"))


@pytest.mark.sweep
def test_lists_vectors_and_no_rows():
    x, w = grid(0, 7, 32), grid(1, 40, 32)
    for h, rows in zip(
        gemmery.grouped_gemm([x, x[:0], x[:2]], [w.T] * 3, out_dtype="mxfp8", device=SIM), (7, 0, 2), strict=True
    ):
        assert h.shape == (rows, 40) and h.scales.shape == (rows, 2)
        np.testing.assert_array_equal(h.dequantize(device=SIM), quantised(product(x, w), "mxfp8").values()[:rows])
    h = gemmery.gemm(x[0], w.T, out_dtype="mxfp8", device=SIM)
    np.testing.assert_array_equal(h.dequantize(device=SIM), quantised(product(x, w), "mxfp8").values()[0])


def swept(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


@pytest.mark.parametrize(
    ("target", "out", "epilogue", "choices"),
    [
        ("gfx1100", "e4m3/128", None, {"tile": (32, 128, 32), "waves": (2, 4), "schedule": "stream_k"}),
        swept("gfx942", "e4m3/128", "rmsnorm(acc)", {"tile": (32, 128, 32), "aligned": "none"}),
        swept("gfx1100", "mxfp4", "layernorm(acc)", {"tile": (32, 64, 32)}),
        swept("gfx942", ("e5m2/128", "f32"), "acc, row_sum(acc)", {"tile": (32, 128, 32), "waves": (2, 2)}),
        swept("gfx942", ("mxfp4", "i8/128"), "acc, relu(acc)", {"tile": (64, 256, 32), "waves": (4, 1)}),
        swept("gfx90a", "i4/32", "acc0 * acc1", {"tile": (16, 64, 32), "waves": (1, 4), "aligned": "inputs"}),
        swept("gfx950", "mxfp8", None, {"tile": (32, 96, 32), "schedule": "split_k_atomic"}),
        swept("gfx942", "mxfp4", None, {"tile": (64, 64, 32), "pipeline": "wavelet"}),
    ],
)
def test_stores_schedules_and_norms_quantise(target, out, epilogue, choices):
    operation = define(*parse_dtypes("f16"), epilogue=epilogue, out_dtype=out)
    one = instance(target, operation=operation, instruction="wmma" if target == "gfx1100" else "mfma", **choices)
    assert verify(open_device(f"sim:{target}"), one.record, Edited(render(one))) is None


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        swept(("largest_among<BLOCK / N>", "largest_among<BLOCK / N / 2>"), "out"),
        (("i < count<N>(col) ? size_of(run[i]) : 0", "size_of(run[i])"), "scale"),
        swept(("divisor.into(x)", "divisor.into(x) * 0.97f"), r"out["),
    ],
)
def test_verify_finds_a_wrong_scale_or_code(fault, words):
    operation = define(*parse_dtypes("f16"), epilogue="acc + 100 * (acc == 0)", out_dtype="e4m3/128")
    one = instance(operation=operation, tile=(16, 128, 32), store="shuffle", aligned="none")
    assert fault[0] in (source := render(one))
    faulty = replace(one.record, name=f"{one.name} with {fault[1]}")  # a device loads each name once
    assert words in verify(open_device(SIM), faulty, Edited(source.replace(*fault)))


@pytest.mark.parametrize("target", ["gfx90a", "gfx950", "gfx1030", "gfx1201", "sm_80"])
def test_every_target_has_a_family_on_its_usual_instruction(target):
    def family(out):
        return default_instances(find_target(target), define(*parse_dtypes("bf16"), epilogue=GATED, out_dtype=out))

    assert {(one.instruction, one.aligned) for one in family("e4m3/128")} == {
        (one.instruction, one.aligned) for one in family(None)
    }


def test_what_a_result_cannot_be_is_refused():
    x, w = grid(0, 4, 32), grid(1, 6, 32)
    out = quantised(np.ones((6, 4)), "mxfp8").matrix()
    for b, options, words in [
        (w.T, {"out_dtype": "e4m3/row"}, "quantize the result afterwards"),
        (w.T, {"out_dtype": "nvfp4"}, "quantize the result afterwards"),
        (w.T, {"out_dtype": "mxfp8", "epilogue": "row_sum(acc)"}, "a reduction cannot be"),
        (w[:5].T, {"out_dtype": "mxfp4"}, "make N even"),
        (w[0], {"out_dtype": "mxfp8"}, "b is a vector"),
        (w.T, {"out": out}, r"out has shape \(6, 4\) and the result \(4, 6\)"),
        (w.T, {"out": out.mT}, "run along M"),
        (w.T, {"out": np.ones((4, 6), np.float32), "out_dtype": "mxfp8"}, "out is f32 and out_dtype mxfp8"),
    ]:
        with pytest.raises(GemmeryError, match=words):
            gemmery.gemm(x, b, device=SIM, **options)
    with pytest.raises(ValidationError, match="128 columns of the result share a scale"):
        instance(operation=define(*parse_dtypes("f16"), out_dtype="e4m3/128"), tile=(64, 64, 32), store="shuffle")
