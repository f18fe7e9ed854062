"""The checks can fail: faults planted in real kernels are caught."""

import re
from dataclasses import replace

import pytest

from gemmery import GemmeryError
from gemmery._devices import open_device
from gemmery._measuring.verification import verify
from gemmery.codegen import builder
from gemmery.codegen.render import render
from gemmery.codegen.toolchains import find_toolchain
from support.kernels import Edited, built, instance


def verdict_after(one, old, new, nth=0):
    """Verifies the instance with the nth `old` after the pipeline's heading, or else in the whole source, replaced."""
    record, files = built(one)
    source = files.source()
    start = source.index("// ---- Pipeline")
    places = [match.start() for match in re.finditer(re.escape(old), source)]
    place = ([at for at in places if at > start] or places)[nth]
    edited = source[:place] + new + source[place + len(old) :]
    record = replace(record, build=record.build._replace(sha256=str(hash(edited))))
    return verify(open_device(f"sim:{record.target}"), record, Edited(edited))


def test_the_simulator_runs_the_source_that_was_compiled():
    one = instance()
    _, files = built(one)
    assert files.source() == render(one)
    assert find_toolchain(one.target).compile(files.source(), one.target).binary == files.binary()
    assert verdict_after(one, "sync_block();", "sync_block(); /* no change */") is None


@pytest.mark.parametrize(
    ("pipeline", "nth"), [("prefetch", 0), ("prefetch", 1), ("prefetch", 3), ("double", 1), ("interleaved", 1)]
)
def test_a_removed_barrier_is_caught(pipeline, nth):
    assert "wrong" in verdict_after(instance(pipeline=pipeline), "sync_block();", "sync_wave();", nth)


def test_a_load_to_lds_that_is_not_waited_for_is_caught():
    assert "wrong" in verdict_after(instance(pipeline="direct_lds"), "    wait_for_loads_to_lds();", "")


def test_a_wrong_lane_layout_is_caught():
    """The mistake is a published one: the 32x32 result's rows, taken four registers at a time in the wrong order."""
    assert "wrong" in verdict_after(
        instance(), "i / 4 * 8 + lane / 32 * 4 + i % 4", "i / 4 * 4 + lane / 32 * 16 + i % 4"
    )


def test_a_dropped_k_element_is_caught():
    one = instance(aligned="none", tile=(32, 64, 64))
    assert "wrong" in verdict_after(one, "(FIRST ? depth : TILE_K) - k", "(FIRST ? depth - 1 : TILE_K) - k")


def test_a_store_past_the_edge_is_caught():
    assert verdict_after(instance(), "row < tile.rows && col < tile.cols", "row < tile.rows && col <= tile.cols")


@pytest.mark.parametrize(
    ("target", "instruction"), [("gfx942", "mfma"), ("gfx1030", "dot"), ("gfx1100", "wmma"), ("gfx1201", "wmma")]
)
def test_a_barrier_with_no_wait_does_not_build(target, instruction, tmp_path, monkeypatch):
    one = instance(target, instruction=instruction, tile=(64, 64, 32))
    bare = "DEVICE void sync_block() { __builtin_amdgcn_s_barrier(); }\n"
    source, count = re.subn(r"DEVICE void sync_block\(\) \{.*?\n\}\n", bare, render(one), flags=re.DOTALL)
    assert count == 1
    monkeypatch.setattr(builder, "render", lambda _: source)
    with pytest.raises(GemmeryError, match="outstanding at the barrier"):
        builder.build_instances([one], tmp_path).raise_failures()
