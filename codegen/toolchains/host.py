"""Compiles HIP source for the CPU, against the simulator's builtins.

zig's clang and linker are driven directly. That builds no C library and leaves nothing in zig's cache; the few libc
functions in use are found in the process that loads the result.
"""

import hashlib
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import cached_property
from importlib import metadata, resources
from pathlib import Path

from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.targets import Target

_SOURCES = Path(str(resources.files("gemmery.templates"))) / "sim"
# Both convert f16 in hardware, so no compiler support library is needed.
_CPUS = {"x86_64": "x86_64_v3", "aarch64": "baseline"}
_KERNEL_CPU_FLAGS = {"x86_64": ("-march=x86-64-v3",), "aarch64": ("-mno-outline-atomics",)}
_FLAGS = ("-std=c++17", "-fPIC", "-fno-exceptions", "-fno-rtti", "-fno-strict-aliasing", "-fno-math-errno", "-g0")
_LIBRARY_FLAGS = ("-O2", "-fno-sanitize=all", "-fno-stack-protector", "-nostdinc++")
_KERNEL_FLAGS = (
    *("-O1", "-nostdinc", "-w", "-fno-plt", "-fvisibility=hidden", "-fno-threadsafe-statics"),
    "-fmax-type-align=16",  # no GPU access needs more, however wide the vector
)


class HostCompiler:
    """Builds libraries for the simulator in `cache`, each named by the hash of all that went into it."""

    def __init__(self, cache: Path) -> None:
        self._cache = cache.absolute()
        self._machine = platform.machine()

    def compile(self, source: str, target: Target, kernels: Sequence[str]) -> Path:
        """A library that exports `sim_launch_<kernel>` for each kernel. It finds the scheduler's library beside it."""
        if sys.platform != "linux" or self._machine not in _CPUS:
            raise GemmeryError(f"the simulator needs Linux on {' or '.join(_CPUS)}; use such a machine, or a GPU")
        exports = "".join(f"SIM_EXPORT({kernel})\n" for kernel in kernels)
        flags = (
            *_FLAGS,
            *_KERNEL_FLAGS,
            *_KERNEL_CPU_FLAGS[self._machine],
            f"-DSIM_{target.generation.upper()}",
            f"-DSIM_WAVE={target.wave}",
            f"-DSIM_LDS_BYTES={target.lds_per_block}",
            f"-DSIM_DIRECT_LOAD_BYTES={target.direct_load_bytes}",
        )

        def build(folder: Path) -> None:
            (folder / "kernel.cpp").write_text(f"{source}\n{exports}", encoding="utf-8")
            triple = f"--target={self._machine}-linux-gnu"
            _zig(folder, "clang", triple, *flags, "-include", _SOURCES / "kernel.h", "-c", "kernel.cpp", "-o", "out.o")
            _zig(folder, "ld.lld", "-shared", "-rpath", "$ORIGIN", "out.o", scheduler, "-o", "out.so")

        try:
            scheduler = self._publish(self._scheduler_name, self._build_scheduler)
            return self._publish(f"kernel-{_digest(scheduler.name, source, exports, *flags)}.so", build)
        except OSError as error:
            raise GemmeryError(
                f"cannot build for the simulator in {self._cache}: {error}; set GEMMERY_CACHE to a writable folder"
            ) from error

    @cached_property
    def _scheduler_name(self) -> str:
        sources = (path.read_text(encoding="utf-8") for path in sorted(_SOURCES.glob("*.[hc]*")))
        cpu = (self._machine, _CPUS[self._machine])
        return f"scheduler-{_digest(metadata.version('ziglang'), *cpu, *_FLAGS, *_LIBRARY_FLAGS, *sources)}.so"

    def _build_scheduler(self, folder: Path) -> None:
        # `zig cc` brings libc's headers, so the machine needs none.
        machine = ("-target", f"{self._machine}-linux-gnu", f"-mcpu={_CPUS[self._machine]}")
        _zig(folder, "cc", *machine, *_FLAGS, *_LIBRARY_FLAGS, "-c", _SOURCES / "scheduler.cpp", "-o", "out.o")
        _zig(folder, "ld.lld", "-shared", "-Bsymbolic", "-soname", self._scheduler_name, "out.o", "-o", "out.so")

    def _publish(self, name: str, build: Callable[[Path], None]) -> Path:
        """The library of this name, which `build` writes as `out.so` in the folder it is given, if need be."""
        library = self._cache / name
        if not library.exists():
            self._cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix="building-", dir=self._cache) as folder:
                build(Path(folder))
                (Path(folder) / "out.so").replace(library)
        return library


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:24]


def _zig(folder: Path, *arguments: str | Path) -> None:
    zig = str(resources.files("ziglang") / "zig")
    environment = os.environ | dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(folder))
    done = subprocess.run([zig, *arguments], cwd=folder, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise GemmeryError(f"the source does not compile for the simulator:\n{done.stderr.strip()}")
