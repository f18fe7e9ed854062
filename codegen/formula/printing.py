"""Writing a tree out with few parentheses and temporaries: what Python and C++ share, and the Python text itself."""

from collections import Counter
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

from gemmery.codegen.formula.functions import CALLABLE, NEGATE, REDUCTIONS
from gemmery.codegen.formula.tree import PARAMETERS, Fold, Node, Tree

_MAX_NESTING = 8  # of one statement, so that it stays readable and within every parser's limit


class Binding(IntEnum):
    """How tightly an expression's outermost operator binds."""

    CONDITIONAL = 0
    CONJUNCTION = 1
    COMPARISON = 2
    SUM = 3
    PRODUCT = 4
    SIGN = 5
    ATOM = 6


class Phrase(NamedTuple):
    """The text of an expression."""

    text: str
    binding: Binding = Binding.ATOM

    def within(self, weakest: int) -> str:
        """The text, in parentheses if it binds less tightly than `weakest`."""
        return self.text if self.binding >= weakest else f"({self.text})"


_BINDINGS = {"+": Binding.SUM, "-": Binding.SUM, "*": Binding.PRODUCT, "/": Binding.PRODUCT, "&&": Binding.CONJUNCTION}


def atom(text: str) -> Phrase:
    """A name or a number."""
    return Phrase(text, Binding.SIGN if text.startswith("-") else Binding.ATOM)


def call(name: str, args: Iterable[Phrase]) -> Phrase:
    return Phrase(f"{name}({', '.join(arg.text for arg in args)})")


def operator(symbol: str, args: list[Phrase]) -> Phrase:
    if symbol == NEGATE:
        return Phrase(f"-{args[0].within(Binding.ATOM)}", Binding.SIGN)
    binding = _BINDINGS.get(symbol, Binding.COMPARISON)
    # Float sums do not associate, so the right side keeps its parentheses. Comparisons would chain on either side.
    left = args[0].within(binding + (binding is Binding.COMPARISON))
    return Phrase(f"{left} {symbol} {args[1].within(binding + 1)}", binding)


def temporaries(tree: Tree) -> dict[int, str]:
    """Names for the nodes that get a statement of their own: those used twice, and those nested too deeply."""
    uses = Counter([*tree.results, *(arg for node in tree.nodes for arg in node.args)])
    names: dict[int, str] = {}
    nesting: list[int] = []
    for index, node in enumerate(tree.nodes):
        depth = max((nesting[arg] + 1 for arg in node.args), default=0)
        if node.args and (uses[index] > 1 or (depth >= _MAX_NESTING and index not in tree.results)):
            names[index] = f"t{len(names)}"
        nesting.append(0 if index in names else depth)
    return names


def formula_text(tree: Tree) -> str:
    """The tree as a formula."""
    names = temporaries(tree)
    statements: list[str] = []
    phrases: list[Phrase] = []
    for index, node in enumerate(tree.nodes):
        phrase = _phrase(node, phrases)
        if index in names:
            statements.append(f"{names[index]} = {phrase.text}")
            phrase = atom(names[index])
        phrases.append(phrase)
    return "; ".join([*statements, ", ".join(phrases[result].text for result in tree.results)])


def _phrase(node: Node, phrases: list[Phrase]) -> Phrase:
    args = [phrases[arg] for arg in node.args]
    if node.fold and REDUCTIONS[node.op].op is None:
        args += [_lambda(node.fold), atom(node.fold.identity)]
    return call(node.op, args) if node.op in CALLABLE else operator(node.op, args) if args else atom(node.text)


def _lambda(fold: Fold) -> Phrase:
    """A lambda has no statements, so what it uses twice is written twice."""
    phrases: list[Phrase] = []
    for node in fold.operator.nodes:
        phrases.append(_phrase(node, phrases))
    return Phrase(f"lambda {', '.join(PARAMETERS)}: {phrases[fold.operator.results[0]].text}", Binding.CONDITIONAL)
