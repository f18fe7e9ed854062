"""The cost model against measurements."""

import importlib
import os
from pathlib import Path

import numpy as np
import pytest

from gemmery import Problem
from gemmery._calls.on_demand import family
from gemmery._experts.problems import layer_problems
from gemmery.runtime.cost import constants_for, kind_of
from gemmery.runtime.problem import request_of
from gemmery.runtime.selection import Family
from gemmery.runtime.work import _uneven


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module


def test_a_fit_serves_problems_that_it_never_saw(script):
    fit = script("fit")
    lines = fit.read(fit.TIMINGS)
    score = fit.score(lines, fit.refit(lines[::3], rounds=3))
    assert score.mean > 0.96
    assert score.tenth_percentile > 0.89


def test_held_out_timings_do_not_move_the_fit(script):
    fit = script("fit")
    lines = fit.read(fit.TIMINGS)[::20]
    slowed = [line | {"microseconds": {name: 2 * us for name, us in line["microseconds"].items()}} for line in lines]
    mixed = [slow if fit.is_held_out(line) else line for line, slow in zip(lines, slowed, strict=True)]
    assert mixed != lines
    assert fit.refit(mixed, rounds=1) == fit.refit(lines, rounds=1) != fit.refit(slowed, rounds=1)


def test_the_shipped_constants_still_suit_the_model(script):
    """These timings include those that they were fitted to, so this shows only that the two have not drifted apart."""
    fit = script("fit")
    efficiency = fit.Timed(fit.read(fit.TIMINGS)).efficiency(constants_for("nvidia"))
    assert efficiency.mean() > 0.97
    assert np.percentile(efficiency, 10) > 0.92


@pytest.mark.parametrize("kind", ["fp8", "fp8_packed", "quantising"])
def test_the_constants_of_low_bit_kinds_still_suit_the_model(script, kind):
    fit = script("fit")
    lines = fit.timings_for(kind)[::3]
    request = request_of(Problem(**lines[0]["problem"]))
    assert kind_of(request.operation, request.target) == kind
    assert fit.Timed(lines).efficiency(constants_for("nvidia", kind)).mean() > 0.93


@pytest.mark.parametrize(("kind", "stride"), [("packed_m", 7), ("packed_k", 2)])
def test_the_constants_of_packed_groups_still_suit_the_model(script, kind, stride):
    fit = script("fit")
    assert fit.Timed(fit.timings_for(kind)[::stride]).efficiency(constants_for("nvidia", kind)).mean() > 0.95


def test_the_fit_finds_constants_that_were_moved(script):
    fit, true = script("fit"), constants_for("nvidia")
    timed = fit.Timed(fit.read(fit.TIMINGS)[:40])
    wanted, moved = timed.seconds(true), true._replace(launch=true.launch * 2, l2_rate=true.l2_rate / 2)
    found = fit.fit(lambda constants: np.log(timed.seconds(constants) / wanted), moved, ["launch", "l2_rate"])
    assert found == pytest.approx(true, rel=0.02)


def test_the_published_shapes_are_not_among_the_stored_timings(script):
    fit, problems, workloads = script("fit"), script("problems"), script("workloads")
    fitted = {tuple(line["problem"][size] for size in "mnk") for line in fit.read(fit.TIMINGS)}
    assert fitted == {tuple(fields[size] for size in "mnk") for _, fields in problems.fitted()}
    published = [*workloads.serving(workloads.SEED), *workloads.backward(workloads.SEED)]
    assert fitted.isdisjoint((one.m, one.n, one.k) for one in published)


def test_the_model_beats_the_commonest_winner_on_amd_timings(script):
    if not (data := os.environ.get("GEMMERY_REFERENCE_DATA")):
        pytest.skip("GEMMERY_REFERENCE_DATA does not name the folder with aiter's timings")
    amd = script("amd_timings")
    ranks, guessed, errors = amd.compare(
        amd.read(Path(data, "amd_timings", "a8w8_tuned_gemm.csv")), constants_for("amd")
    )
    assert np.mean(ranks == 1) > 2 * np.mean(guessed == 1)
    assert np.median(errors) < 0.15


@pytest.mark.parametrize("target", ["gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1201", "sm_80", "sm_90a"])
def test_choices_are_sensible_on_every_target(target):
    def choice(m, n, k):
        request = request_of(Problem(m, n, k, target=target))
        return Family(one.record for one in family(request).values()).choose(request)

    assert choice(1, 28672, 4096).instance.tile[0] <= 64
    large = choice(8192, 8192, 8192)
    assert large.instance.tile[0] * large.instance.tile[1] >= 128 * 64
    assert large.estimate.splits == 1
    assert choice(64, 64, 262144).estimate.blocks >= 16


@pytest.mark.parametrize(("rows", "groups", "span"), [(8, 128, 16), (128, 128, 16), (8192, 128, 64), (999, 8, 128)])
def test_packed_groups_are_counted_as_random_cuts_would_give_them(rows, groups, span):
    random = np.random.default_rng(0)
    sizes = random.multinomial(rows, random.dirichlet(np.ones(groups), 400))  # each way to cut is as likely
    live, spans = _uneven(rows, groups, span)
    assert live == pytest.approx((sizes > 0).sum(1).mean(), rel=0.03, abs=1)
    assert spans == pytest.approx(np.ceil(sizes / span).sum(1).mean(), rel=0.03, abs=1)


@pytest.mark.parametrize("tokens", [1, 128, 8192])
def test_hopper_does_not_copy_tokens_for_narrow_experts(tokens):
    request = request_of(layer_problems(tokens, 8, 128, 2048, 768, dtype="bf16", target="sm_90a")[0])
    chosen = Family(one.record for one in family(request).values()).choose(request).instance
    assert (chosen.instruction, [step.kernel for step in chosen.launch.steps]) == ("wgmma", ["sort", "gemm"])
