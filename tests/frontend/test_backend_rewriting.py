"""What the backend fuses, and that a rewritten graph gives what PyTorch does. No compiler runs here."""

import pytest

torch = pytest.importorskip("torch")

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.nn import functional as F  # noqa: E402

from gemmery.torch._backend.activations import shortened  # noqa: E402
from gemmery.torch._backend.padding import hide_aligned, reveal  # noqa: E402
from gemmery.torch._backend.products import Scope  # noqa: E402
from support.backend import B, Rewritten, T, distance, inputs_of, random_function, with_gradients  # noqa: E402


def listed(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def formulas(function, dtype=torch.float32, **options):
    """Those of the rewritten function, once its results, their strides and its inputs have matched PyTorch's."""
    rewritten, ours, theirs = Rewritten(function, **options), inputs_of(function, dtype), inputs_of(function, dtype)
    tolerance = 2e-5 if dtype in (torch.float32, torch.float64) else 6e-2
    for result, wanted in zip([*listed(rewritten(*ours)), *ours], [*listed(function(*theirs)), *theirs], strict=True):
        torch.testing.assert_close(result, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
        steps = zip(result.shape, result.stride(), wanted.stride(), strict=True)
        assert all(own == other for size, own, other in steps if size > 1)
    return rewritten.formulas


def norm(y):
    return (y.float() * torch.rsqrt(y.float().pow(2).mean(-1, keepdim=True))).to(y.dtype)


def joined_gate(x, w, b):
    gate, up = F.linear(x, w, b).chunk(2, -1)
    return F.silu(gate) * up


CASES = {
    "plain": (lambda x, w: x @ w.T, ["acc"]),
    "bias and residual": (lambda x, w, b, r: F.linear(x, w, b) + r, ["acc + x0 + x1"]),
    "alpha and beta": (lambda m, w, b: torch.addmm(b, m, w.T, alpha=2, beta=3), ["acc * 2.0 + 3.0 * x0"]),
    "beta 0 reads nothing": (lambda m, w, b: torch.addmm(b * torch.nan, m, w.T, beta=0), ["acc"]),
    "batch": (lambda x, y, sample: torch.baddbmm(sample, x, y).relu() / 4, ["relu(acc + x0) * 0.25"]),
    "rows and a scalar": (lambda x, w, row, one: F.linear(x, w) * row - one, ["acc * x0 - x1"]),
    "gate": (lambda x, w, v: F.silu(F.linear(x, w)) * F.linear(x, v), ["silu(acc0) * acc1"]),
    "joined gate": (joined_gate, ["silu(acc0 + x0) * (acc1 + x1)"]),
    "two of one input": (lambda x, w, v, b: (F.linear(x, w, b), F.linear(x, v)), ["acc0 + x0, acc1"]),
    "gate beyond a sibling": (
        lambda x, w, v: (lambda g, q, u: (g * u, q))(x @ w.T, x @ (2 * w).T, x @ v.T),
        ["acc0 * acc1", "acc"],
    ),
    "intermediate": (lambda x, w: ((y := x @ w.T), y.tanh()), ["acc, tanh(acc)"]),
    "mask": (lambda x, w: ((y := (x @ w.T).relu()), y > 0), ["t0 = relu(acc); t0, t0 > 0.0"]),
    "masked": (lambda x, w, r: (x @ w.T).masked_fill(r < 0, -torch.inf), ["where(x0 < 0.0, -inf, acc)"]),
    "heads": (lambda x, w, b: (x @ w.T).view(B, T, 3, 4).transpose(1, 2) * b.view(3, 1, 4), ["acc * x0"]),
    "transposed": (lambda m, w, b: ((m @ w.T).T + b[:, None]).exp(), ["exp(acc + x0)"]),
    "a copy in another order": (lambda m, w: (m @ w.T).T.contiguous().exp(), ["acc"]),
    "a reshape that copies": (lambda m, w: (m @ w.T).T.reshape(-1).exp(), ["acc"]),
    "along part of M": (lambda x, w, position: (x @ w.T) * 2 + position, ["acc * 2.0"]),
    "broadcast further": (lambda m, w, row: (m @ w.T) * row[..., None], ["acc"]),
    "an operand's own work": (lambda x, w, b, r: (x @ w.T) * (1 + b) * r.cos(), ["acc * (x0 + 1.0)"]),
    "the later product takes the sum": (lambda x, w, y: x @ w.T + x @ y, ["acc", "acc + x0"]),
    "no cycle by a reduction": (lambda x, w: (y := x @ w.T) - y.amax(-1, keepdim=True), ["acc"]),
    "no cycle by a product": (lambda x, w, down: (y := x @ w.T) * ((y @ down.T) @ w.T), ["acc", "acc", "acc * x0"]),
    "not into a norm": (lambda x, w, r: norm(x @ w.T + r), ["acc + x0"]),
    "side by side": (lambda x, w, r: torch.cat([(y := x @ w.T).exp() - r, y * r], -1), ["exp(acc) - x0, acc * x0"]),
    "not one above another": (lambda x, w, r: torch.cat([(y := x @ w.T) * r, y.exp() - r], 1), ["acc"]),
    "not beside another tensor": (lambda x, w, r: torch.cat([(y := x @ w.T) * r, y.exp(), r], -1), ["acc"]),
    "no operand of odd rows": (lambda x, w, b: ((x @ w[1:].T) * 2 + b[1:]).softmax(-1), ["acc * 2.0"]),
    "no tie with a stored value": (lambda x, w, r: x @ w.T == r, ["acc"]),
    "written in place": (lambda x, w, r: r.add_(x @ w.T).relu(), ["acc + x0"]),
    "A written afterwards": (lambda x, w: ((x @ w.T).exp(), x.zero_())[0], ["exp(acc)"]),
}


@pytest.mark.parametrize("case", CASES)
def test_what_is_fused(case):
    function, expected = CASES[case]
    assert formulas(function) == expected


@pytest.mark.parametrize("case", ["bias and residual", "gate", "heads", "not into a norm"])
def test_the_same_is_fused_in_bf16_with_symbolic_sizes(case):
    function, expected = CASES[case]
    assert formulas(function, torch.bfloat16, dynamic=True) == expected


ACTIVATIONS = ["celu", "elu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "logsigmoid", "mish", "relu6"]
ACTIVATIONS += ["selu", "softplus", "softsign", "tanhshrink"]


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_nothing_of_an_activation_is_left(name):
    function = lambda x, w: getattr(F, name)(x @ w.T)  # noqa: E731
    rewritten, inputs = Rewritten(function), inputs_of(function)
    torch.testing.assert_close(rewritten(*inputs), function(*inputs))
    targets = {str(node.target) for node in rewritten.graphs[0].nodes if hasattr(node.target, "tags")}
    assert targets == {"aten.permute.default", "aten.reshape.default", "gemmery.fused.default"}


@pytest.mark.parametrize(
    ("written", "short"),
    [
        ("acc / (1 + exp(-acc))", "silu(acc)"),
        ("y = acc + d; y * 0.5 * (1 + erf(y / 1.4142135623730951))", "gelu(acc + d)"),
        ("0.5 * acc * (1 + tanh(acc * 0.7978845608 * (1 + 0.044715 * acc * acc)))", "gelu_tanh(acc)"),
        ("d * (acc * sigmoid(1.702 * acc))", "fastgelu(acc) * d"),
        ("acc * (0.5 + 0.5 * erf(d * 0.70710678119) + d * 0.3989422804 * exp(-0.5 * d * d))", "acc * gelu_slope(d)"),
        ("acc * sigmoid(acc * 1.7)", None),
        ("min(silu(acc), 1000000000000000.0)", None),
        ("silu(acc) + acc * acc * 1e-15", None),
        ("acc / 0.0", None),
    ],
)
def test_an_activation_is_told_by_its_values(written, short):
    assert shortened(written) == (short or written)


@pytest.mark.parametrize(("cubic", "is_short"), [(0.044715, True), (0.0447, False)])
def test_the_gradient_of_the_tanh_gelu_is_told_by_its_values(cubic, is_short):
    def block(x, w, v, down):
        y = F.linear(x, w)
        return (0.5 * y * (1 + torch.tanh(0.7978845608028654 * (y + cubic * y**3))) * F.linear(x, v)) @ down.T

    rewritten = Rewritten(block)
    ours, theirs = (with_gradients(each, inputs_of(block, grad=True)) for each in (rewritten, block))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    assert any("sigmoid(" in product.formula for product in rewritten.reports[1].products) is is_short


@pytest.mark.parametrize("linear", [F.linear, lambda x, w, b: x @ w.T + b])
def test_a_bias_gradient_is_a_product_with_ones(linear):
    def function(x, w, b):
        return linear(x, w[:8], b[:8])

    rewritten, inputs = Rewritten(function), inputs_of(function, torch.bfloat16, grad=True)
    ours, theirs = (torch.autograd.grad(each(*inputs), inputs, inputs[0].detach()) for each in (rewritten, function))
    torch.testing.assert_close(ours, theirs)
    assert sum(product.sizes.startswith("1 x ") for product in rewritten.reports[1].products) == 1


def test_a_sum_of_what_is_not_stored_is_left():
    assert formulas(lambda m, w: (m @ w.T, m.cos().sum(0, keepdim=True)), torch.bfloat16) == ["acc"]


def scores(x, w):
    q, k = (each.reshape(B, -1, 2, 4).transpose(1, 2).float() for each in (x, w))
    return (q * 0.5) @ (k.mT * 0.75)


WIDENED = {
    "scores": (scores, "bfloat16"),
    "a source with gaps": (lambda x, w: x[:, 1:].float().view(-1, 8) @ w.float().T, "bfloat16"),
    "one side only": (lambda x, w: x.float() @ w.float().cos().T, "float32"),
    "two types": (lambda x, w: x.float() @ w.half().float().T, "float32"),
    "a factor that keeps the sums in range": (lambda x, w: (x.float() * 1e-20) @ w.float().T, "float32"),
}


@pytest.mark.parametrize("case", WIDENED)
def test_operands_that_were_only_widened_are_multiplied_as_they_were(case):
    function, dtype = WIDENED[case]
    rewritten = Rewritten(function)
    ours, theirs = (with_gradients(f, inputs_of(function, torch.bfloat16, True)) for f in (rewritten, function))
    torch.testing.assert_close(ours, theirs)
    assert [product.dtype for product in rewritten.reports[0].products] == [dtype]


def test_only_products_with_aligned_rows_are_hidden_from_padding():
    def targets():
        return [str(node.target) for node in graph.nodes if "mm" in str(node.target)]

    function = lambda m, w, b: (F.linear(m[1:], w, b), m @ w[1:].T)  # noqa: E731
    graph = make_fx(function, tracing_mode="fake")(*inputs_of(function)).graph
    before = str(graph)
    hide_aligned(graph, Scope(host=True))
    assert targets() == ["aten.addmm.dtype", "aten.mm.default"]
    reveal(graph)
    assert str(graph) == before


def test_a_comparison_with_a_number_that_bf16_rounds_is_left():
    assert formulas(lambda x, w: (x @ w.T).clamp(min=0.1) == 0.1, torch.bfloat16) == ["max(acc, 0.1)"]


def test_results_that_were_apart_stay_apart():
    function = lambda x, w: ((y := x @ w.T), y.clone(), y * 1, y.view(-1))  # noqa: E731
    storages = [each.untyped_storage().data_ptr() for each in Rewritten(function)(*inputs_of(function))]
    assert len(set(storages)) == 3 and storages[0] == storages[3]


def test_a_formula_is_kept_within_what_a_kernel_holds():
    def long(x, w):
        y = x @ w.T
        for _ in range(40):
            y = torch.log1p(y.abs())
        return y

    assert 1 < formulas(long)[0].count("log(") < 40
    (many,) = formulas(lambda x, w: [(y := x @ w.T), *(y + step for step in range(1, 20))])
    assert many.count(",") < 4


@pytest.mark.parametrize(
    ("dtype", "scope", "reason"),
    [(torch.float64, {}, "only f32"), (torch.float32, {"tf32": True}, "TF32"), (torch.float32, {"host": False}, "CPU")],
)
def test_the_report_says_why_a_product_is_left(dtype, scope, reason):
    function = CASES["gate"][0]
    rewritten = Rewritten(function, **scope)
    rewritten(*inputs_of(function, dtype))
    heading, row = str(rewritten.reports[0]).splitlines()
    assert (
        heading.endswith("left to Inductor 2") and row.split()[:6] == ["2", "6", "x", "12", "x", "8"] and reason in row
    )


def test_every_rounding_is_kept_if_that_is_asked_for():
    assert formulas(lambda x, w, b: F.gelu(F.linear(x, w, b)), torch.bfloat16, rounds=True) == ["acc + x0"]


def test_a_backward_pass_fuses_the_derivative_and_repeats_no_product():
    def block(x, w, v, down):
        return (F.silu(F.linear(x, w)) * F.linear(x, v)) @ down.T

    rewritten, results = Rewritten(block), []
    for function, dtype in ((rewritten, torch.bfloat16), (block, torch.bfloat16), (block, torch.float64)):
        inputs = [each.to(dtype) for each in inputs_of(block, torch.bfloat16, grad=True)]
        y = function(*inputs)
        results.append([y, *torch.autograd.grad(y, inputs, torch.ones_like(y))])
    assert distance(results[0], results[2]) <= distance(results[1], results[2])
    forward, backward = ([product.formula for product in report.products] for report in rewritten.reports)
    assert len(forward) == 2 and forward[0].startswith("acc0, acc1, ")
    assert len(backward) == 6 and sum("silu(x0)" in formula for formula in backward) == 1


def test_a_joined_gate_trains_with_no_concatenation():
    def block(x, w, b, down):
        return joined_gate(x, w, b) @ down[:, :6].T

    rewritten = Rewritten(block)
    ours, theirs = (with_gradients(each, inputs_of(block, grad=True)) for each in (rewritten, block))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    assert not any(node.target is torch.ops.aten.cat.default for graph in rewritten.graphs for node in graph.nodes)
    assert sum("silu(" in formula for formula in rewritten.formulas) == 2


def test_a_transposed_residual_is_fused_unless_strides_are_read():
    def function(x, w, r):
        stream = r.mT.contiguous().mT.cos()
        for _ in range(2):
            stream = stream + F.linear(x * stream.mean(), w)
        return stream

    assert formulas(lambda x, w, r: function(x, w, r).contiguous()) == ["acc + x0"] * 2
    assert formulas(lambda x, w, r: function(x, w, r).as_strided((8,), (1,)).exp()) == ["acc"] * 2


def test_a_cast_that_later_work_reads_does_not_keep_an_activation_out():
    """So it is in a checkpoint's backward graph, where the activation and its derivative start from the same cast."""

    def function(x, w, v, down):
        wide = (x @ w.T).float()
        hidden = F.silu(wide).to(x.dtype)
        return ((hidden @ down.T / 8) @ v.T * wide.sigmoid()).to(x.dtype)

    assert formulas(function, torch.bfloat16) == ["acc, silu(acc)", "acc * 0.125", "acc * sigmoid(x0)"]


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(6, 200))])
def test_random_graphs_keep_their_values_and_gradients(seed):
    function = random_function(seed)
    rewritten = Rewritten(function)
    ours, theirs = (with_gradients(each, inputs_of(function, grad=bool(seed % 2))) for each in (rewritten, function))
    assert None not in rewritten.formulas
    assert all((one - other).norm() <= 1e-4 * max(other.norm(), 1) for one, other in zip(ours, theirs, strict=True))
