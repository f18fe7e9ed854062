"""Runs a script against hip_stand_in.c, and reads back what it asked of HIP."""

import json
import os
import subprocess
import sys
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Launch:
    """One call of hipModuleLaunchKernel."""

    kernel: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    lds: int
    stream: int
    device: int
    arguments: bytes


@dataclass(frozen=True)
class Recording:
    """What a script printed, and the calls that it made, in order."""

    stdout: str
    stderr: str
    calls: list[dict[str, Any]]  # each has the function's name as "call", the current "device", and its arguments

    def of(self, call: str) -> list[dict[str, Any]]:
        return [record for record in self.calls if record["call"] == call]

    @property
    def names(self) -> list[str]:
        return [record["call"] for record in self.calls]

    @property
    def modules(self) -> list[bytes]:
        """The code objects that were loaded."""
        return [bytes.fromhex(record["bytes"]) for record in self.of("hipModuleLoadData")]

    @property
    def launches(self) -> list[Launch]:
        return [
            Launch(
                kernel=record["kernel"],
                grid=tuple(record["grid"]),
                block=tuple(record["block"]),
                lds=record["lds"],
                stream=record["stream"],
                device=record["device"],
                arguments=bytes.fromhex(record["bytes"]),
            )
            for record in self.of("hipModuleLaunchKernel")
        ]


def run_with_stand_in(
    script: str, tmp_path: Path, *, devices: int = 1, minimal: bool = False, env: Mapping[str, str] | None = None
) -> Recording:
    """Run Python source, which must succeed, in a process that sees `devices` gfx942 GPUs.

    A `minimal` driver has no memory pools, graphs or asynchronous copies.
    """
    rocm = tmp_path / "stand-in"
    library, log = rocm / "lib" / "libamdhip64.so", rocm / "calls.jsonl"
    library.parent.mkdir(parents=True, exist_ok=True)
    log.write_text("")
    flags = ["-shared", "-fPIC", "-O1", *(["-DMINIMAL"] if minimal else [])]
    source = Path(__file__).with_suffix(".c")
    subprocess.run([sys.executable, "-m", "ziglang", "cc", *flags, source, "-o", library], check=True)
    stand_in = {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(library.parent), os.environ.get("LD_LIBRARY_PATH")])),
        "ROCM_PATH": str(rocm),  # hip-python 10 looks here before the library path
        "STAND_IN_DEVICES": str(devices),
        "STAND_IN_LOG": str(log),
    }
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, env={**os.environ, **stand_in, **(env or {})}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return Recording(done.stdout, done.stderr, [json.loads(line) for line in log.read_text().splitlines()])
