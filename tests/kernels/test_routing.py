"""Instances of gathered groups, groups along K, and an expert layer's two operations."""

from dataclasses import replace

import numpy as np
import pytest

from gemmery._devices import gpu_names, open_device
from gemmery._measuring.verification import verify
from gemmery.codegen.expansion import default_instances
from gemmery.codegen.kernels import instance as instances
from gemmery.codegen.kernels.constants import line
from gemmery.codegen.kernels.hopper.copies import GATHER_THREADS, with_gather
from gemmery.codegen.kernels.tiled import TILED
from gemmery.codegen.render import render
from gemmery.codegen.spec.definition import define, parse_dtypes
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.expressions import evaluate
from gemmery.codegen.spec.targets import find_target
from gemmery.runtime.launch import WORKSPACE_ALIGNMENT, Runner
from gemmery.runtime.problem import Problem, request_of
from support.kernels import Edited, built, instance

GATED = "silu(acc0) * acc1"
sweep = pytest.mark.sweep


def small(target, dtypes, layout, epilogue, grouping, **choices):
    usual = {"tile": (32, 32, 64), "instruction": "mfma" if target.startswith("gfx9") else "wmma"}
    return instance(target, dtypes, layout, epilogue, grouping, **usual | choices)


def case(*operation, marks=(), **choices):
    return pytest.param(operation, choices, marks=marks, id="-".join(map(str, [*operation, *choices.values()])))


@pytest.mark.parametrize(
    ("operation", "choices"),
    [
        case("gfx1100", "bf16", "rrr", GATED, "dispatch", schedule="split_k", aligned="none"),
        case("gfx950", "f16", "rcr", None, "dispatch", pipeline="direct_lds"),
        case("gfx942", "e4m3fnuz/row", "rcr", None, "dispatch"),
        case("gfx942", "e4m3fnuz/128 x e4m3fnuz/128x128", "rcr", None, "gathered"),
        case("gfx1100", "f16", "rcr", "bias_relu", "combine", schedule="stream_k"),
        case("gfx942", "f16", "crr", None, "packed_k"),
        case("gfx942", "f16", "rcc", "bias_relu", "packed_k", aligned="none", marks=sweep),
        case("gfx942", "e4m3fnuz/row", "rcc", None, "gathered", marks=sweep),
        case("gfx942", "f16", "rcr", "acc, row_sum(acc), col_sum(acc)", "gathered", marks=sweep),
        *(
            case("gfx942", "f16", "rcr", None, grouping, pipeline=pipeline, marks=sweep)
            for grouping in ("gathered", "dispatch")
            for pipeline in ("single", "double", "interleaved", "direct_lds", "skip_b_lds", "wavelet")
        ),
        *(
            case("gfx942", "f16", "rcr", None, grouping, schedule=schedule, marks=sweep)
            for grouping in ("gathered", "dispatch", "combine")
            for schedule in ("split_k", "stream_k", "split_k_atomic")
        ),
    ],
)
def test_an_instance_is_right_on_ragged_problems(operation, choices):
    one = small(*operation, **choices)
    assert verify(open_device(f"sim:{operation[0]}"), one.record, Edited(render(one))) is None


def fastest(target, dtypes, epilogue, grouping, schedule):
    """Of the default family's instances with its fastest instruction, the one with the smallest tile."""
    family = default_instances(target, define(*parse_dtypes(dtypes), "rcr", epilogue, grouping=grouping))
    alike = [one for one in family if (one.instruction, one.schedule) == (family[0].instruction, schedule)]
    return min(alike, key=lambda one: (one.aligned != "all", one.tile))


ON_A_GPU = [
    ("bf16", GATED, "dispatch", "tiles"),
    ("bf16", GATED, "dispatch", "split_k"),
    ("bf16", None, "combine", "split_k"),
    ("f16", None, "gathered", "tiles"),
    ("e4m3/128 x e4m3/128x128", None, "dispatch", "tiles"),
    ("e4m3/row", None, "dispatch", "tiles"),
    ("bf16 x mxfp4", GATED, "dispatch", "tiles"),
]


@pytest.mark.gpu
@pytest.mark.parametrize("choices", ON_A_GPU, ids=str)
def test_an_instance_is_right_on_a_gpu(choices):
    """On Hopper these are wgmma's, with the step that gathers rows, which the simulator cannot run."""
    device = open_device(gpu_names()[0])
    assert verify(device, *built(fastest(device.target, *choices))) is None


@pytest.mark.parametrize(
    ("grouping", "right", "wrong", "words"),
    [
        ("dispatch", "row += lane & reach ? other : 0;", "row += lane & reach ? 0 : other;", "did not sort"),
        ("combine", "counts(j) ? weights[j]", "counts(j) ? weights[0]", "combined["),
    ],
)
@sweep
def test_verifying_notices_a_fault_in_the_routing(grouping, right, wrong, words):
    one = small("gfx942", "f16", "rcr", None, grouping, tile=(32, 32, 32), aligned="none")
    record = replace(one.record, name=f"{one.name}_planted")
    assert words in verify(open_device("sim:gfx942"), record, Edited(render(one).replace(right, wrong)))


@pytest.mark.parametrize("tokens", [2, 50])
def test_the_step_that_gathers_rows_for_tma(tokens, monkeypatch):
    """It is plain HIP, so here it runs ahead of an AMD instance."""
    gathering = replace(
        TILED,
        launch=lambda geometry: with_gather(TILED.launch(geometry), geometry.operation.a.data),
        constants=lambda geometry: (*TILED.constants(geometry), line("", GATHER_THREADS=GATHER_THREADS)),
    )
    monkeypatch.setattr(instances, "_KERNELS", (gathering,))
    one = small("gfx942", "f16", "rcr", None, "dispatch")
    record, random, (top, experts, k) = replace(one.record, name="gathering"), np.random.default_rng(0), (3, 7, 4120)
    problem = Problem(tokens * top, 8, k, target="gfx942", groups=experts, grouping="dispatch", top=top)
    source = render(one).replace("follow_previous_kernel();", "")
    runner = Runner(open_device("sim:gfx942"), record, Edited(source), request_of(problem), 1)
    arrays = {
        "a": random.integers(-2, 3, (tokens, k)).astype(np.float16),
        "b": np.ones((experts, 8, k), np.float16),
        "ids": random.integers(-1, experts + 1, tokens * top, np.int32),
        "out": np.zeros((tokens * top, 8), np.float16),
        **{name: np.full(tokens * top, -7, np.int32) for name in ("ia", "places")},
        "offsets": np.full(experts, -7, np.int32),
    }
    workspace = np.full(runner.workspace_bytes, 255, np.uint8)
    runner([{name: array.ctypes.data for name, array in arrays.items()}], workspace.ctypes.data, 0)

    live = [slot for slot in np.argsort(arrays["ids"], kind="stable") if 0 <= arrays["ids"][slot] < experts]
    copy = workspace[-workspace.ctypes.data % WORKSPACE_ALIGNMENT :][: len(live) * 4160 * 2].view(np.float16)
    np.testing.assert_array_equal(copy.reshape(-1, 4160)[:, :k], arrays["a"][np.array(live) // top])
    np.testing.assert_array_equal(arrays["places"][live], np.arange(len(live)))
    np.testing.assert_array_equal(arrays["out"][: len(live), 0], copy.reshape(-1, 4160)[:, :k].sum(1, np.float32))


@pytest.mark.parametrize("grouping", ["packed", "gathered", "dispatch", "combine"])
def test_tiles_go_by_the_rows_that_can_be_live(grouping):
    record = small("gfx942", "f16", "rcr", None, grouping).record
    counts = [evaluate(record.launch.tiles, {"m": m, "n": 64, "batch": 256}) for m in (1, 8, 256, 3200)]
    assert counts == [2, 16, 512, 2 * (100 + 256)]


def test_a_few_slots_need_no_sort():
    (sort,) = (one for one in small("gfx942", "f16", "rcr", None, "dispatch").record.launch.steps if one[0] == "sort")
    assert [evaluate(sort.blocks, {"m": m, "batch": 128}) for m in (8, 32, 40)] == [0, 0, 129]


@pytest.mark.parametrize(
    ("grouping", "layout", "kinds"),
    [("dispatch", "rcr", {"wgmma"}), ("combine", "rcr", {"wgmma"}), ("packed_k", "crr", {"wgmma"})],
)
def test_hopper_is_offered_the_kernels_that_can_take_each(grouping, layout, kinds):
    found = default_instances(find_target("sm_90a"), define(*parse_dtypes("bf16"), layout, grouping=grouping))
    assert {one.instruction for one in found if one.aligned == "all"} == kinds


@pytest.mark.parametrize(
    ("dtypes", "epilogue", "grouping", "words"),
    [
        ("bf16 x mxfp4", None, "packed_k", "would cut through blocks"),
        ("f16", "rmsnorm(acc)", "dispatch", "element-wise formulas"),
        ("f16", "acc, relu(acc)", "combine", "one row-major result"),
        ("i8", None, "combine", "f32, f16 or bf16"),
    ],
)
def test_what_cannot_be_is_refused(dtypes, epilogue, grouping, words):
    with pytest.raises(GemmeryError, match=words):
        define(*parse_dtypes(dtypes), "rcr", epilogue, grouping=grouping)
