"""The matrix products of a graph: which gemmery takes, and which two can share a launch."""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from gemmery.torch._backend.nodes import add_node, all_same, arguments, aten, base, laid_out_alike, same, value
from gemmery.torch._backend.placement import Placement
from gemmery.torch._backend.vocabulary import FLOATS, translate

# For each operator, which of its arguments is A. B follows it, and what comes before it is added.
PRODUCTS = {
    aten.mm.default: 0,
    aten.mm.dtype: 0,
    aten.bmm.default: 0,
    aten.bmm.dtype: 0,
    aten.addmm.default: 1,
    aten.addmm.dtype: 1,
    aten.baddbmm.default: 1,
    aten.baddbmm.dtype: 1,
}


class Scope(NamedTuple):
    """All that bears on the rewriting, apart from the graph."""

    host: bool  # whether products of CPU tensors are taken
    simulator: str | None = None  # in which they run, if not the usual one
    tf32: bool = False
    rounds: bool = False  # whether every intermediate must be rounded to its type, as in eager mode


def matrices(product: Node) -> tuple[Node, Node]:
    a, b = product.args[PRODUCTS[product.target] :][:2]
    return a, b


def refusal(product: Node, scope: Scope) -> str | None:
    """Why the product stays with Inductor, if it does."""
    tensors, device = [value(each) for each in product.all_input_nodes], value(product).device
    if not all(isinstance(each, torch.Tensor) and each.layout is torch.strided for each in tensors):
        return "an argument is sparse, or is a symbolic number"
    if any(each.dtype not in FLOATS for each in tensors):
        return "the backend takes only f32, f16 and bf16"
    if any(each.device != device for each in tensors) or device.type not in ("cuda", "cpu"):
        return "its tensors are not all on one GPU"
    if PRODUCTS[product.target] and not Placement.of(product).operand(product.args[0], insist=True):
        return "how its bias broadcasts depends on data"
    if device.type == "cpu" and not scope.host:
        return "it is on the CPU"
    if scope.tf32 and value(matrices(product)[0]).dtype is torch.float32:
        return "TF32 is allowed, which gemmery's kernels never use"
    return None


def can_pair(first: Node, second: Node) -> bool:
    """Whether they multiply the same A by two matrices of one form."""
    (a, b), (other_a, other_b) = matrices(first), matrices(second)
    if base(a) is not base(other_a) or not same(value(a).storage_offset(), value(other_a).storage_offset()):
        return False
    pairs = (value(a), value(other_a)), (value(b), value(other_b))
    return all(one.dtype is other.dtype and laid_out_alike(one, other) for one, other in pairs)


def separate_halves(graph: Graph, scope: Scope) -> None:
    """A product that is cut in two along N, as by a joined gate and up projection, becomes a product for each half."""
    for product in [node for node in graph.nodes if node.target in (aten.mm.default, aten.addmm.default)]:
        if refusal(product, scope) is None and (chain := _cut_in_two(product)):
            _separate(product, chain)


def _cut_in_two(product: Node) -> list[Node] | None:
    """The product, its reshape if any, and the split, if only element-wise work reads the halves.

    The whole may also be an output of the graph, as it is when the backward pass needs it.
    """
    chain, n = [product], value(product).shape[-1]
    for targets in (aten.reshape.default, aten.view.default), (aten.split.Tensor, aten.split_with_sizes.default):
        users = [user for user in chain[-1].users if user.op != "output" or chain[-1] is not product]
        chain += users if len(users) == 1 and users[0].target in targets else []
    halves, whole = value(chain[-1]), value(chain[-2]) if len(chain) > 1 else None
    if not isinstance(halves, list | tuple) or whole is None or not isinstance(n, int) or n % 2 or len(halves) != 2:
        return None
    if not all(all_same(half.shape, (*whole.shape[:-1], n // 2)) for half in halves) or not same(whole.shape[-1], n):
        return None
    parts = chain[-1].users
    read = all(part.target is operator.getitem and all(map(translate, part.users)) for part in parts)
    return chain if read and len(parts) == 2 else None


def _separate(product: Node, chain: list[Node]) -> None:
    split, half = chain[-1], value(product).shape[-1] // 2

    def columns(tensor: Node, which: int) -> Node:
        if not value(tensor).dim() or same(value(tensor).shape[-1], 1):
            return tensor
        return add_node(split, aten.slice.Tensor, tensor, -1, which * half, (which + 1) * half)

    halves = []
    for part in sorted(split.users, key=lambda part: part.args[1]):
        a, b = matrices(product)
        added: list[Any] = [columns(arguments(product)["self"], part.args[1])] if PRODUCTS[product.target] else []
        made = add_node(split, product.target, *added, a, columns(b, part.args[1]))
        made.kwargs = product.kwargs
        halves.append(made)
        for reshape in chain[1:-1]:
            made = add_node(split, aten.reshape.default, made, [*reshape.args[1][:-1], half])
        part.replace_all_uses_with(made)
        product.graph.erase_node(part)
    if len(product.users) > 1:
        product.replace_all_uses_with(add_node(split, aten.cat.default, halves, 1), lambda user: user.op == "output")
    for node in reversed(chain):
        product.graph.erase_node(node)
