"""Shortening a formula that was put together from ATen's operators.

An activation reaches the graph in pieces, and models spell the same one in many ways. The formula language's own
functions take fewer instructions, so a piece is told by its values, and replaced.
"""

import functools
from collections.abc import Sequence

import numpy as np

from gemmery.codegen.formula.functions import FUNCTIONS, MEANINGS, NEGATE, Array
from gemmery.codegen.formula.parse import parse
from gemmery.codegen.formula.printing import formula_text
from gemmery.codegen.formula.tree import NAME, NUMBER, Node, Tree

_ACTIVATIONS = ("sigmoid", "silu", "fastgelu", "gelu", "gelu_tanh", "gelu_slope")
# These have no kinks, so a formula of them cannot agree with an activation at every sample and part from it between.
_SMOOTH = {"+", "-", "*", "/", NEGATE, "exp", "erf", "tanh", *_ACTIVATIONS}
# The gradient of `gelu_tanh` at x, given that of its result, acc.
# Autograd spells it in three times as many instructions.
_TANH_SLOPE = parse(
    "q = x * x; s = sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * q));"
    "acc * (s + s * (1.0 - s) * (x * (1.5957691216057308 + 0.21406444881780073 * q)))"
).tree.nodes
_MAGNITUDES = np.concatenate([np.linspace(0.125, 8, 64), np.geomspace(1e-6, 1e12, 37)])
_SAMPLES = np.concatenate([-_MAGNITUDES, [0], _MAGNITUDES])
_FACTORS = np.linspace([-3.0], [2.5], 4)
_RELATIVE, _ABSOLUTE = 1e-7, 1e-9  # a tenth of the error that the kernels' own functions are allowed
_LEAST_NORMAL = float(np.finfo(np.float32).tiny)


@functools.lru_cache(maxsize=1024)
def shortened(formula: str) -> str:
    tree = parse(formula).tree
    nodes: list[Node] = []
    moved: list[int] = []
    for node in tree.nodes:
        node = Node(node.op, tuple(moved[arg] for arg in node.args), node.text)
        if (kept := _unscaled(node, nodes)) is None:
            nodes.append(_multiplied(node, nodes))
            _append_as_slope(nodes)
        moved.append(len(nodes) - 1 if kept is None else kept)
    for index, node in enumerate(nodes):
        nodes[index] = _as_activation(index, nodes) or node
    return formula_text(_pruned(nodes, [moved[result] for result in tree.results]))


def _is_number(node: Node, number: float) -> bool:
    return node.op == NUMBER and node.number == number


def _unscaled(node: Node, nodes: Sequence[Node]) -> int | None:
    """The other factor of a product with 1."""
    pairs = (node.args, node.args[::-1]) if node.op == "*" else ()
    return next((other for one, other in pairs if _is_number(nodes[one], 1)), None)


def _multiplied(node: Node, nodes: list[Node]) -> Node:
    """A division by a number as a product, which is how PyTorch's GPU kernels divide."""
    if node.op != "/" or (divisor := nodes[node.args[1]]).op != NUMBER:
        return node
    if not _LEAST_NORMAL < abs(divisor.number) < 1 / _LEAST_NORMAL:
        return node
    nodes.append(Node(NUMBER, text=repr(1 / divisor.number)))
    return Node("*", (node.args[0], len(nodes) - 1))


def _as_activation(index: int, nodes: Sequence[Node]) -> Node | None:
    """The node as an activation of an earlier one, if it is."""
    for argument in range(index) if nodes[index].op in _SMOOTH else ():
        with np.errstate(all="ignore"):
            values = _values(index, nodes, {argument: _SAMPLES}) if nodes[argument].op != NUMBER else None
        for name in _ACTIVATIONS if values is not None else ():
            if np.allclose(values, _reference(name), _RELATIVE, _ABSOLUTE):  # type: ignore[arg-type]
                return Node(name, (argument,))
    return None


def _append_as_slope(nodes: list[Node]) -> None:
    """If the last node is `_TANH_SLOPE` of an operand and of some other value, follow it with that form."""
    last = len(nodes) - 1
    for x in (at for at in range(last) if nodes[at].op == NAME) if nodes[last].op in ("+", "*") else ():
        if len(others := _read_beside(last, x, nodes)) != 1:
            continue
        given, shorter = {"x": x, "acc": others.pop()}, list(nodes)
        moved: list[int] = []
        for node in _TANH_SLOPE:
            if node.op != NAME:
                shorter.append(Node(node.op, tuple(moved[arg] for arg in node.args), node.text))
            moved.append(given[node.text] if node.op == NAME else len(shorter) - 1)
        known: dict[int, Array | None] = {x: _SAMPLES, given["acc"]: _FACTORS}
        with np.errstate(all="ignore"):
            values, wanted = _values(last, shorter, known), _values(moved[-1], shorter, known)
        if values is not None and wanted is not None and np.allclose(values, wanted, _RELATIVE, _ABSOLUTE):
            nodes[:] = shorter
            return


def _read_beside(index: int, x: int, nodes: Sequence[Node]) -> set[int]:
    """The values, apart from numbers, that meet those which depend on `x` on the way to a node."""
    dependent = {x}
    for at in range(x, index + 1):
        dependent.update([at] if dependent.intersection(nodes[at].args) else [])
    needed = {index} & dependent
    for at in range(index, x, -1):
        needed.update(nodes[at].args if at in needed and at in dependent else ())
    return {at for at in needed - dependent if nodes[at].op != NUMBER}


@functools.cache
def _reference(name: str) -> Array:
    with np.errstate(all="ignore"):
        return FUNCTIONS[name].reference(_SAMPLES)


def _values(index: int, nodes: Sequence[Node], known: dict[int, Array | None]) -> Array | None:
    """None unless the node is a smooth function of those that are `known`."""
    node = nodes[index]
    if index not in known:
        args = [_values(arg, nodes, known) for arg in node.args] if node.op in _SMOOTH else [None]
        if node.op == NUMBER:
            known[index] = np.asarray(float(node.number))
        else:
            known[index] = None if any(arg is None for arg in args) else MEANINGS[node.op].reference(*args)
    return known[index]


def _pruned(nodes: Sequence[Node], results: Sequence[int]) -> Tree:
    """Without the nodes that no result reads, and with each product before what is added to it."""
    live = set(results)
    for index in reversed(range(len(nodes))):
        live.update(nodes[index].args if index in live else ())
    kept: list[Node] = []
    moved, from_product = dict[int, int](), list[bool]()
    for index in sorted(live):
        node = nodes[index]
        args = [moved[arg] for arg in node.args]
        args.sort(key=lambda arg: node.commutative and not from_product[arg])
        moved[index] = len(kept)
        kept.append(Node(node.op, tuple(args), node.text))
        from_product.append(node.text.startswith("acc") if node.op == NAME else any(from_product[arg] for arg in args))
    return Tree(tuple(kept), tuple(moved[result] for result in results))
