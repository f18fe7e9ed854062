"""Packed groups under wgmma: elastic tiles, rows gathered by the producer, and groups along K."""

from itertools import pairwise

import numpy as np
import pytest

import gemmery
from gemmery._devices import gpu_names, open_device
from gemmery._measuring.trial import Trial
from gemmery._measuring.verification import verify
from gemmery._settings import Settings
from gemmery.runtime.problem import Problem, request_of
from support.hopper import faults
from support.kernels import built, instance

GATED = "silu(acc0) * acc1"
CLUSTERED = {"schedule": "split_k_cluster", "store": "shuffle"}


def wgmma(grouping, tile, dtypes="f16", layout="rcr", epilogue=None, **choices):
    usual = {"instruction": "wgmma", "pipeline": "tma", "store": "tma", "tile": tile}
    return instance("sm_90a", dtypes, layout, epilogue, grouping, **usual | choices)


PICKING = wgmma("gathered", (256, 128, 64), waves=(1, 8))
ELASTIC = wgmma("packed", (128, 128, 64), waves=(1, 4), cluster=(2, 1), pingpong=True)
ALONG_K = wgmma("packed_k", (128, 256, 64), layout="crr", cluster=(2, 1))
SORTING = wgmma("dispatch", (16, 64, 64), waves=(1, 4))
INSTANCES = [
    PICKING,
    ELASTIC,
    ALONG_K,
    wgmma("dispatch", (16, 64, 128), "bf16", epilogue=GATED, waves=(1, 4), **CLUSTERED),
    wgmma("dispatch", (96, 128, 64), "bf16", epilogue=GATED, waves=(1, 8), cluster=(2, 1)),
    wgmma("dispatch", (64, 64, 64), layout="rrr", waves=(1, 4), pingpong=True),
    wgmma("dispatch", (64, 128, 64), waves=(1, 8), cluster=(1, 2)),
    wgmma("gathered", (48, 128, 64), epilogue="add_relu", waves=(1, 8)),
    wgmma("dispatch", (32, 128, 256), "bf16 x mxfp4", epilogue=GATED),
    wgmma("gathered", (64, 128, 128), "f16 x i4/128", epilogue="add_relu"),
    wgmma("gathered", (32, 64, 128), "i8", waves=(1, 4)),
    wgmma("combine", (96, 128, 128), waves=(1, 8), schedule="stream_k"),
    wgmma("packed_k", (128, 128, 64), layout="crc", epilogue="bias_relu", pingpong=True),
]


def steps_of(one):
    return [step.kernel for step in one.record.launch.steps]


def test_rows_are_copied_only_where_the_producer_cannot_pick_them():
    assert steps_of(PICKING) == ["clear", "gemm"]
    assert PICKING.record.launch.workspace == "0"
    for choices in ({"waves": (8, 1)}, {"waves": (1, 8), "cluster": (1, 2)}):
        assert steps_of(wgmma("gathered", (128, 128, 64), **choices)) == ["clear", "gather", "gemm"]


@pytest.mark.wgmma
def test_each_compiles_well(nvrtc):
    assert [fault for one in INSTANCES for fault in faults(nvrtc, one)] == []


@pytest.fixture
def hopper():
    device = open_device(gpu_names()[0])
    if device.target.name != "sm_90a":
        pytest.skip("needs a Hopper GPU")
    return device


@pytest.mark.gpu
@pytest.mark.parametrize("one", INSTANCES, ids=lambda one: one.name)
def test_each_is_right_on_ragged_problems(hopper, one):
    assert verify(hopper, *built(one)) is None


def run(hopper, one, a, b, **routing):
    built(one)
    catalog = Settings.current().cache_path / "cells"
    return gemmery.grouped_gemm(a, b, **routing, catalog=catalog, instance=one.name, device=hopper.name)


def small_integers(*shape):
    return np.random.default_rng(shape).integers(-2, 3, shape, np.int8).astype(np.float16)


@pytest.mark.gpu
@pytest.mark.parametrize("groups", [300, 600], ids=["counted", "searched"])
@pytest.mark.parametrize("one", [PICKING, ELASTIC], ids=["gathered", "packed"])
def test_groups_of_every_height(hopper, one, groups):
    """There are also more than 32 tiles for each block, which is as many as a warp finds at once."""
    ends = (np.arange(groups) * 7 % 300).cumsum().astype(np.int32)
    rows = np.random.default_rng(0).integers(-1, 100, ends[-1], np.int32)
    a, b = small_integers(99, 72), small_integers(2048, 72)
    given, routing = (a, {"rows": rows}) if one is PICKING else (np.pad(a, ((0, 1), (0, 0)))[rows], {})
    got = run(hopper, one, given, np.broadcast_to(b.T, (groups, 72, 2048)), offsets=ends, **routing)
    wanted = np.pad(a.astype(np.float32) @ b.T.astype(np.float32), ((0, 1), (0, 0))).astype(np.float16)
    assert np.array_equal(got[:, ::37], wanted[:, ::37][rows])


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "experts"), [(4, 40), (8, 5), (13, 512), (64, 300), (65, 7), (20, 513), (17000, 9)])
def test_slots_are_sorted_alike_by_a_warp_a_block_and_a_kernel(hopper, tokens, experts):
    problem = Problem(4 * tokens, 64, 64, target="sm_90a", groups=experts, grouping="dispatch", top=4)
    assert Trial(hopper, request_of(problem), 0).check(*built(SORTING), 1) is None


@pytest.mark.gpu
def test_a_group_along_k_reads_nothing_of_its_neighbours(hopper):
    ends = np.array([0, 1, 4, 68, 70, 70, 199, 203, 400], np.int32)
    a, b = small_integers(403, 264), small_integers(403, 136)
    for rows in (slice(1, 4), slice(68, 70), slice(199, 203), slice(400, None)):
        a[rows], b[rows] = np.nan, np.nan
    wanted = [a[start:end].T.astype(np.float32) @ b[start:end] for start, end in pairwise([0, *ends])]
    np.testing.assert_array_equal(run(hopper, ALONG_K, a.T, b, offsets=ends), wanted)
