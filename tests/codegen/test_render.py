"""The templates and the sources that they give, as text. Nothing here compiles."""

import re
from importlib import resources
from pathlib import Path

import pytest

from gemmery.codegen.render import render
from gemmery.codegen.spec.definition import define
from gemmery.codegen.spec.dtypes import DType
from support.cells import covering
from support.kernels import instance

WIDTH = 120


def too_long(text):
    return [line for line in text.splitlines() if len(line) > WIDTH]


def rendered(epilogue=None, operands=None, **parts):
    operation = define(DType.F16, DType.F16, "rcr", epilogue, operands, **parts)
    return render(instance(operation=operation, tile=(64, 64, 64)))


def test_templates_keep_to_the_width():
    folder = Path(str(resources.files("gemmery.templates")))
    files = [path for path in folder.rglob("*") if path.suffix in (".h", ".j2", ".cpp")]
    assert files
    assert not [(path.name, line) for path in files for line in too_long(path.read_text(encoding="utf-8"))]


@pytest.mark.parametrize("target", ["gfx1100", "sm_90a"])
def test_sources_keep_to_the_width_and_use_each_constant_and_macro_in_one_sense(target):
    for one in covering(target)[::5]:
        _, source = render(one).split("\n", 1)
        assert not too_long(source), one.name
        code = re.sub("//.*", "", source)
        head, body = code.split("using u8", 1)
        assert set(re.findall(r"(\w+) = ", head)) <= set(re.findall(r"\w+", body)), one.name
        assert not set(re.findall(r"#define (\w+)", code)) & set(re.findall(r"(\w+) = ", code)), one.name


def test_a_source_opens_with_what_it_computes():
    source = rendered("relu(acc + bias)", {"bias": "f32[n]", "scale": "f32[n]"}, b_op="b * scale")
    assert source.splitlines()[3:7] == [
        "//   b_op(b) = b * y0, rounded to f16",
        "//   acc = a @ b_op(b), summed in f32",
        "//   out = relu(acc + d0)",
        "//   where a: f16[m,k], b: f16[n,k], y0: f32[n], out: f16[m,n], d0: f32[n]",
    ]
    assert "const f32* d0" in source


def test_a_source_holds_none_of_its_authors_words():
    first = rendered("mine = acc + shift; mine * mine", {"shift": "f32[n]"})
    assert first == rendered("yours = bias+acc; yours*yours", {"bias": "f32[n]"})
    assert "mine" not in re.findall(r"\w+", first)
