"""The fewest instances of a family that serve given shapes nearly as well as all of it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemmery._building.sampling import Best, survey
from gemmery._shapes.shape import Ms, ladder
from gemmery.codegen.spec.record import Record
from gemmery.runtime.problem import Problem, request_of
from gemmery.runtime.selection import Family, refusal

# Users are promised 5%. The rest is for the values of M between those that are modelled.
_MARGIN = 1.04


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
    seconds = np.array([row for demand in demands for row in _modelled(family, general, demand)])
    open_to = eligible(seconds, general)
    kept = cover(open_to / open_to.min(axis=1, keepdims=True))

    if candidates > 1:
        for problem, ms in demands:
            for m in ladder(ms):
                verdicts = family.judge(request_of(replace(problem, m=m)))[:candidates]
                kept |= {family.positions[verdict.instance.name] for verdict in verdicts if verdict.supported}
    fallbacks = [at for at, record in enumerate(family.records) if general[at] and record.schedule == "tiles"]
    if fallbacks and kept.isdisjoint(fallbacks):
        taken = np.isfinite(seconds)
        kept.add(min(fallbacks, key=lambda at: (-taken[:, at].sum(), np.log(seconds[taken[:, at], at]).sum())))
    return [family.records[at] for at in sorted(kept)]


def _modelled(family: Family, general: NDArray[np.bool_], demand: Demand) -> list[NDArray[np.float64]]:
    """Each instance's seconds, at enough values of M to stand for all the demand's."""
    rows = []

    def ask(m: int) -> Best | None:
        seconds = family.modelled(request_of(replace(demand.problem, m=m)))
        if np.isinf(seconds).all():
            return None
        rows.append(seconds)
        best = int(eligible(seconds, general).argmin())
        return Best(family.records[best].name, seconds[best])

    if unserved := survey(demand.ms, request_of(demand.problem).operation.layout, ask):
        request = request_of(replace(demand.problem, m=unserved[0]))
        raise refusal(family.judge(request), request)
    return rows


def eligible(seconds: NDArray[np.float64], general: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Selection turns to an instance that takes any alignment only where all others refuse."""
    refused = np.isinf(seconds[..., ~general]).all(axis=-1, keepdims=True)
    return np.where(general & ~refused, np.inf, seconds)


def cover(slowdowns: NDArray[np.float64]) -> set[int]:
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
