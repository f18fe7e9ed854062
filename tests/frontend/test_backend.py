"""`torch.compile(backend="gemmery")` from end to end: through Inductor's wrapper, to the kernels."""

import copy
import threading
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch._dynamo.utils import counters  # noqa: E402
from torch._inductor.utils import run_and_get_code  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.nn import functional as F  # noqa: E402

import gemmery  # noqa: E402
from gemmery.codegen.expansion import default_instances  # noqa: E402
from gemmery.runtime.problem import request_of  # noqa: E402
from gemmery.runtime.selection import Family  # noqa: E402
from gemmery.torch._backend import backend, launching  # noqa: E402
from gemmery.torch._backend.repertoire import drawn_sizes, repertoire  # noqa: E402
from support.backend import distance, inputs_of, random_function, with_gradients  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
DEVICES = [pytest.param("cpu", marks=pytest.mark.sweep), pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def _afresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def compiled(function, dynamic=None, mode=None, **options):
    if mode:
        return torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True, mode=mode)
    options = {name.replace("__", "."): value for name, value in options.items()} | {"gemmery.device": "sim:gfx942"}
    return torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True, options=options)


def halves(*shapes, device="cpu"):
    return [torch.randn(shape, device=device).half() for shape in shapes]


def assert_close(results, function, *inputs):
    exact = function(*(each.double() if each.is_floating_point() else each for each in inputs))
    torch.testing.assert_close(results, exact, check_dtype=False, rtol=4e-3, atol=2e-2)


def layer(x, w, bias):
    y = F.linear(x, w, bias)
    return y, y.relu()


def test_the_entry_point_names_the_backend():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert EntryPoint("gemmery", project["entry-points"]["torch_dynamo_backends"]["gemmery"], "").load() is backend


def test_one_graph_launches_plans_at_any_size_and_alignment():
    reports = []
    fast, (w, bias) = compiled(layer, dynamic=True, gemmery__report=reports.append), halves((24, 32), (24,))
    (x,) = halves((2, 5, 32))
    results, (code,) = run_and_get_code(fast, x, w, bias)
    assert_close(results, layer, x, w, bias)
    assert "gemmery_0[s" in code and "extern_kernels." not in code and "torch.ops.gemmery" not in code
    for x in (halves((3, 7, 32))[0], halves(1 + 320)[0][1:].view(2, 5, 32)):
        assert_close(fast(x, w, bias), layer, x, w, bias)
    assert [product.formula for report in reports for product in report.products] == ["t0 = acc + x0; t0, relu(t0)"]


def test_a_cached_graph_runs_and_is_not_mistaken_for_inductors(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    inputs, hits = halves((10, 32), (24, 32), (24,)), []
    for function in (torch.compile(F.linear), compiled(F.linear), compiled(F.linear)):
        torch.compiler.reset()
        counters.clear()
        assert_close(function(*inputs), F.linear, *inputs)
        hits.append(counters["inductor"]["fxgraph_cache_hit"])
    assert hits == [0, 0, 1]


def test_a_graphs_sites_are_planned_together_and_only_once(monkeypatch):
    together, planned = threading.Barrier(2, timeout=10), []

    def plan(call, sizes, among):
        planned.append((call.formula, sizes))
        together.wait()
        return call.formula

    monkeypatch.setattr(launching.Call, "plan", plan)
    monkeypatch.setattr(launching.Call, "request", lambda call, sizes: None)
    monkeypatch.setattr(launching.os, "sched_getaffinity", lambda process: {0, 1})
    graph = launching.Graph()
    first, second, _ = (graph.site(*site, None) for site in [(name, 1, 1, "cpu", None, own) for name, own in SITES])
    assert (first[5, 7], second[7,], first[5, 7]) == ("first", "second", "first")
    assert sorted(planned) == [("first", (5, 7)), ("second", (7,))]


SITES = ("first", ("s0", "s1")), ("second", ("s1",)), ("not yet known", ("u0",))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gemmery.reprot": print}, "gemmery.report"),
        ({"gemmery.report": True}, "give a function"),
        ({"max_autotun": True}, "Unexpected optimization option"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(RuntimeError, match=message):
        torch.compile(lambda x: x @ x, backend=backend, options=options)(torch.ones(2, 2))


def test_a_users_own_pass_still_runs_first():
    seen, inputs = [], halves((10, 32), (24, 32), (24,))
    own = lambda graph: seen.extend(node.target for node in graph.nodes)  # noqa: E731
    assert_close(compiled(F.linear, post_grad_custom_pre_pass=own)(*inputs), F.linear, *inputs)
    assert torch.ops.aten.addmm.default in seen


def sliced(x, w, r):
    return F.linear(x[1:, 8:], w[8:, :24]) * r[1:, 0, None] + r[1:, 8:24]


def written(x, w, r):
    y = F.linear(x, w)
    x.mul_(2)
    r[:, :8] += y[:, 8:16]
    return y.tanh() + r, x[0]


def branching(x, w, r):
    return torch.cond(r.sum() > 0, lambda: F.linear(x, w).relu(), lambda: F.linear(x, w) - r)


def selected(x, w, r):
    return (x[r[:, 0] > 0] @ w.T).relu(), (x[r[:, 0] > 100] @ w.T).relu()


def masks(x, w, r):
    y = torch.where(r.cumsum(1) > 0, x @ w.T, 1)
    return y, y > 0, torch.cat([(x @ w.T).T, r.T])


def transposed(x, w, r):
    y = r.T.contiguous().T.cos() + x @ w.T
    return y, y.T.view(-1).exp(), y.amax(0)


def unread(x, w, r):
    y = x @ w.T
    return y.relu(), y.exp()[:0].sum()


def side_by_side(x, w, r):
    y = (x @ w.T).view(2, 5, 24)
    return torch.cat([y.relu(), y * r.view(2, 5, 24)], -1), y.tanh()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("function", [sliced, written, branching, selected, masks, transposed, unread, side_by_side])
def test_graphs_that_are_hard_for_the_wrapper(function, device):
    inputs = halves((10, 32), (24, 32), (10, 24), device=device)
    inputs[1] /= 4
    before, reports = [each.clone() for each in inputs], []
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        results = compiled(function, gemmery__report=reports.append)(*inputs)
    assert_close((results, inputs), lambda *exact: (function(*exact), list(exact)), *before)
    assert function is not transposed or results[0].stride() == (1, 10)
    assert reports and all(product.formula for report in reports for product in report.products)


@pytest.mark.sweep
def test_the_cpp_wrapper_calls_the_operator():
    inputs = halves((2, 5, 32), (24, 32), (24,))
    assert_close(compiled(layer, cpp_wrapper=True)(*inputs), layer, *inputs)
    inputs = halves((10, 32), (24, 32), (10, 24))
    assert_close(compiled(side_by_side, cpp_wrapper=True)(*inputs), side_by_side, *inputs)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(8))
def test_random_graphs_whose_buffers_are_padded(seed):
    """On a GPU, Inductor pads long rows. Some of the gradients cancel to zero."""
    function, padding = random_function(seed), {"disable_padding_cpu": False, "padding_stride_threshold": 4}
    fast = compiled(make_fx(function)(*inputs_of(function)), **padding)
    ours, theirs = (with_gradients(each, inputs_of(function, grad=bool(seed % 2))) for each in (fast, function))
    assert all((one - other).norm() <= 1e-4 * max(other.norm(), 1) for one, other in zip(ours, theirs, strict=True))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.gate, self.up = nn.RMSNorm(width), nn.Linear(width, 2 * width), nn.Linear(width, 2 * width)
        self.down, self.last = nn.Linear(2 * width, width), nn.Linear(width, width)

    def forward(self, x):
        y = self.norm(x)
        return self.last(x + self.down(F.silu(self.gate(y)) * self.up(y))).relu()


def step(function, model, x, autocast):
    model.zero_grad()
    with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
        y = function(x)
    y.float().square().sum().backward()
    return [y.detach().clone(), *(each.grad.clone() for each in model.parameters())]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("autocast", "mode"), [(False, "reduce-overhead"), (True, None)])
def test_training_is_as_close_to_f64_as_pytorchs(device, autocast, mode, monkeypatch):
    """With CUDA graphs, each size is warmed up, recorded and then replayed, on other values each time."""
    if mode and device == "cpu" and torch.cuda.is_available():
        pytest.skip("CPU tensors are left to Inductor here")
    monkeypatch.setattr("gemmery._calls.ahead._telling_sizes", lambda: (60, 231))  # building for every size is slow
    width, dtype = 256 if device == "cuda" else 32, torch.float32 if autocast else torch.bfloat16
    model = Block(width).to(device, dtype)
    exact, fast = copy.deepcopy(model).double(), compiled(model, dynamic=True, mode=mode)
    counters.clear()
    for length in (20, 20, 20, 77, 77, 77, 20):
        x = torch.randn(3, length, width, device=device, dtype=dtype)
        wanted = step(exact, exact, x.double(), False)
        ours, theirs = (distance(step(each, model, x, autocast), wanted) for each in (fast, model))
        assert ours <= 1.25 * theirs
    assert device == "cpu" or not counters["inductor"]["cudagraph_skips"]


def test_a_few_instances_serve_every_length_of_a_batched_product():
    def request(batch, length):
        return request_of(gemmery.Problem(length, length, 64, batch=batch, dtype="bf16", target="sm_90a"))

    few = Family(one.record for one in repertoire([request(*sizes) for sizes in drawn_sizes((48, 200))]))
    whole = Family(one.record for one in default_instances(request(1, 8).target, request(1, 8).operation))
    others = [request(batch, length) for batch in (5, 64, 700) for length in (2, 33, 128, 197, 1000, 4096)]
    slowdowns = [few.choose(each).estimate.seconds / whole.choose(each).estimate.seconds for each in others]
    assert len(few.records) <= 20 and sum(slowdowns) / len(slowdowns) < 1.05


@pytest.mark.gpu
def test_a_kernel_of_inductors_waits_before_it_loads_what_it_stored():
    def normalised(tokens, table):
        y = F.embedding(tokens, table)
        return y, y * y.square().mean(-1, keepdim=True).rsqrt(), table @ table.T

    inputs = torch.randint(9, (4096,), device="cuda"), torch.randn(9, 4000, device="cuda")
    results, (code,) = run_and_get_code(compiled(normalised), *inputs)
    assert_close(results, normalised, *inputs)
    assert code.index("tl.store(out_ptr0") < code.index("tl.debug_barrier()") < code.index("tl.load(out_ptr0")


@pytest.mark.gpu
def test_no_new_length_waits_for_a_compiler(monkeypatch):
    def attention(q, k, v):
        return (q @ k.mT / 8).softmax(-1) @ v

    fast = compiled(attention, dynamic=True)
    fast(*halves(*[(12, 200, 64)] * 3, device="cuda"))
    monkeypatch.setattr("gemmery._calls.on_demand.build_instances", lambda *_, **__: pytest.fail("it compiled"))
    for batch, length in (3, 17), (40, 64), (7, 333), (96, 512), (2, 2049), (200, 8), (16, 1000):
        inputs = halves(*[(batch, length, 64)] * 3, device="cuda")
        assert_close(fast(*inputs), attention, *inputs)
