"""The sum of a matrix's rows, which is what a bias's gradient is, becomes its product with a row of ones.

That reads the matrix at the speed of memory, where Inductor's two kernels do not. Only a matrix that another product
reads is taken. Any other may never be stored, if Inductor sums it as it is computed.
"""

from itertools import pairwise
from typing import Any

import torch
from torch.fx import Graph, Node

from gemmery.torch._backend.nodes import add_node, arguments, aten, base, has_aligned_rows, same, value
from gemmery.torch._backend.products import PRODUCTS, Scope, matrices, refusal


def multiply_sums(graph: Graph, scope: Scope) -> None:
    taken = [node for node in graph.nodes if node.target in PRODUCTS and refusal(node, scope) is None]
    stored, ones = {base(matrix) for product in taken for matrix in matrices(product)}, dict[Any, Node]()
    for total in [node for node in graph.nodes if node.target is aten.sum.dim_IntList and _adds_rows(node)]:
        if base(total.args[0]) not in stored:
            continue
        matrix = add_node(total, aten.reshape.default, total.args[0], [-1, value(total).shape[-1]])
        rows, dtype, device = value(matrix).shape[0], value(matrix).dtype, value(matrix).device
        if (key := (str(rows), dtype, device)) not in ones:
            count = rows if isinstance(rows, int) else add_node(total, aten.sym_size.int, matrix, 0)
            with value(matrix).fake_mode:
                ones[key] = add_node(total, aten.full.default, [1, count], 1, dtype=dtype, device=device)
        target, wide = (aten.mm.default, ()) if value(total).dtype is dtype else (aten.mm.dtype, (torch.float32,))
        product = add_node(total, target, ones[key], matrix, *wide)
        total.replace_all_uses_with(add_node(total, aten.reshape.default, product, list(value(total).shape)))
        graph.erase_node(total)


def _adds_rows(total: Node) -> bool:
    """Whether it is over all but the last axis of 16-bit floats, and those axes make one."""
    tensor = value(total.args[0])
    if tensor.dim() < 2 or list(arguments(total)["dim"] or ()) != [*range(tensor.dim() - 1)]:
        return False
    *axes, (width, step) = zip(tensor.shape, tensor.stride(), strict=True)
    is_matrix = same(step, 1) and all(same(outer, size * inner) for (_, outer), (size, inner) in pairwise(axes))
    is_narrow = tensor.dtype in (torch.float16, torch.bfloat16) and value(total).dtype in (tensor.dtype, torch.float32)
    return is_matrix and is_narrow and isinstance(width, int) and width > 0 and has_aligned_rows(tensor)
