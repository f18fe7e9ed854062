"""`gemmery.torch.grouped_gemm` and `gemmery.torch.moe`, against PyTorch's autograd in f64."""

from functools import partial
from itertools import pairwise

import pytest

import gemmery
from support.experts import routing

torch = pytest.importorskip("torch")
import gemmery.torch  # noqa: E402

F = torch.nn.functional
SIM = {"device": "sim:gfx942"}
G, H, I = 4, 32, 16  # noqa: E741
ENDS = [0, 7, 8, 19]
CLAMPED = "g = min(acc0 + bg, 0.7); (clamp(acc1, -1, 1) + 1) * g * sigmoid(1.702 * g)"


def leaves(*shapes, dtype=torch.float32, home="cpu"):
    random = torch.Generator().manual_seed(0)
    return [(torch.randn(shape, generator=random) / 3).to(home, dtype).requires_grad_() for shape in shapes]


def agree(ours, reference, tensors, tolerance=1e-5):
    wide = [each.detach().double().requires_grad_() for each in tensors]
    got, exact = ours(*tensors), reference(*wide)
    upstream = torch.randn(exact.shape, generator=torch.Generator().manual_seed(1)).to(got)
    found = torch.autograd.grad(got, tensors, upstream)
    wanted = torch.autograd.grad(exact, wide, upstream.double(), allow_unused=True, materialize_grads=True)
    for at, (one, other) in enumerate(zip((got, *found), (exact, *wanted), strict=True)):
        assert one.shape == other.shape
        assert (one - other).norm() <= tolerance * other.norm(), at


def packed(a, b, after=lambda g, rows, sums: sums):
    parts = [after(g, slice(*span), a[slice(*span)] @ b[g]) for g, span in enumerate(pairwise([0, *ENDS]))]
    return F.pad(torch.cat(parts), (0, 0, 0, len(a) - ENDS[-1]))


@pytest.mark.parametrize(
    "call", [gemmery.torch.grouped_gemm, pytest.param(gemmery.grouped_gemm, marks=pytest.mark.sweep)]
)
def test_gathered_rows_with_operands_of_each_kind(call):
    ends, rows = torch.tensor(ENDS, dtype=torch.int32), torch.arange(22, dtype=torch.int32) % 9 - 1

    def ours(a, b, bias, gain):
        operands = {"bias": bias, "gain": gain}
        return call(a, b.mT, offsets=ends, rows=rows, epilogue="tanh(acc + bias) * gain", operands=operands, **SIM)

    def reference(a, b, bias, gain):
        picked = torch.where(((rows >= 0) & (rows < 7))[:, None], a[rows.long().clamp(0, 6)], 0)
        return packed(picked, b.mT, lambda g, span, sums: torch.tanh(sums + bias[g]) * gain[span])

    agree(ours, reference, leaves((7, H), (G, I, H), (G, 1, I), (22, 1)))


@pytest.mark.parametrize("call", [gemmery.torch.grouped_gemm, gemmery.grouped_gemm])
def test_groups_along_k(call):
    def reference(a, b):
        return torch.stack([a[start:end].T @ b[start:end] for start, end in pairwise([0, *ENDS])])

    ends = torch.tensor(ENDS, dtype=torch.int32)
    agree(lambda a, b: call(a.T, b, offsets=ends, **SIM), reference, leaves((22, I), (22, H)))


def test_a_grouped_gemm_has_a_second_derivative():
    def penalty(multiply):
        return lambda a, b: torch.autograd.grad(multiply(a, b.mT).square().sum(), b, create_graph=True)[0]

    ends = torch.tensor(ENDS, dtype=torch.int32)
    ours = penalty(lambda a, b: gemmery.torch.grouped_gemm(a, b, offsets=ends, **SIM))
    agree(ours, penalty(packed), leaves((22, H), (G, I, H)))


@pytest.mark.sweep
@pytest.mark.parametrize("shape", [(), (I,), (G, 1, 1), (22, I), (G, 22, I), (1, 22, 1)])
def test_an_operand_that_is_only_added(shape):
    ends = torch.tensor(ENDS, dtype=torch.int32)

    def ours(a, b, b1, d):
        return gemmery.torch.grouped_gemm(
            a, (b, b1), offsets=ends, epilogue="acc0 - 2 * acc1 + d", operands={"d": d}, **SIM
        )

    def reference(a, b, b1, d):
        return packed(a, b - 2 * b1, lambda g, span, sums: sums + d.expand(G, 22, I)[g, span])

    agree(ours, reference, leaves((22, H), (G, H, I), (G, H, I), shape))


def plain_layer(x, gate, up, down, ids, weights, hidden=lambda e, g, u: F.silu(g) * u, after=lambda e, sums: sums):
    total = x.new_zeros(len(x), down.shape[1])
    for e in range(len(down)):
        results = after(e, hidden(e, x @ gate[e].T, x @ up[e].T) @ down[e].T)
        total = total + (weights * (ids == e)).sum(1, keepdim=True) * results
    return total


def layer_leaves(tokens, top, *more, **options):
    return leaves((tokens, H), (G, I, H), (G, I, H), (G, H, I), (tokens, top), *more, **options)


def swiglu_layer(ids, call=gemmery.torch.moe, **options):
    return lambda x, gate, up, down, weights: call(x, (gate.mT, up.mT), down.mT, ids, weights, **options)


def agree_on_swiglu(ours, ids, tolerance=1e-5, **options):
    agree(ours, lambda *all_: plain_layer(*all_[:4], ids, all_[4]), layer_leaves(*ids.shape, **options), tolerance)


@pytest.mark.parametrize(("kind", "tokens"), [("stray", 11), ("one", 11), ("random", 1), ("none", 3), ("even", 0)])
def test_every_gradient_of_a_layer(kind, tokens):
    ids = torch.from_numpy(routing(kind, tokens, 3, G)[0])
    agree_on_swiglu(swiglu_layer(ids, **SIM), ids)


@pytest.mark.parametrize("options", [{"recompute": True}, {"call": gemmery.moe}])
def test_recomputing_and_the_plain_call_give_them_too(options):
    ids = torch.from_numpy(routing("skewed", 11, 3, G)[0])
    agree_on_swiglu(swiglu_layer(ids, **options, **SIM), ids)


def joined_layer(ids, epilogue="silu(acc0) * acc1", **options):
    return lambda x, gate, up, down, weights: gemmery.torch.moe(
        x, torch.cat([gate, up], 1).mT, down.mT, ids, weights, epilogue=epilogue, **options
    )


@pytest.mark.parametrize(("kind", "tokens"), [("stray", 11), ("even", 0)])
def test_a_pair_that_is_one_tensor_has_one_gradient(kind, tokens):
    ids = torch.from_numpy(routing(kind, tokens, 3, G)[0])
    agree_on_swiglu(joined_layer(ids, **SIM), ids)


@pytest.mark.sweep
def test_such_a_pair_may_have_a_gradient_for_only_one_half():
    def reference(*all_):
        return plain_layer(*all_[:4], ids, all_[4], hidden=lambda e, g, u: torch.where(g > 0, u, 0))

    ids = torch.from_numpy(routing("stray", 11, 3, G)[0])
    agree(joined_layer(ids, "where(acc0 > 0, acc1, 0)", **SIM), reference, layer_leaves(11, 3))


def test_a_retained_graph_gives_the_same_gradients_again():
    ids, tensors = torch.from_numpy(routing("skewed", 11, 3, G)[0]), layer_leaves(11, 3)
    total = swiglu_layer(ids, **SIM)(*tensors).sum()
    once, again = (torch.autograd.grad(total, tensors, retain_graph=keep) for keep in (True, False))
    assert all(map(torch.equal, once, again))


@pytest.mark.sweep
def test_biases_before_and_after():
    ids = torch.from_numpy(routing("stray", 11, 3, G)[0])

    def ours(x, gate, up, down, weights, bg, bias):
        formulas = {"epilogue": CLAMPED, "down_epilogue": "tanh(acc + bias)", "operands": {"bg": bg, "bias": bias}}
        return gemmery.torch.moe(x, (gate.mT, up.mT), down.mT, ids, weights, **formulas, **SIM)

    def reference(x, gate, up, down, weights, bg, bias):
        def hidden(e, g, u):
            g = (g + bg[e]).clamp(max=0.7)
            return (u.clamp(-1, 1) + 1) * g * torch.sigmoid(1.702 * g)

        return plain_layer(x, gate, up, down, ids, weights, hidden, lambda e, sums: torch.tanh(sums + bias))

    agree(ours, reference, layer_leaves(11, 3, (G, 1, I), (H,)))


@pytest.mark.sweep
@pytest.mark.parametrize("position", range(5))
@pytest.mark.parametrize("down_epilogue", [None, "2 * acc"])
def test_one_gradient_alone(position, down_epilogue):
    ids, tensors = torch.from_numpy(routing("random", 11, 3, G)[0]), layer_leaves(11, 3)

    def only(function, dtype):
        return lambda one: function(
            *(one if at == position else each.detach().to(dtype) for at, each in enumerate(tensors))
        )

    ours = only(swiglu_layer(ids, down_epilogue=down_epilogue, **SIM), torch.float32)
    reference = only(lambda *all_: plain_layer(*all_[:4], ids, all_[4]) * (2 if down_epilogue else 1), torch.float64)
    agree(ours, reference, [tensors[position]])


@pytest.mark.sweep
@pytest.mark.parametrize(("dtype", "target"), [("bfloat16", "gfx1100"), ("float16", "gfx90a"), ("float16", "gfx950")])
def test_sixteen_bit_layers(dtype, target):
    ids = torch.from_numpy(routing("skewed", 40, 3, G)[0])
    agree_on_swiglu(swiglu_layer(ids, device=f"sim:{target}"), ids, 0.02, dtype=getattr(torch, dtype))


@pytest.mark.sweep
@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_pass_through_quantised_experts(compiled):
    ids, (x, *stacks, weights) = torch.from_numpy(routing("stray", 11, 3, G)[0]), layer_leaves(11, 3)
    low = [gemmery.quantize(each.detach(), "nvfp4", **SIM) for each in stacks]
    values = [each.dequantize(**SIM).double() for each in low]

    def ours(x, weights):
        return swiglu_layer(ids, **SIM)(x, *low, weights)

    ours = torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours
    agree(ours, lambda x, weights: plain_layer(x, *values, ids, weights), [x, weights])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [3, 700])
def test_a_layers_gradients_on_a_gpu(tokens):
    ids = torch.from_numpy(routing("stray", tokens, 3, G)[0]).cuda()
    for layer in (swiglu_layer, joined_layer):
        agree_on_swiglu(layer(ids), ids, 0.02, dtype=torch.bfloat16, home="cuda")


@pytest.mark.sweep
def test_both_compile_whole_for_any_number_of_tokens():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    @torch.compile(backend=backend, fullgraph=True, dynamic=True)
    def compiled(ids, *tensors):
        return swiglu_layer(ids, **SIM)(*tensors)

    for tokens in (11, 7):
        ids = torch.from_numpy(routing("stray", tokens, 3, G)[0])
        agree_on_swiglu(lambda *tensors, ids=ids: compiled(ids, *tensors), ids)
    ends = torch.tensor(ENDS, dtype=torch.int32)

    @torch.compile(backend=backend, fullgraph=True, dynamic=True)
    def grouped(rows, a, b, bias):
        options = {"epilogue": "acc + bias", "operands": {"bias": bias}}
        return gemmery.torch.grouped_gemm(a, b.mT, offsets=ends, rows=rows, **options, **SIM)

    for count, stored in (22, 9), (25, 6):
        rows = torch.arange(count, dtype=torch.int32) % stored
        agree(
            partial(grouped, rows),
            lambda a, b, bias, rows=rows: packed(a[rows.long()], b.mT, lambda g, span, sums: sums + bias),
            leaves((stored, H), (G, I, H), (I,)),
        )
    assert len(graphs) == 2


def test_a_layer_keeps_neither_the_gathered_tokens_nor_the_slots_results():
    ids, tensors, saved = torch.from_numpy(routing("even", 11, 3, G)[0]), layer_leaves(11, 3), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.shape) or each, lambda each: each):
        swiglu_layer(ids, **SIM)(*tensors)
    assert [shape for shape in saved if shape[0] == 33 and len(shape) == 2] == [(33, I)] * 2


@pytest.mark.sweep
@pytest.mark.parametrize("recompute", [False, True])
def test_a_layer_has_a_second_derivative(recompute):
    ids = torch.from_numpy(routing("stray", 11, 3, G)[0])

    def penalty(function):
        def of(x, *stacks):
            total = function(x, *stacks, x[:, :3].sigmoid()).square().sum()
            return torch.autograd.grad(total, x, create_graph=True)[0]

        return of

    reference = penalty(lambda *all_: plain_layer(*all_[:4], ids, all_[4]))
    agree(penalty(swiglu_layer(ids, recompute=recompute, **SIM)), reference, layer_leaves(11, 3)[:4])
