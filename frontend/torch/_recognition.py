"""Telling from a module's source that it is a gated MLP, or a linear layer and an activation.

Names prove nothing, and running a module shows only the branches that it took that time. So `forward` must be
straight-line code in which every call is accounted for. None of it is run, apart from the activation.
"""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from gemmery.torch._modules import ACTIVATIONS, unhooked

# These are element-wise and hold no state, so their values tell which function each one is.
_FUNCTIONS = (functional.relu, functional.silu, functional.gelu, torch.relu, torch.tanh, torch.sigmoid)
_CLASSES = (nn.ReLU, nn.SiLU, nn.GELU, nn.Tanh, nn.Sigmoid)
_TRANSFORMERS_CLASSES = frozenset(
    f"transformers.activations.{name}"
    for name in (
        *("SiLUActivation", "GELUActivation", "GELUTanh", "PytorchGELUTanh", "NewGELUActivation"),
        *("FastGELUActivation", "AccurateGELUActivation", "QuickGELUActivation"),
    )
)
_INPUT = "input"
Path = tuple[str, ...]  # a dotted name. One that starts at the module has "" first.


class Block(NamedTuple):
    """`activation(first(x))`, or `last(activation(first(x)) * second(x))`, by the names of its attributes."""

    layers: tuple[str, ...]  # the first, and the second
    last: str | None
    activation: str
    holder: str | None  # the attribute that is the activation, unless that is a global function


def recognise(module: nn.Module) -> Block | None:
    forward = type(module).forward
    if "forward" in module.__dict__ or not inspect.isfunction(forward) or hasattr(forward, "__wrapped__"):
        return None
    match _expression(forward):
        case (path, (("", first), "input")):
            layers, last = (first,), None
        case (("", last), ("*", (path, (("", first), "input")), (("", second), "input"))) | (
            ("", last),
            ("*", (("", second), "input"), (path, (("", first), "input"))),
        ):
            layers = (first, second)  # type: ignore[assignment]
        case _:
            return None
    if path[0] in forward.__code__.co_freevars or (not path[0] and len(path) != 2):
        return None
    if last and not hasattr(module, last):
        return None
    found = forward.__globals__.get(path[0]) if path[0] else module
    for name in path[1:]:
        found = getattr(found, name, None)
    activation = _activation(found)
    return Block(layers, last, activation, None if path[0] else path[1]) if activation else None


@functools.lru_cache(maxsize=1024)
def _expression(forward: Callable[..., Any]) -> Any:
    """What it returns, as nested (path, argument) and ("*", left, right). None if it does anything else."""
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(forward))).body
    except (OSError, SyntaxError, ValueError):
        return None
    if not isinstance(definition, ast.FunctionDef) or definition.decorator_list:
        return None
    if len(parameters := inspect.signature(forward).parameters) != 2 or len(definition.args.args) != 2:
        return None
    own, given = parameters
    values: dict[str, Any] = {given: _INPUT}
    unread = set()

    def dotted(term: ast.expr) -> Path:
        match term:
            case ast.Attribute():
                return (*dotted(term.value), term.attr)
            case ast.Name() if term.id not in values:
                return ("" if term.id == own else term.id,)
        raise LookupError

    def value(term: ast.expr) -> Any:
        match term:
            case ast.Name():
                unread.discard(term.id)
                return values[term.id]
            case ast.Call(args=[argument], keywords=[]):
                return dotted(term.func), value(argument)
            case ast.BinOp(op=ast.Mult()):
                return "*", value(term.left), value(term.right)
        raise LookupError

    try:
        for statement in definition.body[ast.get_docstring(definition) is not None :]:
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)]):
                    values[name] = value(statement.value)
                    if name in unread:
                        return None
                    unread.add(name)
                case ast.Return(value=ast.expr() as result):
                    returned = value(result)
                    return None if unread else returned
                case _:
                    return None
    except LookupError:
        return None
    return None


def _activation(function: Any) -> str | None:
    kind = type(function)
    if kind in _CLASSES or f"{kind.__module__}.{kind.__name__}" in _TRANSFORMERS_CLASSES:
        if not unhooked(function):
            return None
        function = function.forward
    elif not any(function is known for known in _FUNCTIONS):
        return None
    probe = torch.linspace(-10, 10, 81, dtype=torch.float64, device="cpu").sinh()
    values = function(probe.clone())
    return next((name for name, own in ACTIVATIONS.items() if torch.allclose(values, own(probe), 1e-7, 1e-7)), None)
