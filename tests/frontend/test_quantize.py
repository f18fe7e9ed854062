"""`quantize`, `dequantize` and `prepare`, bit for bit against numpy and ml_dtypes."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import gemmery
from gemmery import GemmeryError, Quantized
from gemmery._quantized import converting, launching
from gemmery.codegen.conversions import compile_conversion, render_conversion
from gemmery.codegen.spec.conversions import Conversion
from gemmery.codegen.spec.dtypes import DType
from gemmery.codegen.spec.formats import FORMATS, parse_format
from gemmery.codegen.spec.targets import TARGETS
from gemmery.codegen.toolchains import find_toolchain
from support.low_bit import ELEMENTS, Arrays, assert_same_bits, drawn, quantised
from support.reference import normal
from support.rigs import on_cdna_and_gpu

BF16, F32, SIM = ml_dtypes.bfloat16, np.float32, "sim:gfx942"
USUAL = ("i4/128", "i8/row", "e4m3/128x128", "mxfp4", "nvfp4")
EVERY = [name if name in USUAL else pytest.param(name, marks=pytest.mark.sweep) for name in FORMATS]


def halfway_values(format):
    """Each element, the tie beyond it and that tie's neighbours, in rows that start with the largest element."""
    element = ELEMENTS[format.partition("/")[0]]
    codes = np.arange(16 if ml_dtypes.int4 is element or "fp4" in format else 256, dtype=np.uint8)
    exact = np.unique(np.abs(codes.view(element).astype(F32)))
    exact = exact[np.isfinite(exact)][: -1 if format[0] == "i" else None]
    ties = (exact[1:] + exact[:-1]) / 2
    values = np.concatenate([exact, ties, np.nextafter(ties, F32(0)), np.nextafter(ties, F32(np.inf))])
    values = np.resize(np.concatenate([values, -values]), (-(-2 * len(values) // 15), 15))
    return np.hstack([np.full((len(values), 1), exact[-1], F32), values])


@on_cdna_and_gpu
@pytest.mark.parametrize("format", EVERY)
def test_quantising_gives_the_manuals_bits(rig, format):
    ragged = normal(0, 2, 130, 266, dtype=F32) * 2 ** normal(1, 2, 130, 1, dtype=F32)
    ragged[0, 3], ragged[1, :, 128:256] = 0, -0.0
    ties = halfway_values(format)
    for values, strides in [
        (ragged, None),
        (ragged[:, :9, :50].reshape(2, 3, 3, 50), (1000, 3, 1, 20)),
        (ties, None),
        (ties * F32(0.37), None),
        (ties * F32(2.0**-112), None),
        (ties / ties.max() * np.finfo(F32).max, None),
    ]:
        got = gemmery.quantize(rig.put(values, strides), format, device=rig.device)
        assert (got.shape, got.format) == (values.shape, format)
        assert_same_bits(Arrays.of(got, rig.get), quantised(values, format))


@on_cdna_and_gpu
@pytest.mark.parametrize("format", EVERY)
def test_every_code_is_decoded_with_every_kind_of_scale(rig, format):
    arrays = drawn(format, (256, 272), zeros=format in ("i8/row", "i4/64"))
    codes = (np.arange(arrays.data.shape[1]) + np.arange(256)[:, None] * 7).astype(np.uint8)
    scales = (
        np.arange(arrays.scales.size)
        .astype(np.uint8)
        .view(arrays.scales.dtype if format.endswith(("fp4", "fp8")) else np.uint8)
    )
    scales = scales.reshape(arrays.scales.shape) if "/" not in format else normal(0, *arrays.scales.shape, dtype=F32)
    arrays = arrays._replace(data=codes.view(arrays.data.dtype), scales=scales)
    with np.errstate(over="ignore"):
        expected = arrays.values().astype(F32)
    got = rig.get(arrays.matrix(rig.put).dequantize(device=rig.device))
    np.testing.assert_array_equal(got, expected)
    assert np.array_equal(np.signbit(got[expected == 0]), np.signbit(expected[expected == 0]))


def test_integers_take_the_scales_of_their_values_type_unless_told(rig):
    values = normal(0, 5, 200, dtype=BF16)
    got = gemmery.quantize(rig.put(values, skew=1), "i4/128", device=rig.device)
    assert_same_bits(Arrays.of(got, rig.get), quantised(values, "i4/128", BF16))
    back = rig.get(got.mT.dequantize("bf16", device=rig.device))
    assert back.tobytes() == Arrays.of(got, rig.get).values().astype(BF16).T.tobytes()


@pytest.mark.parametrize("format", ["i4/32+zeros", pytest.param("i8/tensor+zeros", marks=pytest.mark.sweep)])
def test_zero_points_spread_the_codes_over_the_values(format):
    values = np.stack([normal(0, 6, 64, dtype=F32) + shift for shift in (0, 2, 9, -9)])
    got = Arrays.of(gemmery.quantize(values, format, device=SIM))
    blocks = values.reshape(*got.scales.shape, -1)
    spans = np.maximum(blocks.max(-1), 0) - np.minimum(blocks.min(-1), 0)
    np.testing.assert_array_equal(got.scales, spans / F32(15 if format[1] == "4" else 255))
    assert (np.abs(got.values() - values).reshape(blocks.shape) <= got.scales[..., None] * 0.50001).all()


def test_a_like_call_takes_the_quick_way_and_no_other_does(rig, monkeypatch):
    def check(seed, format, order="C"):
        values = np.asarray(normal(seed, 6, 32, dtype=F32), order=order)
        got = gemmery.quantize(rig.put(values, skew=seed), format, device=rig.device)
        assert_same_bits(Arrays.of(got, rig.get), quantised(values, format))

    for format, order in [("nvfp4", "C"), ("mxfp4", "C"), ("nvfp4", "F")]:
        check(0, format, order)
    monkeypatch.setattr(converting, "_run", None)
    check(1, "nvfp4")
    check(2, "mxfp4")


def test_a_denormal_scale_clips_nothing():
    values = (normal(0, 8, 64, dtype=F32) * 2.0 ** -np.arange(12, 20)[:, None]).astype(np.float16)
    got = Arrays.of(gemmery.quantize(values, "i8/row", device=SIM))
    assert (np.abs(got.values() - values) <= got.scales.astype(float) / 2).all()


@pytest.mark.parametrize("format", ["i4/128", "e4m3/128x128", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_nan_and_infinity_never_become_numbers(format, bad):
    values = normal(0, 129, 256, dtype=F32)
    values[128, 130] = bad
    back = gemmery.quantize(values, format, device=SIM).dequantize(device=SIM)
    assert not np.isfinite(back[128, 130])
    assert format == "nvfp4" or (np.isfinite(back[:128]).all() and np.isfinite(back[128, :128]).all())


@pytest.mark.parametrize("shape", [(0, 32), (3, 0), (0, 2, 32), (2, 0, 32), (34,)])
@pytest.mark.parametrize("format", ["i8/row", "nvfp4"])
def test_empty_matrices_and_vectors(format, shape):
    q = gemmery.quantize(np.full(shape, 3, F32), format, device=SIM)
    assert Quantized(q.format, q.data, q.scales, q.zeros, q.tensor_scale).shape == shape
    np.testing.assert_allclose(q.dequantize(device=SIM), np.full(shape, 3), rtol=1e-6, strict=False)


def test_torch_tensors_give_torch_tensors():
    torch = pytest.importorskip("torch")
    values = normal(0, 4, 64, dtype=F32)
    q = gemmery.quantize(torch.nn.Parameter(torch.from_numpy(values)), "mxfp4", device=SIM).to("cpu")
    assert (q.data.dtype, q.scales.dtype) == (torch.uint8, torch.uint8)
    typed = Quantized("mxfp4", q.data.view(torch.float4_e2m1fn_x2), q.scales.view(torch.float8_e8m0fnu))
    np.testing.assert_array_equal(typed.dequantize(device=SIM), quantised(values, "mxfp4").values())


@pytest.mark.parametrize(
    ("values", "format", "words"),
    [
        (np.ones((2, 33), F32), "mxfp4", "K is 33.*even"),
        (np.ones((2, 32), np.int8), "mxfp4", "give f32, f16 or bf16"),
        (np.ones((2, 32)), "mxfp4", "convert it to float32"),
        (np.ones((), F32), "mxfp8", r"shape \[..., N, K\]"),
        (np.ones((2, 32), F32), "e4m3", "use e4m3/128 or"),
        (np.ones((2, 32), F32), "mxfp4+zeros", r"not \+zeros"),
        (np.ones((2, 32), F32), "mxfp4:f16", "has scales of e8m0"),
        (np.ones((16, 32), F32), "mxfp4+lanes1", "then call prepare"),
    ],
)
def test_what_cannot_be_quantised_is_refused(values, format, words):
    with pytest.raises(GemmeryError, match=words):
        gemmery.quantize(values, format, device=SIM)


def test_prepared_data_lies_in_tiles_and_keeps_its_values():
    arrays = drawn("i4/128", (2, 48, 160))
    q = arrays.matrix().mT.prepare(device=SIM).mT
    assert (q.format, q.shape) == ("i4/128+lanes1", (2, 48, 160)) and q.scales is arrays.scales
    np.testing.assert_array_equal(q.data, arrays.data.reshape(2, 3, 16, 5, 16).swapaxes(2, 3))
    assert q.prepare(device=SIM) is q
    for same in (q, Quantized(q.format, q.data, q.scales), pickle.loads(pickle.dumps(q))):
        np.testing.assert_array_equal(same[1, 16:].dequantize(device=SIM), arrays.values()[1, 16:])
    ragged = drawn("i4/128", (40, 160)).matrix()
    assert ragged.prepare(device=SIM) is ragged


def test_prepared_data_is_read_right_or_refused():
    q = drawn("i4/128", (32, 256)).matrix().prepare(device=SIM)
    for wrong, words in [
        (lambda: Quantized("i4/128", q.data, q.scales), "scales is"),
        (lambda: Quantized("i4/128+lanes0", q.data, q.scales), "prepare the original again"),
        (lambda: pickle.loads(pickle.dumps(q.mT).replace(b"lanes1", b"lanes0")), "prepare the original again"),
        (lambda: Quantized(q.format, q.data.reshape(32, 128), q.scales), r"\[..., N/16, K/32, 16, 16\]"),
        (lambda: Quantized(q.format, q.data.swapaxes(-1, -2), q.scales).dequantize(device=SIM), "contiguous"),
        (lambda: q[::2], "bands of 16 rows"),
    ]:
        with pytest.raises(GemmeryError, match=words):
            wrong()


@pytest.mark.parametrize(
    ("format", "rows"), [("e4m3/128x128", 16), pytest.param("e5m2/tensor", 3, marks=pytest.mark.sweep)]
)
def test_ocp_fp8_is_prepared_as_fnuz_for_gfx942(format, rows):
    arrays = drawn(format, (rows, 256), scale_dtype=np.float16)
    data = np.resize(np.arange(256, dtype=np.uint8), (rows, 256)).view(arrays.data.dtype)
    arrays = arrays._replace(data=data, scales=np.full_like(arrays.scales, 60000))
    q, values = arrays.matrix().prepare(device=SIM), arrays.values()
    assert q.format.startswith(format.replace("/", "fnuz/"))
    np.testing.assert_array_equal(q.dequantize(device=SIM), np.where(np.isinf(values), np.nan, values))


def conversions():
    for name in (*USUAL, "e4m3/128", "e5m2fnuz/tensor", "i4/32+zeros"):
        format = parse_format(name).beside(DType.BF16)
        yield from (Conversion(kind, format, DType.BF16) for kind in ("quantize", "dequantize"))
    yield Conversion("repack", parse_format("e4m3/128:f32"), new_format=parse_format("e4m3fnuz/128:f32+lanes1"))


@pytest.mark.sweep
@pytest.mark.parametrize("target", ["gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1201", "sm_80", "sm_90a"])
def test_the_kernels_compile_without_spills(target):
    nvidia = TARGETS[target].platform == "nvidia" and pytest.importorskip("cuda.bindings")
    toolchain = find_toolchain(TARGETS[target], "nvrtc" if nvidia else None)
    for conversion in conversions():
        kernels = toolchain.compile(render_conversion(conversion, TARGETS[target]), TARGETS[target]).kernels
        assert conversion.kind in kernels and not any(one.spills or one.scratch_bytes for one in kernels.values())
        assert nvidia or {one.argument_offsets for one in kernels.values()} == {launching._OFFSETS}


@pytest.mark.sweep
def test_a_kernel_is_compiled_once_and_then_read_from_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("GEMMERY_CACHE", str(tmp_path))
    monkeypatch.setenv("GEMMERY_COMPILE", "0")
    image = launching._Image(next(conversions()), TARGETS["gfx942"])
    with pytest.raises(GemmeryError, match="GEMMERY_COMPILE=0"):
        image.binary()
    monkeypatch.delenv("GEMMERY_COMPILE")
    built = image.binary()
    (note,) = tmp_path.rglob("*.json")
    note.write_text(note.read_text().replace("AAAA", "AAAB", 1))
    assert image.binary() == built == compile_conversion(*image)
    monkeypatch.setenv("GEMMERY_COMPILE", "0")
    assert image.binary() == built


def test_fp8_is_not_taken_for_a_misspelt_i8():
    with pytest.raises(gemmery.GemmeryError, match="use e4m3/128 or"):
        gemmery.quantize(np.zeros((2, 128), np.float16), "fp8/128")
