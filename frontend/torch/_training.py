"""Layers as one node of autograd's graph, whose GEMMs are worked out once and then take quick routes.

With the layer that follows an activation in the same node, the activation's derivative is the epilogue of the GEMM
that gives that layer's input gradient, so that gradient is never stored.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad

from gemmery._calls.arrays import kind_of
from gemmery._calls.cache import kept
from gemmery.codegen.formula.gradient import derive_from_saved
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.operation import product_names
from gemmery.torch._backward import in_the_backward_pass
from gemmery.torch._call import Call, View, dtypes_text, whole
from gemmery.torch._decision import is_ordinary
from gemmery.torch._fusion import Fusion, formula, project, saving_formula
from gemmery.torch._ranges import zero_factors
from gemmery.torch._steps import Step


def as_rows(tensor: Tensor) -> Tensor:
    return tensor.view(-1, tensor.shape[-1])


def as_columns(tensor: Tensor) -> Tensor:
    return as_rows(tensor).t()


def of_bias(own: Tensor) -> Tensor:
    return as_rows(own).sum(0)


class Layers:
    """The steps for `count` layers that read one input. Their tensors are that input, the weights, then the biases."""

    def __init__(
        self, fusion: Fusion, count: int, biased: bool, dtype: torch.dtype, stored: torch.dtype, shape: torch.Size
    ) -> None:
        """The weights, of this `shape`, are multiplied in `dtype`. Their gradients are made in `stored`."""
        self.shape = shape
        self.fusion, self.count, self.size, self.dtype = fusion, count, count * (1 + biased), dtype
        self._epilogue, self._biases = formula(fusion.activation, count, biased)
        as_b = whole if fusion.transposed else Tensor.t
        self._as_b_backward: Callable[[Tensor], Tensor] = Tensor.t if fusion.transposed else whole
        views: list[View] = [(at, as_b if 1 <= at <= count else whole) for at in range(1 + self.size)]
        saving = saving_formula(fusion.activation, count, biased)
        self.products = 0 if saving == self._epilogue else count  # that the forward kernel stores
        self.forward = self._step(saving, self._biases, views, count)
        backward: list[View] = [(0, whole), (1, self._as_b_backward)]
        self._of_input = self._step("acc", "", backward)
        self._added_to_it = self._step("acc + d", "d", [*backward, (2, whole)])
        plain = Call(
            1, False, "", "acc", None if stored is dtype else dtypes_text(stored), fusion.catalog, fusion.device
        )
        self._of_weight = Step(plain, [(0, as_columns), (1, as_rows)], "k")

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

    def of_input(self, own: Tensor, weight: Tensor, others: Tensor | None = None) -> Tensor:
        """One layer's share of the input's gradient, added to the `others`'."""
        if others is None:
            return (self._of_input.last(own, weight) or self._of_input(own, weight))[0]
        return (self._added_to_it.last(own, weight, others) or self._added_to_it(own, weight, others))[0]

    def of_weight(self, own: Tensor, x: Tensor) -> Tensor:
        if self.fusion.transposed:
            own, x = x, own
        return (self._of_weight.last(own, x) or self._of_weight(own, x))[0]


class Differentiated(ABC):
    """What the backward pass of a node of autograd's graph needs to know, whose GEMMs multiply in `dtype`."""

    def __init__(self, fusion: Fusion, dtype: torch.dtype, formula: str) -> None:
        self.fusion, self.dtype, self._formula = fusion, dtype, formula
        self._is_usual: Callable[[Tensor], bool] | None = None  # whether a gradient is like the last that was direct

    def is_direct(self, upstream: Tensor) -> bool:
        """Whether the steps can give this backward pass. If so, their kernels are there."""
        if is_grad_enabled():
            return False
        if self._is_usual and self._is_usual(upstream) and forward_ad._current_level < 0:
            return True
        if not is_ordinary(upstream):
            return False
        if preparer := self.fusion.preparer:
            preparer.prepare(upstream.device, self.dtype, "backward")
        if type(upstream) is Tensor:
            self._is_usual = kind_of(upstream).rows_test([upstream], [0])
        return True

    def failure(self, error: GemmeryError) -> GemmeryError:
        return in_the_backward_pass(self._formula, self.fusion.catalog, error)

    @abstractmethod
    def differentiable(self, x: Tensor, *parameters: Tensor) -> Tensor:
        """Its result, from operators whose gradients have gradients."""


class Node(Differentiated):
    """Some layers, and perhaps the one that follows them. Called with the input and all their parameters."""

    def __init__(self, first: Layers, last: Layers | None) -> None:
        super().__init__(first.fusion, first.dtype, first._epilogue)
        self.first, self.last = first, last
        self.derivative = first.derivative(last) if first.fusion.activation else None
        # `Function.apply` less its Python, which only serves the transforms under which no layer comes here.
        base: Any = super(torch.autograd.Function, _Activated if self.derivative else _Plain)
        self._apply = base.apply

    def __call__(self, x: Tensor, *parameters: Tensor) -> Sequence[Tensor]:
        if x.dtype is not self.dtype:
            x = x.to(self.dtype)
        return (self._apply(self, x if x.is_contiguous() else x.contiguous(), *parameters),)

    def differentiable(self, x: Tensor, *parameters: Tensor) -> Tensor:
        first, converted = self.first, [each.to(x.dtype) for each in parameters]
        (result,) = project([x, *converted[: first.size]], first.count, first.fusion)
        return project([result, *converted[first.size :]], 1, self.last.fusion)[0] if self.last else result


def node_for(first: tuple[Any, ...], last: tuple[Any, ...] | None) -> Node:
    """Each is the arguments of `Layers`."""
    return kept(_node, first, last)


def _node(first: tuple[Any, ...], last: tuple[Any, ...] | None) -> Node:
    return Node(Layers(*first), Layers(*last) if last else None)


class _Plain(torch.autograd.Function):  # type: ignore[misc]
    """One layer with no activation. A model has hundreds, and a small one's step waits for this Python."""

    @staticmethod
    def forward(ctx: Any, node: Node, x: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
        ctx.node, layers, wanted = node, node.first, ctx.needs_input_grad
        used = weight if weight.dtype is layers.dtype else weight.to(layers.dtype)
        # Only what the backward pass reads is saved, so the rest may be freed, or changed in place.
        if not wanted[1]:
            ctx.save_for_backward(x if wanted[2] else None, None)
        elif used is weight:
            ctx.save_for_backward(x if wanted[2] else None, weight)
        else:
            ctx.save_for_backward(x if wanted[2] else None, weight, used)
        if not bias:
            return (layers.forward.last(x, used) or layers.forward(x, used))[0]
        added = bias[0] if bias[0].dtype is layers.dtype else bias[0].to(layers.dtype)
        return (layers.forward.last(x, used, added) or layers.forward(x, used, added))[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        node, wanted, saved = ctx.node, ctx.needs_input_grad, ctx.saved_tensors
        if not node.is_direct(upstream):
            return None, *by_running_again(node, _plain_inputs(ctx, saved, upstream), upstream, wanted[1:])
        if not upstream.is_contiguous():  # a sum's has strides of 0, which would make each GEMM another, slow operation
            upstream = upstream.contiguous()
        try:
            of_x = node.first.of_input(upstream, saved[-1]) if wanted[1] else None
            of_weight = node.first.of_weight(upstream, saved[0]) if wanted[2] else None
        except GemmeryError as error:
            raise node.failure(error) from None
        if len(wanted) == 3:
            return None, of_x, of_weight
        return None, of_x, of_weight, of_bias(upstream) if wanted[3] else None


def _plain_inputs(ctx: Any, saved: Sequence[Any], upstream: Tensor) -> list[Tensor]:
    """Zeros stand for those that were not saved, since no gradient depends on them."""
    layers = ctx.node.first
    shapes = (*upstream.shape[:-1], layers.shape[not layers.fusion.transposed]), layers.shape, upstream.shape[-1:]
    return [
        torch.zeros(shape, dtype=upstream.dtype, device=upstream.device, requires_grad=needed) if each is None else each
        for each, shape, needed in zip([*saved[:2], None], shapes, ctx.needs_input_grad[1:], strict=False)
    ]


class _Activated(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, node: Node, x: Tensor, *parameters: Tensor) -> Tensor:
        first, last = node.first, node.last
        used = in_type(parameters, first.dtype)
        own, following = used[: first.size], used[first.size :]
        hidden, *products = first.forward.last(x, *own) or first.forward(x, *own)
        ctx.node, read = node, not products or (last and ctx.needs_input_grad[2 + first.size])
        ctx.save_for_backward(
            x, *parameters, hidden if read else None, *products, *(() if used is parameters else used)
        )
        return (last.forward.last(hidden, *following) or last.forward(hidden, *following))[0] if last else hidden

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        node, wanted, saved = ctx.node, ctx.needs_input_grad[1:], ctx.saved_tensors
        if not node.is_direct(upstream):
            return None, *by_running_again(node, saved[: len(wanted)], upstream, wanted)
        try:
            return None, *_gradients(node, saved, upstream.contiguous(), wanted)
        except GemmeryError as error:
            raise node.failure(error) from None


def in_type(parameters: tuple[Tensor, ...], dtype: torch.dtype) -> tuple[Tensor, ...]:
    """The very tuple, if none has to be converted."""
    for each in parameters:
        if each.dtype is not dtype:
            return tuple([one if one.dtype is dtype else one.to(dtype) for one in parameters])
    return parameters


def _gradients(node: Node, saved: Sequence[Any], upstream: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
    first, last, count, size = node.first, node.last, len(wanted), node.first.size
    assert node.derivative
    step, operands, results = node.derivative
    # The input, the parameters, the result, the products if any, and the parameters as converted if they were.
    end = count + 1 + first.products
    x, hidden, used = saved[0], saved[count], saved[end:] or saved[1:count]
    known = hidden, *(saved[count + 1 : end] or [None] * first.count), *used[first.count : size]
    factors = (used[size],) if last else zero_factors(upstream, first.fusion.catalog, first.fusion.device)
    given = upstream, *factors, *map(known.__getitem__, operands)
    outs = step.last(*given) or step(*given)
    found: list[Any] = [None] * count
    for at, result in enumerate(results):
        own = outs[result]
        if wanted[0]:
            found[0] = first.of_input(own, used[at], found[0])
        if wanted[1 + at]:
            found[1 + at] = first.of_weight(own, x)
        if first.count < size and wanted[1 + first.count + at]:
            found[1 + first.count + at] = of_bias(own)
    if last and wanted[1 + size]:
        found[1 + size] = last.of_weight(upstream, hidden)
    if last and last.size > 1 and wanted[-1]:
        found[-1] = of_bias(upstream)
    return found


def by_running_again(
    node: Differentiated, inputs: Sequence[Tensor], upstream: Tensor, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """For gradients that will be differentiated, or that no kernel can read, such as a Jacobian's batched ones."""
    again = is_grad_enabled()
    with torch.enable_grad():
        inputs = [each.view_as(each) for each in inputs]  # or a weight that also made the input would count twice
        result = node.differentiable(*inputs)
    asked = [each for each, needed in zip(inputs, wanted, strict=True) if needed]
    found = iter(torch.autograd.grad(result, asked, upstream, create_graph=again))
    return [next(found) if needed else None for needed in wanted]
