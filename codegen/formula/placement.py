"""Where reductions and norms may stand.

A kernel sees each element once, and knows a row's total only after the last. So nothing may depend on a reduction, and
a norm, which takes a second pass, must be the only thing that the first pass gathers.
"""

from gemmery.codegen.formula.functions import NORMS, REDUCTIONS
from gemmery.codegen.formula.parse import Parsed


def check_elementwise(parsed: Parsed, own: str) -> None:
    """Refuse all but one value for each element, which is what an operation on A or B must give."""
    for index, place in parsed.places.items():
        if (op := parsed.tree.nodes[index].op) in REDUCTIONS or op in NORMS:
            raise place.error(
                f"{op} is offered only in an epilogue, and this formula sees one element of {own}; "
                "compute it beforehand and pass it as an operand"
            )
    if (count := len(parsed.tree.results)) > 1:
        raise parsed.last.error(f"this formula has {count} results, but gives the one new value of {own}; keep one")


def check_placement(parsed: Parsed) -> None:
    _check_nesting(parsed)
    _check_company(parsed)


def _check_nesting(parsed: Parsed) -> None:
    nodes = parsed.tree.nodes
    inner: dict[int, int] = {}  # for each node that is or rests on a reduction or norm, that one
    for index, node in enumerate(nodes):
        gathers = node.op in REDUCTIONS or node.op in NORMS
        for source in (inner[arg] for arg in node.args if arg in inner):
            op = nodes[source].op
            if gathers:
                raise parsed.places[source].error(
                    f"{op} cannot be used inside {node.op}; return it, and apply {node.op} to that output afterwards"
                )
            if op in REDUCTIONS:
                raise parsed.places[index].error(
                    f"{op} must be a whole result, and nothing can be computed from it; move the arithmetic inside, "
                    "or do it on the output afterwards (to normalise rows, use layernorm or rmsnorm)"
                )
            inner[index] = source
        if gathers:
            inner[index] = index


def _check_company(parsed: Parsed) -> None:
    nodes = parsed.tree.nodes
    norm = next((node for node in nodes if node.op in NORMS), None)
    if norm is None:
        return
    for index, place in parsed.places.items():
        node = nodes[index]
        if node.op in REDUCTIONS:
            raise place.error(f"{node.op} cannot share a formula with {norm.op}; return its argument and reduce that")
        if node.op in NORMS and (node.op, node.args[0]) != (norm.op, norm.args[0]):
            raise place.error(
                f"a formula normalises one value in one way, and this differs from its first {norm.op}; "
                "return this value and normalise it afterwards"
            )
