"""The differential fuzzer, briefly. `nox -s fuzz` runs it at length."""

import random

import numpy as np
import pytest

from gemmery.codegen import builder
from support import fuzzing
from support.cells import AMD_TARGETS
from support.reference import assert_close, normal, product, wide


@pytest.mark.parametrize(
    ("device", "seed"),
    [
        *((f"sim:{target}", 1000 + seed) for seed, target in enumerate(AMD_TARGETS)),
        *(pytest.param("cuda:0", 1000 + seed, marks=pytest.mark.gpu) for seed in range(16)),
    ],
)
def test_a_random_instance_is_right_on_random_problems(device, seed):
    name, ran, faults = fuzzing.fuzz(device, seed, 12)
    assert not faults, name
    assert ran > 0


def test_the_fuzzer_catches_a_kernel_that_drops_one_k_element(monkeypatch):
    def short_of_one(instance, render=builder.render):
        source = render(instance)
        assert source.count("tile.k = p.k;") == 1
        return source.replace("tile.k = p.k;", "tile.k = p.k - (p.k > 100 && p.k % TILE_K != 1);")

    def general(chance, target, operation):
        return fuzzing.default_instances(target, operation, aligned="none")[1]

    monkeypatch.setattr(builder, "render", short_of_one)
    monkeypatch.setattr(fuzzing, "draw_instance", general)
    monkeypatch.setattr(
        fuzzing, "draw_fusion", lambda _: fuzzing.Fusion({}, types="bf16 bf16", outs="bf16", rough=True)
    )
    _, _, faults = fuzzing.fuzz("sim:gfx942", -1, 30)
    assert faults
    assert all("are wrong" in fault for fault in faults)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("k", [1, 64, 4096, 65536])
def test_the_tolerance_admits_f32_sums_and_not_one_missing_term(dtype, k):
    a, b = normal(0, 16, k, dtype=dtype), normal(1, k, 16, dtype=dtype)
    exact, error = product(a, b)
    assert_close((a.astype(np.float32) @ b.astype(np.float32)).astype(dtype), exact, error)
    dropped = random.Random(k).randrange(k)
    with pytest.raises(AssertionError, match="are wrong"):
        assert_close((exact - np.outer(wide(a)[:, dropped], wide(b)[dropped])).astype(dtype), exact, error)
