"""The backward pass: one GEMM whose epilogue is the forward one's derivative, then those for A and for each B."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmery.codegen.formula.gradient import Gradient, derive
from gemmery.codegen.spec.definition import formula_text
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.operation import product_names
from gemmery.torch._call import FLOATS, Call, dtypes_text, operands_of

Run = Callable[[Sequence[Tensor], Sequence[float], Call], Sequence[Tensor]]


class _Input(NamedTuple):
    """What is known of a tensor even if it is not saved."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    column_major: bool
    wanted: bool


def save(ctx: Any, tensors: Sequence[Tensor], numbers: Sequence[float], call: Call, results: Sequence[Tensor]) -> None:
    """Only what the backward pass reads is saved, so the rest may be freed, or changed in place."""
    if not any(result.is_floating_point() for result in results):  # autograd would cut the graph without a word
        raise _no_gradient(call, "its result is an integer")
    ctx.set_materialize_grads(False)
    ctx.call, ctx.numbers = call, numbers
    ctx.inputs = inputs = [
        _Input(each.shape, each.dtype, each.device, each.dim() > 1 and each.stride(-2) == 1, each.requires_grad)
        for each in tensors
    ]
    ctx.single = len(results) == 1
    if not ctx.single:  # it is not yet known which of them will get a gradient
        ctx.save_for_backward(*tensors)
        return
    hashable = call._replace(scale_block=None) if call.scale_block else call
    read, reads_result = _read(hashable, tuple([each.wanted for each in inputs]))
    kept = [tensor if needed else None for tensor, needed in zip(tensors, read, strict=True)]
    ctx.save_for_backward(*kept, *(results if reads_result else ()))


@functools.lru_cache(maxsize=1024)
def _read(call: Call, wanted: tuple[bool, ...]) -> tuple[tuple[bool, ...], bool]:
    """Whether the backward pass of a call with one result reads each of its tensors, and that result."""
    try:
        gradient = _gradient(call, wanted, (0,), True)
    except GemmeryError:  # it is an error only if the gradient is asked for
        return (False,) * len(wanted), False
    again, operands = bool(gradient.products), call.names.split()[: len(wanted) - 1 - call.products]
    matrices = again or any(wanted[1 : 1 + call.products]), *(again or wanted[0],) * call.products
    return (*matrices, *(name in gradient.operands.values() for name in operands)), bool(gradient.results)


def gradients(ctx: Any, upstream: Sequence[Tensor | None], run: Run) -> list[Tensor | None]:
    """One for each of the call's tensors. They are differentiable in turn, since `run` is."""
    call, inputs, saved = ctx.call, ctx.inputs, ctx.saved_tensors
    if all(each is None for each in upstream):
        return [None] * len(inputs)
    # A sum's gradient has strides of 0, which would make each of the GEMMs another operation, and a slow one.
    flowing = {position: each.contiguous() for position, each in enumerate(upstream) if each is not None}
    if any(each.dtype not in FLOATS for each in flowing.values()):
        raise _no_gradient(call, "its result has 8 bits")
    gradient = _gradient(call, [each.wanted for each in inputs], tuple(flowing), ctx.single)
    if any(each.wanted and each.dtype not in FLOATS for each in inputs):
        raise _no_gradient(call, "an 8-bit tensor requires one")
    base, run = Call(catalog=call.catalog, device=call.device), functools.partial(_run_backward, run, call)
    products, (a, *bs) = product_names(call.products), inputs[: 1 + call.products]
    operands = {name: each for name, each in operands_of(inputs, ctx.numbers, call).items() if type(each) is _Input}
    factors = [each.dtype for each in (a, *bs) if each.dtype in FLOATS] or [torch.float32]
    dtypes = dict.fromkeys(products, _widest(factors)) | {name: each.dtype for name, each in operands.items()}

    full = {name: flowing[position] for name, position in gradient.passed.items()}
    if gradient.formula:
        values = operands_of(saved[: len(inputs)], ctx.numbers, call)
        given = {name: values[forward] for name, forward in gradient.operands.items()}
        given |= {name: flowing[position] for name, position in gradient.upstream.items()}
        given |= dict.fromkeys(gradient.results, saved[-1])
        if gradient.products:
            matrices = [saved[0], *(saved[1 + products.index(name)] for name in gradient.products)]
        else:  # with K = 0, the kernel is just its epilogue
            like = given[next(iter(gradient.upstream))].detach()
            matrices = [like[..., :0], like.flatten(0, -2)[:0]]
        full |= _evaluate(gradient, matrices, given, dtypes, base, run)
    sums = [full[name].to(dtypes[name]) if name in full else None for name in products]

    found: list[Tensor | None] = [_of_a(a, sums, saved[1:], base, run) if a.wanted else None]
    found += [_of_b(b, each, saved[0], base, run) if b.wanted else None for b, each in zip(bs, sums, strict=True)]
    found += [_summed(full.get(name), each) if each.wanted else None for name, each in operands.items()]
    return found


def _run_backward(run: Run, forward: Call, *arguments: Any) -> Sequence[Tensor]:
    """Its GEMMs are none that the caller wrote, so an error says where they come from."""
    try:
        return run(*arguments)
    except GemmeryError as error:
        remedy = "\nTrain without the catalog, or build it from gemmery.torch.problems(model, training=True)."
        raise GemmeryError(
            f"in the backward pass of {forward.epilogue or 'acc'!r}: {error}{remedy if forward.catalog else ''}"
        ) from None


def _gradient(call: Call, wanted: Sequence[bool], flowing: tuple[int, ...], keep: bool) -> Gradient:
    """`wanted` says of each tensor whether it requires a gradient."""
    if call.a_op or call.b_op or call.scaled:
        raise _no_gradient(call, f"it has {'an a_op' if call.a_op else 'a b_op' if call.b_op else 'block scales'}")
    products = product_names(call.products)
    names = [name for name, own in zip(products, wanted[1:], strict=False) if own or wanted[0]]
    names += [name for name, own in zip(call.names.split(), wanted[1 + call.products :], strict=False) if own]
    try:
        return derive(formula_text(call.epilogue), tuple(names), flowing, keep)
    except GemmeryError as error:
        raise _no_gradient(call, str(error)) from None


def _no_gradient(call: Call, reason: str) -> GemmeryError:
    return GemmeryError(
        f"the GEMM with the epilogue {call.epilogue or 'acc'!r} has no gradient, since {reason}; "
        "do that part in PyTorch, or detach the inputs, or call it under torch.no_grad()"
    )


def _widest(dtypes: Sequence[torch.dtype]) -> torch.dtype:
    return functools.reduce(torch.promote_types, dtypes)


def _evaluate(
    gradient: Gradient,
    matrices: Sequence[Tensor],
    given: Mapping[str, Any],
    dtypes: Mapping[str, torch.dtype],
    base: Call,
    run: Run,
) -> dict[str, Tensor]:
    """Names that share a result get it in the widest of their types."""
    outs = [
        _widest([dtypes[name] for name, own in gradient.computed.items() if own == position])
        for position in sorted(set(gradient.computed.values()))
    ]
    tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
    numbers = {name: value for name, value in given.items() if name not in tensors}
    call = base._replace(
        products=len(matrices) - 1,
        names=" ".join([*tensors, *numbers]),
        epilogue=gradient.formula,
        out_dtype=dtypes_text(outs),
    )
    results = run([*matrices, *tensors.values()], list(numbers.values()), call)
    return {name: results[position] for name, position in gradient.computed.items()}


def _of_a(a: _Input, sums: Sequence[Tensor | None], bs: Sequence[Tensor], base: Call, run: Run) -> Tensor:
    call, total = base._replace(out_dtype=dtypes_text(a.dtype)), None
    for each, b in zip(sums, bs, strict=False):
        if each is not None and total is None:
            (total,) = run([each, b.mT], [], call)
        elif each is not None:
            (total,) = run([each, b.mT, total], [], call._replace(names="d", epilogue="acc + d"))
    return _summed(total, a)


def _of_b(b: _Input, each: Tensor | None, a: Tensor, base: Call, run: Run) -> Tensor:
    if each is None:
        return _summed(None, b)
    if len(b.shape) == 2:  # the sum over the batch is then part of the GEMM's own
        a, each = a.flatten(0, -2), each.flatten(0, -2)
    call = base._replace(out_dtype=dtypes_text(b.dtype))
    # In B's own layout, so that a weight's gradient is stored as it comes, and not copied.
    return _summed(run([each.mT, a], [], call)[0].mT if b.column_major else run([a.mT, each], [], call)[0], b)


def _summed(full: Tensor | None, like: _Input) -> Tensor:
    """Over the axes along which the tensor was broadcast."""
    if full is None:
        return torch.zeros(like.shape, dtype=like.dtype, device=like.device)
    return full.to(torch.promote_types(full.dtype, like.dtype)).sum_to_size(like.shape).to(like.device, like.dtype)
