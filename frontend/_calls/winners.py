"""What selection chose for a layer at each size of a sweep, so that a call of such a size need not rank a family.

A table holds only sizes that were ranked, and is found by all else that selection reads. So it changes no choice.
"""

from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple

from gemmery._calls import ready
from gemmery._calls.views import WIDEST_ACCESS
from gemmery._settings import Settings
from gemmery.codegen.spec.record import Record
from gemmery.runtime.devices.base import Device
from gemmery.runtime.request import Request
from gemmery.runtime.resizing import Resizable

_MOST_TABLES = 1024


class Run(NamedTuple):
    """Consecutive sizes with one winner."""

    first: int
    last: int
    name: str
    splits: int


class Table:
    """With the launches of its instances on each device, which any size can then be given to."""

    def __init__(self, runs: list[tuple[int, int, Record, int]]) -> None:
        self.runs, self._firsts = runs, [run[0] for run in runs]
        self.launches: dict[tuple[Device, str], Resizable] = {}

    def at(self, size: int) -> tuple[Record, int] | None:
        """The instance and its splits, if that size was ranked."""
        first, last, record, splits = self.runs[bisect_right(self._firsts, size) - 1]
        return (record, splits) if first <= size <= last else None


_tables: dict[tuple[str, Settings], Table] = {}


def key_of(request: Request, axis: str, tuning_version: int) -> str:
    """Equal for requests that differ only in their size along the axis, and in where their aligned arrays are."""
    (values,), addresses = request.groups, request.operation.tensors
    rest = [(name, one % WIDEST_ACCESS if name in addresses else one) for name, one in values.items() if name != axis]
    asked = request.units, request.model, request.schedule, request.splits
    return repr((ready.subject_of(request), asked, tuning_version, sorted(rest)))


def runs_of(choices: Iterable[tuple[int, Record, int]]) -> list[Run]:
    """From the instance and splits at each of some rising sizes."""
    runs: list[Run] = []
    for size, record, splits in choices:
        if runs and runs[-1][1:] == (size - 1, record.name, splits):
            runs[-1] = Run(runs[-1].first, size, record.name, splits)
        else:
            runs.append(Run(size, size, record.name, splits))
    return runs


def keep(key: str, runs: Iterable[Run], records: dict[str, Record], settings: Settings) -> Table | None:
    if len(_tables) >= _MOST_TABLES:
        _tables.clear()
    if not (known := [(*run[:2], records[run.name], run.splits) for run in runs if run.name in records]):
        return None
    table, older = Table(known), _tables.get((key, settings))
    table.launches = older.launches if older else {}
    _tables[key, settings] = table
    return table


def table_of(request: Request, axis: str, settings: Settings) -> Table | None:
    if not _tables or len(request.groups) > 1:
        return None
    return _tables.get((key_of(request, axis, ready.tuning_version(settings)), settings))


def known(request: Request, settings: Settings) -> tuple[Record, int] | None:
    """The instance and splits that the request's default family would choose, if a sweep has been there."""
    for axis in "mk":
        if (table := table_of(request, axis, settings)) and (found := table.at(request.groups[0][axis])):
            return found
    return None


def forget() -> None:
    _tables.clear()
