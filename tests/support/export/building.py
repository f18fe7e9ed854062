"""Building exports and their clients as a user would, but with every warning an error."""

import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
STRICT = "-Wall -Wextra -Wpedantic -Wshadow -Werror"
needs_cmake = pytest.mark.skipif(not (shutil.which("cmake") and shutil.which("c++")), reason="needs CMake and C++")


def run(*command: object, **options: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def cmake(source: Path, build: Path, flags: str = "", **variables: object) -> Path:
    variables = {"CMAKE_BUILD_TYPE": "Plain", "CMAKE_CXX_FLAGS": f"{STRICT} {flags}", **variables}
    run("cmake", "-S", source, "-B", build, *(f"-D{name}={value}" for name, value in variables.items()))
    run("cmake", "--build", build)
    return build


def recorders(folder: Path, *flags: str) -> dict[str, Path]:
    """By platform, under names like those of the copies that frameworks bring."""
    paths = {"amd": folder / "libamdhip64-1a2b.so.6", "nvidia": folder / "libcuda.so.580.1"}
    run("cc", "-shared", "-fPIC", "-O1", *flags, HERE / "recorder.c", "-o", paths["amd"])
    shutil.copy(paths["amd"], paths["nvidia"])
    return paths
