"""Printing. Results go to stdout as plain text that is never wrapped, cut or styled; all else goes to stderr."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn


def print_table(rows: Sequence[Sequence[object]], indent: str = "") -> None:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        typer.echo((indent + "  ".join(map(str.ljust, row, widths))).rstrip())


def print_json(value: object) -> None:
    typer.echo(json.dumps(value, indent=2))


def warn(message: str) -> None:
    typer.echo(f"warning: {message}", err=True)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


@contextmanager
def progress(description: str, total: int) -> Iterator[Callable[[], None]]:
    """Yields what moves the bar one step on. The bar is drawn only on a terminal."""
    console = Console(stderr=True)
    columns = (TextColumn(description), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(description, total=total)
        yield lambda: bar.advance(task)
