"""Reading and making the nodes of an ATen graph. Nothing here adds a guard on a symbolic size."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor.lowering import lowerings, needs_realized_inputs
from torch._ops import OpOverload
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from gemmery._calls.views import WIDEST_ACCESS

aten = torch.ops.aten


def value(node: Node) -> Any:
    """The fake tensor, or other value, that the node gives."""
    return node.meta.get("val")


def same(first: Any, second: Any) -> bool:
    """Whether two sizes are known to be equal."""
    return bool(statically_known_true(first == second))


def all_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(same, first, second))


def laid_out_alike(first: Any, second: Any) -> bool:
    """Whether two tensors have one shape, and the same strides along the axes that have a second element."""
    steps = zip(first.shape, first.stride(), second.stride(), strict=False)
    return all_same(first.shape, second.shape) and all(same(size, 1) or same(*pair) for size, *pair in steps)


def has_aligned_rows(tensor: Any) -> bool:
    """Whether its strides are known to suit the fast kernels."""
    return all(same(step, 1) or same(step * tensor.itemsize % WIDEST_ACCESS, 0) for step in tensor.stride())


def arguments(node: Node) -> dict[str, Any]:
    """By the names of the operator's schema, defaults included."""
    schema = node.target._schema.arguments
    given = dict(zip((each.name for each in schema), node.args, strict=False)) | node.kwargs
    return {each.name: given.get(each.name, each.default_value) for each in schema}


def add_node(before: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    with before.graph.inserting_before(before), enable_python_dispatcher():
        node = before.graph.call_function(target, args, kwargs)
        node.meta["val"] = target(*map_arg(args, value), **kwargs)
    return node


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return isinstance(node.target, OpOverload) and (node.target.is_view or node.target is aten._unsafe_view.default)


def base(node: Node) -> Node:
    """The node whose memory this one views."""
    while is_view(node):
        node = node.args[0]
    return node


def readers(node: Node) -> Iterator[Node]:
    """Its users, looking through views."""
    for user in node.users:
        yield from readers(user) if is_view(user) else (user,)


def is_loop(node: Node) -> bool:
    """Whether Inductor writes the node's code, which it can then join with its neighbours'."""
    if node.target is operator.getitem:
        return is_loop(node.args[0])
    if not isinstance(node.target, OpOverload) or node.target.overloadpacket in (aten.addmm, aten.baddbmm):
        return False
    return node.target in lowerings and node.target not in needs_realized_inputs
