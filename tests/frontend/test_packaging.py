"""What an install brings. `nox -s package` also runs the demo from a wheel and from a git URL."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDERS = {"frontend": "gemmery"} | {
    name: f"gemmery/{name}" for name in ("codegen", "instances", "runtime", "templates")
}


def test_the_wheel_holds_every_source_file_and_nothing_else(tmp_path):
    expected = set()
    for folder, package in FOLDERS.items():
        copy = shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__", ".*"))
        expected |= {f"{package}/{path.relative_to(copy)}" for path in copy.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)

    script = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (path,) = (tmp_path / "dist").glob("*.whl")
    with zipfile.ZipFile(path) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        (entry_points,) = (name for name in wheel.namelist() if name.endswith("entry_points.txt"))
        assert "gemmery = gemmery.cli:main" in wheel.read(entry_points).decode()
