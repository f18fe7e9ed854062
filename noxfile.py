"""Every routine job. `nox --list` names them, and arguments after `--` are passed on."""

import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import nox

nox.options.sessions = ["lint", "typecheck", "tests"]
nox.options.reuse_existing_virtualenvs = True

ROOT = Path(__file__).parent.absolute()
BENCHMARKS = (
    "serving",
    "backward",
    "low_bit",
    "dense",
    "layouts",
    "dtypes",
    "grouped",
    "fused",
    "experts",
    "models",
    "quantized_model",
    "backend",
    "host_time",
    "python_time",
    "lookup",
    "main_loop",
)
AMD_TARGETS = ("gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1201")


def forget_old_builds() -> None:
    """setuptools never removes a file from build/lib, so a deleted module would live on in the wheel."""
    shutil.rmtree(ROOT / "build" / "lib", ignore_errors=True)


def install(session: nox.Session, *requirements: str) -> None:
    """A regular install: mypy and import-linter cannot see the folders as one package in an editable one."""
    forget_old_builds()
    session.install(*requirements)


@nox.session
def demo(session: nox.Session) -> None:
    """Build a gfx942 catalog, look up a problem, run the choice in the simulator and verify it."""
    install(session, ".")
    session.run("python", "examples/demo.py", *session.posargs)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests. Those that need a GPU are skipped without one."""
    install(session, *([".[test,cuda]", "torch==2.13.0", "torchao==0.18.0"] if os.environ.get("CI") else [".[test]"]))
    # A worker keeps to neighbouring tests, which share fixtures and kernels. Idle BLAS threads would spin on its core.
    session.run("pytest", "-n", "auto", "--dist", "worksteal", *session.posargs, env={"OMP_NUM_THREADS": "1"})


@nox.session
def wgmma(session: nox.Session) -> None:
    """Compile each shipped Hopper tile with NVRTC, and allow no spill or serialised wgmma. It needs no GPU."""
    install(session, ".[test,cuda]", "nvidia-cuda-nvrtc==13.0.*")  # as in PyTorch's wheels; `tests` has the latest
    session.run("pytest", "-n", "auto", "-m", "wgmma", "tests/kernels", *session.posargs)


@nox.session
def opinfo(session: nox.Session) -> None:
    """Run PyTorch's own samples for mm, addmm, bmm, baddbmm, matmul and linear, with their gradients."""
    install(session, ".[test]", "torch==2.13.0", "expecttest")
    session.run("pytest", "-m", "opinfo", "tests/frontend/test_torch_opinfo.py", *session.posargs)


@nox.session
def models(session: nox.Session) -> None:
    """Read transformers models' shapes, and load checkpoints that compressed-tensors writes."""
    install(session, ".[test,models]", "torch==2.13.0", "transformers~=5.17.0", "compressed-tensors~=0.21.0")
    session.run(
        "pytest", "-n", "auto", "-m", "models", "tests/frontend", *session.posargs, env={"OMP_NUM_THREADS": "1"}
    )


@nox.session
def serving(session: nox.Session) -> None:
    """Build four published models' catalogs, and run a small model of each kind with compiling forbidden."""
    install(session, ".[test,models]", "torch==2.13.0", "transformers~=5.17.0")
    session.run("pytest", "-s", "-m", "serving", "tests/frontend/test_serving.py", *session.posargs)


@nox.session
def pretrained(session: nox.Session) -> None:
    """Download a small language model, and run it on gemmery's kernels: as it is, and with 4-bit weights."""
    install(session, ".[models]", "torch==2.13.0", "transformers~=5.17.0")
    session.run("python", "examples/pretrained.py", *session.posargs)


@nox.session
def ray(session: nox.Session) -> None:
    """Build and tune on a Ray cluster that the tests start on this machine."""
    install(session, ".[test,ray]")
    session.run("pytest", "-m", "ray", "tests/frontend/test_ray.py", *session.posargs)


@nox.session
def rocm(session: nox.Session) -> None:
    """Load AMD's own HIP runtime, from conda-forge, through hip-python and an exported library. It needs no GPU."""
    if not shutil.which("micromamba"):
        session.skip("micromamba is not on the PATH")
    install(session, ".[test]")
    prefix = Path(session.create_tmp(), "rocm").absolute()
    session.run("micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", "hip-runtime-amd", external=True)
    tests = ("-m", "rocm", "tests/runtime/test_real_hip.py")
    session.run("pytest", *tests, *session.posargs, env={"GEMMERY_TEST_ROCM": str(prefix)})


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, formatting and the direction of imports."""
    install(session, "--no-deps", ".")
    session.install("ruff~=0.17.8", "import-linter~=2.18")
    session.run("ruff", "check", *session.posargs)
    session.run("ruff", "format", "--check")
    session.run("lint-imports", "--no-cache")


@nox.session
def typecheck(session: nox.Session) -> None:
    """Check the package and the examples with strict mypy."""
    install(session, ".", "mypy~=2.5.0", "nox")
    session.run("mypy", "-p", "gemmery", *session.posargs)
    session.run("mypy", "examples", "benchmarks/main_loop.py", "noxfile.py", *session.posargs)


@nox.session
def catalog(session: nox.Session) -> None:
    """Run `gemmery build` with these arguments. Without any, build the default family for gfx942 in build/catalog."""
    install(session, ".")
    session.run("gemmery", "build", "-o", "build/catalog", *(session.posargs or ["--target", "gfx942"]))


@nox.session
def package(session: nox.Session) -> None:
    """Run the demo outside the checkout: from a built wheel, and from the last commit's git URL."""
    session.install("build")
    forget_old_builds()
    with tempfile.TemporaryDirectory() as folder:
        session.run("python", "-m", "build", "--outdir", folder, silent=True)
        (wheel,) = Path(folder).glob("*.whl")
        for origin, requirement in (("wheel", str(wheel)), ("git", f"git+{ROOT.as_uri()}")):
            session.run("python", "-m", "pip", "uninstall", "--yes", "gemmery", silent=True)
            session.install(requirement)
            with session.chdir(folder):
                cache = {"GEMMERY_CACHE": f"{folder}/{origin}-cache"}
                session.run("python", ROOT / "examples" / "demo.py", "-o", origin, env=cache)
                session.run("gemmery", "list", origin)


@nox.session(venv_backend="venv", venv_params=["--system-site-packages"])
def bench(session: nox.Session) -> None:
    """Time these benchmarks (default: all) on an NVIDIA GPU. The system's PyTorch is used, if it has one."""
    install(session, ".[cuda,torch]", "transformers~=5.17.0")
    for name in session.posargs or BENCHMARKS:
        session.run("python", f"benchmarks/{name}.py")


@nox.session
def fit(session: nox.Session) -> None:
    """Fit the cost model's constants again. With the path of aiter's a8w8_tuned_gemm.csv, AMD's too."""
    install(session, ".")
    session.run("python", "benchmarks/fit.py", "--write", "instances/cost/nvidia.toml")
    for timings in session.posargs:
        session.run("python", "benchmarks/amd_timings.py", timings, "--write", "instances/cost/amd.toml")


@nox.session
def fuzz(session: nox.Session) -> None:
    """Run random instances on random problems, on these devices (default: the simulator, for six targets)."""
    install(session, ".[test]")
    given = session.posargs or [f"sim:{target}" for target in AMD_TARGETS]
    session.run("python", "-m", "support.fuzzing", *given, env={"PYTHONPATH": "tests"})


@nox.session
def sweep(session: nox.Session) -> None:
    """Build every family for these AMD targets (default: six), allow no spill, and simulate every instance."""
    install(session, ".[test,cuda]")
    compiler = os.environ.get("GEMMERY_COMPILER", "clang")  # an old hipcc spills, and lacks a pipeline
    for target in session.posargs or AMD_TARGETS:
        folder = ROOT / "build" / "sweep" / target
        shutil.rmtree(folder, ignore_errors=True)  # so that the time and the size are those of a whole build
        started = time.monotonic()
        command = [f"{session.bin}/gemmery", "build", "all", "--target", target, "-o", str(folder)]
        with subprocess.Popen(command, env=os.environ | {"GEMMERY_COMPILER": compiler}) as build:
            _, status, usage = os.wait4(build.pid, 0)
        if status:
            session.error(f"{target} did not build")
        disk = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        session.log(
            f"{target}: {time.monotonic() - started:.0f} s, {usage.ru_maxrss / 1024:.0f} MiB in the largest process, "
            f"{disk / 2**20:.1f} MiB on disk"
        )
        instances = json.loads(str(session.run("gemmery", "list", folder, "--json", silent=True)))
        if spilling := [instance["name"] for instance in instances if instance["spills"]]:
            session.error(f"these instances spill: {', '.join(spilling)}")
        session.run("gemmery", "verify", folder, "--device", f"sim:{target}")
    session.run("pytest", "-n", "auto", "-m", "sweep")
