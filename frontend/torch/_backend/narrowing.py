"""An f32 product of two tensors that were only widened from 16 bits becomes a 16-bit product with an f32 result.

Models widen them to keep the sums in f32, as attention's scores and a router's logits are. The tensor cores multiply
them exactly and add in f32, at many times the speed. This runs before the forward and backward graphs are parted, since
the backward one would be handed the wide copies. To widen just one side in the kernel is slower than its copy.
"""

import math
from typing import Any

import torch
from torch.fx import Graph, Node

from gemmery.torch._backend.nodes import add_node, all_same, aten, same, value
from gemmery.torch._backend.products import Scope, matrices, refusal

_NARROW = {aten.mm.default: aten.mm.dtype, aten.bmm.default: aten.bmm.dtype}
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)
_MOVES = (*_RESHAPES, aten.permute.default, aten.expand.default, aten.unsqueeze.default, aten.clone.default)
_SCALINGS = (aten.mul.Tensor, aten.mul.Scalar)
# A factor is taken out only if it is moderate, so that the sums are in range with it or without it.
_LEAST_FACTOR, _MOST_FACTOR = 2.0**-10, 2.0**10
_OF_VALUE = ("val", "tensor_meta", "eager_input_vals")


def narrow(graph: Graph, scope: Scope) -> None:
    twins: dict[Node, Node] = {}
    for product in [node for node in graph.nodes if node.target in _NARROW]:
        chains = [_chain(matrix) for matrix in matrices(product)]
        if not all(chains) or len({value(chain[0].args[0]).dtype for chain in chains}) > 1:
            continue
        if refusal(product, scope._replace(tf32=False)):
            continue
        factors = [_twin(chain, twins) for chain in chains]
        made = _like(product, _NARROW[product.target], *factors, out_dtype=torch.float32)
        if (scale := math.prod(node.args[1] for chain in chains for node in chain if node.target in _SCALINGS)) != 1:
            made = _like(product, aten.mul.Tensor, made, scale)
        product.replace_all_uses_with(made)
        graph.erase_node(product)
    for node in reversed(graph.nodes):
        if node in twins and not node.users:
            graph.erase_node(node)


def _chain(node: Node) -> list[Node]:
    """The nodes from a widening cast to this one, if they only move the elements or scale them."""
    chain = [node]
    while node.target in _MOVES or (node.target in _SCALINGS and _is_moderate(node.args[1])):
        chain.insert(0, node := node.args[0])
    is_cast = node.target is torch.ops.prims.convert_element_type.default and value(node).dtype is torch.float32
    return chain if is_cast and value(node.args[0]).dtype in (torch.float16, torch.bfloat16) else []


def _is_moderate(factor: object) -> bool:
    return isinstance(factor, int | float) and _LEAST_FACTOR <= abs(factor) <= _MOST_FACTOR


def _twin(chain: list[Node], twins: dict[Node, Node]) -> Node:
    """The narrow tensor, unscaled, in the shape of the chain's last."""
    node = chain[0].args[0]
    for wide in chain:
        if wide not in twins:
            twins[wide] = _moved(node, wide) if wide.target in _MOVES else node
        node = twins[wide]
    return node


def _moved(node: Node, move: Node) -> Node:
    tensor = value(node)
    if move.target is aten.clone.default and tensor.dim() > 2 and same(tensor.stride(-2), 1):
        shapes = [value(user).shape[-2:] for user in move.users if user.target in _RESHAPES]
        if shapes and all(all_same(shape, tensor.shape[-2:]) for shape in shapes):  # the matrices can stay transposed
            swap = [*range(tensor.dim() - 2), -1, -2]
            turned = _like(move, aten.permute.default, node, swap)
            copy = _like(move, move.target, turned, memory_format=torch.contiguous_format)
            return _like(move, aten.permute.default, copy, swap)
    # A cast may have made dense what its source is not, and then a view of that takes a copy.
    target = aten.reshape.default if move.target in _RESHAPES else move.target
    return _like(move, target, node, *move.args[1:], **move.kwargs)


def _like(model: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    """A node ahead of the model, with its marks, by which the graphs are parted and a checkpoint recomputes."""
    node = add_node(model, target, *args, **kwargs)
    node.meta |= {key: each for key, each in model.meta.items() if key not in _OF_VALUE}
    return node
