"""Child processes that are killed, or whose disk fails, at a chosen file operation."""

import itertools
import multiprocessing
import os
import sys
from collections.abc import Callable
from pathlib import Path

from gemmery import GemmeryError

ALLOCATING = ("open", "os.mkdir", "os.rename", "fsync")  # audit events
CHANGES = (*ALLOCATING, "os.remove", "os.utime", "fcntl.flock")
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_forking = multiprocessing.get_context("fork")


class Child:
    """A fork, which starts at once and has the parent's stand-ins."""

    def __init__(self, *steps: Callable[[], object]) -> None:
        self._answer, sender = _forking.Pipe(duplex=False)

        def main() -> None:
            try:
                for step in steps:
                    step()
                sender.send("done")
            except GemmeryError as error:
                sender.send(str(error))

        self._process = _forking.Process(target=main, daemon=True)
        self._process.start()
        sender.close()

    def outcome(self) -> str | int:
        """The word "done", a `GemmeryError`'s message, or else the exit code."""
        try:
            assert self._answer.poll(120), "the child hangs"
            return self._answer.recv()
        except EOFError:
            self._process.join()
            return self._process.exitcode
        finally:
            self._process.kill()
            self._process.join()


def at_change(nth: int, folder: Path, fault: Callable[[], object], events: tuple[str, ...]) -> Callable[[], None]:
    """A child's step. `fault` is called before the nth change to a file in `folder`, and before each one after it."""

    def step() -> None:
        count, fsync = itertools.count(), os.fsync

        def hook(event: str, arguments: tuple) -> None:
            if event not in events or (event == "open" and not arguments[2] & _WRITING):
                return
            place = arguments[0]
            path = Path(f"/proc/self/fd/{place}").resolve() if isinstance(place, int) else Path(os.fsdecode(place))
            if path.is_relative_to(folder) and next(count) >= nth:
                fault()

        os.fsync = lambda file: (sys.audit("fsync", file), fsync(file))
        sys.addaudithook(hook)

    return step
