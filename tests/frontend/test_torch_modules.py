"""The fused modules, `swap`, and the catalogs that they serve from."""

import copy
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest

import gemmery
from gemmery import GemmeryError
from gemmery._devices import gpu_names, open_device
from gemmery.runtime.problem import request_of

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from gemmery.torch import Linear, SwiGLU, gemm, problems, swap  # noqa: E402
from gemmery.torch._fusion import ACTIVATIONS  # noqa: E402

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.filterwarnings("ignore:no GPU was found")
GPU = pytest.param("cuda", marks=pytest.mark.gpu)
quick = pytest.mark.parametrize("on", ["cpu", GPU])
wide = pytest.mark.parametrize("on", [pytest.param("cpu", marks=pytest.mark.sweep), GPU])
M, H, BF16 = 32, 64, torch.bfloat16


@pytest.fixture(autouse=True)
def _seeded(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    if gpu_names():  # host tensors then run on it, and the bundled clang may not know it
        monkeypatch.delenv("GEMMERY_COMPILER", raising=False)


def target():
    return open_device(gpu_names()[0]).target.name if gpu_names() else "gfx942"


class Gated(nn.Module):
    def __init__(self, activation=None, bias=False):
        super().__init__()
        self.w1, self.w3, self.w2 = (nn.Linear(H, H, bias) for _ in range(3))
        self.act = activation or nn.SiLU()

    def forward(self, x):
        return self.w2(self.act(self.w1(x)) * self.w3(x))


class InSteps(Gated):
    def forward(self, hidden):
        """The same, written otherwise."""
        up = self.w3(hidden)
        hidden = F.silu(self.w1(hidden))
        return self.w2(up * hidden)


class Dense(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.dense, self.act = nn.Linear(H, H), activation

    def forward(self, states):
        states = self.dense(states)
        return self.act(states)


class Scaled(Gated):
    def forward(self, x):
        return self.w2(self.act(self.w1(x)) * self.w3(x) * 2)


class Branching(Gated):
    def forward(self, x):
        if self.training:
            x = F.dropout(x)
        return self.w2(self.act(self.w1(x)) * self.w3(x))


class Recording(Gated):
    def forward(self, x):
        self.seen = self.w1(x)
        return self.w2(self.act(self.w1(x)) * self.w3(x))


class Discarding(Gated):
    def forward(self, x):
        _ = torch.relu_(x)
        return self.w2(self.act(self.w1(x)) * self.w3(x))


class Reusing(Gated):
    def forward(self, x):
        hidden = self.w1(x)
        _ = torch.relu_(x)
        return self.w2(self.act(hidden) * hidden)


class Decorated(Gated):
    @torch.no_grad()
    def forward(self, x):
        return self.w2(self.act(self.w1(x)) * self.w3(x))


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Clipped(nn.SiLU):
    def forward(self, x):
        return super().forward(x).clamp(max=1e6)


def agree(ours, theirs, x):
    """Within four roundings to bf16 of the same weights in f64."""
    exact = copy.deepcopy(theirs).double()(x.double())
    result = ours(x)
    assert (result.shape, result.dtype) == (exact.shape, BF16)
    assert (result.double() - exact).norm() < 4 * 2**-9 * exact.norm()


def tokens(on, *shape):
    return torch.randn(*shape or (M,), H, device=on, dtype=BF16)


@quick
def test_modules_share_the_parameters_that_they_are_made_from(on):
    dense, gated = Dense(nn.GELU()).to(on, BF16), Gated().to(on, BF16)
    layer, mlp = Linear.from_torch(dense.dense, activation="gelu"), SwiGLU.from_torch(gated.w1, gated.w3, gated.w2)
    assert (layer.weight is dense.dense.weight, layer.bias is dense.dense.bias) == (True, True)
    assert [*map(id, mlp.parameters())] == [*map(id, gated.parameters())]
    assert [*mlp.state_dict()] == ["gate_proj.weight", "up_proj.weight", "down_proj.weight"]
    agree(layer, dense, tokens(on, 2, M // 2))
    agree(layer, dense, tokens(on)[0])
    agree(mlp, gated, tokens(on))
    loaded = Linear(H, H, device=on, dtype=BF16, activation="gelu")
    loaded.load_state_dict(dense.dense.state_dict())
    agree(loaded, dense, tokens(on))


@wide
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_activation_is_the_same_in_the_kernel_and_in_pytorch(on, name):
    layer, x = Linear(H, H, device=on, activation=name), 5 * torch.randn(M, H, device=on)
    exact = ACTIVATIONS[name](F.linear(x.double(), layer.weight.double(), layer.bias.double()))
    torch.testing.assert_close(layer(x), exact.float())


@pytest.mark.parametrize(
    ("make", "formula"),
    [
        (Gated, "silu(acc0) * acc1"),
        (InSteps, "silu(acc0) * acc1"),
        (lambda: Gated(nn.GELU("tanh"), bias=True), "gelu_tanh(acc0 + bias0) * (acc1 + bias1)"),
        (lambda: Dense(nn.GELU()), "gelu(acc + bias)"),
        (lambda: Dense(nn.ReLU(inplace=True)), "relu(acc + bias)"),
        (lambda: Dense(torch.tanh), "tanh(acc + bias)"),
        *((make, "silu(acc0) * acc1") for make in (Scaled, Branching, Discarding)),
        *((make, None) for make in (Recording, Reusing, Decorated)),
        (lambda: Gated(nn.Mish()), "acc0, acc1"),
        (lambda: Gated(Clipped()), None),
        (lambda: Dense(nn.Mish()), None),
        (lambda: Dense(lambda x: x.relu()), None),
    ],
)
def test_calls_are_fused_only_if_nothing_else_could_see_their_values(make, formula):
    model = make()
    changed = swap(model)
    assert changed.pop("", None) == formula
    assert list(changed) == [name for name, child in model.named_children() if isinstance(child, nn.Linear)]


def test_layers_that_may_compute_something_else_are_left_alone():
    model = nn.ModuleDict({name: nn.Linear(H, H) for name in ("plain", "patched", "parametrized")})
    model.update({"subclass": Doubling(H, H), "f64": nn.Linear(H, H).double(), "mlp": Gated()})
    model["attention"], model["mlp"].w3 = nn.MultiheadAttention(H, 2), Doubling(H, H, bias=False)
    model["patched"].forward = torch.relu
    nn.utils.parametrizations.weight_norm(model["parametrized"])
    assert list(swap(model)) == ["plain", "mlp", "mlp.w1", "mlp.w2"]


@quick
def test_a_swapped_model_keeps_its_identity(on):
    model = nn.Sequential(Gated(), Dense(nn.GELU())).to(on, BF16)
    model[0].w2.weight = model[1].dense.weight
    before, parameters = copy.deepcopy(model), [*model.parameters()]
    assert swap(model, m=M) == swap(model, m=M)
    assert [*model.state_dict()] == [*before.state_dict()]
    assert [*map(id, model.parameters())] == [*map(id, parameters)]
    assert (isinstance(model[0], Gated), type(model[0]).__name__) == (True, "Gated")
    agree(model, before, x := tokens(on))
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for same in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), compiled, lambda x: model[1](model[0](x=x))):
        assert torch.equal(same(x), model(x))


ALTERATIONS = {
    "a hook on a layer": lambda model: model.w1.register_forward_hook(lambda module, given, result: -result),
    "a hook on the activation": lambda model: model.act.register_forward_pre_hook(lambda module, given: -given[0]),
    "another activation": lambda model: setattr(model, "act", nn.Tanh()),
    "an adapter": lambda model: setattr(model, "w3", nn.Sequential(model.w3, nn.ReLU())),
}


@pytest.mark.parametrize("alteration", ALTERATIONS)
@pytest.mark.parametrize("first", [True, False])
def test_hooks_and_adapters_count_whether_they_come_before_the_swap_or_after(alteration, first):
    theirs = Gated().to(BF16)
    ours = copy.deepcopy(theirs)
    for step in (ALTERATIONS[alteration], swap)[:: 1 if first else -1]:
        step(ours)
    ALTERATIONS[alteration](theirs)
    agree(ours, theirs, tokens("cpu"))


def test_problems_are_the_fused_operations_and_those_of_training():
    with torch.device("meta"):
        model = nn.Sequential(Gated(), Dense(nn.GELU()), nn.Linear(H, 8, bias=False))
    found = problems(model, "1..6", target="gfx942", dtype="bf16")
    layers = [("silu(acc0) * acc1", H), ("gelu(acc + bias)", H), ("acc", H), ("acc", 8)]
    assert [(one.epilogue, one.n, one.m) for one in found] == [(*layer, m) for layer in layers for m in (1, 2, 4, 6)]
    assert {request_of(one).operation.a.dtype for one in found} == {"bf16"}
    assert type(model[2]) is nn.Linear
    with torch.no_grad():
        found = problems(model[2], 16, target="gfx942", training=True)
    assert [(one.m, one.n, one.k, one.layout) for one in found] == [
        (16, 8, H, "rcr"),
        (16, H, 8, "rrr"),
        (8, H, 16, "crr"),
    ]


@pytest.mark.parametrize(
    ("on", "training"),
    [
        ("cpu", False),
        pytest.param("cpu", True, marks=pytest.mark.sweep),
        pytest.param("cuda", True, marks=pytest.mark.gpu),
    ],
)
def test_a_catalog_of_its_problems_serves_a_model_with_no_compiling(on, training, tmp_path, monkeypatch):
    # Both are smooth. At ReLU's kink, one rounding turns a whole term of the gradient on or off.
    theirs = nn.Sequential(Gated(), *([Dense(nn.Tanh()), Dense(nn.GELU())] if training else [])).to(on, BF16)
    model, x = copy.deepcopy(theirs), tokens(on).requires_grad_()
    catalog = gemmery.build(shapes=problems(model, M, target=target(), training=training), out=tmp_path)
    monkeypatch.setattr("gemmery._calls.lookup._unbuilt", None)
    assert swap(model, catalog=catalog)["0"] == "silu(acc0) * acc1"
    agree(model, theirs, x)
    agree(model, theirs, tokens(on, 3))
    w = model[0].w1.weight
    for given in (catalog, tmp_path):
        compiled = torch.compile(lambda x, given: gemm(x, w.T, catalog=given), fullgraph=True, backend="eager")
        assert torch.equal(compiled(x, given), model[0].w1(x))
    if training:
        for each in (model, theirs):
            each(x).float().square().sum().backward()
        for ours, eager in zip(model.parameters(), theirs.parameters(), strict=True):
            assert (ours.grad - eager.grad).norm() < 0.05 * eager.grad.norm()
    with pytest.raises(GemmeryError, match=r"has no \S+ instance for"):
        model.half()(x.half())
    with pytest.warns(UserWarning, match="has f16 weights and .* has nothing for f16"):
        swap(model, catalog=catalog)
    if not training:
        with pytest.raises(GemmeryError, match=r"(?s)in the backward pass of 'acc'.*training=True"):
            model.to(BF16)(x).sum().backward()


@quick
def test_a_catalog_of_plain_layers_serves_the_fused_ones_in_parts(on, tmp_path, monkeypatch):
    catalog = gemmery.build(shapes=gemmery.Problem(M, H, H, dtype="bf16", target=target()), out=tmp_path / "catalog")
    monkeypatch.setattr("gemmery._calls.lookup._unbuilt", None)
    for theirs in (Gated(), Gated(bias=True), Dense(nn.GELU())):
        model = copy.deepcopy(theirs.to(on, BF16))
        assert swap(model, catalog=catalog)[""].endswith("in parts, since the catalog lacks it")
        agree(model, theirs, tokens(on))
    agree(torch.compile(model, fullgraph=True, backend="eager"), theirs, tokens(on))


@quick
def test_autocast_runs_a_module_in_its_dtype(on):
    layer, x = Linear(H, H, device=on, activation="gelu"), tokens(on)
    with torch.autocast(on, BF16):
        result = layer(x.float())
    assert torch.equal(result, layer.to(BF16)(x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Linear(H, H, activation="gleu"), "activation 'gleu'"),
        (lambda: Linear.from_torch(Doubling(H, H)), "not a plain nn.Linear"),
        (lambda: SwiGLU.from_torch(nn.Linear(8, H), nn.Linear(H, 8), nn.Linear(8, H)), "gate, up and down"),
        (lambda: swap("model"), "give a torch.nn.Module"),
        (lambda: swap(Gated(), catalog=ROOT / "docs"), "catalog"),
        (lambda: problems(nn.ReLU(), target="gfx942"), "no layer that gemmery can run"),
        (lambda: problems(Gated(), target="gfx942", dtype="i8"), "give f32, f16 or bf16"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(GemmeryError, match=message):
        call()


@pytest.mark.parametrize(
    ("name", "ours"),
    [
        *(("gelu", "gelu"), ("gelu_new", "gelu_tanh"), ("gelu_fast", "gelu_tanh"), ("gelu_pytorch_tanh", "gelu_tanh")),
        *(("quick_gelu", "fastgelu"), ("silu", "silu"), ("gelu_10", None), ("relu2", None)),
    ],
)
def test_the_blocks_of_transformers_are_recognised(name, ours):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": H, "num_attention_heads": 2, "num_hidden_layers": 1, "hidden_act": name}
    with torch.device("meta"):
        llama = swap(transformers.LlamaModel(transformers.LlamaConfig(**sizes)))
        bert = swap(transformers.BertModel(transformers.BertConfig(**sizes)))
    assert llama.get("layers.0.mlp") == (f"{ours}(acc0) * acc1" if ours else "acc0, acc1")
    assert bert.get("encoder.layer.0.intermediate") == (ours and f"{ours}(acc + bias)")
    if ours:
        block, formulas = Dense(transformers.activations.get_activation(name)), []

        def backend(graph, inputs):
            formulas.extend(node.args[5] for node in graph.graph.nodes if "gemmery" in str(node.target))
            return lambda *given: [None]

        swap(block)
        torch.compiler.reset()
        torch.compile(pickle.loads(pickle.dumps(block)), fullgraph=True, backend=backend)(torch.ones(M, H))
        assert formulas == [f"{ours}(acc + bias)"]


@pytest.mark.sweep
def test_whole_models_keep_their_outputs_and_gradients():
    pytest.importorskip("transformers")
    parts = "llama-8b", "phi-3-3.8b", "gpt-2-0.8b", "train-llama-1b", "train-gpt-2-0.8b"
    subprocess.run([sys.executable, ROOT / "benchmarks" / "models.py", "--tiny", *parts], check=True)


@pytest.mark.sweep
def test_the_examples_in_the_manual_run(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "pytorch.md").read_text(encoding="utf-8").replace('"gfx942"', repr(target()))
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
