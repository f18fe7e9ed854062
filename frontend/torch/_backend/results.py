"""Which of a region's values its kernel stores: those that move the fewest bytes. Inductor goes on from there.

To fuse more is not always better. Inductor would do the cast and the square that open a norm in the norm's own kernel,
for nothing, while an epilogue would have to store them. Costs are in bytes for each element of the product.
"""

from collections.abc import Iterable, Set
from typing import NamedTuple

from torch.fx import Node

from gemmery.torch._backend.nodes import has_aligned_rows, is_loop, readers, value
from gemmery.torch._backend.placement import Operand
from gemmery.torch._backend.regions import Region
from gemmery.torch._backend.terms import Term

_LAUNCH = 1  # enough to break a tie
# A formula may have more, but they would take the registers and shared memory that the main loop needs.
_MOST_RESULTS, _MOST_MATRICES, _MOST_OPERANDS, _MOST_OPERATIONS = 4, 4, 12, 128


class _Choice(NamedTuple):
    """The least is the best."""

    excess: int  # over the limits
    traffic: int
    written: int  # bytes, by the kernel
    unfused: int  # members that Inductor computes
    results: frozenset[Node]


def results_of(region: Region, joined: Node | None) -> list[Node]:
    """In the graph's order. One at a time is added or dropped while that saves, starting from all and from none.

    `joined` is a concatenation that takes no kernel if its parts are results.
    """
    costs = _Costs(region, joined)

    def improved(choice: _Choice) -> _Choice:
        asked = choice.results.difference(region.products)
        best = min((costs.of(asked ^ {node}) for node in costs.parents), key=_price)
        return improved(best) if _price(best) < _price(choice) else choice

    chosen = min((improved(costs.of(start)) for start in (costs.stored | costs.now | costs.later, set())), key=_price)
    return [node for node in region.members if node in chosen.results]


def _price(choice: _Choice) -> tuple[int, ...]:
    return choice[:-1]


def _bytes(nodes: Iterable[Node]) -> int:
    return sum(value(node).itemsize for node in nodes)


class _Costs:
    def __init__(self, region: Region, joined: Node | None) -> None:
        members, survey = region.members, region.survey
        self._members, self._products = members, set(region.products)
        self.parents = {  # views cost nothing, and are left out
            node: {members[parent].term.node for parent in member.parents}
            for node, member in members.items()
            if member.term.node is node
        }
        self._launching = {each for each in self._operands(members) if not region.needs_no_launch(each.node)}
        # Where rows do not start on 16 bytes, the kernel loads every operand an element at a time.
        result = value(region.products[0])
        self._gathers = isinstance(result.shape[-1], int) and not has_aligned_rows(result)
        # What the rest of the graph needs: in memory; in a kernel of Inductor's; in one that follows a later product.
        self.stored, self.now, self.later = set[Node](), set[Node](), set[Node]()
        own = {survey.position[product] for product in region.products}
        for node in self.parents:
            if not any(readers(node)):
                self.stored.add(node)
            for reader in (each for each in readers(node) if each not in members):
                soon = survey.latest[reader] in own
                if reader is joined or not is_loop(reader) or (not soon and self._is_cheaper_stored(node)):
                    self.stored.add(node)
                else:
                    (self.now if soon else self.later).add(node)

    def _is_cheaper_stored(self, node: Node) -> bool:
        """Whether it is smaller than all that it is computed from, as a sum with a residual is."""
        computed, products = self._traced([node], set())
        return _bytes([node]) < _bytes(products) + sum(each.traffic for each in self._operands(computed | products))

    def _operands(self, nodes: Iterable[Node]) -> set[Operand]:
        return {each for node in nodes for each in self._members[node].reads if isinstance(each, Operand)}

    def _traced(self, needed: Iterable[Node], results: Set[Node]) -> tuple[set[Node], set[Node]]:
        """What must be computed for these nodes, and the results or products that it is computed from."""
        computed, read, waiting = set[Node](), set[Node](), list(needed)
        while waiting:
            if (node := waiting.pop()) in results or node in self._products:
                read.add(node)
            elif node not in computed:
                computed.add(node)
                waiting += self.parents[node]
        return computed, read

    def of(self, asked: Set[Node]) -> _Choice:
        """Of the results that are asked for, only those are kept that something reads. A product may have to be one."""
        unstored = self.stored - asked - self._products
        results, unfused, traffic = self.stored - unstored, set[Node](), _bytes(unstored)
        for needed, at_hand in ((self.now | unstored, asked), (self.later, asked | unstored)):
            computed, read = self._traced(needed, at_hand)
            results, unfused = results | (read - unstored), unfused | computed
            traffic += _bytes(read) + sum(each.traffic for each in self._operands(computed) - self._launching)
        fused = set.union(*self._traced(results, set()))
        operands = self._operands(fused)
        traffic += _bytes(results) + sum(each.traffic for each in operands)
        traffic += sum(each.traffic + _LAUNCH for each in operands & self._launching)
        traffic += self._gathers * len(operands)
        terms = {each for node in fused for each in self._members[node].reads if isinstance(each, Term)}
        over = (
            len(results) - _MOST_RESULTS,
            sum(each.traffic > 0 for each in operands) - _MOST_MATRICES,
            len(operands) - _MOST_OPERANDS,
            sum(each.operations for each in terms) - _MOST_OPERATIONS,
        )
        return _Choice(sum(max(each, 0) for each in over), traffic, _bytes(results), len(unfused), frozenset(results))
