"""The parts of a formula that a kernel computes for each element, as trees without reductions or norms."""

from collections.abc import Sequence
from dataclasses import replace

from gemmery.codegen.formula.functions import NORMS, REDUCTIONS
from gemmery.codegen.formula.tree import NAME, NUMBER, Node, Tree

CENTRE = "row_centre"  # the mean
SPREAD = "row_spread"  # the biased variance; for rmsnorm, the mean square


def per_element(tree: Tree) -> Tree:
    """Each reduction becomes its argument, and each norm becomes arithmetic on CENTRE and SPREAD."""
    builder = _Builder()
    moved: list[int] = []
    for node in tree.nodes:
        args = tuple(moved[arg] for arg in node.args)
        if node.op in REDUCTIONS:
            moved.append(args[0])
        elif node.op in NORMS:
            moved.append(builder.norm(node.op, args))
        else:
            moved.append(builder.add(replace(node, args=args)))
    return _behind(builder.nodes, [moved[result] for result in tree.results])


def norm_input(tree: Tree) -> Tree:
    """The value that the formula's norms apply to."""
    inputs = {node.args[0] for node in tree.nodes if node.op in NORMS}
    if not inputs:
        raise ValueError("the formula has no norm")
    return _behind(tree.nodes, list(inputs))


class _Builder:
    """Stores each node once, so that two norms of one value share their common part."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def add(self, node: Node) -> int:
        if node not in self.nodes:
            self.nodes.append(node)
        return self.nodes.index(node)

    def apply(self, op: str, *args: int) -> int:
        return self.add(Node(op, args))

    def norm(self, op: str, args: tuple[int, ...]) -> int:
        given = dict(zip(NORMS[op].parameters, args, strict=True))
        value = given["x"]
        if op == "layernorm":
            value = self.apply("-", value, self.add(Node(NAME, text=CENTRE)))
        spread = self.apply("+", self.add(Node(NAME, text=SPREAD)), given["eps"])
        value = self.apply("*", value, self.apply("rsqrt", spread))
        if not self.equals(given["gamma"], 1):
            value = self.apply("*", value, given["gamma"])
        # A compiler must keep `+ 0`, for the sake of negative zero.
        if "beta" in given and not self.equals(given["beta"], 0):
            value = self.apply("+", value, given["beta"])
        return value

    def equals(self, index: int, number: float) -> bool:
        return self.nodes[index].op == NUMBER and self.nodes[index].number == number


def _behind(nodes: Sequence[Node], results: list[int]) -> Tree:
    """The tree of just the nodes that `results` need."""
    needed = set(results)
    for index in reversed(range(len(nodes))):
        if index in needed:
            needed.update(nodes[index].args)
    moved = {old: new for new, old in enumerate(sorted(needed))}
    kept = tuple(replace(nodes[old], args=tuple(moved[arg] for arg in nodes[old].args)) for old in moved)
    return Tree(kept, tuple(moved[result] for result in results))
