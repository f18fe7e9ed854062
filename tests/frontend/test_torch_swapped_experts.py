"""`swap` and `problems` on transformers' expert layers."""

import copy
import pickle

import pytest

import gemmery
from gemmery._calls.cache import forget_calls
from support.rigs import watch_launches

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
import gemmery.torch  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:no GPU was found")
COMMON = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
COMMON |= {"vocab_size": 32, "num_experts_per_tok": 3, "intermediate_size": 16, "pad_token_id": 0}
MODELS = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 16},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16},
}
GATED = "acc1 * silu(acc0)"


def model_of(kind="qwen3_moe"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **COMMON, **MODELS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    with torch.no_grad():
        for parameter in model.model.layers[0].mlp.parameters():
            parameter.normal_(std=0.3)
    return model


def block_and_reference(kind="qwen3_moe"):
    block = model_of(kind).model.layers[0].mlp
    return block, copy.deepcopy(block)


def assert_alike(block, reference, call=None, backward=True):
    x = torch.randn(1, 11, 32, generator=torch.Generator().manual_seed(1), requires_grad=True)
    found = []
    for module, run in (block, block if call is None else call), (reference, reference):
        y = run(x)
        y = y[0] if isinstance(y, tuple) else y
        found.append([y, *(torch.autograd.grad(y.square().sum(), [x, *module.parameters()]) if backward else ())])
    for one, other in zip(*found, strict=True):
        assert (one - other).norm() <= 1e-5 * other.norm()


@pytest.fixture
def launches(monkeypatch):
    yield watch_launches(monkeypatch)
    forget_calls()


def test_swap_takes_the_experts_forward_and_backward(launches):
    block, reference = block_and_reference()
    changed = gemmery.torch.swap(block)
    assert changed == {"experts": f"experts, {GATED}"}
    assert list(changed.left) == ["gate.weight"]
    assert_alike(block, reference)
    launches.clear()
    with torch.no_grad():
        assert_alike(block, reference, backward=False)
    assert launches == [GATED, "acc"]


@pytest.mark.sweep
def test_a_gate_in_every_other_column_runs_in_parts(launches):
    block, reference = block_and_reference("gpt_oss")
    assert gemmery.torch.swap(block)["experts"] == "experts, in parts"
    assert_alike(block, reference)
    assert launches[:2] == ["acc + bias"] * 2


@pytest.mark.sweep
@pytest.mark.parametrize("interleaved", [False, True])
def test_the_formula_and_the_order_of_columns_come_from_the_modules_own_gate(interleaved):
    from transformers.integrations.moe import use_experts_implementation

    @use_experts_implementation(has_bias=True)
    class Experts(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.limit = 4, 0.7
            shapes = {
                "gate_up_proj": (32, 32),
                "down_proj": (32, 16),
                "gate_up_proj_bias": (32,),
                "down_proj_bias": (32,),
            }
            for name, shape in shapes.items():
                setattr(self, name, torch.nn.Parameter(torch.randn(4, *shape) / 3))

        def _apply_gate(self, both):
            gate, up = (both[..., ::2], both[..., 1::2]) if interleaved else both.chunk(2, dim=-1)
            return gate.clamp(max=self.limit) * torch.sigmoid(up * 1.5)

    block, reference = block_and_reference()
    block.experts = Experts(block.experts.config)
    block.experts.config._experts_implementation = "batched_mm"
    reference.experts = copy.deepcopy(block.experts)
    assert "min(acc0 + bias0, 0.7)" in gemmery.torch.swap(block)["experts"]
    assert_alike(block, reference)
    block.experts.limit = reference.experts.limit = 0.1
    assert_alike(block, reference)


def test_what_gemmery_cannot_run_goes_to_the_earlier_implementation(launches):
    block, reference = block_and_reference()
    gemmery.torch.swap(block)
    gemmery.torch.swap(block)
    x = torch.randn(1, 5, 32)
    with torch.utils.flop_counter.FlopCounterMode(display=False):
        assert torch.equal(block(x), reference(x))
    assert torch.equal(block.double()(x.double()), reference.double()(x.double()))
    assert not launches


@pytest.mark.sweep
@pytest.mark.parametrize("by_name", [False, True])
def test_it_compiles_whole_and_survives_pickling(by_name, launches):
    block, reference = block_and_reference()
    if by_name:
        gemmery.torch.register_experts()
        block.experts.config._experts_implementation = "gemmery"
    else:
        gemmery.torch.swap(block)
    block = pickle.loads(pickle.dumps(block))
    assert_alike(block, reference, torch.compile(block, backend="aot_eager", fullgraph=True))
    assert launches


@pytest.mark.sweep
def test_a_whole_model_generates_the_same_tokens():
    model, prompt = model_of(), torch.tensor([[3, 1, 4, 1, 5]])
    expected = model.generate(prompt, max_new_tokens=3, do_sample=False)
    assert gemmery.torch.swap(model).share > 0.85
    assert torch.equal(model.generate(prompt, max_new_tokens=3, do_sample=False), expected)
    assert model.config._experts_implementation == "gemmery"


@pytest.mark.sweep
@pytest.mark.parametrize("kind", MODELS)
def test_a_catalog_from_problems_has_all_that_training_calls(kind, tmp_path, launches):
    block, reference = block_and_reference(kind)
    problems = gemmery.torch.problems(block, m=11, target="gfx942", training=True)
    gemmery.build(shapes=problems, out=tmp_path)
    assert "experts" in gemmery.torch.swap(block, catalog=tmp_path)
    assert_alike(block, reference)
    with torch.no_grad():
        assert_alike(block, reference, backward=False)
    assert len(launches) >= 2 + 4 + 2  # forward, backward with gate and up joined, and inference


@pytest.mark.sweep
def test_a_catalog_without_experts_leaves_them_alone(tmp_path):
    gemmery.build(gemmery.Spec(dtypes="f32", tiles=(32, 32, 16)), "gfx942", out=tmp_path)
    block, _ = block_and_reference()
    assert not gemmery.torch.swap(block, catalog=tmp_path)
    assert block.experts.config._experts_implementation == "eager"
