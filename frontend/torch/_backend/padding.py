"""Keeping Inductor from padding products that gemmery's kernels read as they are.

Inductor pads M, N and K to whole vectors wherever cuBLAS is then faster. That copies an operand, and the slice that
follows parts the product from its element-wise work. gemmery needs only rows that start on 16 bytes. So while
Inductor's patterns run, a product that has such rows goes under another overload, which they do not match.
"""

from torch.fx import Graph, Node

from gemmery.torch._backend.nodes import aten, has_aligned_rows, value
from gemmery.torch._backend.products import Scope, matrices, refusal

# Not `bmm`, by which Inductor recognises attention.
_DISGUISES = {aten.mm.default: aten.mm.dtype, aten.addmm.default: aten.addmm.dtype}
_OWN_TARGET = "gemmery_target"


def hide_aligned(graph: Graph, scope: Scope) -> None:
    for node in graph.nodes:
        if node.target in _DISGUISES and refusal(node, scope) is None and _is_aligned(node):
            node.meta[_OWN_TARGET], node.target = node.target, _DISGUISES[node.target]
            node.kwargs = {**node.kwargs, "out_dtype": value(node).dtype}


def reveal(graph: Graph) -> None:
    for node in graph.nodes:
        if _OWN_TARGET in node.meta:
            node.target = node.meta.pop(_OWN_TARGET)
            node.kwargs = {name: each for name, each in node.kwargs.items() if name != "out_dtype"}


def _is_aligned(product: Node) -> bool:
    return all(has_aligned_rows(value(node)) for node in (product, *matrices(product)))
