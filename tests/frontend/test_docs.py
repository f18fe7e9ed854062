"""The manual's examples run, and its tables leave nothing out."""

import dataclasses
import re
from pathlib import Path
from typing import get_args

import pytest

import gemmery
from gemmery._building.build import expand_all
from gemmery._devices import gpu_names
from gemmery.codegen.spec import axes
from gemmery.codegen.spec.family import shipped_families

ROOT = Path(__file__).parents[2]
AXES = (axes.InstructionKind, axes.PipelineName, axes.ScheduleName, axes.StoreName)
TABULATED = {
    "docs/architecture.md": [value for axis in AXES for value in get_args(axis)],
    "docs/calling.md": [*gemmery.grouped_gemm.__kwdefaults__],
    "docs/selection.md": [field.name for field in dataclasses.fields(gemmery.Problem) if field.init],
    "docs/specs.md": [*gemmery.Spec.model_fields, *shipped_families()],
}


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def examples(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", read(page), re.DOTALL)
    assert found
    return "\n".join(found)


@pytest.mark.filterwarnings("ignore:no GPU was found")
@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/calling.md",
        "docs/catalogs.md",
        "docs/selection.md",
        "docs/specs.md",
        pytest.param("docs/fusion.md", marks=pytest.mark.sweep),
    ],
)
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if gpu_names():  # the examples then run on it, and the bundled clang may not know it
        monkeypatch.delenv("GEMMERY_COMPILER", raising=False)
    exec(examples(page, "python"), {})


def test_the_toml_example_is_a_family(tmp_path):
    (tmp_path / "my.toml").write_text(examples("docs/specs.md", "toml"))
    assert not expand_all(tmp_path / "my.toml", "gfx942")["gfx942"].dropped


@pytest.mark.parametrize("page", TABULATED)
def test_the_tables_are_complete(page):
    rows = "\n".join(line for line in read(page).splitlines() if line.startswith("|"))
    assert [name for name in TABULATED[page] if f"`{name}`" not in rows] == []


def test_the_readme_links_every_page():
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in read("README.md")] == []
