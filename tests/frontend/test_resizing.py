"""A layer's call at a new length skips binding and ranking, and must send the driver what a first call would."""

import random

import pytest

import gemmery
from gemmery._calls import ahead, arrays, lookup, prepared, ready, winners
from gemmery._calls.cache import forget_calls
from gemmery._settings import Settings
from gemmery.runtime import launch
from gemmery.runtime.problem import request_of
from gemmery.runtime.selection import Family
from support.idle_gpu import Compiler, IdleGpu, gated_mlp

torch = pytest.importorskip("torch")

from gemmery.torch import swap  # noqa: E402

BF16 = torch.bfloat16


class Listener(IdleGpu):
    """It keeps all that a driver would be told. A tensor map is a digest of what it describes."""

    def __init__(self):
        super().__init__()
        self.sent = []

    def launcher(self, key, image, dispatch):
        return lambda arguments, stream: self.sent.append((key, dispatch, arguments))

    def encoder(self, tensor_map):
        return lambda address: str(hash((tensor_map, address))).encode()

    def fill(self, *given):
        self.sent.append(given)

    def allocate(self, *_):
        return type("Memory", (), {"address": 1 << 20})


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """CPU tensors pass for its own. Addresses follow from shapes, so that two runs can be compared."""
    gpu, view = Listener(), arrays._Torch.view

    def address(tensor):
        if tensor.dtype is torch.int8:
            return 1 << 20
        return (tensor.untyped_storage().nbytes() << 32) + tensor.storage_offset() * tensor.itemsize

    monkeypatch.setattr(arrays._Torch, "view", lambda *a: view(*a)._replace(device=gpu.name, address=address(a[1])))
    for kind in map(arrays.kind_of, (torch.empty(1), torch.nn.Parameter())):
        monkeypatch.setattr(kind, "address", address)
        monkeypatch.setattr(kind, "form_test", arrays._Torch(torch).form_test)
    monkeypatch.setenv("GEMMERY_CACHE", str(tmp_path))
    monkeypatch.delenv("GEMMERY_COMPILE", raising=False)
    monkeypatch.setattr("gemmery.codegen.builder.find_toolchain", lambda *_: Compiler())
    monkeypatch.setattr(prepared, "check_overlaps", lambda *_: None)
    monkeypatch.setattr("gemmery._calls.choosing.open_device", lambda _: gpu)
    monkeypatch.setattr("gemmery.torch._workload.gpu_of", lambda _: gpu)
    yield gpu
    forget_calls()


def afresh():
    forget_calls()
    winners.forget()
    launch._shared_maps.clear()


@pytest.mark.parametrize(
    ("training", "most"),
    [(False, 200), *(pytest.param(*each, marks=pytest.mark.sweep) for each in ((False, 4096), (True, 1200)))],
)
def test_a_new_length_needs_no_binding_or_ranking_and_launches_as_a_first_call_does(gpu, training, most, monkeypatch):
    draw = random.Random(0)
    model = torch.nn.Sequential(gated_mlp(512), torch.nn.Linear(512, 72, dtype=BF16))
    swap(model, m=f"1..{most}")

    def sent(batch, tokens):
        gpu.sent.clear()
        with torch.set_grad_enabled(training):
            result = model(x := torch.empty(batch, tokens, 512, dtype=BF16, requires_grad=training))
        found = torch.autograd.grad(result, [x, *model.parameters()], torch.empty_like(result)) if training else ()
        return list(gpu.sent), [(each.shape, each.stride(), each.dtype) for each in (result, *found)]

    shapes = [(batch := draw.choice((1, 1, 2, 5)), round((most // batch) ** draw.uniform(0.3, 1))) for _ in range(100)]
    shapes += [(7, 1), (1, 2), (1, most)]
    sent(1, 9)
    with monkeypatch.context() as patch:
        patch.delattr(prepared, "bind")
        patch.delattr(Family, "choose")
        derived = [sent(*shape) for shape in shapes]
    assert len({one[0] for launches, _ in derived for one in launches}) > 5  # so many instances
    for shape, found in zip(shapes, derived, strict=True):
        afresh()
        assert found == sent(*shape), shape


@torch.no_grad()
def test_an_input_that_differs_in_more_than_its_length_is_bound_again(gpu):
    swap(layer := torch.nn.Linear(256, 64, dtype=BF16), m="1..20")
    wide = torch.empty(20, 264, dtype=BF16)
    inputs = wide[:12, :256], wide.flatten()[1 : 1 + 13 * 256].view(13, 256), torch.empty(1, 256, dtype=BF16)
    for x in inputs:
        runs = []
        for earlier in ([torch.empty(9, 256, dtype=BF16)], []):
            afresh()
            for each in (*earlier, x):
                gpu.sent.clear()
                layer(each)
            runs.append(list(gpu.sent))
        assert runs[0] == runs[1] != []


@torch.no_grad()
def test_the_last_token_of_a_sequence_of_a_new_length_is_not_bound_again(gpu, monkeypatch):
    swap(head := torch.nn.Linear(256, 64, dtype=BF16), m=1)
    head(torch.empty(1, 9, 256, dtype=BF16)[:, -1:])
    monkeypatch.delattr(prepared, "bind")
    monkeypatch.setattr("gemmery.torch._layers.admitted", None)
    assert head(torch.empty(1, 13, 256, dtype=BF16)[:, -1:]).shape == (1, 1, 64)
    assert gpu.sent[0][:2] == gpu.sent[-1][:2]


@pytest.mark.parametrize(("target", "axis"), [("sm_90a", "m"), ("sm_90a", "k"), ("gfx942", "m")])
def test_a_sweep_gives_what_selection_chooses_at_each_size(target, axis):
    layout = "rcr" if axis == "m" else "crr"
    sweep = ahead.Sweep(request_of(gemmery.Problem(768, 320, 2048, target=target, dtype="bf16", layout=layout)), axis)
    sizes = [*range(1, 50), *range(250, 290), *range(4090, 4130), *range(2**24 - 20, 2**24 + 20)]
    settings = Settings.current()
    verdicts = [ready.ranked_family(each, None, settings).choose(each) for each in map(sweep.at, sizes)]
    chosen = [(size, each.instance, each.estimate.splits) for size, each in zip(sizes, verdicts, strict=True)]
    assert list(ahead._winners(sweep, sizes, settings)) == chosen


def test_the_sizes_that_are_swept_find_the_winners_of_a_narrow_layer_above_8192_rows():
    sweep = ahead.Sweep(request_of(gemmery.Problem(16866, 64, 512, target="sm_90a", dtype="bf16")), "m")
    swept = [size for size in ahead._telling_sizes() if 8192 < size < 20000]
    found, needed = (
        {record.name for _, record, _ in ahead._winners(sweep, sizes, Settings.current())}
        for sizes in (swept, range(16800, 17000))
    )
    assert needed <= found


@pytest.mark.sweep
@pytest.mark.parametrize(("autocast", "dropout"), [(False, 0.0), (False, 0.1), (True, 0.0)])
def test_a_lora_adapters_kernels_are_foreseen_at_every_length(gpu, autocast, dropout, monkeypatch):
    peft = pytest.importorskip("peft")
    dtype, config = torch.float32 if autocast else BF16, peft.LoraConfig(target_modules=["0"], lora_dropout=dropout)
    swap(model := peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(512, 256, dtype=dtype)), config), m="2..90")
    monkeypatch.delattr(lookup, "ranked_family")
    for rows in 90, 17, 64:
        gpu.sent.clear()
        with torch.autocast("cpu", BF16, autocast):
            result = model(torch.empty(rows, 512, dtype=dtype, requires_grad=True))
        result.backward(torch.empty_like(result))
        assert [dispatch.kernel for _, dispatch, _ in gpu.sent].count("gemm") == 8
