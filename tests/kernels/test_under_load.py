"""Races between TMA and the consumers show only when loads miss the L2 and every SM is busy."""

from itertools import product

import pytest

import gemmery
from gemmery._devices import gpu_names, open_device
from gemmery._settings import Settings
from gemmery.codegen.builder import build_instances
from gemmery.codegen.expansion import default_instances
from gemmery.runtime.problem import request_of
from gemmery.runtime.selection import Family

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("pingpong", "turned"), list(product([False, True], repeat=2)))
def test_staged_operands_arrive_whole(pingpong, turned):
    """With a deep K, the other consumer's multiplies keep the reads of them waiting."""
    torch = pytest.importorskip("torch")
    device, (m, n, k) = open_device(gpu_names()[0]), (8192, 4096, 2048)
    request = request_of(gemmery.Problem(m, n, k, dtype="bf16", epilogue="gated", target=device.target.name))
    family = [
        one
        for one in default_instances(device.target, request.operation, range(m, m + 1))
        if one.geometry.boxes.keys() & one.operation.inputs and one.geometry.store.turned == turned
    ]
    if not family:
        pytest.skip("this GPU has no TMA")
    verdicts = Family(one.record for one in family if one.pingpong == pingpong).judge(request)[:3]
    a, w, d0, d1 = (torch.randn(shape, device="cuda").bfloat16() for shape in [(m, k), (n, k), (m, n), (m, n)])
    exact = (a.double() @ w.double().T) * d0.double().sigmoid() + d1.double()
    for verdict in verdicts:
        for _ in range(10):
            out = gemmery.gemm(a, w.T, epilogue="gated", operands={"d0": d0, "d1": d1}, instance=verdict.instance.name)
            assert ((out - exact).abs() <= 2**-8 * exact.abs() + 1e-3).all(), verdict.instance.name


def test_no_block_of_a_cluster_ends_before_the_last_release_reaches_it():
    """Staged operands are released just before a block ends. A release that comes too late faults the GPU."""
    torch = pytest.importorskip("torch")
    device, (m, n, k) = open_device(gpu_names()[0]), (512, 8192, 1536)
    request = request_of(gemmery.Problem(m, n, k, dtype="bf16", epilogue="gated", target=device.target.name))
    family = [
        one
        for one in default_instances(device.target, request.operation)
        if one.geometry.boxes.keys() & one.operation.inputs
    ]
    names = [one.name for one in family if one.geometry.cluster_size > 1]
    if not names:
        pytest.skip("this GPU has no clusters")
    catalog = built_catalog([one for one in family if one.name in names])
    shapes = [(m, k), (n, k), (m, n), (m, n), (m, n)]
    sets = [[torch.randn(shape, device="cuda").bfloat16() for shape in shapes] for _ in range(4)]
    graph = torch.cuda.CUDAGraph()

    def run_all():
        for name, (a, w, d0, d1, out) in product(names, sets):
            operands = {"d0": d0, "d1": d1}
            gemmery.gemm(a, w.T, epilogue="gated", operands=operands, out=out, instance=name, catalog=catalog)

    run_all()
    with torch.cuda.graph(graph):
        run_all()
    for _ in range(2500):
        graph.replay()
    a, w, d0, d1, out = sets[0]
    exact = (a.double() @ w.double().T) * d0.double().sigmoid() + d1.double()
    assert ((out - exact).abs() <= 2**-8 * exact.abs() + 1e-3).all()


def built_catalog(instances):
    folder = Settings.current().cache_path / "clusters"
    build_instances(instances, folder).raise_failures()
    return folder
