"""Streams, graphs and threads, on a GPU."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pytest

import gemmery
from support.reference import assert_close, matrices, normal, product, wide
from support.rigs import TorchRig, on_gpu

pytestmark = on_gpu
DELAY = 50_000_000  # clocks: long enough that work on a wrong stream runs first


@pytest.mark.parametrize("schedule", ["tiles", "split_k_atomic"])
@pytest.mark.parametrize("given", ["current", "object", "handle"])
def test_producer_gemm_and_consumer_on_a_side_stream(rig: TorchRig, given: str, schedule: str) -> None:
    torch, (a, b) = rig.torch, matrices(136, 152, 1096)
    source, x, w, out = rig.put(a), rig.blank(a.shape), rig.put(b), rig.blank((136, 152))
    side, result = torch.cuda.Stream(), rig.blank((136, 152))
    gemmery.gemm(x, w, out=out, schedule=schedule)  # compiling would outlast the delay
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(DELAY)
        x.copy_(source)
        if given == "current":
            gemmery.gemm(x, w, out=out, schedule=schedule)
    if given != "current":
        gemmery.gemm(x, w, out=out, schedule=schedule, stream=side if given == "object" else side.cuda_stream)
    with torch.cuda.stream(side):
        result.copy_(out)
    side.synchronize()
    assert_close(rig.get(result), *product(a, b))


@pytest.mark.parametrize("schedule", ["split_k", "stream_k"])
def test_each_call_in_a_chain_sees_the_result_of_the_last(rig: TorchRig, schedule: str) -> None:
    a, order = normal(0, 256, 1024), np.random.default_rng(1).permutation(1024)
    x, w = rig.put(a), rig.put(np.eye(1024, dtype=np.float16)[order].T)
    gemmery.gemm(x, w, schedule=schedule)
    rig.torch.cuda._sleep(DELAY)  # so that the launches queue up, and then overlap as far as they may
    for _ in range(30):
        x, a = gemmery.gemm(x, w, schedule=schedule), a[:, order]
    assert np.array_equal(rig.get(x), a)


@pytest.mark.parametrize("current", [True, False], ids=["current", "named"])
def test_two_split_k_calls_on_two_streams(rig: TorchRig, current: bool) -> None:
    torch, problems = rig.torch, [matrices(64, 256, 8192, seed=seed) for seed in (0, 2)]
    inputs = [(rig.put(a), rig.put(b)) for a, b in problems]
    outs, streams = [rig.blank((20, 64, 256)) for _ in problems], [torch.cuda.Stream() for _ in problems]
    plan = gemmery.plan(*inputs[0], splits=8)
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(DELAY)
    for repeat in range(20):
        for pair, out, stream in zip(inputs, outs, streams, strict=True):
            with torch.cuda.stream(stream if current else None):
                plan(*pair, out=out[repeat], stream=None if current else stream)
    torch.cuda.synchronize()
    for problem, out in zip(problems, map(rig.get, outs), strict=True):
        assert_close(out[0], *product(*problem))
        assert (out == out[0]).all()


@pytest.mark.parametrize("schedule", ["split_k", "stream_k", "stream_k_atomic"])
def test_no_deadlock_while_another_stream_keeps_the_gpu_busy(rig: TorchRig, schedule: str) -> None:
    torch, (a, b) = rig.torch, matrices(520, 1032, 2048)
    x, w, out = rig.put(a), rig.put(b), rig.blank((520, 1032))
    plan, (busy, side) = gemmery.plan(x, w, schedule=schedule), (torch.cuda.Stream(), torch.cuda.Stream())
    load = torch.ones(2**28, device="cuda")
    torch.cuda.synchronize()
    for _ in range(20):
        with torch.cuda.stream(busy):
            load.sin_()
        with torch.cuda.stream(side):
            plan(x, w, out=out)
    torch.cuda.synchronize()
    assert_close(rig.get(out), *product(a, b))


@pytest.mark.parametrize("schedule", ["tiles", "split_k", "stream_k_atomic"])
@pytest.mark.parametrize("own_memory", [True, False], ids=["out and workspace", "neither"])
def test_a_graph_is_replayed_100_times_on_new_data(rig: TorchRig, schedule: str, own_memory: bool) -> None:
    torch, (a, b), bias = rig.torch, matrices(136, 152, 1096), normal(2, 152)
    x, w, signed = rig.blank(a.shape), rig.put(b), [rig.put(a), rig.put(-a)]
    plan = gemmery.plan(x, w, epilogue="bias_relu", operands={"bias": rig.put(bias)}, schedule=schedule)
    memory = {"out": rig.blank((136, 152)), "workspace": rig.blank((plan.workspace_bytes,), np.int8)}
    graph, results = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        out = plan(x, w, **(memory if own_memory else {}))
    for replay in range(100):
        x.copy_(signed[replay % 2])
        graph.replay()
        results.append(out.clone())
    acc, error = product(a, b)
    for replay, result in enumerate(results):
        assert_close(rig.get(result), np.maximum((-1) ** replay * acc + wide(bias), 0), error)


def test_a_graph_reads_a_scalar_on_the_device_at_each_replay(rig: TorchRig) -> None:
    torch, (a, b) = rig.torch, matrices(40, 72, 64)
    x, w, scale, graph = rig.put(a), rig.put(b), rig.blank((), np.float32), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # the first call of its kind, so it also compiles and loads during the capture
        out = gemmery.gemm(x, w, epilogue="acc * scale", operands={"scale": scale})
    acc, error = product(a, b)
    for value in (0.5, -3.0):
        scale.fill_(value)
        graph.replay()
        assert_close(rig.get(out), value * acc, abs(value) * error)


def test_packed_groups_are_captured_once_and_replayed_with_new_offsets(rig: TorchRig) -> None:
    torch, a, b = rig.torch, normal(0, 300, 64), normal(1, 4, 72, 64).swapaxes(1, 2)
    x, w, out, graph = rig.put(a), rig.put(b), rig.blank((300, 72)), torch.cuda.CUDAGraph()
    offsets = rig.put(np.zeros(4, np.int32), mutable=True)
    gemmery.grouped_gemm(x, w, offsets=offsets, out=out)
    with torch.cuda.graph(graph):
        gemmery.grouped_gemm(x, w, offsets=offsets, out=out)
    for ends in ([75, 150, 225, 300], [0, 0, 1, 300], [299, 299, 299, 299], [3, 140, 140, 201]):
        out.fill_(np.nan)
        offsets.copy_(torch.tensor(ends))
        graph.replay()
        got = rig.get(out)
        for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
            assert_close(got[start:end], *product(a[start:end], b[group]))
        assert np.isnan(got[ends[-1] :]).all()


def test_a_list_of_groups_is_captured_with_its_table(rig: TorchRig) -> None:
    torch, problems = rig.torch, [matrices(5, 72, 64), matrices(140, 16, 32)]
    xs, ws = ([rig.put(matrix) for matrix in side] for side in zip(*problems, strict=True))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = gemmery.grouped_gemm(xs, ws)
    for _ in range(2):
        gemmery.grouped_gemm(xs[::-1], ws[::-1])
        for out in outs:
            out.fill_(np.nan)
        graph.replay()
        for problem, out in zip(problems, outs, strict=True):
            assert_close(rig.get(out), *product(*problem))


def test_a_plan_with_out_and_workspace_neither_allocates_nor_waits(rig: TorchRig) -> None:
    torch, (x, w), out = rig.torch, map(rig.put, matrices(136, 152, 1096)), rig.blank((136, 152))
    plan = rig.run(x, w, out, schedule="split_k_atomic")
    workspace = rig.blank((plan.workspace_bytes,), np.int8)
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    torch.cuda._sleep(10 * DELAY)
    plan(x, w, out=out, workspace=workspace)
    assert not torch.cuda.current_stream().query()
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations


def test_threads_share_a_plan(rig: TorchRig) -> None:
    problems = [matrices(64, 256, 8192, seed=2 * seed) for seed in range(4)]
    inputs = [(rig.put(a), rig.put(b)) for a, b in problems]
    plan = gemmery.plan(*inputs[0], splits=8)

    def work(pair: tuple[Any, Any]) -> list[Any]:
        return [plan(*pair) for _ in range(50)]

    with ThreadPoolExecutor(4) as pool:
        for problem, outs in zip(problems, list(pool.map(work, inputs)), strict=True):
            got = rig.get(rig.torch.stack(outs))
            assert_close(got[0], *product(*problem))
            assert (got == got[0]).all()
