"""The operator `torch.ops.gemmery.gemm`, and the way around it for calls that nothing is tracing.

PyTorch's dispatcher and its wrappers for Python operators take longer than a small GEMM does.
"""

import math
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.autograd import _profiler_enabled, forward_ad
from torch.utils.flop_counter import register_flop_formula

from gemmery._calls.autograd import refuse_tangents
from gemmery._calls.cache import remember, routes
from gemmery.torch import _backward as backward
from gemmery.torch._call import SCHEMA, Call, empty_results, first_call, launch, packed, unpacked, whole
from gemmery.torch._decision import PLAIN, is_ordinary
from gemmery.torch._watchers import observed


def run(tensors: Sequence[Tensor], numbers: Sequence[float], call: Call) -> Sequence[Tensor]:
    results: Sequence[Tensor]
    if torch.compiler.is_dynamo_compiling():
        _teach_inductor()
    if torch.compiler.is_compiling() or must_be_seen(tensors):
        results = OPERATOR(*packed(tensors, numbers, call))
    elif needs_gradient(tensors):
        results = Gemm.apply(numbers, call, *tensors)
    else:
        results = launch(tensors, numbers, call)
    return results


def _teach_inductor() -> bool:
    """Only now, since Inductor takes seconds to import."""
    return bool(import_module("gemmery.torch._lowering"))


_teach_inductor._dynamo_marked_constant = True  # type: ignore[attr-defined]  # so it is run, not traced


def needs_gradient(tensors: Sequence[Tensor]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:  # which takes half the time of `any`
            if tensor.requires_grad:
                return True
    return False


def must_be_seen(tensors: Sequence[Tensor]) -> bool:
    """Whether a mode, a tracer, a transform or a subclass has to see the call."""
    if forward_ad._current_level >= 0:
        refuse_tangents(torch, tensors)
    for tensor in tensors:
        if type(tensor) not in PLAIN:
            return True
    return tensors[0].is_meta or observed()


class Gemm(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, numbers: Sequence[float], call: Call, *tensors: Tensor) -> Sequence[Tensor]:
        results = launch(tensors, numbers, call)
        backward.save(ctx, tensors, numbers, call, results, keep=True)
        return results

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *backward.gradients(ctx.forward_call, backward.restored(ctx), upstream, run)


def _kernel(*arguments: Any) -> list[Tensor]:
    return list(launch(*unpacked(*arguments)))


def _fake(*arguments: Any) -> list[Tensor]:
    return empty_results(*unpacked(*arguments))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    backward.save(ctx, *unpacked(*inputs), output, keep=True)


def _backward(ctx: Any, upstream: list[Tensor | None]) -> tuple[object, ...]:
    # PyTorch takes any empty list for one of tensors, and wants an empty list back for it.
    others: list[object] = [[] if isinstance(each, list) else None for each in ctx.needs_input_grad[1:]]
    return backward.gradients(ctx.forward_call, backward.restored(ctx), upstream, run), *others


def flops(shapes: list[torch.Size], numbers: object, products: int, *options: Any, **results: Any) -> int:
    a, b = shapes[:2]
    batches = math.prod(torch.broadcast_shapes(a[:-2], b[:-2]))
    return 2 * products * batches * math.prod(a[-2:]) * (b[-1] if len(b) > 1 else 1)


def _called(*arguments: Any, **named: Any) -> Any:
    """What calling the operator does. Compiled code calls it for each GEMM, and has nothing to dispatch."""
    if not _is_plain(arguments, named) or observed() or forward_ad._current_level >= 0 or _profiler_enabled():
        return _dispatched(*arguments, **named)
    tensors = arguments[0]
    key = tensors[0].numel(), tensors[1].numel(), len(tensors), torch.is_grad_enabled(), arguments[1:]
    for route in routes.get(key, ()):
        if (results := route(*tensors)) is not None:
            return list(results)
    call = unpacked(*arguments)[2]
    if torch.compiler.is_compiling() or must_be_seen(tensors) or needs_gradient(tensors):
        return _dispatched(*arguments)
    if any(torch._is_functional_tensor(each) or not is_ordinary(each) for each in tensors):
        return _dispatched(*arguments)
    results, new = first_call(call, call, tensors, [(at, whole) for at in range(len(tensors))])
    remember(key, new)
    return list(results)


def _is_plain(arguments: Sequence[Any], named: dict[str, Any]) -> bool:
    """Whether they are all there, with no numbers or scales, so that all but the tensors can be hashed."""
    if len(arguments) < 15 or type(tensors := arguments[0]) is not list or len(tensors) < 2:
        return False
    if named and (len(named) > 1 or named.get("integers", True) is not None):  # Inductor's code names that one
        return False
    bare = arguments[1] is None and not arguments[3] and arguments[11] is None and arguments[15:] in ((), (None,))
    return bare and type(tensors[0]) in PLAIN and type(tensors[1]) in PLAIN


_library = torch.library.Library("gemmery", "DEF")
_library.define(SCHEMA, tags=(torch.Tag.pt2_compliant_tag,))
OPERATOR = torch.ops.gemmery.gemm.default
# An operator calls its `_op`, and is hashed by it. So that is replaced before any table of PyTorch's has the operator.
_dispatched, OPERATOR._op = OPERATOR._op, _called
_library.impl("gemm", _kernel, "CompositeExplicitAutograd")
torch.library.register_fake("gemmery::gemm", _fake, lib=_library)
torch.library.register_autograd("gemmery::gemm", _backward, setup_context=_setup_context, lib=_library)
register_flop_formula(torch.ops.gemmery.gemm)(flops)
