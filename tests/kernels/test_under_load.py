"""Races between TMA and the consumers show only when loads miss the L2 and every SM is busy."""

import pytest

import gemmery
from gemmery.codegen.spec.expansion import default_instances
from gemmery.devices import gpu_names, open_device
from gemmery.runtime.selection import Family

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("pingpong", [False, True])
def test_staged_operands_arrive_whole(pingpong):
    torch = pytest.importorskip("torch")
    device, (m, n, k) = open_device(gpu_names()[0]), (16384, 4096, 512)
    request = gemmery.Problem(m, n, k, dtype="bf16", epilogue="gated", target=device.target.name).request
    family = [one for one in default_instances(device.target, request.operation) if one.geometry.staged]
    if not family:
        pytest.skip("this GPU has no TMA")
    verdicts = Family(one.record for one in family if one.pingpong == pingpong).judge(request)[:5]
    a, w, d0, d1 = (torch.randn(shape, device="cuda").bfloat16() for shape in [(m, k), (n, k), (m, n), (m, n)])
    exact = (a.double() @ w.double().T) * d0.double().sigmoid() + d1.double()
    for verdict in verdicts:
        for _ in range(10):
            out = gemmery.gemm(a, w.T, epilogue="gated", operands={"d0": d0, "d1": d1}, instance=verdict.instance.name)
            assert ((out - exact).abs() <= 2**-8 * exact.abs() + 1e-3).all(), verdict.instance.name
