"""One form for all the spellings of a formula.

The order of a sum's terms depends on the operands' numbers, and their numbers on that order. Colour refinement breaks
the circle: an operand's colour is a digest of its signature and of all its uses, which no spelling changes. Operands
are numbered one at a time, and each number given is a new colour that tells its neighbours apart. Those that still
share a colour are interchangeable in all but contrived formulas, where a second spelling costs a second instance and
never a wrong answer.
"""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from gemmery.codegen.formula.tree import NAME, NUMBER, PARAMETERS, Node, Tree


class _Rank(NamedTuple):
    """Sorts the two terms of a sum or product. All but the digest are there to make the text read naturally."""

    lacks_own_name: bool
    is_number: bool
    negative_height: int
    lowest_operand: float
    digest: str


def canonicalize(tree: Tree, signatures: Mapping[str, str], prefix: str) -> tuple[Tree, tuple[str, ...]]:
    """The canonical tree, and the operands (the keys of `signatures`) in the order of their new names."""
    colours = {name: _digest(signature) for name, signature in signatures.items()}
    numbers: dict[str, int] = {}
    while len(numbers) < len(colours):
        colours = _refine(tree, colours)
        ordered = _postorder(tree, _ranks(tree, colours, numbers))
        waiting = colours.keys() - numbers.keys()
        first = next(node.text for node in ordered.values() if node.op == NAME and node.text in waiting)
        # Of equals, d2 goes before d10, so that a canonical text keeps its names.
        chosen = min((name for name in waiting if colours[name] == colours[first]), key=lambda name: (len(name), name))
        numbers[chosen] = len(numbers)
        colours[chosen] = _digest(numbers[chosen])

    renamed = {name: f"{prefix}{number}" for name, number in numbers.items()}
    return _rebuild(tree, _ranks(tree, colours, numbers), renamed), tuple(numbers)


def canonical_operator(tree: Tree) -> Tree:
    """The canonical tree of a reduction's operator, whose names are already fixed."""
    return _rebuild(tree, _ranks(tree, {}, {name: number for number, name in enumerate(PARAMETERS)}), {})


def _rebuild(tree: Tree, ranks: list[_Rank], renamed: Mapping[str, str]) -> Tree:
    ordered = _postorder(tree, ranks)
    moved = {old: new for new, old in enumerate(ordered)}
    nodes = tuple(
        Node(NAME, text=renamed[node.text])
        if node.op == NAME and node.text in renamed
        else replace(node, args=tuple(moved[arg] for arg in node.args))
        for node in ordered.values()
    )
    return Tree(nodes, tuple(moved[result] for result in tree.results))


def _digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()


def _contents(tree: Tree, colours: Mapping[str, str]) -> list[str]:
    """For each node, a digest of what it computes."""
    digests: list[str] = []
    for node in tree.nodes:
        args = [digests[arg] for arg in node.args]
        label = colours.get(node.text, node.text) if node.op == NAME else node.fold or node.text
        digests.append(_digest(node.op, label, sorted(args) if node.commutative else args))
    return digests


def _refine(tree: Tree, colours: dict[str, str]) -> dict[str, str]:
    """Tell operands of one colour apart by how they are used, until that tells no more."""
    while (distinct := len(set(colours.values()))) < len(colours):
        contents = _contents(tree, colours)
        uses: list[list[tuple[str, int]]] = [[] for _ in tree.nodes]
        for position, result in enumerate(tree.results):
            uses[result].append(("result", position))
        refined = {}
        for index, node in reversed(list(enumerate(tree.nodes))):
            context = _digest(contents[index], sorted(uses[index]))
            for position, arg in enumerate(node.args):
                uses[arg].append((context, 0 if node.commutative else position))
            if node.op == NAME and node.text in colours:
                refined[node.text] = context
        if len(set(refined.values())) == distinct:
            break
        colours = refined
    return colours


def _ranks(tree: Tree, colours: Mapping[str, str], numbers: Mapping[str, int]) -> list[_Rank]:
    ranks: list[_Rank] = []
    for node, digest in zip(tree.nodes, _contents(tree, colours), strict=True):
        if node.op == NAME:
            ranks.append(_Rank(node.text in colours, False, 0, numbers.get(node.text, math.inf), digest))
        elif node.op == NUMBER:
            ranks.append(_Rank(True, True, 0, math.inf, digest))
        else:
            args = [ranks[arg] for arg in node.args]
            lacks_own_name = all(arg.lacks_own_name for arg in args)
            negative_height = min(arg.negative_height for arg in args) - 1
            ranks.append(_Rank(lacks_own_name, False, negative_height, min(arg.lowest_operand for arg in args), digest))
    return ranks


def _postorder(tree: Tree, ranks: list[_Rank]) -> dict[int, Node]:
    """The nodes behind the results, by index, each after its arguments and with commuting ones sorted."""
    ordered: dict[int, Node] = {}
    stack = list(reversed(tree.results))
    while stack:
        node = tree.nodes[stack[-1]]
        args = tuple(sorted(node.args, key=ranks.__getitem__)) if node.commutative else node.args
        if pending := [arg for arg in args if arg not in ordered]:
            stack.append(pending[0])
        else:
            ordered[stack.pop()] = replace(node, args=args)
    return ordered
