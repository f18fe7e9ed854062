"""`swap(model, quantize=...)` on plain modules."""

import copy
import io
import weakref

import pytest

import gemmery
from gemmery import GemmeryError
from gemmery._calls.cache import forget_calls
from support.rigs import watch_launches

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

import gemmery.torch  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:no GPU was found")


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(*sizes, bias=False) for sizes in ((128, 256), (128, 256), (256, 64)))
        self.act = nn.SiLU()

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


def quantised(seed=0, format="i4/128", device="cpu"):
    torch.manual_seed(seed)
    model = Gated().to(device, torch.bfloat16)
    gemmery.torch.swap(model, quantize=format)
    return model


def expected(model, x):
    gate, up, down = (layer.matrix.dequantize().double() for layer in (model.gate, model.up, model.down))
    return (nn.functional.silu(x.double() @ gate.T) * (x.double() @ up.T)) @ down.T


def assert_near(got, exact):
    assert (got.double() - exact).norm() < 2**-7 * exact.norm()


@pytest.fixture
def x():
    return torch.randn(2, 3, 128, generator=torch.Generator().manual_seed(1)).bfloat16()


def test_weights_are_freed_and_the_gate_is_fused(x):
    model = Gated().bfloat16()
    weight, layer, before = weakref.ref(model.up.weight), model.up, model.up.weight.detach().float()
    changed = gemmery.torch.swap(model, quantize="i4/128")
    assert (weight(), model.up, changed[""], changed.share) == (None, layer, "silu(acc0) * acc1", 1)
    assert (layer.matrix.dequantize() - before).abs().max() <= before.abs().max() / 7
    assert sum(each.nbytes for each in model.state_dict().values()) < 0.27 * 2 * (2 * 128 + 64) * 256
    assert_near(model(x), expected(model, x))


@pytest.mark.parametrize("on", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_two_layers_on_one_input_take_one_launch_and_follow_their_arrays(on, x, monkeypatch):
    class Pair(Gated):
        def forward(self, x):
            return self.gate(x), self.up(x)

    torch.manual_seed(0)
    model, x, launches = Pair().to(on, torch.bfloat16), x.to(on), watch_launches(monkeypatch)
    gemmery.torch.swap(model, quantize="i4/128", m=6)
    for factor in 1, 3:
        exact = [x.double() @ layer.matrix.dequantize().double().T for layer in (model.gate, model.up)]
        model.up.scales = model.up.scales * -(2**factor)
        first, second = model(x)
        assert_near(first, exact[0])
        assert_near(second, exact[1] * -(2**factor))
    assert launches == ["acc0, acc1"] * 2
    old = weakref.ref(model.up.data)
    model.to("meta")
    assert old() is None
    forget_calls()


def test_it_saves_and_loads_and_its_codes_survive_a_change_of_type(x):
    model, other, file = quantised(), quantised(seed=1), io.BytesIO()
    other.load_state_dict(model.state_dict())
    torch.save(model, file)
    converted = copy.deepcopy(model).half().bfloat16()
    for each in other, torch.load(io.BytesIO(file.getvalue()), weights_only=False), converted:
        assert each(x).equal(model(x))
    state = {key: each.to(torch.uint8) if "scales" in key else each for key, each in model.state_dict().items()}
    with pytest.raises(GemmeryError, match=r"gate\.scales is torch\.uint8"):
        other.load_state_dict(state)


def test_a_wrong_argument_changes_nothing_and_shared_or_odd_weights_stay():
    model = nn.Sequential(nn.Embedding(8, 16), nn.Linear(16, 8), nn.Linear(7, 8), nn.Linear(8, 8)).to("meta")
    model[1].weight = model[0].weight
    for wrong in {"quantize": "i3/128"}, {"quantize": "bf16"}, {"quantize": "i4/32", "m": "none"}:
        with pytest.raises(GemmeryError):
            gemmery.torch.swap(model, **wrong)
    assert not hasattr(model[3], "matrix")
    gemmery.torch.swap(model, quantize="i4/32")
    assert [hasattr(layer, "matrix") for layer in model] == [False, False, False, True]


def test_a_weight_that_is_used_without_its_layer_stays():
    class Direct(Gated):
        def forward(self, x):
            return self.down(self.gate(x.to(self.gate.weight.dtype)) * (x @ self.up.weight.T))

    gemmery.torch.swap(model := Direct().to("meta"), quantize="i4/32")
    assert [hasattr(layer, "matrix") for layer in (model.gate, model.up, model.down)] == [True, False, True]


@pytest.mark.sweep
def test_problems_give_its_catalog_from_the_meta_device(x, tmp_path, gpu_objects, monkeypatch):
    gemmery.build(shapes=gemmery.torch.problems(quantised(device="meta"), 6, target="gfx942"), out=tmp_path)
    model = quantised()
    monkeypatch.setenv("GEMMERY_COMPILE", "0")
    assert gemmery.torch.swap(model, catalog=tmp_path)[""] == "silu(acc0) * acc1"
    assert_near(model(x), expected(model, x))


@pytest.mark.sweep
def test_it_compiles_whole_and_passes_gradients(x):
    model = quantised()
    with torch.no_grad():
        assert torch.compile(model, fullgraph=True, backend="aot_eager")(x).equal(model(x))
    x.requires_grad_()
    got, exact = (torch.autograd.grad(y.square().sum(), x)[0] for y in (model(x), expected(model, x)))
    assert (got - exact).norm() < 2**-5 * exact.norm()


@pytest.mark.gpu
def test_on_a_gpu_under_cuda_graphs(x):
    if not torch.cuda.is_available():
        pytest.skip("this torch has no GPU support")
    model, x = quantised(device="cuda"), x.cuda()
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(3):
            assert_near(compiled(x), expected(model, x))
