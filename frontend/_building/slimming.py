"""The fewest instances of a family that serve given shapes nearly as well as all of it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemmery._shapes.shape import Ms, ladder
from gemmery.codegen.spec.record import Record
from gemmery.runtime.problem import Problem, request_of
from gemmery.runtime.selection import Family, refusal

# Users are promised 5%. The rest is for the values of M between those that are modelled.
_MARGIN = 1.03
_ALWAYS_MODELLED = 128  # the first values of a range, where one more row counts the most
_LEAST_TILE = 16
_EDGES = 512  # of tiles that are modelled for each doubling of M, at most


class Demand(NamedTuple):
    """A problem, at each of several values of M."""

    problem: Problem
    ms: Ms


def slim(records: Sequence[Record], demands: Sequence[Demand], candidates: int = 1) -> list[Record]:
    """Those to build, of one operation's instances: a cover of the demands, and one that takes everything.

    With `candidates` above 1, also that many of each problem's leaders, for tuning to choose from.
    """
    family = Family(records)
    general = np.array([record.aligned == "none" for record in family.records])
    points = [(problem, m) for problem, ms in demands for m in _samples(ms)]
    seconds = np.array([_modelled(family, replace(problem, m=m)) for problem, m in points])
    # Selection turns to an instance that takes any alignment only where all others refuse.
    refused = np.isinf(seconds[:, ~general]).all(axis=1)
    eligible = np.where(general & ~refused[:, None], np.inf, seconds)
    kept = _cover(eligible / eligible.min(axis=1, keepdims=True))

    if candidates > 1:
        for problem, ms in demands:
            for m in ladder(ms):
                verdicts = family.judge(request_of(replace(problem, m=m)))[:candidates]
                kept |= {family.positions[verdict.instance.name] for verdict in verdicts if verdict.supported}
    fallbacks = [at for at, record in enumerate(family.records) if general[at] and record.schedule == "tiles"]
    if fallbacks and kept.isdisjoint(fallbacks):
        kept.add(min(fallbacks, key=lambda at: np.log(seconds[:, at]).sum()))
    return [family.records[at] for at in sorted(kept)]


def _modelled(family: Family, problem: Problem) -> NDArray[np.float64]:
    seconds = family.modelled(request_of(problem))
    if np.isinf(seconds).all():
        raise refusal(family.judge(request_of(problem)), request_of(problem))
    return seconds


def _cover(slowdowns: NDArray[np.float64]) -> set[int]:
    """Greedily, a few columns such that each row has one within the margin. A tie goes to the faster."""
    serves = slowdowns <= _MARGIN
    chosen: list[int] = []
    while (left := ~serves[:, chosen].any(axis=1)).any():
        lost = np.where(serves[left], slowdowns[left], 0).sum(axis=0)
        chosen.append(int(np.lexsort((lost, -serves[left].sum(axis=0)))[0]))
    # The later choices may between them do all that an earlier one does.
    for column in list(chosen):
        others = [other for other in chosen if other != column]
        if serves[:, others].any(axis=1).all():
            chosen = others
    return set(chosen)


def _samples(ms: Ms) -> Sequence[int]:
    """Time jumps where M passes a tile's edge and is smooth in between, so a range is modelled around each edge."""
    if not isinstance(ms, range):
        return ms
    found = {*ms[:_ALWAYS_MODELLED], ms[-1]}
    for edge in _edges(ms[0], ms[-1]):
        past = (edge - ms.start) // ms.step + 1
        found.update(ms[max(past - 2, 0) : past + 1])
    return sorted(found)


def _edges(first: int, last: int) -> Iterator[int]:
    edge = first
    while edge <= last:
        yield edge
        step = max(_LEAST_TILE, (1 << edge.bit_length()) // (2 * _EDGES))
        edge += step - edge % step
