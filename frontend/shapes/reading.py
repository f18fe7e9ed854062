"""Tells a file's format from what it holds, and gathers its shapes."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from gemmery.codegen.spec.dtypes import DType
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.shapes import tables
from gemmery.shapes.shape import Defaults, PassedOver, Shape, ShapeFile
from gemmery.shapes.values import parse_ms, whole


def read_shapes(
    path: str | os.PathLike[str], *, tp: int = 1, m: int | str | Iterable[int] | None = None, dtype: object = None
) -> ShapeFile:
    """The distinct shapes of a file, in the order of their first lines."""
    file = Path(path).expanduser()
    defaults = Defaults(whole("tp", tp, 1), None if m is None else parse_ms(m), DType.parse(dtype) if dtype else None)
    found = _by_line(file, file.read_text(encoding="utf-8-sig").split("\n"), tables.Table(defaults).read)
    return ShapeFile(merged(found.shapes), found.passed_over)


def merged(shapes: Iterable[Shape]) -> list[Shape]:
    """Equal shapes as one, with their counts added."""
    counts: dict[Shape, int] = {}
    for shape in shapes:
        counts[shape] = counts.get(shape, 0) + shape.count
    return [replace(shape, count=count) for shape, count in counts.items()]


def _by_line(file: Path, lines: list[str], read: Callable[[str], Shape | None]) -> ShapeFile:
    found = ShapeFile()
    for number, line in enumerate(lines, 1):
        try:
            if line.strip() and (shape := read(line)):
                found.shapes.append(replace(shape, origin=f"{file.name}:{number}"))
        except PassedOver as reason:
            found.passed_over[str(reason)] += 1
        except GemmeryError as error:
            raise GemmeryError(f"{file}, line {number}: {error}") from None
    return found
