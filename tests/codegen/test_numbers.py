"""The device code in templates/numbers/, and emitted formulas, compiled for the CPU and compared with numpy."""

import ctypes
import math
import subprocess
import sys
from collections.abc import Callable, Collection
from fractions import Fraction
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import ml_dtypes
import numpy as np
import pytest
from numpy.typing import NDArray

from gemmery.codegen.formula import Input, bind, convert, emit, evaluate
from gemmery.codegen.formula.functions import FUNCTIONS
from gemmery.codegen.spec.dtypes import OFFERED, DType
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.targets import TARGETS
from gemmery.codegen.toolchains import find_toolchain

Array = NDArray[Any]
Run = Callable[..., Array]

PRELUDE = """
using u8 = unsigned char; using u16 = unsigned short; using u32 = unsigned; using u64 = unsigned long long;
using i8 = signed char; using i32 = int; using i64 = long long; using f32 = float;
#define DEVICE inline __attribute__((always_inline))
template <class To, class From> DEVICE To bit_cast(From x) { return __builtin_bit_cast(To, x); }
template <class T> DEVICE T lesser(T x, T y) { return x < y ? x : y; }
template <class T> DEVICE T greater(T x, T y) { return x > y ? x : y; }
// Like the hardware's, these take a denormal for zero.
DEVICE f32 flush(f32 x) { return __builtin_fabsf(x) < 0x1p-126f ? x * 0.0f : x; }
DEVICE f32 __builtin_amdgcn_exp2f(f32 x) { return flush(__builtin_exp2f(x)); }
DEVICE f32 __builtin_amdgcn_logf(f32 x) { return __builtin_log2f(flush(x)); }
DEVICE f32 __builtin_amdgcn_rcpf(f32 x) { return flush(1 / flush(x)); }
DEVICE f32 __builtin_amdgcn_sqrtf(f32 x) { return __builtin_sqrtf(flush(x)); }
DEVICE f32 __builtin_amdgcn_rsqf(f32 x) { return 1 / __builtin_sqrtf(flush(x)); }
"""
# What NVIDIA's i8 conversions call, as its documents define them.
CUDA_BUILTINS = """
DEVICE f32 rintf(f32 x) { return __builtin_rintf(x); }
DEVICE f32 fminf(f32 x, f32 y) { return __builtin_fminf(x, y); }
DEVICE f32 fmaxf(f32 x, f32 y) { return __builtin_fmaxf(x, y); }
DEVICE i32 __float2int_rn(f32 x) { return i32(rintf(x)); }
DEVICE u32 __byte_perm(u32 low, u32 high, u32 selector) {
  u32 word = 0;
  for (int i = 0; i < 4; ++i) word |= u32(u8((u64(high) << 32 | low) >> 8 * (selector >> 4 * i & 7))) << 8 * i;
  return word;
}
"""
ZIG = [sys.executable, "-m", "ziglang"]
COMPILER = [*ZIG, "cc", "-x", "c++", "-std=c++17", "-fno-exceptions", "-fno-rtti"]
TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(str(files("gemmery.templates"))),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
SMALL_FLOATS = [dtype for dtype in OFFERED if dtype.size < 4 and not dtype.is_integer]

erf, erfc = np.vectorize(math.erf), np.vectorize(math.erfc)
UNARY: dict[str, Callable[[Array], Array]] = {
    "abs": np.abs,
    "exp": np.exp,
    "log": np.log,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "tanh": np.tanh,
    "erf": erf,
    "round": np.rint,
    "trunc": np.trunc,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "fastgelu": lambda x: x / (1 + np.exp(-1.702 * x)),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "gelu": lambda x: x / 2 * erfc(-x / math.sqrt(2)),
    "gelu_slope": lambda x: erfc(-x / math.sqrt(2)) / 2 + x * np.exp(-(x**2) / 2) / math.sqrt(2 * math.pi),
}
COARSE = ("gelu", "gelu_slope")
# A formula over acc and d, whether the two are integers, and the same in numpy.
FORMULAS: list[tuple[str, bool, Callable[[Array, Array], Array]]] = [
    ("min(acc, d)", False, np.minimum),
    ("max(acc, d)", False, np.maximum),
    ("clamp(acc, d, 3)", False, lambda a, d: np.minimum(np.maximum(a, d), 3)),
    ("leaky_relu(acc) - leaky_relu(d, -2)", False, lambda a, d: np.where(a < 0, a / 100, a) - np.maximum(d, -2 * d)),
    ("where(0 < acc <= d, acc, -inf)", False, lambda a, d: np.where((a > 0) & (a <= d), a, -np.inf)),
    ("where(where(d, acc, 0), nan, 1e-3)", False, lambda a, d: np.where((d != 0) & (a != 0), np.nan, 1e-3)),
    ("y = -acc; -y - (d - -1) / (2 * d)", False, lambda a, d: a - (d + 1) / (2 * d)),
    ("(acc > d) + (d > 0) - ((acc > 0) == (d > 0))", False, lambda a, d: 1 * (a > d) + (d > 0) - ((a > 0) == (d > 0))),
    ("acc * d + 5000000000", True, lambda a, d: a * d + 5_000_000_000),
    ("abs(acc) - -d", True, lambda a, d: np.abs(a) + d),
    ("clamp(round(acc) + trunc(d), -2147483648, 9)", True, lambda a, d: np.clip(a + d, -(2**31), 9)),
    ("max(relu(acc), d > 0)", True, lambda a, d: np.maximum(a, d > 0)),
    ("acc / 2 * (d != 0)", True, lambda a, d: a / 2 * (d != 0)),
]


def render(target: str, dtypes: Collection[DType], functions: Collection[str], coarse: bool = False) -> str:
    template = TEMPLATES.get_template("numbers/all.j2")
    return template.render(target=TARGETS[target], dtypes=set(dtypes), functions=set(functions), coarse=coarse)


def loop(name: str, out: str, source: str, body: str) -> str:
    """An entry point that runs `body` on each pair of `acc` and `d0`."""
    return f"""extern "C" void {name}({out}* out, const {source}* x, const {source}* y, int count) {{
      for (int i = 0; i < count; ++i) {{ const {source} acc = x[i], d0 = y[i]; {body} }} }}"""


@pytest.fixture(scope="module")
def run(tmp_path_factory: pytest.TempPathFactory) -> Run:
    loops = [loop(f"call_{name}", "f32", "f32", f"out[i] = math::{name}(acc);") for name in UNARY]
    loops += [loop(f"pair_{t}", "u32", "f32", f"out[i] = narrow_pair<{t}>(acc, d0);") for t in ("f16", "bf16")]
    loops.append(f"namespace nvidia {{\n{render('sm_80', [DType.I8], [])}}}")
    loops.append(f"namespace coarse {{\n{render('gfx950', [], COARSE, coarse=True)}}}")
    loops += [loop(f"coarse_{name}", "f32", "f32", f"out[i] = coarse::math::{name}(acc);") for name in COARSE]
    for platform, scope in (("amd", ""), ("nvidia", "nvidia::")):
        loops.append(loop(f"widen_byte_{platform}", "f32", "u32", f"out[i] = {scope}widen_byte(acc, d0);"))
    for t in OFFERED:
        loops.append(loop(f"widen_{t}", "double", t, "out[i] = widen(acc);"))
        loops += [loop(f"{s}_to_{t}", t, s, f"out[i] = narrow<{t}>(acc);") for s in ("f32", "i32", "i64")]
    for number, (text, integer, _) in enumerate(FORMULAS):
        formula = bind(text, {"acc": integer}, {"d": Input(integer, "")})
        code = emit(formula)
        body = f"{' '.join(code.statements)} out[i] = {code.results[0]};"
        out = "i64" if formula.integer_results[0] else "f32"
        loops.append(loop(f"formula_{number}", out, "i32" if integer else "f32", body))
    folder = tmp_path_factory.mktemp("numbers")
    parts = [PRELUDE, CUDA_BUILTINS, render("gfx950", list(OFFERED), FUNCTIONS), *loops]
    (folder / "numbers.cpp").write_text("\n".join(parts))
    # Linked apart, as the simulator's kernels are: `zig cc -shared` would first build a C library.
    subprocess.run([*COMPILER, "-O2", "-fPIC", "-c", "numbers.cpp", "-o", "numbers.o"], cwd=folder, check=True)
    subprocess.run([*ZIG, "ld.lld", "-shared", "numbers.o", "-o", "numbers.so"], cwd=folder, check=True)
    library = ctypes.CDLL(str(folder / "numbers.so"))

    def call(name: str, dtype: Any, x: Array, y: Array | None = None) -> Array:
        out = np.empty(x.size, dtype)
        library[name](*(ctypes.c_void_p(array.ctypes.data) for array in (out, x, x if y is None else y)), x.size)
        return out

    return call


def every_value(dtype: DType) -> Array:
    return np.arange(256**dtype.size).astype(f"u{dtype.size}").view(dtype.numpy)


def assert_same(got: Array, expected: Array) -> None:
    """Equal down to the sign of zero, with any NaN as good as another."""
    with np.errstate(invalid="ignore"):
        got, expected = got.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(got, expected)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


@pytest.fixture(scope="module")
def floats() -> Array:
    """Every tie of every small type, the f32 on either side of it, and random bits."""
    ties = np.arange(2**20, dtype=np.uint32) << 12
    ties = ties[(ties % 2**15 == 0) | (np.isin(ties >> 23 & 0xFF, range(101, 144)))]
    noise = np.random.default_rng(0).integers(0, 2**32, 50_000, dtype=np.uint32)
    return np.concatenate([ties - 1, ties, ties + 1, noise]).view(np.float32)


@pytest.mark.parametrize("dtype", [*SMALL_FLOATS, DType.I8])
def test_widen_decodes_every_bit_pattern(run: Run, dtype: DType) -> None:
    assert_same(run(f"widen_{dtype}", np.float64, every_value(dtype)), every_value(dtype))


@pytest.mark.parametrize("platform", ["amd", "nvidia"])
def test_widen_byte_reads_each_signed_byte(run: Run, platform: str) -> None:
    rng = np.random.default_rng(0)
    words = np.stack([rng.permutation(every_value(DType.I8)) for _ in range(4)], axis=1)
    for index in range(4):
        got = run(f"widen_byte_{platform}", np.float32, words.view(np.uint32), np.full(256, index, np.uint32))
        assert_same(got, words[:, index])


@pytest.mark.parametrize("dtype", OFFERED)
def test_floats_round_to_nearest_even_and_saturate(run: Run, floats: Array, dtype: DType) -> None:
    with np.errstate(all="ignore"):
        expected = floats
        if dtype.is_integer:
            limits = np.iinfo(dtype.numpy)
            expected = np.clip(np.rint(np.where(np.isnan(floats), 0, floats).astype(float)), limits.min, limits.max)
        elif dtype.is_fp8:
            largest = float(ml_dtypes.finfo(dtype.numpy).max)
            expected = np.clip(floats, -largest, largest)
        expected = expected.astype(dtype.numpy)
    assert_same(run(f"f32_to_{dtype}", dtype.numpy, floats), expected)
    assert_same(convert(floats, dtype), expected)


@pytest.mark.parametrize("dtype", OFFERED)
@pytest.mark.parametrize("bits", [32, 64])
def test_integers_round_once(run: Run, dtype: DType, bits: int) -> None:
    near_ties = [
        (top << shift) + step for top in (256, 257, 259, 511) for shift in range(bits - 9) for step in (-1, 0, 1)
    ]
    values = [*range(-300, 300), *near_ties, *(-value for value in near_ties), 2 ** (bits - 1) - 1, -(2 ** (bits - 1))]
    integers = np.array(values, f"int{bits}")
    got = run(f"i{bits}_to_{dtype}", dtype.numpy, integers)
    assert_same(got, convert(integers, dtype))
    if dtype is DType.BF16:
        steps = [2 ** max(abs(value).bit_length() - 8, 0) for value in values]
        nearest = [round(Fraction(value, step)) * step for value, step in zip(values, steps, strict=True)]
        assert_same(got, np.array(nearest, np.float64))
    if dtype.is_integer:
        assert_same(got, np.clip(integers, np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max))


@pytest.mark.parametrize("dtype", [DType.F16, DType.BF16])
def test_a_pair_holds_low_then_high(run: Run, floats: Array, dtype: DType) -> None:
    low, high = floats[::7].copy(), floats[::-7].copy()
    with np.errstate(all="ignore"):
        expected = np.stack([low, high], axis=1).astype(dtype.numpy).ravel()
    assert_same(run(f"pair_{dtype}", np.uint32, low, high).view(dtype.numpy), expected)


@pytest.mark.parametrize("name", UNARY)
def test_functions_match_f64(run: Run, name: str) -> None:
    special = [0, 0.5, 2.5, 1e4, 3e38, np.inf, np.nan, 1e-40]
    sizes = np.concatenate([np.linspace(0, 12, 20_000), np.geomspace(1e-30, 200, 20_000), special])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    with np.errstate(all="ignore"):
        exact = UNARY[name](x.astype(np.float64))
        expected = exact.astype(np.float32)
    if name == "sqrt":
        expected[x == np.float32(-1e-40)] = 0  # the instruction takes a denormal for zero
    # The activations lose a little relative accuracy in their negative tails, where they are nearly 0.
    slack = 1e-8 if "gelu" in name or name in ("sigmoid", "silu") else 1e-19 if name == "sqrt" else 2e-38
    slack = 1e-7 if name == "gelu_slope" else slack  # at -0.75 it is the difference of two equal terms
    np.testing.assert_allclose(run(f"call_{name}", np.float32, x), expected, rtol=1e-6, atol=slack)
    (reference,) = evaluate(bind(f"{name}(acc)", {"acc": False}, {}), {"acc": x})
    np.testing.assert_allclose(reference, exact, rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("name", COARSE)
def test_the_forms_for_16_bit_results(run: Run, name: str) -> None:
    sizes = np.concatenate([np.linspace(0, 12, 20_000), np.geomspace(1e-30, 3e38, 2000), [np.inf, np.nan]])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    with np.errstate(all="ignore"):
        exact = UNARY[name](x.astype(np.float64))
    np.testing.assert_allclose(run(f"coarse_{name}", np.float32, x), exact, rtol=1e-5, atol=4e-7)


def test_gelu_keeps_its_negative_tail(run: Run) -> None:
    x = np.linspace(-12, -3, 1000, dtype=np.float32)
    np.testing.assert_allclose(run("call_gelu", np.float32, x), UNARY["gelu"](x.astype(np.float64)), rtol=2e-5)


@pytest.mark.parametrize("number", range(len(FORMULAS)), ids=[text for text, _, _ in FORMULAS])
def test_emitted_code_and_reference_match_numpy(run: Run, number: int) -> None:
    text, integer, expression = FORMULAS[number]
    values = [-(2**31), -7, 0, 1, 3, 2**31 - 1] if integer else [-np.inf, -2.5, 0, 0.75, 4, np.inf, np.nan]
    acc, d = (grid.ravel() for grid in np.meshgrid(values, values))
    with np.errstate(all="ignore"):
        expected = expression(acc, d)
    narrow = np.int32 if integer else np.float32
    out = np.int64 if expected.dtype.kind == "i" else np.float32
    device = run(f"formula_{number}", out, acc.astype(narrow), d.astype(narrow))
    formula = bind(text, {"acc": integer}, {"d": Input(integer, "")})
    for got in (device, *evaluate(formula, {"acc": acc.astype(narrow), "d0": d.astype(narrow)})):
        assert got.dtype.kind == expected.dtype.kind
        if out is np.int64:
            np.testing.assert_array_equal(got, expected)
        else:
            np.testing.assert_allclose(got, expected, rtol=1e-6)


def test_each_type_and_function_brings_what_it_rests_on(tmp_path: Path) -> None:
    parts = [render("gfx942", [dtype], []) for dtype in OFFERED] + [render("gfx942", [], [name]) for name in FUNCTIONS]
    source = PRELUDE + "".join(f"namespace alone{number} {{\n{part}\n}}\n" for number, part in enumerate(parts))
    (tmp_path / "alone.cpp").write_text(source)
    command = [*COMPILER, "-Wall", "-Werror", "-c", "alone.cpp"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_nvidia_selects_in_one_instruction_and_widens_bytes_without_conversion() -> None:
    try:
        toolchain = find_toolchain(TARGETS["sm_80"], "nvrtc")
    except GemmeryError as error:
        pytest.skip(str(error))
    prelude = PRELUDE.split("// Like")[0].replace("DEVICE inline", "DEVICE __device__ inline")
    prelude = prelude.replace("__builtin_bit_cast(To, x)", "reinterpret_cast<To&>(x)")
    kernel = """extern "C" __global__ void gemm(f32* x, u32 word) {
      for (int i = 0; i < 4; ++i) x[i] = widen_byte(word, i);
      x[4] = math::relu(x[5]) + math::clamp(x[6], x[7], x[8]); }"""
    ptx = toolchain.compile(
        prelude + render("sm_80", [DType.I8], ["relu", "clamp"]) + kernel, TARGETS["sm_80"]
    ).assembly
    counts = {"max.NaN.f32": 2, "min.NaN.f32": 1, "setp.": 0, "prmt.": 4, "xor.": 1, "cvt.rn.f32": 0}
    assert {opcode: ptx.count(opcode) for opcode in counts} == counts


@pytest.mark.parametrize("target", ["gfx942", "sm_90a"])
def test_only_what_is_used_is_emitted(target: str) -> None:
    source = render(target, [DType.F16], ["relu"])
    assert "struct f16" in source and "f32 relu(" in source
    assert not [word for word in ("bf16", "e4m3", "Minifloat", "exp2", "gelu", "narrow<i8>") if word in source]
