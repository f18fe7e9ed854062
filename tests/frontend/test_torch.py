"""`gemmery.torch.gemm`: the operator, its gradients, and PyTorch's tools around it."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gemmery
from gemmery import GemmeryError
from gemmery._devices import gpu_names
from support.rigs import allow_only_the_quick_way

torch = pytest.importorskip("torch")
F = torch.nn.functional

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from gemmery.torch import gemm  # noqa: E402
from gemmery.torch._call import Call  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:no GPU was found")
GPU = pytest.param("cuda", marks=pytest.mark.gpu)
quick = pytest.mark.parametrize("on", ["cpu", GPU])
wide = pytest.mark.parametrize("on", [pytest.param("cpu", marks=pytest.mark.sweep), GPU])
M, N, K = 32, 64, 64
BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def _seeded(monkeypatch):
    torch.manual_seed(0)
    if gpu_names():  # host tensors then run on it, and the bundled clang may not know it
        monkeypatch.delenv("GEMMERY_COMPILER", raising=False)


def leaves(on, *shapes, dtype=BF16):
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(shape, generator=generator) / 3).to(on, dtype).requires_grad_() for shape in shapes]


def error(result, exact):
    return float((result.detach().double() - exact.detach()).norm() / exact.detach().norm())


def check(ours, theirs, inputs):
    """Values and gradients against f64. A rounding to bf16 costs at most 2^-8, and a gradient has up to three."""
    exact = [tensor.detach().double().requires_grad_(tensor.requires_grad) for tensor in inputs]
    results, expected = (each if isinstance(each, tuple) else (each,) for each in (ours(*inputs), theirs(*exact)))
    upstream = [torch.rand_like(result) for result in results]
    gradients = torch.autograd.grad(results, [each for each in inputs if each.requires_grad], upstream)
    wanted = torch.autograd.grad(
        expected, [each for each in exact if each.requires_grad], [*map(torch.Tensor.double, upstream)]
    )
    for found, truth in zip((*results, *gradients), (*expected, *wanted), strict=True):
        assert found.shape == truth.shape
        assert error(found, truth) < 2**-7


class Launches(TorchDispatchMode):
    """The K of each of gemmery's GEMMs, and the names of all other operators."""

    def __init__(self):
        super().__init__()
        self.depths, self.others = [], set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.gemmery.gemm.default:
            self.depths.append(args[0][0].shape[-1])
        else:
            self.others.add(function.overloadpacket.__name__)
        return function(*args, **(kwargs or {}))


def linear_gelu(x, w, bias):
    return gemm(x, w.T, epilogue="gelu(acc + bias)", operands={"bias": bias})


def torch_linear_gelu(x, w, bias):
    return F.gelu(F.linear(x, w, bias))


@quick
def test_a_layer_with_batches_and_a_bias(on):
    check(linear_gelu, torch_linear_gelu, leaves(on, (2, M // 2, K), (N, K), (N,)))


@quick
def test_numbers_and_a_derivative_that_needs_no_product(on):
    check(
        lambda a, w, d: gemm(a, w.T, epilogue="bilinear", operands={"alpha": 0.5, "d": d, "beta": 2}),
        lambda a, w, d: 0.5 * a @ w.T + 2 * d,
        leaves(on, (M, K), (N, K), (M, N)),
    )


CASES = {
    "a pair of weights": (
        lambda x, gate, up: gemm(x, (gate.T, up.T), epilogue="silu(acc0) * acc1"),
        lambda x, gate, up: F.silu(x @ gate.T) * (x @ up.T),
        [(200, 136), (264, 136), (264, 136)],
    ),
    "relu from its result": (
        lambda x, w, bias: gemm(x, w.T, epilogue="bias_relu", operands={"bias": bias}),
        lambda x, w, bias: F.linear(x, w, bias).relu(),
        [(300, 128), (256, 128), (256,)],
    ),
    "batches that broadcast": (gemm, torch.matmul, [(2, 1, 17, 24), (3, 24, 9)]),
    "every kind of operand": (
        lambda a, b, r, s, d: gemm(a, b, epilogue="s * acc * acc + r * d * d", operands={"r": r, "s": s, "d": d}),
        lambda a, b, r, s, d: s * (a @ b) ** 2 + r * d * d,
        [(2, 33, 40), (40, 24), (33, 1), (), (33, 24)],
    ),
    "two results": (
        lambda a, b: gemm(a, b, epilogue="tanh(acc), acc"),
        lambda a, b: ((a @ b).tanh(), a @ b),
        [(M, K), (K, N)],
    ),
    "a reduction that gets no gradient": (
        lambda a, b: gemm(a, b, epilogue="acc, row_max(acc)")[0],
        torch.matmul,
        [(M, K), (K, N)],
    ),
    "a second derivative": (
        lambda a, b: torch.autograd.grad(gemm(a, b, epilogue="acc * acc").sum(), a, create_graph=True)[0],
        lambda a, b: 2 * a @ b @ b.T,
        [(M, K), (K, N)],
    ),
}


@wide
@pytest.mark.parametrize("case", CASES)
def test_further_gradients(on, case):
    ours, theirs, shapes = CASES[case]
    check(ours, theirs, leaves(on, *shapes))


@wide
def test_frozen_integer_weights_pass_a_gradient_to_a(on):
    (x,), w = leaves(on, (M, K)), torch.randint(-8, 8, (N, K), dtype=torch.int8, device=on)
    check(lambda x, w: gemm(x, w.T, epilogue="acc * s", operands={"s": 0.25}), lambda x, w: x @ w.T / 4, [x, w])


@pytest.mark.parametrize(
    ("epilogue", "depths"),
    [("acc + bias", [N, M]), ("bias_relu", [0, N, M]), ("acc * 2 + bias", [0, N, M]), ("gelu(acc + bias)", [K, N, M])],
)
def test_the_backward_gemms_are_gemmerys_and_no_more_than_needed(epilogue, depths):
    x, w, bias = leaves("meta", (M, K), (N, K), (N,))
    total = gemm(x, w.T, epilogue=epilogue, operands={"bias": bias}).sum()
    with Launches() as seen:
        gradients = torch.autograd.grad(total, [x, w, bias])
    assert seen.depths == depths
    assert not seen.others & {"mm", "bmm", "addmm"}
    assert gradients[1].is_contiguous()


def test_only_what_the_gradient_reads_is_saved():
    x, w, d = leaves("meta", (M, K), (N, K), (M, N))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape) or tensor, lambda x: x):
        result = gemm(x, w.detach().T, epilogue="add", operands={"d": d})
    assert saved == [(K, N)]
    result.sum().backward()
    assert (x.grad.shape, d.grad.shape) == (x.shape, d.shape)


def test_a_step_function_has_a_gradient_of_zero():
    a, b = leaves("meta", (M, K), (K, N))
    total = gemm(a, b, epilogue="round(acc)").sum()
    with Launches() as seen:
        total.backward()
    assert (seen.depths, "zeros" in seen.others, a.grad.shape, b.grad.shape) == ([], True, a.shape, b.shape)


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        ({"epilogue": "row_sum(acc)"}, "row_sum is not element-wise"),
        ({"epilogue": "gelu(layernorm(acc))"}, "layernorm is not element-wise"),
        ({"a_op": "relu(a)"}, "it has an a_op"),
        ({"b_op": "b * 2"}, "it has a b_op"),
        ({"scales": (torch.ones(M, 1, device="meta"), torch.ones(1, 1, device="meta"))}, "it has block scales"),
        ({"out_dtype": torch.int8}, "its result is an integer"),
        ({"out_dtype": "e4m3"}, "its result has 8 bits"),
    ],
)
def test_a_formula_with_no_gradient_says_so(keywords, reason):
    a, b = leaves("meta", (M, K), (K, N))
    with torch.no_grad():
        assert gemm(a, b, **keywords).shape[0] == M
    with pytest.raises(GemmeryError, match=f"has no gradient, since {reason}"):
        gemm(a, b, **keywords).float().sum().backward()


@pytest.mark.parametrize(
    ("a", "b", "bias"),
    [((K,), (N, K), (N,)), ((M, K), (K,), (M,)), ((K,), (K,), ()), ((K,), (2, N, K), (2, N)), ((2, M, K), (K,), (M,))],
)
def test_vectors_are_taken_as_matmul_takes_them(a, b, bias):
    def of(multiply):
        return lambda x, w, bias: multiply(x, w.mT if w.dim() > 1 else w, bias)

    ours = of(lambda a, b, bias: gemm(a, b, epilogue="gelu(acc + bias)", operands={"bias": bias}))
    check(ours, of(lambda a, b, bias: F.gelu(a @ b + bias)), leaves("cpu", a, b, bias))
    assert ours(*leaves("meta", a, b, bias)).shape == ours(*leaves("cpu", a, b, bias)).shape


@pytest.mark.parametrize(("a", "b"), [((K,), (K, N)), ((M, K), (K,)), ((K,), (K,))])
@pytest.mark.sweep
def test_reductions_of_vectors_have_the_same_shapes_when_faked(a, b):
    with torch.no_grad():
        real, fake = (gemm(*leaves(on, a, b), epilogue="acc, row_max(acc), col_sum(acc)") for on in ("cpu", "meta"))
    assert [each.shape for each in fake] == [each.shape for each in real]


class Exported(torch.nn.Module):
    def forward(self, x, w, bias):
        operands = {"alpha": 0.5, "beta": 2, "d": linear_gelu(x, w, bias)}
        return gemm(x, w.T, epilogue="bilinear", operands=operands)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_operator_is_counted_and_can_be_exported_and_saved(tmp_path):
    inputs = tuple(each.detach() for each in leaves("cpu", (M, K), (N, K), (N,)))
    with FlopCounterMode(display=False) as counter:
        expected = Exported()(*inputs)
    assert counter.get_total_flops() == 2 * 2 * M * N * K
    torch.export.save(torch.export.export(Exported(), inputs), tmp_path / "saved.pt2")
    assert torch.equal(torch.export.load(tmp_path / "saved.pt2").module()(*inputs), expected)
    assert torch.equal(torch.jit.trace(Exported(), inputs)(*inputs), expected)


def test_a_tangent_is_not_dropped_in_silence():
    a, b = leaves("cpu", (M, K), (K, N))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(GemmeryError, match="no forward-mode"):
        gemm(torch.autograd.forward_ad.make_dual(a, a), b)


@quick
def test_opcheck(on):
    x, w, bias, d = leaves(on, (M, K), (N, K), (N,), (M, N))
    b = w.detach().T.requires_grad_()
    torch.library.opcheck(torch.ops.gemmery.gemm, ([x, b, bias], [], *Call(names="bias", epilogue="gelu(acc + bias)")))
    call = Call(names="d alpha beta", epilogue="bilinear")
    torch.library.opcheck(torch.ops.gemmery.gemm, ([x, b, d], [0.5], *call, [2]))


@wide
@pytest.mark.parametrize("case", ["reductions", "integers", "b_op", "scales", "pair"])
def test_inference_matches_gemmery_gemm_when_run_compiled_and_faked(on, case):
    a, w, scale = (each.detach() for each in leaves(on, (2, M, 128), (N, 128), (N,)))
    a8, w8 = ((each * 20).to(torch.int8) for each in (a, w))
    scales = torch.rand(2, M, 1, device=on), torch.rand(1, 1, device=on)
    fp8 = torch.float8_e4m3fn
    a, b, keywords = {
        "reductions": (a, w.T, {"epilogue": "acc, row_max(acc), col_sum(acc)", "out_dtype": ("f32", None, None)}),
        "integers": (a8, w8.T, {"epilogue": "acc * n", "operands": {"n": 3}}),
        "b_op": (a, w8.T, {"b_op": "b * scale", "operands": {"scale": scale}, "splits": 2}),
        "scales": (a.to(fp8), w.to(fp8).T, {"scales": scales, "scale_block": (1, 128, 128)}),
        "pair": (a, (w.T, (w * 2).T), {"epilogue": "acc0 - acc1", "out_dtype": torch.float32}),
    }[case]
    expected = gemmery.gemm(a, b, **keywords)
    for function in (gemm, torch.compile(lambda a, b, **keywords: gemm(a, b, **keywords), fullgraph=True)):
        torch.testing.assert_close(function(a, b, **keywords), expected, rtol=0, atol=0)
    torch._dynamo.reset()


@wide
@torch.no_grad()
def test_a_formulas_own_names_keep_their_meaning_under_inductor(on):
    def layer(x, w, bias):
        return gemm(x, w.T, epilogue="x0 = acc + bias; x0 * x0 + bias", operands={"bias": bias})

    inputs = leaves(on, (M, K), (N, K), (N,))
    assert torch.equal(torch.compile(layer, fullgraph=True)(*inputs), layer(*inputs))


@pytest.mark.parametrize(
    ("on", "backend"),
    [
        ("cpu", "aot_eager"),
        pytest.param("cpu", "inductor", marks=pytest.mark.sweep),
        pytest.param("cuda", "inductor", marks=pytest.mark.gpu),
    ],
)
def test_one_whole_graph_serves_every_m(on, backend):
    torch._dynamo.reset()

    def layer(x, w, bias):
        operands = {"alpha": 0.5, "beta": 2, "d": linear_gelu(x, w, bias)}
        return gemm(x, w.T, epilogue="bilinear", operands=operands, out_dtype=BF16)

    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for m in (M, M - 8, M - 16):
            inputs = leaves(on, (m, K), (N, K), (N,))
            torch._dynamo.mark_dynamic(inputs[0], 0)
            check(compiled, lambda x, w, bias: 0.5 * x @ w.T + 2 * torch_linear_gelu(x, w, bias), inputs)


@quick
def test_autocast_converts_the_matrices_and_gradients_come_back_in_f32(on):
    x, w, bias = *leaves(on, (M, K), (N, K), dtype=torch.float32), *leaves(on, (N,))
    with torch.autocast(on, BF16):
        result = linear_gelu(x, w, bias)
        compiled = torch.compile(linear_gelu, fullgraph=True, backend="aot_eager")(x, w, bias)
    assert result.dtype == BF16
    assert torch.equal(result, linear_gelu(x.to(BF16), w.to(BF16), bias))
    assert torch.equal(result, compiled)
    check(torch.autocast(on, BF16)(linear_gelu), torch_linear_gelu, [x, w, bias])


@quick
def test_a_repeated_call_with_a_pair_reads_no_views(on, monkeypatch):
    x, gate, up = (each.detach() for each in leaves(on, (M, K), (N, K), (N, K)))
    gemm(x, (gate.T, up.T), epilogue="silu(acc0) * acc1")
    with pytest.raises(GemmeryError, match="give two matrices of one shape"):
        gemm(x, (gate.T, up[:8].T), epilogue="silu(acc0) * acc1")
    out = gemmery.gemm(x, (gate.T, up.T), epilogue="silu(acc0) * acc1", out=torch.empty_like(x))
    allow_only_the_quick_way(monkeypatch)
    result = gemm(x, (up.T, gate.T), epilogue="silu(acc0) * acc1")
    assert error(result, F.silu(x.double() @ up.double().T) * (x.double() @ gate.double().T)) < 2**-8
    assert not torch.equal(result, out)
    monkeypatch.undo()
    with pytest.raises(GemmeryError, match="overlaps the second b"):
        gemmery.gemm(x, (gate.T, up.T), epilogue="silu(acc0) * acc1", out=up[:M])


@pytest.mark.gpu
def test_a_captured_training_step_reads_new_data():
    inputs = leaves("cuda", (M, 4096), (N, 4096), (N,))

    def step():
        result = linear_gelu(*inputs)
        return result.detach(), *torch.autograd.grad(result.sum(), inputs)

    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph, stream=side):
        captured = step()
    with torch.no_grad():
        inputs[0].normal_()
    graph.replay()
    torch.testing.assert_close(captured, step(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"a": np.ones((M, K))}, "must be tensors, not ndarray"),
        ({"b": ()}, "b is not a pair"),
        ({"b": torch.ones(8, N, device="meta")}, r"give \[..., M, K\] and"),
        ({"a": torch.ones(M, K, device="meta").double()}, "use f32"),
        ({"operands": [1]}, "give a dict"),
        ({"operands": {"my bias": 1}}, "cannot be named"),
        ({"operands": {"bias": "1"}}, "give a tensor or a number"),
        ({"epilogue": torch.relu}, "are strings"),
        ({"epilogue": "acc + bias"}, "not among its operands"),
        ({"catalog": 3}, "give a gemmery.Catalog"),
    ],
)
def test_bad_input(keywords, message):
    with pytest.raises(GemmeryError, match=message):
        gemm(**{"a": torch.ones(M, K, device="meta"), "b": torch.ones(K, N, device="meta")} | keywords)


def test_without_torch_the_import_says_what_to_install():
    script = "import sys; sys.modules['torch'] = None; import gemmery; import gemmery.torch"
    assert (
        "needs PyTorch; install" in subprocess.run([sys.executable, "-c", script], capture_output=True).stderr.decode()
    )


def test_nothing_tells_users_to_install_gemmery_by_name():
    """It is not on PyPI, so that would fetch a stranger's package."""
    root = Path(__file__).parents[2]
    files = [root / "README.md", *(root / "docs").rglob("*.md")]
    files += [file for folder in ("frontend", "codegen", "runtime") for file in (root / folder).rglob("*.py")]
    assert [file for file in files if re.search(r"pip install (-\S+ )*['\"]?gemmery", file.read_text("utf-8"))] == []
