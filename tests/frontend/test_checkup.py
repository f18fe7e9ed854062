"""`gemmery checkup`, on a scripted GPU and on a real one."""

import json
import os
import subprocess
import sys

import pytest

import gemmery
from gemmery._devices import gpu_names
from gemmery.cli.checkup import SIZES
from support.scripted import Script


def checkup(*arguments, environment=()):
    command = [sys.executable, "-m", "gemmery", "checkup", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | dict(environment), capture_output=True, text=True)


def test_a_wrong_and_a_damaged_instance_are_reported_and_the_rest_verified(tmp_path):
    spec = gemmery.Spec(dtypes="f16", tiles=[(32, 64, 64), (64, 32, 64)])
    catalog, script = gemmery.build(spec, "gfx942", out=tmp_path / "catalog"), Script(tmp_path)
    wrong, damaged, right = catalog["32x64x64"], catalog["64x32x64"], catalog["_any"]
    (catalog.path / damaged.build.object).write_bytes(b"")
    script.write(wrong=[wrong.name])
    done = checkup(catalog.path, "-o", tmp_path / "report.json", environment=script.environment)
    report = json.loads((tmp_path / "report.json").read_text())
    assert done.returncode == 1
    assert "2 instances failed; please send the report" in done.stderr
    assert report["card"] == {"model": "Scripted", "target": "gfx942", "compute_units": 304}
    assert report["verified"] == [right.name]
    assert "are wrong" in report["faults"][wrong.name]
    assert "truncated or altered" in report["faults"][damaged.name]
    assert "PyTorch for this GPU" in report["not_timed"]


@pytest.mark.skipif(bool(gpu_names()), reason="there is a GPU")
def test_without_a_gpu_it_says_so_and_writes_nothing(tmp_path):
    done = checkup("-o", tmp_path / "report.json")
    assert (done.returncode, list(tmp_path.iterdir())) == (1, [])
    assert "needs a GPU" in done.stderr


@pytest.mark.gpu
def test_a_catalog_is_verified_and_timed_beside_the_vendors_libraries(tmp_path):
    pytest.importorskip("torch")
    catalog = gemmery.build(gemmery.Spec(dtypes="bf16", compact=True), out=tmp_path / "catalog")
    done = checkup(catalog.path, "-o", tmp_path / "report.json")
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert len(report["verified"]) == len(catalog)
    assert len(report["timings"]) == len(SIZES)
    for timing in report["timings"]:
        assert not timing["faults"]
        assert len(timing["peers"]) == 2
        assert timing["instances"][timing["choice"]]["microseconds"] > 0
    assert "geometric mean" in done.stdout
