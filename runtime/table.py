"""The cost model over a whole family at once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from gemmery.codegen.spec.record import Record
from gemmery.codegen.spec.targets import Target
from gemmery.runtime.cost import Card, Estimate, constants_for, estimate, kind_of
from gemmery.runtime.request import Request
from gemmery.runtime.tracing import Symbol, Trace
from gemmery.runtime.work import FILLS, Call, Demands, Matrices, Totals, Traits, add_group

_ENTRIES = 8192  # of an array in a sweep: enough to hide the cost of calling numpy, and few enough to stay in cache


class Table:
    """The instances of one operation and target. Each has a row, and a split-K one has a row for each of FILLS."""

    def __init__(self, records: Sequence[Record]) -> None:
        traits = np.array([Traits.of(record) for record in records], float)
        rows = np.where(Traits(*traits.T).split_k, len(FILLS), 1)
        self.starts = np.cumsum(rows) - rows
        self.owners = np.repeat(range(len(records)), rows)
        self.fills = np.array(FILLS)[np.arange(rows.sum()) - self.starts[self.owners]]
        self.traits = Traits(*np.ascontiguousarray(traits[self.owners].T))
        self.demands = Demands(*map(float, Demands.of(records[0].operation)))
        self._operation = records[0].operation
        self._traced: dict[str, Callable[..., Any]] = {}

    def totals(self, groups: Iterable[Matrices]) -> Totals:
        totals = Totals()
        for group in groups:
            totals = add_group(totals, self.traits, self.demands, group)
        return totals

    def estimates(self, request: Request) -> Estimate:
        """With an entry for each row in each field."""
        call, groups, target = Call.of(request), list(map(Matrices.of, request.groups)), request.target
        if len(groups) > 1 or len(self.starts) == 1:  # a trace is of one group, and takes milliseconds to make
            columns = self._estimate(call, groups, target)
        else:
            if target.name not in self._traced:  # all that no problem bears on is worked out now
                trace = Trace()
                results = self._estimate(trace.symbols(Call, "call"), [trace.symbols(Matrices, "group")], target)
                self._traced[target.name] = trace.compiled("call, group", results)
            columns = self._traced[target.name](call, groups[0])
        return Estimate(*(one if getattr(one, "ndim", 0) else np.full(len(self.owners), one) for one in columns))

    def sweep(self, request: Request, axis: str, sizes: Sequence[int]) -> Iterator[tuple[Any, Any]]:
        """The seconds and splits of `estimates`, to the bit, at a few of the sizes at a time: a line for each."""
        trace, rows = Trace(), len(self.owners)
        symbol = Symbol(trace, "size")
        symbol.is_array = True
        group = Matrices.of(request.groups[0])._replace(**{axis: symbol})
        traced = trace.compiled("size", self._estimate(Call.of(request), [group], request.target)[:2])
        for start in range(0, len(sizes), step := max(_ENTRIES // rows, 1)):
            size = np.array(sizes[start : start + step], float)[:, None].repeat(rows, 1)
            seconds, splits = traced(size)
            yield np.broadcast_to(seconds, size.shape), np.broadcast_to(splits, size.shape)

    def _estimate(self, call: Call, groups: Iterable[Matrices], target: Target) -> Estimate:
        card, constants = Card.of(target), constants_for(target.platform, kind_of(self._operation, target))
        return estimate(self.traits, self.demands, call, self.totals(groups), self.fills, card, constants)
