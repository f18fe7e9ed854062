"""peft's LoRA layers, swapped, beside peft's own."""

import copy
import pickle

import pytest

from gemmery._calls.cache import forget_calls
from gemmery._devices import gpu_names
from support.rigs import watch_launches

torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
nn = torch.nn

from torch.utils.checkpoint import checkpoint  # noqa: E402

from gemmery.torch import swap  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:no GPU was found")
M, H, BF16 = 32, 192, torch.bfloat16
FUSED = ["acc", "scaling * acc", "acc + d"]


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    torch.manual_seed(0)
    if gpu_names():
        monkeypatch.delenv("GEMMERY_COMPILER", raising=False)
    yield watch_launches(monkeypatch)
    forget_calls()


def config(**options):
    return peft.LoraConfig(r=16, lora_alpha=48, target_modules=["0"], init_lora_weights=False, **options)


def models(on="cpu", dtype=BF16, **options):
    """The swapped one, and peft's."""
    theirs = peft.get_peft_model(nn.Sequential(nn.Linear(H, H, False, on, dtype)), config(**options))
    swap(ours := copy.deepcopy(theirs), m=M)
    return ours, theirs


def assert_alike(both, run=lambda model, x: model(x), rows=M // 2):
    weight, found = next(both[0].parameters()), []
    x = torch.randn(2, rows, H).to(weight)
    for model in both:
        torch.manual_seed(1)
        model.zero_grad()
        if (result := run(model, own := x.clone().requires_grad_())).requires_grad:
            result.double().square().sum().backward()
        found.append([result, own.grad, *(each.grad for each in model.parameters())])
    for ours, theirs in zip(*found, strict=True):
        assert (ours is None) == (theirs is None)
        assert ours is None or (ours.dtype == theirs.dtype and (ours - theirs).norm() <= 2**-6 * theirs.norm())


@pytest.mark.parametrize(
    ("on", "autocast"),
    [
        ("cpu", False),
        pytest.param("cpu", True, marks=pytest.mark.sweep),
        *(pytest.param("cuda", each, marks=pytest.mark.gpu) for each in (False, True)),
    ],
)
def test_an_adapter_takes_two_launches_and_four_in_the_backward_pass(on, autocast, launches):
    both = models(on, torch.float32 if autocast else BF16)
    for rows, scaling in (M // 2, 3.0), (M // 2, 3.0), (5, 3.0), (5, -7):
        launches.clear()
        for model in both:
            model.base_model.model[0].scaling["default"] = scaling
        assert_alike(both, torch.autocast(on, BF16, autocast)(lambda model, x: model(x)), rows)
        assert launches == [*FUSED, "acc", "scaling * acc", "acc", "acc", "acc"]


def frozen(*parts):
    def run(model, x):
        for name, parameter in model.named_parameters():
            parameter.requires_grad &= not any(part in name for part in parts)
        return model(x)

    return run


def disabled(model, x):
    with model.disable_adapter():
        return model(x)


def merged(model, x):
    model.merge_adapter()
    return model(x)


def hooked(part):
    def run(model, x):
        model.get_submodule(f"base_model.model.0.{part}").register_forward_hook(lambda layer, given, y: -2 * y)
        return model(x)

    return run


def two_adapters(model, x):
    model.add_adapter("other", config())
    model.base_model.set_adapter(["default", "other"])
    return model(x)


WAYS = {
    "with no gradient": torch.no_grad()(lambda model, x: model(x)),
    "a checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=False),
    "A is frozen": frozen("lora_A"),
    "both are frozen": frozen("lora_A", "lora_B"),
    "disabled": disabled,
    "merged": merged,
    "a hook on the base layer": hooked("base_layer"),
    "a hook on the dropout": hooked("lora_dropout.default"),
    "a hook on B": hooked("lora_B.default"),
    "two adapters": two_adapters,
    "a second derivative": lambda model, x: torch.autograd.grad(model(x).square().sum(), x, create_graph=True)[0],
    "a mixed batch": lambda model, x: model.eval()(x, adapter_names=["default", "__base__"]),
    "pickled": lambda model, x: pickle.loads(pickle.dumps(model))(x),
    "compiled": lambda model, x: torch.compile(model, fullgraph=True, backend="aot_eager")(x),
}


@pytest.mark.sweep
@pytest.mark.parametrize("way", WAYS)
def test_it_does_what_pefts_code_does(way):
    assert_alike(models(), WAYS[way])


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
@pytest.mark.parametrize(("option", "fused"), [("lora_dropout", True), ("use_dora", False), ("lora_bias", False)])
def test_pefts_options_hold(option, fused, launches):
    assert_alike(models(**{option: 0.5 if fused else True}))
    assert (launches[:3] == FUSED) == fused


def test_an_input_from_inference_mode_trains_the_adapter():
    both, x = models(), torch.randn(2, M // 2, H, dtype=BF16)
    with torch.inference_mode():
        features = x.clone()
    for given in x, features:  # the first leaves a route
        assert_alike(both, lambda model, _, given=given: model(given))


class Packed(nn.Module):
    """As a quantiser's layer, it has no `weight`."""

    in_features = out_features = H

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(H, H, dtype=BF16))

    def forward(self, x):
        return x @ self.table


@pytest.mark.filterwarnings("ignore:Unsupported layer type")
def test_the_base_layer_may_be_of_any_kind(launches):
    (own := config())._register_custom_module({Packed: peft.tuners.lora.Linear})
    theirs = peft.get_peft_model(nn.Sequential(Packed()), own)
    swap(ours := copy.deepcopy(theirs), m=M)
    assert_alike((ours, theirs))
    assert launches[:2] == FUSED[1:]


def test_a_forward_that_reads_anything_new_is_left_alone(monkeypatch):
    forward = peft.tuners.lora.Linear.forward
    monkeypatch.setattr(forward, "__code__", forward.__code__.replace(co_names=(*forward.__code__.co_names, "new")))
    assert "base_model.model.0" not in swap(models()[1])
