"""Layers on one input, in training: one node of autograd's graph that behaves as the separate ones did."""

import copy

import pytest

from gemmery._calls.cache import forget_calls
from gemmery._devices import gpu_names
from support.rigs import watch_launches

torch = pytest.importorskip("torch")
nn = torch.nn

from torch.utils.checkpoint import checkpoint  # noqa: E402

from gemmery.torch import swap  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:no GPU was found")
M, H, BF16 = 32, 192, torch.bfloat16


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    torch.manual_seed(0)
    if gpu_names():
        monkeypatch.delenv("GEMMERY_COMPILER", raising=False)
    yield watch_launches(monkeypatch)
    forget_calls()


class Three(nn.Module):
    def __init__(self, bias=False, width=H):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(H, each, bias, dtype=BF16) for each in (width, H, H))

    def forward(self, x):
        q = self.q(x).mul_(2)
        k = self.k(x).tanh()
        return q, k, self.v(x)


def models(on="cpu", **options):
    """The swapped one and its input, then the same in f64."""
    model, x = Three(**options).to(on), torch.randn(2, M // 2, H, dtype=BF16, device=on)
    exact = copy.deepcopy(model).double(), x.double().requires_grad_()
    swap(model, m=M)
    return (model, x.requires_grad_()), exact


def agree(ours, exact):
    for own, true in zip(*([x, *model.parameters()] for model, x in (ours, exact)), strict=True):
        assert (own.grad is None) == (true.grad is None)
        assert own.grad is None or (own.grad.double() - true.grad).norm() <= 2**-6 * true.grad.norm()


def loss(results):
    return sum(each.double().square().sum() for each in results)


@pytest.mark.parametrize(
    ("on", "bias", "width"),
    [("cpu", False, 2 * H), pytest.param("cpu", True, H, marks=pytest.mark.sweep)]
    + [pytest.param("cuda", bias, 2 * H, marks=pytest.mark.gpu) for bias in (False, True)],
)
def test_three_layers_take_two_launches_and_sum_their_inputs_gradient_in_epilogues(on, bias, width, launches):
    both = models(on, bias=bias, width=width)
    for rows in (M // 2, M // 2, 5):
        launches.clear()
        for model, x in both:
            loss(model(x[:, :rows])).backward()
        agree(*both)
        forward = ["acc + bias", "acc0 + bias0, acc1 + bias1"] if bias else ["acc", "acc0, acc1"]
        assert launches == [*forward, "acc", "acc", "acc + d", "acc", "acc + d", "acc"]


def one_at_a_time(model, x):
    for each in model(x):
        loss([each]).backward()


def second_derivative(model, x):
    loss(torch.autograd.grad(loss(model(x)), x, create_graph=True)).backward()


def frozen(*names):
    def run(model, x):
        for name in names:
            getattr(model, name).requires_grad_(False)
        loss(model(x)).backward()

    return run


def hooked(model, x):
    model.q.register_forward_hook(lambda layer, given, result: -3 * result)
    loss(model(x)).backward()


WAYS = {
    "only one result is used": lambda model, x: loss(model(x)[1:2]).backward(),
    "each has its own backward pass": one_at_a_time,
    "a second derivative": second_derivative,
    "a checkpoint": lambda model, x: loss(checkpoint(model, x, use_reentrant=False)).backward(),
    "the pair is frozen": frozen("k", "v"),
    "all are frozen": frozen("q", "k", "v"),
    "the input needs no gradient": lambda model, x: loss(model(x.detach())).backward(),
    "the first has a hook": hooked,
}


@pytest.mark.parametrize("way", WAYS)
def test_gradients_are_those_of_separate_layers(way):
    both = models()
    for model, x in both:
        WAYS[way](model, x)
    agree(*both)


def test_a_later_backward_pass_notices_a_change_to_what_it_reads_and_to_nothing_else():
    (model, x), _ = models()
    q, k, v = model(x)
    loss([q]).backward()
    with torch.no_grad():
        model.q.weight.mul_(2), model.v.weight.mul_(2)
    loss([k]).backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss([v]).backward()
