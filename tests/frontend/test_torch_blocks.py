"""Patterns inside a module's own code: what is fused, what it gives, and its backward pass."""

import copy
import pickle
from itertools import product

import pytest

from gemmery import GemmeryError
from gemmery._calls.cache import forget_calls
from gemmery._devices import gpu_names
from support.rigs import watch_launches

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from torch.utils.checkpoint import checkpoint  # noqa: E402

from gemmery.torch import _call, _dispatch, _layers, _modules, gemm, swap  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:no GPU was found")
quick = pytest.mark.parametrize("on", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
M, H, DEEP, BF16 = 32, 64, 192, torch.bfloat16
GATED, PAIR = "silu(acc0) * acc1", "acc0, acc1"


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    torch.manual_seed(0)
    if gpu_names():  # host tensors then run on it, and the bundled clang may not know it
        monkeypatch.delenv("GEMMERY_COMPILER", raising=False)
    yield watch_launches(monkeypatch)
    forget_calls()


def block(forward, width=H, bias=False, activation=None):
    made = type("Block", (nn.Module,), {"forward": forward})()
    made.a, made.b, made.c = (nn.Linear(width, width, bias) for _ in range(3))
    made.both, made.act, made.norm = nn.Linear(width, 2 * width, bias), activation or nn.SiLU(), nn.LayerNorm(width)
    return made.to(BF16)


def near(ours, exact, roundings=4):
    assert ours.shape == exact.shape
    assert (ours.double() - exact).norm() < roundings * 2**-9 * exact.norm()


def gated(self, x):
    return self.c(self.act(self.a(x)) * self.b(x))


def among_other_things(self, x, scale=2, *, shift=1):
    kept = x
    if scale > 1:
        x = self.norm(x)
    x = self.b(x) * self.act(self.a(x))
    return kept + scale * self.c(F.dropout(x, 0.0)) + shift


def gate_first(self, x):
    gate, up = self.both(x).chunk(2, dim=-1)
    return self.c(up * self.act(gate))


def gate_second(self, x):
    up, gate = self.both(x).chunk(2, -1)
    return self.act(gate) * up


def attention(self, x):
    q = self.a(x).view(-1, H)
    k = self.norm(self.b(x).view(-1, H)).transpose(0, 1)
    return q @ (k @ self.c(x).view(-1, H))


def read_later(self, x):
    hidden = self.a(x)
    result = self.act(hidden)
    return result + hidden if x.dim() else result


def read_in_the_next_round(self, x):
    hidden = x
    for _ in range(2):
        x = x + hidden
        hidden = self.a(x)
        x = self.act(hidden)
    return x


def changed_between(self, x):
    x = x.clone()
    first = self.a(x)
    x.mul_(2)
    return first + self.b(x)


def changed_through_another_name(self, x):
    x = same = x.clone()
    first = self.a(x)
    same.add_(first)
    return self.b(x)


def other_inputs(self, x):
    first = self.a(x)
    x = self.norm(first)
    return self.b(x)


def halved_along_rows(self, x):
    gate, up = self.both(x).chunk(2, dim=0)
    return self.act(gate) * up


def called_twice(self, x):
    return self.act(self.a(x)) + self.act(x)


def global_read_by_inner_code(self, x):
    hidden = F.silu(self.a(x))
    return (lambda: hidden / H)()


FORWARDS = {
    gated: [GATED, "acc"],
    among_other_things: [GATED, "acc"],
    gate_first: [GATED, "acc"],
    gate_second: [GATED],
    attention: ["acc", PAIR],
    read_later: ["acc"],
    read_in_the_next_round: ["acc"] * 2,
    changed_between: ["acc"] * 2,
    changed_through_another_name: ["acc"] * 2,
    other_inputs: ["acc"] * 2,
    halved_along_rows: ["acc"],
    called_twice: ["acc"],
    global_read_by_inner_code: ["acc"],
}


@quick
@pytest.mark.parametrize("forward", FORWARDS)
@torch.no_grad()
def test_a_block_gives_what_its_code_says_at_first_and_by_the_quick_route(on, forward, launches, monkeypatch):
    model = block(forward).to(on)
    exact = copy.deepcopy(model).double()
    swap(model, m=M)
    for _ in range(2):
        x = torch.randn(2, M // 2, H, device=on, dtype=BF16)
        near(model(x), exact(x.double()), 6)
        monkeypatch.setattr(_layers, "admitted", None)
    assert launches == FORWARDS[forward] * 2


@pytest.mark.parametrize(
    ("forward", "on", "backend"),
    [
        *((forward, "cpu", "aot_eager") for forward in (among_other_things, gate_first, attention)),
        pytest.param(gate_first, "cpu", "inductor", marks=pytest.mark.sweep),
        pytest.param(gate_first, "cuda", "inductor", marks=pytest.mark.gpu),
    ],
)
@torch.no_grad()
def test_compiled_code_is_fused_alike_and_goes_round_the_dispatcher(forward, on, backend, launches, monkeypatch):
    model, x = block(forward).to(on), torch.randn(M, H, device=on, dtype=BF16)
    swap(model, m=M)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    assert torch.equal(compiled(x), model(x))
    compiled(x)
    monkeypatch.setattr(_dispatch, "_dispatched", None)
    monkeypatch.setattr(_dispatch, "first_call", None)
    assert torch.equal(compiled(2 * x), model(2 * x))
    assert launches == FORWARDS[forward] * 5


@pytest.mark.parametrize(
    "on", [pytest.param("cpu", marks=pytest.mark.sweep), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_inductors_code_launches_a_layers_gemms_itself(on):
    from torch._inductor.utils import run_and_get_code

    model, x = block(dense, DEEP, True, nn.GELU()).to(on), torch.randn(2, M // 2, DEEP, device=on, dtype=BF16)
    exact = gradients(copy.deepcopy(model).double(), x)
    swap(model, m=M)
    torch.compiler.reset()
    found, (forward, _) = run_and_get_code(gradients, model, x, lambda model, x: torch.compile(model, dynamic=True)(x))
    assert "gemmery_graph.site('gelu(acc + x0), acc'" in forward
    assert "= torch.ops.gemmery" not in forward
    for ours, theirs in zip(found, exact, strict=True):
        near(ours, theirs, 6)


@pytest.mark.parametrize("forward", [among_other_things, gate_first, attention])
@torch.no_grad()
def test_a_pattern_that_gemmery_cannot_run_is_pytorchs_to_the_bit(forward, launches):
    theirs, x = block(forward).double(), torch.randn(M, H).double()
    ours = copy.deepcopy(theirs).to(BF16)
    swap(ours)
    assert torch.equal(ours.double()(x), theirs(x))
    assert launches == []


@pytest.mark.parametrize("learning", [False, True])
def test_joined_layers_compile_whole_inside_a_checkpoint(learning):
    model, x = block(attention), torch.randn(M, H, dtype=BF16)
    exact = copy.deepcopy(model).double()(x.double())
    swap(model)
    with torch.set_grad_enabled(learning):
        near(compiled(lambda x: checkpoint(model, x, use_reentrant=False), x), exact, 6)


@torch.no_grad()
def test_a_global_that_a_block_sets_is_its_own_files():
    scope = {"F": F}
    exec("def forward(self, x):\n global seen\n seen = F.silu(self.a(x))", scope)
    swap(model := block(scope["forward"]), m=M)
    model(torch.randn(M, H, dtype=BF16))
    assert scope["seen"].shape == (M, H)


class Doubler(nn.Module):
    def forward(self, k):
        self.held[0].mul_(2)
        return k


@pytest.mark.parametrize("way", ["method", "module", "hook"])
@torch.inference_mode()
def test_layers_are_not_joined_across_a_call_that_may_change_their_input(way):
    def forward(self, x):
        held[:] = [x := x.clone()]
        return self.between(self.b(x)) + self.c(x)

    held, doubler, model, x = [], Doubler(), block(forward), torch.randn(M, H, dtype=BF16)
    doubler.held = held
    model.between = {"method": doubler.forward, "module": doubler, "hook": nn.Identity()}[way]
    theirs = copy.copy(model)
    theirs._modules = {**model._modules, "b": copy.deepcopy(model.b), "c": copy.deepcopy(model.c)}
    swap(model, m=M)
    if way == "hook":
        model.between.register_forward_hook(lambda _, given, k: doubler(k))
    near(model(x), theirs(x).double())


@torch.no_grad()
def test_a_profiler_sees_the_operator_that_compiled_code_calls():
    arguments = _call.packed([torch.randn(M, H, dtype=BF16), torch.randn(H, H, dtype=BF16).T], (), _call.Call())
    _dispatch.OPERATOR(*arguments)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        _dispatch.OPERATOR(*arguments)
    assert "gemmery::gemm" in {event.name for event in profile.events()}


@torch.no_grad()
def test_a_hook_on_a_joined_layer_is_called(launches):
    model, seen = block(attention), []
    swap(model)
    model.c.register_forward_hook(lambda *given: seen.append(given[2].shape))
    model(torch.randn(M, H, dtype=BF16))
    assert (seen, launches) == ([(M, H)], ["acc"] * 3)


def negate(layer, given, result):
    return -result


CHANGES = {
    "a hook": lambda model, name, _: getattr(model, name).register_forward_hook(negate),
    "a forward of its own": lambda model, name, _: setattr(getattr(model, name), "forward", torch.neg),
    "another class": lambda model, name, _: setattr(model, name, nn.Tanh()),
    "a bias": lambda model, name, _: setattr(getattr(model, name), "bias", nn.Parameter(torch.ones(DEEP, dtype=BF16))),
    "a patched class": lambda model, name, patch: patch.setattr(nn.Linear, "forward", lambda self, x: -x),
}


def three(self, x):
    q, k, v = self.a(x), self.b(x), self.c(x)
    return q + 2 * k + 3 * v


@pytest.mark.parametrize("learning", [False, True])
@pytest.mark.parametrize("forward", [gated, three])
def test_a_repeated_call_takes_the_short_way_until_any_of_its_layers_changes(forward, learning):
    x = torch.randn(M, DEEP, dtype=BF16, requires_grad=learning)
    for name, (label, change) in product("ac", CHANGES.items()):
        if label == "a bias" and (name, forward) != ("a", gated):  # the others would take more kernels
            continue
        theirs = block(forward, DEEP)
        swap(ours := copy.deepcopy(theirs), m=M)
        with torch.set_grad_enabled(learning), pytest.MonkeyPatch.context() as patch:
            first = ours(x)
            with patch.context() as short:
                short.setattr(_modules, "parameters_of", None)
                assert torch.equal(ours(x), first)
            for model in ours, theirs:
                change(model, name, patch)
            near(ours(x), theirs(x).double(), 8)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_route_holds_only_while_autocast_and_tf32_are_as_they_were(mode, launches):
    layer, single, x = nn.Linear(H, H, False, dtype=BF16), nn.Linear(H, H, False), torch.randn(M, H, dtype=BF16)
    swap(nn.ModuleList([layer, single]))
    with mode():
        for dtype, enabled in [(BF16, False), (torch.float16, True), (BF16, True), (torch.float16, True)] * 2:
            with torch.autocast("cpu", dtype, enabled):
                assert layer(x).dtype == dtype
        single(x.float())
        torch.backends.cuda.matmul.allow_tf32 = True
        try:
            single(x.float())
        finally:
            torch.backends.cuda.matmul.allow_tf32 = False
    assert len(launches) == 9


@torch.no_grad()
def test_a_route_follows_a_weight_that_is_replaced_moved_or_freed():
    layer, x = nn.Linear(H, H, False, dtype=BF16), torch.randn(M, H, dtype=BF16)
    swap(layer)
    layer(x)
    for new in (torch.randn(H, H), torch.randn(H, H).T):
        layer.weight.data = new.to(BF16)
        near(layer(x), x.double() @ layer.weight.double().T)
    layer.weight.data = torch.randn(H * H + 1, dtype=BF16)[1:].view(H, H)
    near(layer(x), x.double() @ layer.weight.double().T)
    layer.weight.data = torch.randn(H, H, dtype=BF16)
    layer.weight.untyped_storage().resize_(0)
    with pytest.raises((GemmeryError, RuntimeError), match=r"no strided memory|out of bounds"):
        layer(x)


def gradients(model, x, how=lambda model, x: model(x)):
    x = x.detach().to(model.a.weight.dtype).requires_grad_()
    how(model, x).double().square().sum().backward()
    found = [each.grad for each in (x, *model.parameters()) if each.grad is not None]
    model.zero_grad()
    return found


def dense(self, x):
    return self.c(self.act(self.a(x)))


def dense_then_dropout(self, x):
    return self.c(F.dropout(self.act(self.a(x)), 0.0))


# The options of the block, the forward pass's epilogue, and the number of GEMMs in the backward pass.
TRAINED = {
    gated: ({}, f"{GATED}, {PAIR}", 6),
    gate_first: ({}, f"{GATED}, {PAIR}", 6),
    dense: ({"bias": True, "activation": nn.GELU()}, "gelu(acc + bias), acc", 4),
    dense_then_dropout: ({"bias": True, "activation": nn.GELU()}, "gelu(acc + bias), acc", 5),
}


@quick
@pytest.mark.parametrize("forward", TRAINED)
def test_the_backward_pass_reads_what_the_forward_kernel_saved(on, forward, launches):
    options, saving, count = TRAINED[forward]
    model, x = block(forward, DEEP, **options).to(on), torch.randn(2, M // 2, DEEP, device=on, dtype=BF16)
    exact = gradients(copy.deepcopy(model).double(), x)
    swap(model, m=M)
    for _ in range(2):
        launches.clear()
        for ours, theirs in zip(gradients(model, x), exact, strict=True):
            near(ours, theirs, 6)
        assert (launches[0], len(launches)) == (saving, 2 + count)


def test_recomputing_saves_no_product():
    model, x, saved = block(gated, DEEP), torch.randn(M, DEEP, dtype=BF16, requires_grad=True), {}
    for recompute in (False, True):
        swap(model, recompute=recompute)
        held = saved[recompute] = set()
        with torch.autograd.graph.saved_tensors_hooks(lambda each: held.add(each.data_ptr()) or each, lambda x: x):  # noqa: B023
            result = model(x)
    assert len(saved[False]) == len(saved[True]) + 2
    assert result.requires_grad


def penalty(model, x):
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return slope


def compiled(model, x):
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend="aot_eager")(x)


WAYS = {
    "a checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=False),
    "twice over": lambda model, x: model(model(x)),
    "a second derivative": penalty,
    "a second derivative of a shared layer": lambda model, x: penalty(lambda x: model.a(model.a(x)), x),
    "compiled": compiled,
    "frozen weights": lambda model, x: model.requires_grad_(False)(x),
}


@pytest.mark.parametrize("way", WAYS)
def test_other_ways_to_train(way):
    model, x = block(gated, DEEP), torch.randn(M, DEEP, dtype=BF16)
    exact = gradients(copy.deepcopy(model).double(), x, WAYS[way] if way != "compiled" else lambda model, x: model(x))
    swap(model)
    for ours, theirs in zip(gradients(model, x, WAYS[way]), exact, strict=True):
        near(ours, theirs, 12)


def test_a_batch_of_upstream_gradients():
    model, x = block(gated, DEEP), torch.randn(M, DEEP, dtype=BF16, requires_grad=True)
    exact, upstream = copy.deepcopy(model).double(), torch.randn(2, M, DEEP, dtype=BF16)
    swap(model)
    (ours,) = torch.autograd.grad(model(x), x, upstream, is_grads_batched=True)
    near(ours, torch.autograd.grad(exact(x.double()), x, upstream.double(), is_grads_batched=True)[0].double(), 8)


@quick
def test_under_autocast_a_weights_gradient_is_never_rounded(on):
    model, x = block(gated, DEEP).to(on).float(), torch.randn(M, DEEP, device=on, dtype=BF16)
    exact = gradients(copy.deepcopy(model).double(), x)
    swap(model, m=M)
    found = gradients(model, x, torch.autocast(on, BF16)(lambda model, x: model(x)))
    for ours, theirs in zip(found, exact, strict=True):
        near(ours, theirs, 6)
    assert not torch.equal(found[1], found[1].to(BF16).float())
    with torch.autocast(on, BF16), torch.no_grad():
        near(model(x), copy.deepcopy(model).double()(x.double()))


@pytest.mark.parametrize(("recompute", "depths"), [(False, [0, H, M]), (True, [DEEP, H, M])])
def test_gemm_saves_its_product_too(recompute, depths, monkeypatch):
    x, w, bias = (torch.randn(shape).div(4).to(BF16).requires_grad_() for shape in ((M, DEEP), (H, DEEP), (H,)))
    result = gemm(x, w.T, epilogue="gelu(acc + bias)", operands={"bias": bias}, recompute=recompute)
    seen = []
    monkeypatch.setattr(_dispatch, "launch", lambda *given: seen.append(given[0][0].shape[-1]) or _call.launch(*given))
    exact = F.gelu(F.linear(x.double(), w.double(), bias.double()))
    for ours, theirs in zip(*(torch.autograd.grad(each.sum(), (x, w, bias)) for each in (result, exact)), strict=True):
        near(ours, theirs.double())
    assert [depth if depth > 8 else 0 for depth in seen] == depths  # a kernel that only has an epilogue may have 8


SIZES = {"hidden_size": H, "intermediate_size": 2 * H, "num_attention_heads": 2, "num_hidden_layers": 1}
T5 = {"d_model": H, "d_ff": H, "d_kv": 32, "num_heads": 2, "num_layers": 1, "vocab_size": H}
WHISPER = {"d_model": H, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": H, "num_mel_bins": 8}
MODELS = {
    "ViT": ("ViTModel", {**SIZES, "image_size": 32, "patch_size": 8}, "gelu(acc + bias)"),
    "Whisper": ("WhisperEncoder", {**WHISPER, "max_source_positions": M}, "gelu(acc + bias)"),
    "Phi3": ("Phi3Model", {**SIZES, "vocab_size": H, "pad_token_id": 0}, GATED),
    "T5": ("T5EncoderModel", T5, "relu(acc)"),
    "T5 gated": ("T5EncoderModel", {**T5, "feed_forward_proj": "gated-gelu"}, "gelu_tanh(acc0) * acc1"),
    "GPT2": ("GPT2Model", {"n_embd": H, "n_layer": 1, "n_head": 2, "vocab_size": H}, "gelu_tanh(acc + bias)"),
    "Llama": ("LlamaModel", {**SIZES, "vocab_size": H, "num_key_value_heads": 1}, PAIR),
    "Qwen3": ("Qwen3Model", {**SIZES, "vocab_size": H, "num_key_value_heads": 1, "head_dim": 32}, PAIR),
}


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_the_models_of_transformers_are_fused(name, launches):
    transformers = pytest.importorskip("transformers")
    (kind, sizes, expected), family = MODELS[name], name.split()[0]
    code = getattr(getattr(transformers.models, family.lower()), f"modeling_{family.lower()}")
    model = getattr(code, kind)(getattr(transformers, f"{family}Config")(**sizes)).to(BF16).eval()
    exact = copy.deepcopy(model).double()
    x = {"ViT": torch.randn(2, 3, 32, 32), "Whisper": torch.randn(1, 8, 2 * M)}.get(name, torch.randint(H, (1, M)))
    x, precise = (x.to(BF16), x.to(BF16).double()) if x.is_floating_point() else (x, x)
    assert expected in swap(model).values()
    near(pickle.loads(pickle.dumps(model))(x)[0], exact(precise)[0], 8)
    assert expected in launches


def test_swap_reports_its_share_of_the_weights_and_why_not_the_rest():
    model = nn.ModuleDict({"words": nn.Embedding(8, H), "head": nn.Linear(H, 8, False), "places": nn.Embedding(4, H)})
    model.update(
        {"wide": nn.Linear(H, 2, False).double(), "norm": nn.RMSNorm(H), "conv": nn.Conv1d(H, 1, 1, bias=False)}
    )
    model["head"].weight = model["words"].weight
    changed = swap(model)
    assert (changed, changed.share) == ({"head": "acc"}, 0.5)
    assert list(changed.left) == ["places.weight", "wide.weight", "norm.weight", "conv.weight"]
    for words in ("took 50.0%", "25.0%   an embedding", "12.5%   it is torch.float64", "Conv1d uses it"):
        assert words in changed.report()
