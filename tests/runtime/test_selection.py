"""Problems, and choosing among a catalog's instances. The catalog is an index alone, so nothing compiles."""

from dataclasses import replace
from typing import Any

import numpy as np
import pytest

from gemmery import Catalog, GemmeryError, Problem, Spec
from gemmery._building.build import expand_all
from gemmery.codegen.spec import index
from gemmery.codegen.spec.record import Build, Record

TARGETS = ["gfx942", "gfx1100", "sm_90a"]


@pytest.fixture(scope="module")
def records() -> list[Record]:
    specs = [Spec(dtypes="f16"), Spec(dtypes="f16", schedule="split_k_atomic")]
    specs.append(Spec(dtypes="f16", epilogue="bias_relu", groups=["none", "packed", "list"], schedule="tiles"))
    build = Build("source", "object", "sha256", "compiler", 0, 0)
    families = expand_all(specs, TARGETS).values()
    return [replace(one.record, build=build) for family in families for one in family.instances.values()]


@pytest.fixture(scope="module")
def catalog(records: list[Record], tmp_path_factory: pytest.TempPathFactory) -> Catalog:
    folder = tmp_path_factory.mktemp("index")
    (folder / index.INDEX).write_text(index.dump(records))
    return Catalog(folder)


def test_the_index_keeps_every_record_whatever_their_order(records: list[Record], catalog: Catalog) -> None:
    assert set(catalog) == set(records)
    assert index.dump(records[::-1]) == index.dump(catalog)


def test_an_instance_is_found_by_its_name(catalog: Catalog) -> None:
    assert all(catalog[record.name] is record for record in catalog)
    with pytest.raises(GemmeryError, match="instances have 'mfma' in their names; choose one"):
        catalog["mfma"]
    with pytest.raises(GemmeryError, match="has no instance 'xdl'"):
        catalog["xdl"]


@pytest.mark.parametrize("target", TARGETS)
def test_select_candidates_and_explain_agree(catalog: Catalog, target: str) -> None:
    problem = Problem(m=np.int64(2048), n=8192, k=2048, dtype="f16", layout="rcr", target=target)
    candidates, verdicts = catalog.candidates(problem), catalog.explain(problem)
    assert catalog.select(problem) is candidates[0]
    assert [verdict.instance for verdict in verdicts if verdict.supported] == candidates
    assert (candidates[0].aligned, candidates[-1].aligned) == ("all", "none")
    assert {record.target for record in candidates} == {target}
    assert "modelled" in str(verdicts[0])
    assert "refused" in str(verdicts[-1])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "awkward",
    [
        {"m": 0},
        {"n": 0},
        {"k": 0},
        {"batch": 0},
        {"m": 1, "n": 1, "k": 1},
        {"m": 2**33, "n": 3, "k": 15},
        {"k": 2**33},
        {"lda": 2**41},
        {"ldb": 0},
        {"batch": 100_000},
        {"compute_units": 1},
        {"epilogue": "bias_relu", "groups": 1000},
        {"epilogue": "bias_relu", "groups": 300, "packed": False},
    ],
    ids=str,
)
def test_no_shape_is_refused(catalog: Catalog, target: str, awkward: dict[str, int]) -> None:
    assert catalog.select(Problem(**{"m": 256, "n": 256, "k": 256, "target": target} | awkward)).target == target


@pytest.mark.parametrize(
    ("awkward", "reason"),
    [
        ({"k": 255}, "needs K a multiple of 8"),
        ({"lda": 257}, "needs a's strides multiples of 8"),
        ({"ldc": 257}, "needs out's strides multiples of"),
        ({"alignment": 2}, "needs a aligned to 16 bytes"),
    ],
)
def test_fast_instances_say_why_they_refuse(catalog: Catalog, awkward: dict[str, int], reason: str) -> None:
    problem = Problem(**{"m": 256, "n": 256, "k": 256, "target": "gfx942"} | awkward)
    assert catalog.select(problem).aligned != "all"
    assert all(reason in str(verdict) for verdict in catalog.explain(problem) if verdict.instance.aligned == "all")


@pytest.mark.parametrize("target", TARGETS)
def test_atomic_schedules_run_only_when_asked_for(catalog: Catalog, target: str) -> None:
    deep = Problem(16, 64, 65536, target=target)
    assert catalog.select(deep).schedule == "split_k"
    assert not [record for record in catalog.candidates(deep) if "atomic" in record.schedule]
    assert catalog.select(replace(deep, schedule="split_k_atomic")).schedule == "split_k_atomic"


def test_a_problem_that_nothing_serves(catalog: Catalog) -> None:
    problem = Problem(256, 256, 256, target="gfx942", epilogue="bias_relu")
    for change, message in [
        ({"splits": 4}, r"(?s)refused; it has the tiles schedule, not split_k.*spec with schedule = .split_k."),
        ({"dtype": "bf16"}, r"no gfx942 instance for bf16 x bf16.*nearest that it has:\n  f16 x f16 .*bias_relu"),
        ({"target": "gfx950"}, "built for gfx1100, gfx942, sm_90a; build it with --target gfx950"),
    ]:
        assert catalog.candidates(replace(problem, **change)) == []
        with pytest.raises(GemmeryError, match=message):
            catalog.select(replace(problem, **change))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"m": -1}, "m is -1; give a whole number from 0 up"),
        ({"k": 1e3}, "k is 1000.0; give a whole number"),
        ({"alignment": 0}, "alignment is 0; give a whole number from 1 up"),
        ({"lda": 63}, "lda is 63, less than K = 64; check it and the layout"),
        ({"ldc": 0}, "ldc is 0, less than N = 32"),
        ({"dtype": "f64"}, "f64 is not offered; use f32"),
        ({"dtype": "f16 x i8 x f16"}, "is not one dtype, or A's and B's"),
        ({"layout": "rc"}, "layout 'rc' is not three letters"),
        ({"target": "gfx924"}, "did you mean 'gfx942'"),
        ({"epilogue": "acc * s"}, "reads 's'.*add it to `operands`"),
        ({"epilogue": "add", "operands": "f16[n]"}, "operands is .*; give a dict"),
        ({"batch": 2, "groups": 2}, "a batch or groups, not both"),
        ({"schedule": "tiles", "splits": 2}, "takes no splits"),
    ],
)
def test_a_wrong_problem_is_named_with_its_remedy(mistake: dict[str, Any], message: str) -> None:
    with pytest.raises(GemmeryError, match=message):
        Problem(**{"m": 16, "n": 32, "k": 64, "target": "gfx942"} | mistake)
