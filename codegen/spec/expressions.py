"""Integer expressions as data: lane layouts, support rules, grids and kernel arguments.

The syntax is Python's, cut down to integers, names, `+ - * // % ^`, one comparison, `and`, `or`, `min`, `max` and
`ceil_div`. The text is interpreted, never executed, so a catalog cannot run code.
"""

import ast
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

from gemmery.codegen.spec.errors import GemmeryError

Evaluator = Callable[[Mapping[str, Any]], Any]


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.BitXor: operator.xor,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {"min": min, "max": max, "ceil_div": ceil_div}


def evaluate(text: str, values: Mapping[str, Any]) -> Any:
    """The value of `text`. Names may stand for numpy arrays where only arithmetic is used."""
    try:
        return evaluator(text)(values)
    except (KeyError, ZeroDivisionError) as error:
        raise GemmeryError(f"{text!r} has no value ({error!r}); rebuild the catalog that holds it") from None


@functools.lru_cache(maxsize=8192)
def evaluator(text: str) -> Evaluator:
    try:
        return _interpret(ast.parse(text, mode="eval").body)
    except SyntaxError:
        raise GemmeryError(f"{text!r} is not an integer expression; rebuild the catalog that holds it") from None


def as_cpp(text: str) -> str:
    """The same arithmetic in C++, for operands that are not negative."""
    return text.replace("//", "/")


def _interpret(node: ast.expr) -> Evaluator:
    match node:
        case ast.Constant(value=int(number)):
            return lambda _: number
        case ast.Name(id=name):
            return operator.itemgetter(name)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
            return _apply(_OPERATORS[type(op)], left, right)
        case ast.Call(ast.Name(id=name), [left, right], []) if name in _FUNCTIONS:
            return _apply(_FUNCTIONS[name], left, right)
        case ast.BoolOp(logic, terms):
            combine, parts = all if isinstance(logic, ast.And) else any, [_interpret(term) for term in terms]
            return lambda values: combine(part(values) for part in parts)
    raise SyntaxError


def _apply(function: Callable[[Any, Any], Any], left: ast.expr, right: ast.expr) -> Evaluator:
    first, second = _interpret(left), _interpret(right)
    return lambda values: function(first(values), second(values))
