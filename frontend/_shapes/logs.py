"""Logs, in which TunableOp's, hipBLASLt's and rocBLAS's entries lie among whatever else a program printed."""

import re
from collections.abc import Callable, Iterable, Iterator

from gemmery._shapes import benches, tunableop
from gemmery._shapes.blas import Call, from_call
from gemmery._shapes.shape import PassedOver, Shape

# TunableOp's lines may end in hipBLASLt's YAML, so they come first.
_READERS: tuple[tuple[str, re.Pattern[str], Callable[[str], Call]], ...] = (
    ("TunableOp_", tunableop.MARK, tunableop.read_call),
    ("Validator", tunableop.MARK, tunableop.read_call),
    ("-bench", benches.COMMAND, benches.read_command),
    ("function", benches.YAML, benches.read_yaml),
)
_ITEM = re.compile(r"\s*-\s+(?:\{[^}]*$|\w+:)")
_FIELDS = re.compile(r"\s+(?:[^\s-]|$)")


def entries(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Each entry, with its first line's number. A command goes on after a backslash, and YAML while it is indented."""
    start, parts, is_item = 0, list[str](), False
    for number, line in _continued(lines):
        if is_item and _FIELDS.match(line):
            parts.append(line)
        else:
            if parts:
                yield start, "\n".join(parts)
            start, parts, is_item = number, [line], bool(_ITEM.match(line))
    if parts:
        yield start, "\n".join(parts)


def _continued(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    numbered = enumerate(lines, 1)
    for start, line in numbered:
        parts = [line]
        while parts[-1].rstrip().endswith("\\") and (more := next(numbered, None)):
            parts[-1:] = parts[-1].rstrip()[:-1], more[1]
        yield start, " ".join(parts)


def reader_of(entry: str) -> Callable[[str], Call] | None:
    if entry.lstrip().startswith("#"):
        return None
    return next((read for word, mark, read in _READERS if word in entry and mark.search(entry)), None)


def read(entry: str) -> Shape:
    if reader := reader_of(entry):
        return from_call(reader(entry))
    raise PassedOver("with no GEMM")
