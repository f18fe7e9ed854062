"""The `gemmery` command, as a user runs it."""

import dataclasses
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from importlib import metadata
from typing import NamedTuple

import pytest

import gemmery
from gemmery.cli import main
from gemmery.codegen.spec import index
from gemmery.runtime.problem import request_of

SPEC = """
[[spec]]
dtypes = "f16"
epilogue = "relu(acc + bias)"
operands = { bias = "f16[n]" }
tiles = [[32, 64, 64], [64, 64, 64], [50, 64, 64]]
"""
FUSED = "--epilogue bias_relu"
COMMAND = [sys.executable, "-m", "gemmery"]


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder with my.toml, and the catalog `built` that it gives: two tiles, and the instance that takes all."""
    folder = tmp_path_factory.mktemp("cli")
    (folder / "my.toml").write_text(SPEC)
    (folder / "wrong.toml").write_text("[[spec]]\ndtypes = 'f16'\ntilez = [64, 64, 64]\n")
    with pytest.warns(UserWarning, match="1 combination dropped"):
        gemmery.build(folder / "my.toml", "gfx942", out=folder / "built")
    return folder


@pytest.fixture
def bare_cli(monkeypatch, capsys):
    """The command alone, which needs no AMD compiler."""
    monkeypatch.setenv("COLUMNS", "40")

    def run(command):
        monkeypatch.setattr(sys, "argv", ["gemmery", *shlex.split(command)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return Result(stopped.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def cli(bare_cli, home, monkeypatch):
    monkeypatch.chdir(home)
    return bare_cli


@pytest.fixture
def copy(home, tmp_path):
    return gemmery.Catalog(shutil.copytree(home / "built", tmp_path / "copy"))


def test_version(cli):
    assert cli("--version") == (0, f"gemmery {metadata.version('gemmery')}\n", "")


def test_help_keeps_brackets(cli):
    assert "f16[n]" in cli("select --help").out


def test_a_dry_run_counts_and_builds_nothing(cli, tmp_path):
    status, out, _ = cli(f"build my.toml --target gfx942 --target gfx1100 -o {tmp_path}/none --dry-run")
    assert status == 0
    assert "gfx942: 3 instances, 1 combination dropped" in out
    assert "gfx1100: 3 instances" in out
    assert "M = 50" in out
    assert not (tmp_path / "none").exists()


def test_a_build_compiles_only_what_is_missing_and_mentions_what_is_dropped(cli, copy):
    (copy.path / copy["32x64x64"].build.object).unlink()
    status, out, err = cli(f"build my.toml --target gfx942 -o {copy.path} -j 1")
    assert status == 0
    assert "1 compiled, 2 reused" in out
    assert "my.toml on gfx942: 1 combination dropped" in err


def test_a_build_warns_of_spills(cli, copy):
    receipt = (copy.path / copy["32x64x64"].build.object).with_suffix(".json")
    receipt.write_text(json.dumps(json.loads(receipt.read_text()) | {"spills": 7}))
    assert f"{copy['32x64x64'].name} spills 7 registers" in cli(f"build my.toml --target gfx942 -o {copy.path}").err


def test_list_prints_whole_names(cli):
    lines = cli("list built").out.splitlines()
    assert [line.split()[0] for line in lines[1:]] == [record.name for record in gemmery.Catalog("built")]


def test_list_as_json(cli, home):
    (entry,) = json.loads(cli("list built 32x64x64 --json").out)
    assert entry["tile"] == [32, 64, 64]
    assert entry["dtypes"] == {"a": "f16", "b": "f16", "out": "f16"}
    assert (home / "built" / entry["object"]).read_bytes().startswith(b"\x7fELF")
    keys = "name target instruction pipeline schedule store layout epilogue source compiler registers spills lds_bytes"
    assert entry.keys() >= set(keys.split())


@pytest.mark.parametrize(
    ("filters", "count"),
    [
        ("--dtype half --layout rcr --target gfx942:xnack-", 3),
        ("--dtype bf16", 0),
        ("--layout rrr", 0),
        ("x64 _any", 0),
    ],
)
def test_list_filters(cli, filters, count):
    assert len(json.loads(cli(f"list built {filters} --json").out)) == count


def test_select_agrees_with_the_library(cli):
    problem = gemmery.Problem(4096, 512, 256, target="gfx942", epilogue="bias_relu")
    name = gemmery.Catalog("built").select(problem).name
    assert cli(f"select built -m 4096 -n 512 -k 256 {FUSED}") == (0, f"{name}\n", "")
    spelt_out = "--dtype f16 --layout rcr --target gfx942 --epilogue 'relu(b + acc)' --operand 'b=f16[n]'"
    assert json.loads(cli(f"select built -M 4096 -N 512 -K 256 {spelt_out} --json").out)["name"] == name


@pytest.mark.parametrize("awkward", ["--lda 65", "--ldb 67", "--ldc 69", "--alignment 2"])
def test_select_explains_refusals(cli, awkward):
    command = f"select built -m 64 -n 64 -k 64 {FUSED} {awkward} --explain"
    out = cli(command).out
    assert out.splitlines()[0].endswith("_any")
    assert out.count("refused") == 2
    assert [entry["supported"] for entry in json.loads(cli(f"{command} --json").out)["explain"]] == [True, False, False]


def test_show(cli):
    out = cli("show built 32x64x64").out
    assert all(text in out for text in ("bias: f16[n]", "registers", "occupancy", "main loop", "bank conflicts"))
    shown = json.loads(cli("show built 32x64x64 --json").out)
    m, n, k = map(int, shown["instruction_shape"].split("x"))
    assert shown["main_loop"]["matrix"] == 32 * 64 * 64 // (m * n * k) // (shown["threads"] // 64)
    assert 1 <= shown["blocks_per_unit"] <= 65536 // shown["lds_bytes"]
    assert shown["bank_conflicts"] == {tensor: {"read": 0, "write": 0} for tensor in "ab"}


def test_show_prints_files_as_they_are(cli, home):
    source = home / "built" / gemmery.Catalog("built")["32x64x64"].build.source
    assert cli("show built 32x64x64 --source").out == source.read_text()
    assert "v_mfma_f32" in cli("show built 32x64x64 --assembly").out


def test_verify_in_processes(cli):
    assert cli("verify built --sample 2 -j 2 --device sim:gfx942") == (0, "2 instances verified on sim:gfx942\n", "")


def test_verify_and_profile_fail_on_a_wrong_result(cli, copy):
    # This instance now claims to be a plain sum, but still applies the ReLU.
    path, record = copy.path / index.INDEX, copy["32x64x64"]
    summed = request_of(
        gemmery.Problem(1, 1, 1, target="gfx942", epilogue="acc + d", operands={"d": "f16[n]"})
    ).operation
    path.write_text(index.dump(dataclasses.replace(one, operation=summed) if one is record else one for one in copy))
    problem = "-m 8 -n 8 -k 8 --epilogue 'acc + d' --operand 'd=f16[n]'"
    for command in (f"verify {copy.path} 32x64x64", f"profile {copy.path} {problem}"):
        status, out, err = cli(f"{command} --device sim:gfx942")
        assert status == 1
        assert f"FAILED  {record.name}" in out
        assert "failed" in err


def test_verify_fails_on_a_damaged_object(cli, copy):
    (copy.path / copy["32x64x64"].build.object).write_bytes(b"\x7fELF")
    status, out, _ = cli(f"verify {copy.path} 32x64x64 --device sim:gfx942")
    assert status == 1
    assert "truncated or altered" in out


def test_profile_in_the_simulator_follows_the_model(cli):
    status, out, _ = cli(f"profile built -m 40 -n 64 -k 64 {FUSED} --device sim:gfx942")
    ranked = gemmery.Catalog("built").candidates(gemmery.Problem(40, 64, 64, target="gfx942", epilogue="bias_relu"))
    assert status == 0
    assert "no timings" in out
    assert out.splitlines()[2:] == [f"verified  {record.name}" for record in reversed(ranked)]


def test_profile_without_a_catalog_compiles_into_the_cache(cli):
    results = json.loads(cli("profile -m 9 -n 7 -k 5 --schedule tiles --device sim:gfx942 --json").out)
    assert results
    for result in results:
        assert (result["fault"], result["seconds"]) == (None, None)
        assert gemmery.Catalog(os.environ["GEMMERY_CACHE"])[result["name"]].aligned == "none"


@pytest.mark.gpu
def test_profile_on_a_gpu_puts_the_fastest_last(bare_cli):
    results = json.loads(bare_cli("profile -m 512 -n 512 -k 512 --schedule tiles --json").out)
    seconds = [result["seconds"] for result in results]
    assert seconds == sorted(seconds, reverse=True)
    assert results[-1]["tflops"] == pytest.approx(2 * 512**3 / seconds[-1] / 1e12)


def test_doctor(cli, monkeypatch):
    monkeypatch.delenv("GEMMERY_COMPILER", raising=False)
    status, out, _ = cli("doctor --target gfx942")
    assert status == 0
    assert all(text in out for text in ("compilers for gfx942", os.environ["GEMMERY_CACHE"], "is right on"))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("build wrong.toml --target gfx942 -o unmade", "did you mean 'tiles'"),
        ("build absent.toml --target gfx942 -o unmade", "cannot read absent.toml"),
        ("build defualt --target gfx942 -o unmade", "did you mean 'default'"),
        ("build my.toml --target gfx924 -o unmade", "unknown target"),
        ("build my.toml --target gfx942", "-o build/catalog"),
        ("build my.toml --target gfx942 -o my.toml", "cannot write the catalog"),
        ("build my.toml --target gfx942 -o unmade --compiler gcc", "unknown gfx942 compiler"),
        ("list unmade", "is not a catalog"),
        ("select built -m 1 -n 1", "-k"),
        ("select built -m -1 -n 1 -k 1", "m is -1"),
        ("select built -m 1 -n 1 -k 1 --dtype f64", "use f32"),
        ("select built -m 1 -n 1 -k 1", "(bias: f16[n])"),
        ("select built -m 1 -n 1 -k 1 --target gfx950 --json", "is built for gfx942"),
        ("select built -m 1 -n 1 -k 1 --epilogue 'relu(acc +'", "relu(acc +"),
        ("select built -m 1 -n 1 -k 1 --operand 'f16[n]'", "'f16[n]' is not NAME=DECL"),
        (f"select built -m 1 -n 1 -k 1 {FUSED} --schedule split_k", "not split_k"),
        ("show built mfma", "3 instances have 'mfma'"),
        ("show built _any --source --json", "give one"),
        ("verify built nothing", "no instance named like nothing"),
        ("verify built --device sim:gfx1100", "no gfx1100 instance"),
        ("verify built -j 0", "-j"),
        ("profile -m 0 -n 8 -k 8 --device sim", "the result is empty"),
        ("profile -m 8 -n 8 -k 8 --device sim:gfx950 --target gfx942", "not a gfx942"),
        ("profile -m 100000 -n 100000 -k 100000 --device sim", "the simulator's limit"),
        (f"profile built -m 100000 -n 100000 -k 100000 {FUSED} --device sim", "the simulator's limit"),
    ],
)
def test_a_mistake_gives_one_message(cli, command, message):
    status, out, err = cli(command)
    assert status != 0
    assert out == ""
    assert message in err
    assert sum(line.lower().startswith("error: ") for line in err.splitlines()) == 1


def test_lookup_loads_no_generator(home):
    for arguments in ("list built", f"select built -m 8 -n 8 -k 8 {FUSED}"):
        command = [sys.executable, "-X", "importtime", *COMMAND[1:], *arguments.split()]
        imported = subprocess.run(command, cwd=home, capture_output=True, text=True, check=True).stderr
        assert "gemmery.runtime.catalog" in imported
        assert not any(name in imported for name in ("jinja2", "codegen.spec.family", "codegen.toolchains"))


def test_a_closed_pipe_is_quiet(home):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        done = subprocess.run([*COMMAND, "list", "built"], cwd=home, stdout=pipe, stderr=subprocess.PIPE)
    assert done.stderr == b""


def test_ctrl_c_is_quiet(tmp_path):
    command = [*COMMAND, "build", "--target", "gfx942", "-o", tmp_path, "-j", "1"]

    def as_in_a_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background job starts with it ignored

    with subprocess.Popen(command, stderr=subprocess.PIPE, process_group=0, preexec_fn=as_in_a_terminal) as build:
        while build.poll() is None and not any(tmp_path.glob("sources/*.hip")):
            time.sleep(0.02)
        os.killpg(build.pid, signal.SIGINT)
        assert build.communicate(timeout=60)[1].strip() == b""
    assert build.returncode == 130
