"""Running a compiler as a child process."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.toolchains.protocol import CompileError, first_error

TIMEOUT_SECONDS = 300.0


class ScratchError(GemmeryError):
    """The temporary folder is at fault, and no compiler."""


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A folder for one compilation. Compilers run inside it on relative names, so its path reaches no output."""
    try:
        with tempfile.TemporaryDirectory(prefix="gemmery-", ignore_cleanup_errors=True) as folder:
            yield Path(folder).absolute()
    except OSError as error:
        raise ScratchError(
            f"cannot compile in the temporary folder: {error.strerror}; free some space there, or set TMPDIR to another"
        ) from None


def run(
    command: Sequence[str],
    folder: Path,
    environment: Mapping[str, str] | None = None,
    name: str = "",
    makes: Sequence[str] = (),
) -> str:
    """Run `command` in `folder`, with `environment` added to ours, and return what it printed.

    It must leave the files that `makes` names.
    """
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
        except subprocess.TimeoutExpired as expired:
            # The rest of the pipe is not waited for: a child that has left the group could hold it open for good.
            log = (expired.output or b"").decode(errors="replace")
            raise CompileError(f"{program} did not finish in {TIMEOUT_SECONDS:g} s", log) from None
        finally:
            if process.returncode is None:  # also after Ctrl-C, which does not reach another group
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    if process.returncode < 0:
        raise CompileError(f"{program} crashed: {first_error(log, str(signal.strsignal(-process.returncode)))}", log)
    if process.returncode > 0:
        last_words = log.strip().rpartition("\n")[2] or f"exit status {process.returncode}"
        raise CompileError(f"{program} failed: {first_error(log, last_words)}", log)
    if missing := [file for file in makes if not (folder / file).is_file()]:
        raise CompileError(f"{program} wrote no {missing[0]}", log)
    return log
