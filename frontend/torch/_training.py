"""Layers as one node of autograd's graph, whose GEMMs are worked out once and then take quick routes.

With the layer that follows an activation in the same node, the activation's derivative is the epilogue of the GEMM
that gives that layer's input gradient, so that gradient is never stored.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from gemmery.codegen.formula.gradient import derive_from_saved
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.operation import product_names
from gemmery.torch._backward import in_the_backward_pass
from gemmery.torch._call import Call, View, dtypes_text, whole
from gemmery.torch._decision import is_ordinary
from gemmery.torch._fusion import Fusion, formula, project, saving_formula
from gemmery.torch._ranges import zero_factors
from gemmery.torch._steps import Step


def _rows(tensor: Tensor) -> Tensor:
    return tensor.view(-1, tensor.shape[-1])


def _columns(tensor: Tensor) -> Tensor:
    return _rows(tensor).t()


def of_bias(own: Tensor) -> Tensor:
    return _rows(own).sum(0)


class Layers:
    """The steps for `count` layers that read one input. Their tensors are that input, the weights, then the biases."""

    def __init__(self, fusion: Fusion, count: int, biased: bool, dtype: torch.dtype, stored: torch.dtype) -> None:
        """The weights are `stored` in one type, in which their gradients are made, and multiplied in `dtype`."""
        self.fusion, self.count, self.size, self.dtype = fusion, count, count * (1 + biased), dtype
        self._epilogue, self._biases = formula(fusion.activation, count, biased)
        as_b = whole if fusion.transposed else Tensor.t
        self._as_b_backward: Callable[[Tensor], Tensor] = Tensor.t if fusion.transposed else whole
        views: list[View] = [(at, as_b if 1 <= at <= count else whole) for at in range(1 + self.size)]
        self.forward = self._step(saving_formula(fusion.activation, count, biased), self._biases, views, count)
        backward: list[View] = [(0, whole), (1, self._as_b_backward)]
        self.of_one_input = self._step("acc", "", backward)
        self.added_to_it = self._step("acc + d", "d", [*backward, (2, whole)])
        plain = Call(
            1, False, "", "acc", None if stored is dtype else dtypes_text(stored), fusion.catalog, fusion.device
        )
        self._of_weight = Step(plain, [(0, _columns), (1, _rows)], "k")

    def _step(self, epilogue: str | None, names: str, views: list[View], count: int = 1) -> Step:
        return Step(Call(count, False, names, epilogue, None, self.fusion.catalog, self.fusion.device), views)

    def derivative(self, following: "Layers | None") -> tuple[Step, list[int], list[int]]:
        """The step that gives the products' gradients, the positions of its operands, and those of its results.

        It takes the `following` layer's gradient and weight, or else the result's gradient and two factors of zero.
        Then come its operands, which are among the result, the saved products and the biases.
        """
        products = product_names(self.count)
        gradient = derive_from_saved(self._epilogue, tuple(products), (0,), following is not None)
        known = ["result", *products, *self._biases.split()]
        read = {**dict.fromkeys(gradient.results, "result"), **gradient.saved, **gradient.operands}
        views: list[View]
        if following is None:
            views = [(1, whole), (2, whole), (0, whole)]
        else:
            views = [(0, whole), (1, following._as_b_backward)]
        views += [(len(views) + at, whole) for at in range(len(read))]
        step = self._step(gradient.formula, " ".join([*(() if following else gradient.upstream), *read]), views)
        return step, [known.index(name) for name in read.values()], [gradient.computed[name] for name in products]

    def of_input(self, sums: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
        (total,) = self.of_one_input(sums[0], weights[0])
        return self.added_to_it(sums[1], weights[1], total)[0] if self.count == 2 else total

    def of_weight(self, own: Tensor, x: Tensor) -> Tensor:
        return (self._of_weight(x, own) if self.fusion.transposed else self._of_weight(own, x))[0]

    def of_parameters(self, sums: Sequence[Tensor], x: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        found: list[Tensor | None] = []
        for at, needed in enumerate(wanted):
            own = sums[at % self.count]
            if not needed:
                found.append(None)
            else:
                found.append(self.of_weight(own, x) if at < self.count else of_bias(own))
        return found


class Node:
    """Some layers, and perhaps the one that follows them. Called with the input and all their parameters."""

    def __init__(self, first: Layers, last: Layers | None) -> None:
        self.first, self.last = first, last
        self.derivative = first.derivative(last) if first.fusion.activation else None
        # `Function.apply` less its Python, which only serves the transforms under which no layer comes here.
        base: Any = super(torch.autograd.Function, _Activated if self.derivative else _Plain)
        self._apply = base.apply
        self._prepared: set[int] = set()  # the devices that have the backward pass's kernels

    def __call__(self, x: Tensor, *parameters: Tensor) -> Sequence[Tensor]:
        if x.dtype is not self.first.dtype:
            x = x.to(self.first.dtype)
        return (self._apply(self, x if x.is_contiguous() else x.contiguous(), *parameters),)

    def is_direct(self, upstream: Tensor) -> bool:
        """Whether the steps can give this backward pass. If so, their kernels are there."""
        if is_grad_enabled() or not is_ordinary(upstream):
            return False
        if upstream.get_device() not in self._prepared:
            if preparer := self.first.fusion.preparer:
                preparer.prepare(upstream.device, self.first.dtype, "backward")
            self._prepared.add(upstream.get_device())
        return True

    def failure(self, error: GemmeryError) -> GemmeryError:
        return in_the_backward_pass(self.first._epilogue, self.first.fusion.catalog, error)

    def differentiable(self, x: Tensor, *parameters: Tensor) -> Tensor:
        """The same result, from operators whose gradients have gradients."""
        first, converted = self.first, [each.to(x.dtype) for each in parameters]
        (result,) = project([x, *converted[: first.size]], first.count, first.fusion)
        return project([result, *converted[first.size :]], 1, self.last.fusion)[0] if self.last else result


@functools.lru_cache(maxsize=256)
def node_for(first: tuple[Any, ...], last: tuple[Any, ...] | None) -> Node:
    """Each is the arguments of `Layers`."""
    return Node(Layers(*first), Layers(*last) if last else None)


class _Plain(torch.autograd.Function):  # type: ignore[misc]
    """One layer with no activation. A model has hundreds, and a small one's step waits for this Python."""

    @staticmethod
    def forward(ctx: Any, node: Node, x: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
        layers, wanted = node.first, ctx.needs_input_grad
        used = weight if weight.dtype is layers.dtype else weight.to(layers.dtype)
        if bias and bias[0].dtype is not layers.dtype:
            bias = (bias[0].to(layers.dtype),)
        ctx.node, ctx.weight_shape = node, weight.shape
        # Only what the backward pass reads is saved, so the rest may be freed, or changed in place.
        if not wanted[1]:
            ctx.save_for_backward(x if wanted[2] else None, None)
        elif used is weight:
            ctx.save_for_backward(x if wanted[2] else None, weight)
        else:
            ctx.save_for_backward(x if wanted[2] else None, weight, used)
        return layers.forward(x, used, *bias)[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        node, wanted, saved = ctx.node, ctx.needs_input_grad, ctx.saved_tensors
        if not node.is_direct(upstream):
            return None, *by_running_again(node, _plain_inputs(ctx, saved, upstream), upstream, wanted[1:])
        if not upstream.is_contiguous():  # a sum's has strides of 0, which would make each GEMM another, slow operation
            upstream = upstream.contiguous()
        layers = node.first
        try:
            of_x = layers.of_one_input(upstream, saved[-1])[0] if wanted[1] else None
            of_weight = layers.of_weight(upstream, saved[0]) if wanted[2] else None
        except GemmeryError as error:
            raise node.failure(error) from None
        if len(wanted) == 3:
            return None, of_x, of_weight
        return None, of_x, of_weight, of_bias(upstream) if wanted[3] else None


def _plain_inputs(ctx: Any, saved: Sequence[Any], upstream: Tensor) -> list[Tensor]:
    """Zeros stand for those that were not saved, since no gradient depends on them."""
    depth = ctx.weight_shape[not ctx.node.first.fusion.transposed]
    shapes = (*upstream.shape[:-1], depth), ctx.weight_shape, upstream.shape[-1:]
    return [
        torch.zeros(shape, dtype=upstream.dtype, device=upstream.device, requires_grad=needed) if each is None else each
        for each, shape, needed in zip([*saved[:2], None], shapes, ctx.needs_input_grad[1:], strict=False)
    ]


class _Activated(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, node: Node, x: Tensor, *parameters: Tensor) -> Tensor:
        first, last, dtype = node.first, node.last, node.first.dtype
        converted = [None if each.dtype is dtype else each.to(dtype) for each in parameters]
        used = [given if each is None else each for each, given in zip(converted, parameters, strict=True)]
        hidden, *products = first.forward(x, *used[: first.size])
        ctx.node = node
        read = not products or (last and ctx.needs_input_grad[2 + first.size])
        ctx.save_for_backward(x, *parameters, *converted, hidden if read else None, *products)
        return last.forward(hidden, *used[first.size :])[0] if last else hidden

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        node, wanted, saved = ctx.node, ctx.needs_input_grad[1:], ctx.saved_tensors
        if not node.is_direct(upstream):
            return None, *by_running_again(node, saved[: len(wanted)], upstream, wanted)
        try:
            return None, *_gradients(node, saved, upstream.contiguous(), wanted)
        except GemmeryError as error:
            raise node.failure(error) from None


def _gradients(node: Node, saved: Sequence[Any], upstream: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
    first, last, x = node.first, node.last, saved[0]
    assert node.derivative
    (step, operands, results), count = node.derivative, len(wanted) - 1
    used = [saved[1 + at] if saved[1 + count + at] is None else saved[1 + count + at] for at in range(count)]
    hidden, *products = saved[1 + 2 * count :]
    known = [hidden, *(products or [None] * first.count), *used[first.count : first.size]]
    factors = [used[first.size]] if last else zero_factors(upstream, first.fusion.catalog, first.fusion.device)
    outs = step(upstream, *factors, *[known[at] for at in operands])
    sums = [outs[at] for at in results]
    found = [first.of_input(sums, used) if wanted[0] else None]
    found += first.of_parameters(sums, x, wanted[1 : 1 + first.size])
    return found + (last.of_parameters([upstream], hidden, wanted[1 + first.size :]) if last else [])


def by_running_again(
    node: Node, inputs: Sequence[Tensor], upstream: Tensor, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """For gradients that will be differentiated, or that no kernel can read, such as a Jacobian's batched ones."""
    again = is_grad_enabled()
    with torch.enable_grad():
        inputs = [each.view_as(each) for each in inputs]  # or a weight that also made the input would count twice
        result = node.differentiable(*inputs)
    asked = [each for each, needed in zip(inputs, wanted, strict=True) if needed]
    found = iter(torch.autograd.grad(result, asked, upstream, create_graph=again))
    return [next(found) if needed else None for needed in wanted]
