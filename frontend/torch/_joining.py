"""Layers that read one input, such as attention's Q, K and V, as one node of autograd's graph.

Two that are alike take one launch. Each adds its share of the input's gradient in its GEMM's epilogue, and under
autocast the input is converted once.
"""

import functools
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from gemmery.codegen.spec.errors import GemmeryError
from gemmery.torch._training import Layers, by_running_again, in_type, node_for, of_bias


class Joined:
    """Called with the input, the pair's weights and biases, then those of the layer `ahead` of them, if there is one.

    The results are in the order of the layers' calls. The input must require a gradient.
    """

    def __init__(self, pair: tuple[Any, ...], ahead: tuple[Any, ...] | None) -> None:
        """Each is the arguments of `Layers` for one layer."""
        fusion, _, biased, *types = pair
        self.pair = Layers(fusion, 2, biased, *types)
        self.nodes = [node_for(each, None) for each in (ahead, pair, pair) if each]
        # Of each layer's weight and bias among the parameters.
        self.places = [(0, 2 if biased else None), (1, 3 if biased else None)]
        if ahead:
            self.places.insert(0, (self.pair.size, self.pair.size + 1 if ahead[2] else None))
        self.weights = itemgetter(*[weight for weight, _ in self.places])
        self._apply = super(torch.autograd.Function, _Joined).apply  # type: ignore[misc]  # as a `Node`'s is

    def __call__(self, x: Tensor, *parameters: Tensor) -> Sequence[Tensor]:
        if x.dtype is not self.pair.dtype:
            x = x.to(self.pair.dtype)
        results: Sequence[Tensor] = self._apply(self, x if x.is_contiguous() else x.contiguous(), *parameters)
        return results


class _Joined(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, node: Joined, x: Tensor, *parameters: Tensor) -> Sequence[Tensor]:
        pair, wanted, used = node.pair, ctx.needs_input_grad, in_type(parameters, node.pair.dtype)
        read = wanted[2] or wanted[3] or wanted[2 + node.places[0][0]]
        ctx.node, ctx.kept, converted = node, None, () if used is parameters else node.weights(used)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if read else None, *node.weights(parameters), *converted)
        own, ahead, step, first = used[: pair.size], used[pair.size :], pair.forward, node.nodes[0].first.forward
        return *(ahead and (first.last(x, *ahead) or first(x, *ahead))), *(step.last(x, *own) or step(x, *own))

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        node, wanted, count, total = ctx.node, ctx.needs_input_grad[2:], len(upstream), None
        x, *weights = _saved(ctx, upstream)
        found: list[Tensor | None] = [None] * len(wanted)
        for at, (own, single, (weight, bias)) in enumerate(zip(upstream, node.nodes, node.places, strict=True)):
            if own is None:
                continue
            if not single.is_direct(own):
                places = [weight] if bias is None else [weight, bias]
                inputs = _inputs(x, weights[at], own, single.first.fusion.transposed)[: 1 + len(places)]
                share, *others = by_running_again(single, inputs, own, [True, *(wanted[each] for each in places)])
                total = share if total is None else total + share
                for place, other in zip(places, others, strict=True):
                    found[place] = other
                continue
            layers, own = single.first, own.contiguous()
            try:
                total = layers.of_input(own, weights[at - count], total)
                if wanted[weight]:
                    found[weight] = layers.of_weight(own, x)
            except GemmeryError as error:
                raise single.failure(error) from None
            if bias is not None and wanted[bias]:
                found[bias] = of_bias(own)
        return None, total, *found


def _saved(ctx: Any, upstream: Sequence[Tensor | None]) -> Sequence[Any]:
    """Layers that ran apart could each have a backward pass of their own. So one that leaves a result out keeps all."""
    saved: Sequence[Any] = ctx.saved_tensors if ctx.kept is None else [tensor for tensor, _ in ctx.kept]
    for at, (tensor, version) in enumerate(ctx.kept or ()):
        read = tensor is not None and (not at or upstream[(at - 1) % len(upstream)] is not None)
        if read and tensor._version != version:
            raise RuntimeError("a variable needed for gradient computation has been modified by an inplace operation")
    if ctx.kept is None and any(each is None for each in upstream):
        ctx.kept = [(each, None if each is None else each._version) for each in saved]
    return saved


def _inputs(x: Tensor | None, weight: Tensor, upstream: Tensor, transposed: bool) -> list[Tensor]:
    """Zeros stand for those that were not saved, since no gradient depends on them."""
    zeros = functools.partial(torch.zeros, dtype=upstream.dtype, device=upstream.device, requires_grad=True)
    shape = *upstream.shape[:-1], weight.shape[not transposed]
    return [zeros(shape) if x is None else x, weight, zeros(upstream.shape[-1:])]
