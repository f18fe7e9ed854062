"""`gemmery shapes`, and the options by which other commands take shape files."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from typer import Option

from gemmery.cli.output import warn
from gemmery.shapes import Shape, read_shapes
from gemmery.shapes.reading import merged

ShapeFiles = Annotated[
    list[Path] | None,
    Option("--shapes", metavar="FILE", help="A table, a BLAS or TunableOp log, or a config.json. May be repeated."),
]
Tp = Annotated[int, Option("--tp", min=1, help="The GPUs among which a config.json's layers are split.")]
MRange = Annotated[
    str | None,
    Option("--m-range", "--m", metavar="RANGE", help="M where a file gives none, as 1,16,64. Default: 1..8192."),
]
DefaultDtype = Annotated[
    str | None, Option("--dtype", help="A's and B's type where a table gives none (default: f16), or a model's.")
]


def read_files(paths: Iterable[Path], tp: int = 1, m: str | None = None, dtype: str | None = None) -> list[Shape]:
    """The files' distinct shapes. What is passed over is counted on stderr."""
    shapes = []
    for path in paths:
        found = read_shapes(path, tp=tp, m=m, dtype=dtype)
        shapes += found.shapes
        if found.passed_over:
            warn(f"{path}: passed over {found.passed_over.total()} lines")
    return merged(shapes)
