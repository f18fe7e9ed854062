"""Fitting the cost model's constants to timings, and scoring its choices."""

import tomllib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemmery.codegen.spec.record import Record
from gemmery.runtime.cost import Card, Constants, price
from gemmery.runtime.request import Request
from gemmery.runtime.table import Table
from gemmery.runtime.work import Call, Demands, Matrices, Traits, Work, lay_out

Array = NDArray[Any]
FIRST_GUESS = Constants(**tomllib.loads(Path(__file__).with_name("first_guess.toml").read_text(encoding="utf-8")))
_STEP = 1e-3  # of a constant's logarithm, for derivatives


class Rows:
    """Many problems' candidates side by side, so that all are priced at once."""

    def __init__(self, problems: Iterable[tuple[Request, Sequence[Record], Sequence[int] | None]]) -> None:
        """With each problem's instances come their splits, or None for the model's own."""
        columns, owners, counts = [], [], []
        for request, records, splits in problems:
            table, self.target = Table(records), request.target
            call = Call.of(request)._replace(splits=0 if splits is None else np.array(splits)[table.owners])
            work = lay_out(
                table.traits, table.demands, call, table.totals(map(Matrices.of, request.groups)), table.fills
            )
            kept = slice(None) if splits is None else table.starts
            columns.append(np.array(np.broadcast_arrays(*table.traits, *table.demands, *work), float)[:, kept])
            owners.append(table.owners[kept] + sum(counts))
            counts.append(len(records))
        rows = iter(np.hstack(columns))
        self._values = [kind(*(next(rows) for _ in kind._fields)) for kind in (Traits, Demands, Work)]
        self._firsts = np.searchsorted(np.concatenate(owners), range(sum(counts)))
        self.problem = np.repeat(range(len(counts)), counts)  # of each candidate
        self.starts = np.cumsum([0, *counts[:-1]])

    def seconds(self, constants: Constants) -> Array:
        kernel, demands, work = self._values
        return np.minimum.reduceat(price(kernel, demands, work, Card.of(self.target), constants).seconds, self._firsts)

    def least(self, values: Array) -> Array:
        """Each problem's."""
        return np.minimum.reduceat(values, self.starts)

    def total(self, values: Array) -> Array:
        return np.add.reduceat(values, self.starts)


def fit(residuals: Callable[[Constants], Array], start: Constants, free: Sequence[str], rounds: int = 12) -> Constants:
    """Levenberg-Marquardt on the logarithms of the free constants, which are held loosely to where they start."""

    def constants(logs: Array) -> Constants:
        return start._replace(
            **{name: getattr(start, name) * np.exp(log) for name, log in zip(free, logs, strict=True)}
        )

    def errors(logs: Array) -> Array:
        return np.concatenate([residuals(constants(logs)), 0.1 * logs])

    logs, damping = np.zeros(len(free)), 1.0
    for _ in range(rounds):
        now = errors(logs)
        slopes = np.array([errors(logs + _STEP * unit) - now for unit in np.eye(len(free))]) / _STEP
        while damping < 1e6:
            move = np.linalg.solve(slopes @ slopes.T + damping * np.eye(len(free)), -slopes @ now).clip(-1, 1)
            if np.square(errors(logs + move)).sum() < np.square(now).sum():
                logs, damping = logs + move, damping / 4
                break
            damping *= 4
    return Constants(*(float(f"{value:.4g}") for value in constants(logs)))


def save(path: Path, constants: Constants, origin: str, names: Sequence[str] = Constants._fields) -> None:
    rows = "".join(f"{name} = {value!r}\n" for name, value in constants._asdict().items() if name in names)
    path.write_text(f"# Fitted by {origin}.\n# runtime/cost.py says what each one means.\n{rows}", encoding="utf-8")


class Efficiency(NamedTuple):
    """The chosen instance's speed over the best one's."""

    mean: float
    tenth_percentile: float
    lowest: float

    @staticmethod
    def of(shares: Sequence[float] | Array) -> "Efficiency":
        return Efficiency(float(np.mean(shares)), float(np.percentile(shares, 10)), float(np.min(shares)))

    def __str__(self) -> str:
        return f"mean {self.mean:.1%}, tenth percentile {self.tenth_percentile:.1%}, lowest {self.lowest:.1%}"
