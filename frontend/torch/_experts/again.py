"""A layer's backward pass that can be differentiated in turn. It builds the layer again from grouped GEMMs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gemmery.torch._experts.arguments import Flat, products_of
from gemmery.torch._experts.operators import first_formula, read_by
from gemmery.torch._experts.steps import Steps


def gradients_with_a_graph(
    steps: Steps, flat: Flat, weights: Tensor, formulas: Sequence[str | None], rows: Tensor, spots: Tensor,
    hidden_type: torch.dtype, upstream: Tensor,
) -> list[Tensor | None]:  # fmt: skip
    """Of the weights and then of each tensor. `spots` has each slot's row, or one past the last."""
    # Views, since the weights are usually computed from x, and that path is not this layer's to count.
    weights, *tensors = inputs = [each.view_as(each) for each in (weights, *flat.tensors)]
    (x, *ups, down), operands = flat._replace(tensors=tensors).whole()
    ups = products_of(ups, down, formulas[0])
    first = first_formula(formulas[0], len(ups))
    (hidden,) = steps.run(x, ups, first, read_by(first, operands), [hidden_type], rows)
    (results,) = steps.run(hidden, [down], formulas[1], read_by(formulas[1], operands), [upstream.dtype])
    slots = torch.nn.functional.pad(results, (0, 0, 0, 1))[spots].view(*weights.shape, results.shape[1])
    total = (slots * torch.where(spots.view(weights.shape) < spots.shape[0], weights, 0)[..., None]).sum(1)
    wanted = [each for each in inputs if each.requires_grad]
    found = iter(torch.autograd.grad(total.to(upstream.dtype), wanted, upstream, create_graph=True, allow_unused=True))
    return [next(found) if each.requires_grad else None for each in inputs]
