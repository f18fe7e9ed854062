"""A formula as a flat list of nodes, and the type of each.

A node names its arguments by index and comes after them, and a subexpression is stored once however often it is used.
Every pass over a formula is therefore one loop.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import IntEnum

from gemmery.codegen.formula.functions import MEANINGS, REDUCTIONS, Typing

NAME = "name"
NUMBER = "number"
PARAMETERS = ("p", "q")  # of a reduction's operator: the earlier value, then the later


@dataclass(frozen=True)
class Node:
    """A NAME, a NUMBER, or an operator, function, norm or reduction applied to earlier nodes."""

    op: str
    args: tuple[int, ...] = ()
    text: str = ""  # the name, or the number's repr, which unlike its value tells 0 from 0.0 and -0.0
    fold: "Fold | None" = None  # of a reduction

    @property
    def number(self) -> int | float:
        return int(self.text) if self.text.lstrip("-").isdigit() else float(self.text)

    @property
    def commutative(self) -> bool:
        return self.op in MEANINGS and MEANINGS[self.op].commutative


@dataclass(frozen=True)
class Tree:
    """The nodes, and which of them are the results."""

    nodes: tuple[Node, ...]
    results: tuple[int, ...]


@dataclass(frozen=True)
class Fold:
    """How a reduction joins values."""

    operator: Tree  # over PARAMETERS
    identity: str  # a float's repr


class Kind(IntEnum):
    """The type of a value. Where two meet, the greater wins."""

    BOOL = 0
    I32 = 1
    I64 = 2
    F32 = 3


def infer_kinds(tree: Tree, integer_names: Collection[str]) -> tuple[Kind, ...]:
    """The type of each node."""
    kinds: list[Kind] = []
    for node in tree.nodes:
        if node.op == NAME:
            kinds.append(Kind.I32 if node.text in integer_names else Kind.F32)
        elif node.op == NUMBER:
            number = node.number
            kinds.append(Kind.F32 if isinstance(number, float) else Kind.I32 if abs(number) < 2**31 else Kind.I64)
        elif node.op in REDUCTIONS:
            kinds.append(Kind.F32)
        elif MEANINGS[node.op].typing is Typing.COMPARISON:
            kinds.append(Kind.BOOL)
        else:
            kinds.append(working_kind(node, kinds))
    return tuple(kinds)


def working_kind(node: Node, kinds: Sequence[Kind]) -> Kind:
    """The type to which an operator or function brings its arguments, the condition of `where` apart."""
    widest = max(kinds[arg] for arg in (node.args[1:] if node.op == "where" else node.args))
    if node.op == "*" and widest is Kind.BOOL:
        return Kind.BOOL
    return max(widest, _NARROWEST[MEANINGS[node.op].typing])


_NARROWEST = {Typing.FLOAT: Kind.F32, Typing.EXACT: Kind.I64, Typing.CHOICE: Kind.I32, Typing.COMPARISON: Kind.I32}
