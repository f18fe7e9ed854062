"""Weights that wgmma decodes in registers: each way of decoding, on each row of their default space."""

import random
from dataclasses import replace
from itertools import cycle

import pytest

import gemmery
from gemmery.codegen.expansion import default_instances
from gemmery.runtime.problem import request_of
from gemmery.runtime.selection import Family
from support.hopper import HOPPER, faults
from support.low_bit_products import Kind, LowBit, check
from support.rigs import on_gpu

BF16, F16 = Kind("bf16"), Kind("f16")
CASES = [
    LowBit(BF16, Kind("i4/128", "bf16")),
    LowBit(BF16, Kind("mxfp4")),
    LowBit(BF16, Kind("nvfp4"), pair=True),
    LowBit(F16, Kind("nvfp4")),
    LowBit(F16, Kind("i4/32", "f16", "u8")),
    LowBit(BF16, Kind("i4/64", "f16", "u8"), pair=True),
    LowBit(BF16, Kind("i4/32", "f32")),
    LowBit(BF16, Kind("i4/row", "bf16")),
    LowBit(F16, Kind("i4/row", "f16", "i8")),
    LowBit(BF16, Kind("i8/128", "bf16", "i8")),
    LowBit(BF16, Kind("e4m3/128x128", "f32")),
    LowBit(BF16, Kind("mxfp8")),
    LowBit(BF16, Kind("i8/128", "bf16")),
    LowBit(F16, Kind("i8/32", "f16"), pair=True),
    LowBit(BF16, Kind("i8/row", "bf16")),
    LowBit(F16, Kind("e4m3")),
    LowBit(Kind("e4m3/row", "f32"), Kind("i4/128", "bf16")),
    LowBit(Kind("e4m3"), Kind("i4/128", "f32"), pair=True),
    LowBit(Kind("e5m2"), Kind("i4/row", "f16")),
]
FORMS = {"single": "none", "batched": "none", "packed": "packed", "list": "list"}


def instances(case, form):
    """The tallest of each row of the space."""
    family = default_instances(HOPPER, case.operation(grouping=FORMS[form]), range(1, 2**31))
    by_height = sorted((one for one in family if one.instruction == "wgmma"), key=lambda one: one.tile)
    return list({(one.tile[1:], one.aligned, one.schedule): one for one in by_height}.values())


def trials(turns):
    """Cases take the forms, and the instances, in turn."""
    places = ((case, turn + index) for turn in range(turns) for index, case in enumerate(CASES))
    forms = cycle([*FORMS, "single"])
    return [pytest.param(case, next(forms), place, id=f"{case.a} x {case.b}-{place}") for case, place in places]


@pytest.mark.wgmma
@pytest.mark.parametrize(("case", "form", "place"), trials(2))
def test_it_compiles_well(nvrtc, case, form, place):
    own = instances(case, form)
    # With groups and an f32 result, a few addresses may wait out the main loop in memory.
    assert faults(nvrtc, own[place % len(own)], may_spill=FORMS[form] != "none") == []


def test_f16_meets_no_code_beyond_k_with_a_live_scale():
    family = Family(one.record for one in default_instances(HOPPER, LowBit(F16, Kind("i4/128", "f16")).operation()))
    problems = (gemmery.Problem(16, 256, k, dtype="f16 x i4/128", out_dtype="f32", target="sm_90a") for k in (256, 288))
    assert [family.choose(request_of(one)).instance.instruction for one in problems] == ["wgmma", "mma"]


@on_gpu
@pytest.mark.parametrize(("case", "form", "place"), trials(5))
def test_it_is_right_at_every_edge(rig, case, form, place):
    own, chance = instances(case, form), random.Random(place)
    one = own[place % len(own)]
    (m, n, k), stages = one.tile, one.geometry.stages
    for splits, sizes in (
        (2, (m, 2 * n, 4 * k)),
        (3, (2 * m + 3, 3 * n - 24, (2 * stages + 2) * k + 32 * chance.choice([1, 3, 5]))),
        (2, (1, 8, 32)),
    ):
        keywords = {"instance": one.name} | ({"splits": splits} if one.schedule.startswith("split") else {})
        groups = {"packed": [sizes[0] // 3, sizes[0] // 3, sizes[0]], "list": [sizes, (5, 72, 96)]}.get(form)
        check(rig, replace(case, keywords=keywords), sizes, form, groups=groups)
