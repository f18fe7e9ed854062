"""An exported library against a driver that only records: it chooses and launches as Python does, and guards itself."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

import pytest

import gemmery
from gemmery._export import files
from gemmery._export.files import export
from support.export import interface
from support.export.building import HERE, cmake, needs_cmake, recorders, run
from support.export.cases import AWKWARD_FORMULA, OPERATIONS, TUNED_CASES, make_catalog

DRIVERS = [("amd", "gfx942"), ("nvidia", "sm_90")]
EVERYWHERE = {"tuned", "nearby", "model", "status empty", "status 1", "status 3", "fill", "upload", "reduce", "combine"}
EVERYWHERE |= {"normalise", "tiles", "split_k", "split_k_atomic", "stream_k", "stream_k_atomic"}
FEATURES = {
    "amd": EVERYWHERE - {"fill"} | {"zero_slots", "gfx942", "gfx1100"},
    "nvidia": EVERYWHERE | {"copy", "clusters", "split_k_cluster"},
}
PLANTS = {
    "the last bit of a constant": "from gemmery.runtime import cost, table; import math; "
    "c = cost.constants_for('nvidia'); "
    "table.constants_for = lambda *_: c._replace(launch=math.nextafter(c.launch, 0))",
    "the reach of tuning": "from gemmery.runtime import tuned; tuned.NEAR = 1.2",
    "where the workspace starts": "from gemmery.runtime import launch; launch.WORKSPACE_ALIGNMENT = 256",
}


class Installed(NamedTuple):
    prefix: Path
    library: Path
    recorders: dict[str, Path]


@pytest.fixture(scope="module")
def catalog(tmp_path_factory):
    return make_catalog(tmp_path_factory.mktemp("catalog"))


@pytest.fixture(scope="module")
def installed(catalog, tmp_path_factory):
    """A shared library that was built with reckless flags, installed and moved, with its sources gone."""
    folder = tmp_path_factory.mktemp("installed")
    export(catalog, folder / "export")
    flags = "-O1 -march=native -funsafe-math-optimizations -ffp-contract=fast"
    cmake(folder / "export", folder / "build", flags, BUILD_SHARED_LIBS="ON", CMAKE_INSTALL_LIBDIR="lib")
    run("cmake", "--install", folder / "build", "--prefix", folder / "prefix")
    shutil.rmtree(folder / "export")
    shutil.rmtree(folder / "build")
    prefix = (folder / "prefix").rename(folder / "moved")
    return Installed(prefix, prefix / "lib" / "libgemmery.so", recorders(folder))


@pytest.fixture(scope="module")
def clients(installed, tmp_path_factory):
    return cmake(HERE, tmp_path_factory.mktemp("clients"), CMAKE_PREFIX_PATH=installed.prefix)


def compare(library, catalog, recorder, platform, count, *planted):
    arguments = map(str, (library, catalog.path, recorder, platform, count, *planted))
    path = os.pathsep.join(filter(None, [str(HERE.parents[1]), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "support.export.parity", *arguments]
    return subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)


@needs_cmake
@pytest.mark.parametrize("count", [TUNED_CASES, pytest.param(5000, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("platform", FEATURES)
def test_it_chooses_and_launches_as_python_does(installed, catalog, platform, count):
    done = compare(installed.library, catalog, installed.recorders[platform], platform, count)
    assert done.returncode == 0, done.stderr
    operations = {record.operation.slug for record in catalog}
    assert len(operations) == len(OPERATIONS)
    assert (FEATURES[platform] | operations) - json.loads(done.stdout).keys() == set()


@needs_cmake
@pytest.mark.parametrize(
    "plant", [pytest.param(name, marks=[] if "constant" in name else pytest.mark.sweep) for name in PLANTS]
)
def test_a_change_to_python_alone_is_noticed(installed, catalog, plant):
    done = compare(installed.library, catalog, installed.recorders["nvidia"], "nvidia", TUNED_CASES, PLANTS[plant])
    assert "they differ" in done.stderr


@needs_cmake
@pytest.mark.sweep
def test_a_change_to_the_library_alone_is_noticed(catalog, tmp_path):
    export(catalog, tmp_path / "export")
    source = tmp_path / "export" / "src" / "launch.cpp"
    source.write_text(source.read_text().replace("std::max(values[K], group[K])", "group[K]"))
    build = cmake(tmp_path / "export", tmp_path / "build", BUILD_SHARED_LIBS="ON")
    assert "they differ" in compare(build / "libgemmery.so", catalog, recorders(tmp_path)["amd"], "amd", 2000).stderr


@needs_cmake
@pytest.mark.parametrize(("platform", "target"), DRIVERS)
def test_a_client_is_served_from_many_threads_and_told_of_its_mistakes(installed, clients, platform, target):
    assert run(clients / "client", installed.recorders[platform], target) == "all is well\n"


@needs_cmake
@pytest.mark.sweep
@pytest.mark.parametrize("sanitizers", ["address,undefined,float-cast-overflow", "thread"])
def test_sanitizers_find_nothing(catalog, tmp_path, sanitizers):
    flags = f"-fsanitize={sanitizers} -fno-sanitize-recover=all -g"
    export(catalog, tmp_path / "export")
    build = cmake(HERE, tmp_path / "build", flags, CMAKE_PREFIX_PATH=tmp_path / "export", CMAKE_C_FLAGS=flags)
    drivers = recorders(tmp_path, *flags.split())
    for platform, target in DRIVERS:
        assert run(build / "client", drivers[platform], target) == "all is well\n"


@needs_cmake
def test_a_c99_program_selects_with_no_gpu(clients, catalog):
    problem = gemmery.Problem(4000, 4096, 1024, target="sm_90a", **OPERATIONS[1])
    assert run(clients / "c_client").strip() == catalog.select(problem).name


@needs_cmake
def test_a_formula_stays_text(installed, catalog):
    (operation,) = {record.operation for record in catalog if "größe" in record.epilogue}
    found = ctypes.POINTER(interface.Operation)()
    assert not interface.load(installed.library).gemmery_find_operation(operation.slug.encode(), found)
    assert found[0].epilogue.decode().strip() == AWKWARD_FORMULA.strip()


@needs_cmake
def test_an_operation_answers_to_its_former_name(installed):
    found = ctypes.POINTER(interface.Operation)()
    assert not interface.load(installed.library).gemmery_find_operation(b"e4m3_to_bf16_rcr_fused459d3d00e7", found)
    assert found[0].name == b"e4m3_to_bf16_rcr_scaled_arow_btensor"


@needs_cmake
def test_loading_it_does_not_make_the_process_flush_denormals(installed):
    program = "import ctypes, sys; ctypes.CDLL(sys.argv[1]); print(sys.float_info.min / 2 > 0)"
    assert run(sys.executable, "-c", program, installed.library).strip() == "True"


@needs_cmake
def test_the_cuda_declarations_are_those_of_cuda_h():
    nvcc = [Path(path).resolve().parents[1] for path in [shutil.which("nvcc")] if path]
    homes = [*nvcc, Path("/usr/local/cuda"), *Path(sysconfig.get_path("purelib")).glob("nvidia/*")]
    include = next((home / "include" for home in homes if (home / "include" / "cuda.h").exists()), None)
    if include is None:
        pytest.skip("needs cuda.h")
    sources = files.LIBRARY / "src"
    run("c++", "-std=c++17", "-fsyntax-only", "-I", include, "-I", sources, HERE / "abi.cpp")
