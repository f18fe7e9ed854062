"""The pass: each product that gemmery takes, with the work chosen for its epilogue, becomes one `gemmery::fused`."""

import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch._inductor.fx_passes.post_grad import remove_noop_ops
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import Graph, Node

from gemmery.torch._backend.fused import FUSED
from gemmery.torch._backend.joining import concatenation_of
from gemmery.torch._backend.nodes import add_node, aten, value
from gemmery.torch._backend.placement import Operand
from gemmery.torch._backend.products import PRODUCTS, Scope, can_pair, matrices, refusal, separate_halves
from gemmery.torch._backend.regions import Region, Survey
from gemmery.torch._backend.report import Product, Report
from gemmery.torch._backend.results import results_of
from gemmery.torch._backend.sums import multiply_sums
from gemmery.torch._backend.terms import Term, formula_of, walk

_PARTNERS = 3  # how many of the following products may pair with one; a farther one's result would be held too long


class _Launch(NamedTuple):
    region: Region
    results: list[Node]
    joined: Node | None  # the concatenation of the first few

    @property
    def joins(self) -> bool:
        """Whether one of its results depends on all of its products."""
        sources = ({each.node for each in walk([self.region.members[node].term])} for node in self.results)
        return any(each.issuperset(self.region.products) for each in sources)


def rewrite(graph: Graph, scope: Scope) -> Report:
    """The graph is functional, apart from side effects that nothing is moved across."""
    remove_noop_ops(graph)
    separate_halves(graph, scope)
    multiply_sums(graph, scope)
    reasons = {node: refusal(node, scope) for node in graph.nodes if node.target in PRODUCTS}
    rows = {node: _row(node, None, reason) for node, reason in reasons.items() if reason}
    launches = list(_launches(Survey(graph), [node for node in reasons if node not in rows], scope))

    # One launch may read what another replaces, so no use is changed until all are in the graph.
    replacements: dict[Node, Node] = {}
    for launch in launches:
        first = launch.region.products[0]
        rows[first] = _row(first, _insert(launch, scope, replacements), None)
    for old, new in replacements.items():
        old.replace_all_uses_with(new)
    spent = {node for launch in launches for node in _nodes_of(launch)}
    for node in reversed(graph.nodes):
        if node in spent and not node.users:
            graph.erase_node(node)
    stable_topological_sort(graph)
    return Report([rows[node] for node in reasons if node in rows])


def _launches(survey: Survey, products: Sequence[Node], scope: Scope) -> Iterator[_Launch]:
    def launch(*own: Node) -> _Launch:
        region = Region(survey, own, grows=not scope.rounds)
        results = results_of(region, joined := concatenation_of(region))
        if joined and set(parts := joined.args[0]) <= set(results):
            return _Launch(region, [*parts, *(node for node in results if node not in parts)], joined)
        return _Launch(region, results_of(region, None) if joined else results, None)

    for at, product in enumerate(products):
        if product in survey.fused:
            continue
        partners = (other for other in products[at + 1 :][:_PARTNERS] if _is_partner(survey, product, other))
        pairs = [launch(product, other) for other in partners]
        chosen = max(pairs, key=lambda pair: pair.joins) if pairs else launch(product)
        survey.fused.update(chosen.region.products, chosen.results, filter(None, [chosen.joined]))
        yield chosen


def _is_partner(survey: Survey, first: Node, second: Node) -> bool:
    """The second would run in the first one's place."""
    ready = all(survey.latest[each] < survey.position[first] for each in second.all_input_nodes)
    return ready and second not in survey.fused and survey.era[first] == survey.era[second] and can_pair(first, second)


def _insert(launch: _Launch, scope: Scope, replacements: dict[Node, Node]) -> str:
    """Add the operator, and views of its results that stand in for the old nodes. It returns the formula."""
    members, products = launch.region.members, launch.region.products
    first = products[0]
    formula, operands = formula_of([members[node].term for node in launch.results])
    tensors = [matrices(first)[0], *(matrices(each)[1] for each in products)]
    tensors += [_permuted(first, operand) for operand in operands]
    axes = ",".join(operand.axes or "1" for operand in operands)
    side_by_side = len(launch.joined.args[0]) if launch.joined else 1
    names = [str(value(node).dtype).removeprefix("torch.") for node in launch.results]
    dtypes = ",".join(["+".join(names[:side_by_side]), *names[side_by_side:]])
    simulator = scope.simulator if value(first).device.type == "cpu" else None
    fused = add_node(first, FUSED, tensors, len(products), formula, axes, dtypes, simulator)
    fused.meta |= {key: first.meta[key] for key in ("stack_trace", "custom") if key in first.meta}
    made = [add_node(first, operator.getitem, fused, at) for at in range(len(value(fused)))]
    if launch.joined:
        whole, n = made[0], value(first).shape[-1]
        made[:1] = [add_node(first, aten.slice.Tensor, whole, -1, at * n, (at + 1) * n) for at in range(side_by_side)]
        for view in members[launch.results[0]].placement.views[-1:]:
            whole = add_node(first, view.target, whole, [*view.args[1][:-1], side_by_side * n])
        replacements[launch.joined] = whole
    for node, result in zip(launch.results, made, strict=True):
        replacements[node] = result
        for view in members[node].placement.views:
            replacements[node] = add_node(first, view.target, replacements[node], *view.args[1:])
    return formula


def _permuted(before: Node, operand: Operand) -> Node:
    node = operand.node
    while value(node).dim() < len(operand.order):
        node = add_node(before, aten.unsqueeze.default, node, 0)
    return add_node(before, aten.permute.default, node, list(operand.order)) if operand.order else node


def _nodes_of(launch: _Launch) -> Iterator[Node]:
    """All that it may have left with no reader."""
    for node, member in launch.region.members.items():
        yield node
        yield from (each.node for each in member.reads if isinstance(each, Term))
    yield from filter(None, [launch.joined])
    yield from (matrices(product)[0] for product in launch.region.products[1:])


def _row(product: Node, formula: str | None, reason: str | None) -> Product:
    a = value(matrices(product)[0])
    sizes = " x ".join(map(str, (*value(product).shape, a.shape[-1])))
    return Product(sizes, str(a.dtype).removeprefix("torch."), formula, reason)
