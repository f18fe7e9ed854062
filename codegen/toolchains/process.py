"""Running a compiler as a child process."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from gemmery.codegen.toolchains.protocol import CompileError, first_error

TIMEOUT_SECONDS = 300.0


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A folder for one compilation. Compilers run inside it on relative names, so its path reaches no output."""
    with tempfile.TemporaryDirectory(prefix="gemmery-") as folder:
        yield Path(folder)


def run(command: Sequence[str], folder: Path, environment: Mapping[str, str] | None = None, name: str = "") -> str:
    """Run `command` in `folder`, with `environment` added to ours, and return what it printed."""
    program = name or Path(command[0]).name
    try:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env={**os.environ, **(environment or {}), "TMPDIR": str(folder)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            process_group=0,  # hipcc and nvcc only drive other programs, and those are the ones that hang
        )
    except OSError as error:
        raise CompileError(f"cannot start {command[0]}: {error.strerror}") from error

    with process:
        try:
            log, _ = process.communicate(timeout=TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            log, _ = process.communicate()
            raise CompileError(f"{program} did not finish in {TIMEOUT_SECONDS:g} s", log) from None

    if process.returncode < 0:
        raise CompileError(f"{program} crashed: {first_error(log, str(signal.strsignal(-process.returncode)))}", log)
    if process.returncode > 0:
        last_words = log.strip().rpartition("\n")[2] or f"exit status {process.returncode}"
        raise CompileError(f"{program} failed: {first_error(log, last_words)}", log)
    return log
