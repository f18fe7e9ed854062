"""`moe` and `plan_moe`."""

import mmap

import numpy as np
import pytest

import gemmery
from gemmery import GemmeryError
from gemmery._experts import calls
from support.experts import BF16, ROUTINGS, assert_near, layer, routing, stacks, swiglu
from support.reference import normal, wide
from support.rigs import on_cdna, on_cdna_and_gpu, on_gpu

SIM = "sim:gfx942"
G, H, I = 6, 64, 32  # noqa: E741


def usual(tokens=5, top=2, kind="random", experts=G):
    gate, up, down = stacks(experts, H, I)
    return normal(1, tokens, H, dtype=BF16), (gate.mT, up.mT), down.mT, *routing(kind, tokens, top, experts)


def run(rig, x, ups, down, ids, weights, **options):
    """In a poisoned workspace of just the size that is asked for."""
    given = rig.put(x), tuple(map(rig.put, ups)), rig.put(down), rig.put(ids), rig.put(weights)
    out = rig.blank((len(x), down.shape[2]), x.dtype)
    plan = gemmery.plan_moe(*given, out=out, device=rig.device, **options)
    assert plan(*given, out=out, workspace=rig.blank((plan.workspace_bytes,), np.int8)) is out
    return rig.get(out)


@pytest.mark.parametrize("kind", ROUTINGS)
def test_each_kind_of_routing(rig, kind):
    for tokens, top in ((1, 1), (1, 3), (3, 2), (13, 3)):  # only the last has a sort
        arguments = usual(tokens, top, kind)
        assert_near(run(rig, *arguments), layer(*arguments))


@on_cdna_and_gpu
def test_more_slots_than_the_sort_has_threads(rig):
    arguments = usual(150, 9, "stray")
    assert_near(run(rig, *arguments), layer(*arguments))


@on_gpu
@pytest.mark.parametrize("tokens", [1, 40, 3000])
def test_a_layer_of_a_real_size_on_a_gpu(rig, tokens):
    """On Hopper the last has its rows gathered for wgmma. It is replayed from a graph, with other ids."""
    torch = pytest.importorskip("torch")
    gate, up, down = stacks(16, 1024, 512)
    x, (ids, weights) = normal(1, tokens, 1024, dtype=BF16), routing("skewed", tokens, 4, 16)
    given = rig.put(x), (rig.put(gate.mT), rig.put(up.mT)), rig.put(down.mT), rig.put(ids).clone(), rig.put(weights)
    first = gemmery.moe(*given)
    assert_near(rig.get(first), layer(x, (gate.mT, up.mT), down.mT, ids, weights))
    assert torch.equal(first, gemmery.moe(*given))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = gemmery.moe(*given)
    ids = routing("stray", tokens, 4, 16)[0]
    given[3].copy_(rig.put(ids))
    graph.replay()
    assert_near(rig.get(replayed), layer(x, (gate.mT, up.mT), down.mT, ids, weights))


@pytest.mark.parametrize("weights_type", [np.float16, BF16, np.float32, np.float64])
@pytest.mark.parametrize("ids_type", [np.int32, np.int64])
def test_ids_and_weights_of_any_type_and_strides_share_the_instances(ids_type, weights_type):
    x, ups, down, ids, weights = usual(9, 5)
    ids, weights = ids.astype(ids_type)[::-1, :2], np.asfortranarray(weights.astype(weights_type))[:, 1::2]
    plan = gemmery.plan_moe(x, ups, down, ids, weights, device=SIM)
    assert plan.instances == gemmery.plan_moe(*usual(9, 2), device=SIM).instances
    assert_near(plan(x, ups, down, ids, weights), layer(x, ups, down, ids, weights))


def test_an_id_that_names_no_expert_adds_nothing_whatever_its_weight():
    x, ups, down, ids, weights = usual(9, 2, "stray")
    weights[(ids < 0) | (ids >= G)] = np.nan
    assert_near(gemmery.moe(x, ups, down, ids, weights, device=SIM), layer(x, ups, down, ids, weights))


@on_cdna_and_gpu
def test_interleaved_weights_biases_and_a_clamped_gate(rig):
    """As gpt-oss has them, at sizes and strides that no aligned instance takes."""
    x, (ids, weights) = normal(1, 7, 37), routing("random", 7, 3, G)
    both, down = normal(2, G, 37, 2 * 21) / 4, normal(3, G, 21, 37) / 4
    bias, last = normal(4, G, 1, 2 * 21), normal(5, G, 1, 37)
    operands = {"bg": rig.put(bias)[..., ::2], "bu": rig.put(bias)[..., 1::2], "bias": rig.put(last), "limit": 1.5}
    formula = "g = min(acc0 + bg, limit); (clamp(acc1 + bu, -limit, limit) + 1) * g * sigmoid(1.702 * g)"
    ups, options = (rig.put(both)[..., ::2], rig.put(both)[..., 1::2]), {"operands": operands, "device": rig.device}
    got = gemmery.moe(
        rig.put(x), ups, *map(rig.put, (down, ids, weights)), epilogue=formula, down_epilogue="acc + bias", **options
    )

    def hidden(e, sums):
        sums = sums + bias[e]
        gate = np.minimum(sums[:, ::2], 1.5)
        return (np.clip(sums[:, 1::2], -1.5, 1.5) + 1) * gate / (1 + np.exp(-1.702 * gate))

    assert_near(rig.get(got), layer(x, [both], down, ids, weights, hidden, lambda e, sums: sums + last[e]))


@pytest.mark.sweep
def test_one_weight_and_another_type_for_the_result():
    x, (up, _), down, ids, weights = usual()
    got = gemmery.moe(x, up, down, ids, weights, epilogue="relu(acc)", out_dtype="f32", device=SIM)
    expected = layer(x, [up], down, ids, weights, lambda e, sums: wide(np.maximum(sums, 0).astype(BF16)))
    assert got.dtype == np.float32
    assert_near(got, expected, steps=4)


@pytest.mark.parametrize(("tokens", "top", "experts"), [(0, 2, G), (4, 0, G), (4, 2, 0)])
def test_no_tokens_no_slots_or_no_experts(tokens, top, experts):
    arguments = usual(tokens, top, "none", experts)
    assert np.array_equal(gemmery.moe(*arguments, device=SIM), np.zeros((tokens, H)))
    out = np.ones((tokens, H), BF16)
    assert not gemmery.moe(*arguments, out=out, device=SIM).any()
    assert gemmery.plan_moe(*arguments, device=SIM).max_workspace_bytes() == 0


def test_the_bits_do_not_depend_on_the_order_in_which_blocks_run(monkeypatch):
    arguments, results = usual(40, 3, "skewed"), []
    for seed in (1, 2):
        monkeypatch.setattr(gemmery._devices.open_device(SIM), "seed", seed)
        results.append(gemmery.moe(*arguments, device=SIM).tobytes())
    assert results[0] == results[1]


@pytest.mark.parametrize("planned", [False, True])
def test_a_call_like_an_earlier_one_takes_the_quick_way(planned, monkeypatch):
    x, ups, down, ids, weights = usual()
    options = {"down_epilogue": "acc * gain", "device": SIM}
    plan = gemmery.plan_moe(x, ups, down, ids, weights, operands={"gain": 1.0}, **options)
    call = plan if planned else lambda *given, **more: gemmery.moe(*given, **options, **more)
    call(x, ups, down, ids, weights, operands={"gain": 1.0})
    monkeypatch.setattr(calls, "read_layer", None)
    other = -x, ups, down, *routing("stray", 5, 2, G)
    assert_near(call(*other, operands={"gain": 3.0}), layer(*other, after=lambda e, sums: 3 * sums))


def test_one_workspace_serves_every_batch_up_to_the_largest():
    def planned(tokens):
        gate, up, down = (np.broadcast_to(np.zeros((1, 2048, 2048), BF16), (16, 2048, 2048)) for _ in range(3))
        x = np.zeros((tokens, 2048), BF16)
        return gemmery.plan_moe(x, (gate.mT, up.mT), down.mT, *routing("even", tokens, 2, 16), device=SIM)

    each = [planned(tokens).workspace_bytes for tokens in range(1, 13)]
    assert each != sorted(each)
    assert [planned(tokens).max_workspace_bytes() for tokens in (1, 7, 12)] == [each[0], max(each[:7]), max(each)]


def sparse(shape, strides, values):
    """An array whose elements are far apart, in memory of which only their pages are ever touched."""
    size = sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)) + 1
    memory = mmap.mmap(-1, 2 * size, flags=mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000))
    array = np.ndarray(shape, BF16, memory, 0, [2 * stride for stride in strides])
    array[...] = values
    return array


@pytest.mark.parametrize("tokens", [3, 9])
def test_arrays_that_reach_past_two_to_the_31_elements(tokens):
    x, ups, down, ids, weights = usual(tokens, 2, "even")
    far_x, out = (sparse(x.shape, (2**30 + 64, 1), values) for values in (x, 0))
    far_ups = tuple(sparse(up.shape, (2**30, 1, H), up) for up in ups)
    gemmery.moe(far_x, far_ups, sparse(down.shape, (2**30, 1, I), down), ids, weights, out=out, device=SIM)
    assert_near(out, layer(x, ups, down, ids, weights))


def fuzz(target, seed):
    random = np.random.default_rng(seed)
    tokens, top, experts, h, i = (int(random.choice(sizes)) for sizes in SIZES)
    dtype, kind = random.choice([BF16, np.float16, np.float32]), random.choice(ROUTINGS)
    gate, up, down = (one.mT if seed % 3 else one.mT.copy() for one in stacks(experts, h, i, dtype, seed))
    x, (ids, weights) = normal(seed, tokens, h, dtype=dtype), routing(kind, tokens, top, experts, seed)
    got = gemmery.moe(x, (gate, up), down, ids, weights, device=f"sim:{target}")
    assert_near(got, layer(x, (gate, up), down, ids, weights, lambda e, *sums: swiglu(*sums)), steps=3)


SIZES = (0, 1, 1, 2, 4, 11, 33, 130), (1, 2, 3, 8), (1, 2, 7, 40, 300), (8, 64, 77, 520), (1, 16, 40, 136, 600)


@pytest.mark.sweep
@pytest.mark.parametrize("target", ["gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1201"])
def test_random_layers(target):
    for seed in range(24):
        fuzz(target, seed + 100 * int(target[-2], 16) + len(target))


def changed(**changes):
    return dict(zip(("x", "up", "down", "ids", "weights"), usual(), strict=True)) | changes


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"down": stacks(G, H, I)[2]}, r"give \[T, H\], \[G, H, I\] and \[G, I, H\]"),
        ({"x": np.zeros((1, 5, H), BF16)}, r"x has shape \(1, 5, 64\)"),
        ({"ids": np.zeros((4, 2), np.int32)}, r"give both as \[T, top\], where T is 5"),
        ({"ids": np.zeros((5, 2), np.float32)}, "ids is f32; convert it to one of int32, int64"),
        ({"ids": np.zeros((5, 2), np.uint32)}, "ids has dtype uint32, which is not offered; convert it to int32"),
        ({"up": ()}, "b has 0 entries.*b its up"),
        ({"weights": np.zeros((5, 2), np.int32)}, "weights is i32"),
        ({"weights": None}, "weights is of type NoneType"),
        ({"down_epilogue": "acc + b", "operands": {"b": np.zeros((G, H), BF16)}}, r"as b\[:, None\] is"),
        ({"down_epilogue": "acc + b", "operands": {"b": np.zeros(I, BF16)}}, "second GEMM: .* does not broadcast"),
        ({"operands": {"spare": 1.0}}, "spare"),
        ({"epilogue": "rmsnorm(acc0 * acc1)"}, "element-wise"),
        ({"epilogue": "acc0, acc1"}, "several results"),
        ({"out": np.zeros((5, I), BF16)}, "out has shape"),
        ({"out": np.zeros((5, H), BF16), "out_dtype": "f32"}, "leave out_dtype out"),
        ({"workspace": np.zeros(10, np.uint8)}, "the workspace has 10 bytes"),
    ],
)
def test_a_wrong_call_is_refused(changes, words):
    with pytest.raises(GemmeryError, match=words):
        gemmery.moe(**changed(**changes), device=SIM)


@on_cdna
def test_the_result_overlaps_nothing_and_a_plan_takes_only_its_own_shapes(rig):
    x, *rest = usual()
    plan = gemmery.plan_moe(x, *rest, device=rig.device)
    with pytest.raises(GemmeryError, match="out overlaps a"):
        plan(x, *rest, out=x)
    with pytest.raises(GemmeryError, match="plan again"):
        plan(*usual(6))


def test_a_problems_rows_are_a_multiple_of_its_top():
    with pytest.raises(GemmeryError, match="m is 5 and top is 2"):
        gemmery.Problem(5, 64, 64, groups=4, grouping="combine", top=2, target="gfx942")


def test_a_joined_gate_and_up_is_told_how_to_come_apart():
    x, both, down = (np.zeros(shape, np.float16) for shape in [(3, 16), (2, 16, 48), (2, 24, 16)])
    with pytest.raises(gemmery.GemmeryError, match=r"as a pair, as \(up\[..., :24\], up\[..., 24:\]\)"):
        gemmery.moe(x, both, down, np.zeros((3, 1), np.int32), np.ones((3, 1)), epilogue="silu(acc0) * acc1")
