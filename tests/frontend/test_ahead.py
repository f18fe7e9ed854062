"""Kernels are built in a few parallel steps, and a warm cache needs no generator. Compiler and GPU are stand-ins."""

import copy
import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

import gemmery
from gemmery._calls import on_demand, ready
from gemmery._calls.cache import forget_calls
from gemmery._settings import Settings
from gemmery.codegen.spec.bands import BANDS
from gemmery.runtime.problem import request_of
from support.idle_gpu import Compiler, IdleGpu, attention, gated_mlp

torch = pytest.importorskip("torch")

from gemmery.torch import problems, swap  # noqa: E402

WIDTH, BF16 = 512, torch.bfloat16


@pytest.fixture
def steps(monkeypatch, tmp_path):
    """How many kernels each step of compiling has built."""
    counts, build, gpu = [], on_demand.build_instances, IdleGpu()
    monkeypatch.setenv("GEMMERY_CACHE", str(tmp_path))
    monkeypatch.delenv("GEMMERY_COMPILE", raising=False)
    monkeypatch.setattr("gemmery.codegen.builder.find_toolchain", lambda *_: Compiler())
    monkeypatch.setattr(on_demand, "build_instances", lambda *a, **k: counts.append(len(a[0])) or build(*a, **k))
    monkeypatch.setattr("gemmery._calls.choosing.default_device", lambda targets: gpu)
    for module in "_workload", "_swapping":
        monkeypatch.setattr(f"gemmery.torch.{module}.gpu_of", lambda home: gpu)
    yield counts
    forget_calls()


def lengths(count, most):
    generator = random.Random(0)
    return [1, *(round(most ** generator.random()) for _ in range(count))]


def test_after_swap_no_length_waits_for_a_compiler_and_the_next_process_needs_no_generator(steps):
    swap(model := gated_mlp(WIDTH))
    assert len(steps) == 1
    with torch.no_grad():
        for m in lengths(100, 20000):
            model(torch.empty(1, m, WIDTH, dtype=BF16))
    assert len(steps) == 1
    script = """
import sys, torch, gemmery.torch
from unittest.mock import patch
from support.idle_gpu import IdleGpu, gated_mlp
gpu, model = IdleGpu(), gated_mlp(WIDTH := 512)
patch("gemmery._calls.choosing.default_device", lambda _: gpu).start()
with patch("gemmery.torch._workload.gpu_of", lambda _: gpu):
    gemmery.torch.swap(model)
    print(len(gpu.loaded))
    with torch.no_grad():
        for m in (1, 77, 3000):
            model(torch.empty(m, WIDTH, dtype=torch.bfloat16))
print([name for name in sys.modules if name.startswith(("gemmery.codegen.kernels", "gemmery.codegen.toolchains"))])
"""
    tests = Path(__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=tests, check=True)
    loaded, generator = done.stdout.splitlines()
    assert (int(loaded) > 0, generator) == (True, "[]")


@pytest.mark.parametrize(("make", "autocast"), [(gated_mlp, False), (gated_mlp, True), (attention, True)])
def test_each_pass_of_training_gets_its_kernels_in_one_step(steps, make, autocast):
    model = make(WIDTH).float() if autocast else make(WIDTH)
    swap(model, m="1..140")
    steps.clear()
    for m in [140, *lengths(10, 140)[1:]]:
        with torch.autocast("cpu", BF16, autocast):
            result = model(torch.empty(1, max(m, 2), WIDTH, dtype=BF16, requires_grad=True))
        result.backward(torch.empty_like(result))
    assert len(steps) == 2


def test_on_hopper_a_derivative_that_needs_no_product_gets_a_quick_kernel():
    found = problems(gated_mlp(WIDTH), 2048, target="sm_90a", training=True)
    (request,) = [request_of(each) for each in found if each.k < 64]
    assert ready.ranked_family(request, None, Settings.current()).choose(request).instance.aligned == "all"


def test_a_model_that_is_converted_after_the_swap_is_prepared_at_its_first_call(steps):
    swap(model := gated_mlp(WIDTH), m="1..100")
    model = copy.deepcopy(model).half()
    with torch.no_grad():
        for m in lengths(10, 100):
            model(torch.empty(m, WIDTH, dtype=torch.float16))
    assert len(steps) == 2


def test_a_gemm_whose_m_keeps_changing_gets_all_its_kernels_at_once(steps):
    w = torch.empty(1024, 1024, dtype=BF16)
    for m in lengths(30, 8192):
        gemmery.plan(torch.empty(m, 1024, dtype=BF16), w.T)
    assert (steps[:3], len(steps)) == ([1, 1, 1], 4)


def test_notes_give_the_very_families_and_damaged_ones_are_made_again(steps, tmp_path):
    def families():
        ready.forget_notes()
        posed = (gemmery.Problem(rows[0], 256, 256, target="sm_90a", dtype="bf16") for rows in BANDS[::7])
        return [ready.ranked_family(request_of(each), None, Settings.current()).records for each in posed]

    def planned():
        ready.forget_notes()
        forget_calls()
        return gemmery.plan(torch.empty(8, 256, dtype=BF16), torch.empty(256, 256, dtype=BF16).T).instance

    generated, instance = families(), planned()
    assert (families(), planned(), len(steps)) == (generated, instance, 1)
    for damage in (b"", b"[1, 2]", json.dumps({"format": 2}).encode()):
        for note in (tmp_path / "ready").rglob("*.json"):
            note.write_bytes(damage)
        assert (families(), planned()) == (generated, instance)


@pytest.mark.gpu
def test_on_a_gpu_nothing_is_compiled_after_swap(monkeypatch):
    exact = gated_mlp(WIDTH).cuda()
    for each in exact.parameters():
        torch.nn.init.normal_(each, std=0.03)
    swap(model := copy.deepcopy(exact), m="1..40")
    monkeypatch.delattr(on_demand, "build_instances")
    with torch.no_grad():
        for m in (1, 2, 17, 40):
            x = torch.randn(1, m, WIDTH, dtype=BF16, device="cuda")
            assert (model(x) - exact(x)).float().norm() < 2**-6 * exact(x).float().norm()


def test_a_compiled_graph_with_dynamic_shapes_waits_only_at_its_first_call(steps):
    from gemmery.torch._backend.launching import Graph

    def forward(m):
        return [
            ("bf16", (m, WIDTH), (WIDTH, 1), 0),
            ("bf16", (WIDTH, 64), (1, WIDTH), 0),
            ("bf16", (m, 64), (64, 1), 0),
        ]

    def gradient(m):
        return [("bf16", (64, m), (1, 64), 0), ("bf16", (m, 64), (64, 1), 0), ("bf16", (64, 64), (64, 1), 0)]

    graph = Graph()
    sites = [graph.site("acc", 1, 1, "cpu", None, ("s0",), forms) for forms in (forward, gradient)]
    assert sites[0][100,] and len(steps) == 1
    assert all(site[m + 1,] for m in lengths(40, 8191) for site in sites)  # PyTorch compiles again for a size of 1
    assert len(steps) == 1


@pytest.mark.filterwarnings("ignore:no GPU was found")
def test_low_bit_layers_are_compiled_ahead_too(steps):
    swap(model := gated_mlp(WIDTH), quantize="i4/128", m="1..64")
    assert len(steps) == 1
    with torch.no_grad():
        for m in lengths(20, 64):
            model(torch.empty(1, m, WIDTH, dtype=BF16))
    assert len(steps) == 1
