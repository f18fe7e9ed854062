"""Finding the fastest right candidate for one problem, on one worker."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gemmery._measuring.profiling import Measurement
from gemmery._tuning.bench import Parcel
from gemmery._tuning.workers import Worker
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.record import Record
from gemmery.runtime.catalog import Files
from gemmery.runtime.request import Request

_REPEATS = 3  # samples at one go
_FINALISTS, _ROUNDS = 4, 5
_CONTENDING = 1.2  # times the best time: neither luck nor a change of clock explains more
_PATIENCE_SECONDS, _PATIENCE_CALLS = 120.0, 10_000  # after both, a kernel is taken to hang


class Candidate(NamedTuple):
    record: Record
    splits: int
    modelled: float  # seconds


class Contest:
    """Heats for all, finals for the leaders, and a check of the winner. Only the winner's result is looked at."""

    def __init__(
        self, worker: Worker, request: Request, candidates: Sequence[Candidate], files: Mapping[str, Files]
    ) -> None:
        self._worker, self._request, self._candidates, self._files = worker, request, candidates, files
        self._patience = _PATIENCE_SECONDS + _PATIENCE_CALLS * max(each.modelled for each in candidates)
        # These go by position among the candidates.
        self._seconds: dict[int, float] = {}
        self._faults: dict[int, str] = {}
        self._out: set[str] = set()  # the names of rejected instances

    def run(self) -> list[Measurement]:
        """The winner first, if there is one, then the others by time, then those that were rejected."""
        size = self._call("load")
        for entry in range(len(self._candidates)):
            if (seconds := self._time(entry)) is not None:
                self._seconds[entry] = seconds
            elif not self._is_out(entry):
                self._faults[entry] = "none of its timings is a positive number"
        confirmed: set[int] = set()
        while ranked := self._ranked():
            if ranked[0] not in confirmed:
                limit = self._seconds[ranked[0]] * _CONTENDING
                finalists = [entry for entry in ranked[:_FINALISTS] if self._seconds[entry] <= limit]
                self._final(finalists)
                confirmed.update(finalists)
            else:
                if fault := self._try("check", ranked[0]):
                    self._reject(ranked[0], fault)
                if ranked[0] in self._seconds:
                    break
        return [
            Measurement(*self._candidates[entry][:2], self._faults.get(entry), self._seconds.get(entry), *size)
            for entry in (*ranked, *self._faults)
        ]

    def _ranked(self) -> list[int]:
        return sorted(self._seconds, key=self._seconds.__getitem__)

    def _final(self, finalists: list[int]) -> None:
        """The best of many timings is a lucky one, so the heats are forgotten. Taking turns cancels a drift."""
        samples: dict[int, list[float]] = {entry: [] for entry in finalists}
        for turn in range(_ROUNDS):
            first = turn % len(finalists)
            for entry in finalists[first:] + finalists[:first]:
                if (seconds := self._time(entry)) is not None:
                    samples[entry].append(seconds)
        for entry in finalists:
            if samples[entry] and entry in self._seconds:
                self._seconds[entry] = statistics.median(samples[entry])

    def _time(self, entry: int) -> float | None:
        """A second go, if the first gives no sample that could be true."""
        seconds: float | None = self._try("time", entry, _REPEATS) or self._try("time", entry, _REPEATS)
        return seconds

    def _try(self, method: str, entry: int, *more: object) -> Any:
        """None for a candidate that is out, or that this puts out."""
        if self._is_out(entry):
            return None
        record, splits, _ = self._candidates[entry]
        files = self._files[record.name]
        try:
            return self._call(method, record, Parcel(files.binary(), files.source()), splits, *more)
        except GemmeryError as error:
            self._reject(entry, str(error))
            return None

    def _call(self, method: str, *arguments: object) -> Any:
        """A worker may be killed, or spoilt by an earlier kernel. Only an error in a fresh one counts."""
        try:
            return self._worker.call(method, self._request, *arguments, patience=self._patience)
        except GemmeryError:
            return self._worker.call(method, self._request, *arguments, patience=self._patience)

    def _reject(self, entry: int, fault: str) -> None:
        """With any number of splits, for nearby problems would run it with others."""
        self._faults[entry] = fault
        self._out.add(self._candidates[entry].record.name)
        self._seconds = {other: seconds for other, seconds in self._seconds.items() if not self._is_out(other)}

    def _is_out(self, entry: int) -> bool:
        return self._candidates[entry].record.name in self._out
