"""Building and tuning on a real Ray cluster of two nodes, from a driver that has no compiler."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile

import pytest

from gemmery import Catalog, Problem
from gemmery.runtime.catalog import Files
from support.local_ray import local_ray
from support.scripted import Script

pytestmark = pytest.mark.ray

SPEC = '[[spec]]\ndtypes = "f16"\nschedule = "tiles"\ntiles = [[32, 64, 64], [64, 64, 64], [64, 32, 64]]\n'


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    made = Script(tmp_path_factory.mktemp("script"))
    made.write()
    return made


@pytest.fixture(scope="module")
def cluster(script):
    nodes = [(2, 2, {"SCRIPTED_COMPILER": "usual"}), (1, 0, {"SCRIPTED_COMPILER": "odd"})]
    # The path of a socket must be short, and pytest's folders are not.
    with tempfile.TemporaryDirectory(prefix="ray") as folder, local_ray(folder, script.environment, nodes) as made:
        yield made


@pytest.fixture
def start(cluster, tmp_path):
    """Starts `gemmery` in a folder that no worker is told of."""
    (tmp_path / "my.toml").write_text(SPEC)
    (tmp_path / "shapes.csv").write_text("m,n,k\n16,64,128\n32,64,128\n48,64,128\n64,64,128\n")
    address, environment = cluster
    environment = environment | {"SCRIPTED_COMPILER": "none", "GEMMERY_CACHE": "cache"}
    started = []

    def run(arguments):
        command = [sys.executable, "-m", "gemmery", *shlex.split(arguments), "--ray", address]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen(command, cwd=tmp_path, env=environment, text=True, **pipes))
        return started[-1]

    yield run
    for process in started:
        process.kill()
        process.wait()


def finish(process, status=0):
    out, err = process.communicate(timeout=240)
    assert process.returncode == status, err
    return out, err


def test_a_build_outlives_a_killed_worker(start, script, tmp_path):
    script.write(hold=("compile", 2))
    build = start("build my.toml --target gfx942 -o built")
    os.kill(script.held(build), signal.SIGKILL)
    assert "4 compiled" in finish(build)[0]
    assert [event["compiler"] for event in script.events("compile")] == ["usual"] * 5
    catalog = Catalog(tmp_path / "built")
    for record in catalog:
        assert record.build.compiler.endswith("usual")
        assert Files.of(catalog, record).binary().startswith(b"\x7fELF")
    assert "0 compiled, 4 reused" in finish(start("build my.toml --target gfx942 -o built"))[0]


def test_a_compiler_that_no_node_has(start):
    _, err = finish(start("build my.toml --target gfx942 -o built --compiler nvcc"), status=1)
    assert "no node of the Ray cluster can build gfx942: unknown gfx942 compiler 'nvcc'" in err


def test_tuning_outlives_a_killed_worker(start, script, tmp_path):
    script.write()
    finish(start("build my.toml --target gfx942 -o built"))
    script.write(seconds={"_64x32x64_": [[10e-6]]}, hold=("time", 3))
    tune = start("tune built --shapes shapes.csv --json")
    killed = script.held(tune)
    os.kill(killed, signal.SIGKILL)
    out, err = finish(tune)
    assert "rejected" not in err
    assert [(row["status"], "_64x32x64_" in row["name"]) for row in json.loads(out)] == [("tuned", True)] * 4
    assert "_64x32x64_" in Catalog(tmp_path / "built").select(Problem(16, 64, 128, target="gfx942")).name
    gpus = {event["pid"]: event["visible"] for event in script.events("time")}
    assert len(gpus) == 3
    assert sorted(gpu for worker, gpu in gpus.items() if worker != killed) == ["0", "1"]


def test_without_a_catalog_the_candidates_are_built_there_too(start, script, tmp_path):
    script.write()
    out, _ = finish(start("tune -m 32 -n 64 -k 64 --top 2 --json"))
    cache = Catalog(tmp_path / "cache")
    assert len(cache) == len(script.events("compile")) == 2
    assert [result.instance for result in cache.results] == [json.loads(out)[0]["name"]]
