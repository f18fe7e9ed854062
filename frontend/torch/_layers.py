"""Running linear layers on gemmery: the decision about their tensors is made once, and kept as a route.

A route checks that its tensors are like those that it was made for, in all that the decision read of them.
torch.compile traces `attempt`, up to where it finds that it is being traced.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_torch_function_mode_enabled
from torch.compiler import is_dynamo_compiling

from gemmery._calls.arrays import kind_of
from gemmery._calls.cache import Route, kept, remember, routes
from gemmery.torch._call import Call, View, whole
from gemmery.torch._decision import PLAIN, admitted, allows_tf32, converted
from gemmery.torch._dispatch import needs_gradient
from gemmery.torch._fusion import Fusion, formula, halves, is_rows, project, saving_formula
from gemmery.torch._joining import Joined
from gemmery.torch._ranges import flushes
from gemmery.torch._steps import Step
from gemmery.torch._training import node_for

Action = Callable[..., Sequence[Tensor]]


def parameters_of(layer: Any) -> tuple[Any, ...]:
    """Its weight, and its bias if it has one. `Module.__getattr__` takes a microsecond to find each."""
    own = layer._parameters
    weight = own["weight"] if "weight" in own else layer.weight  # noqa: SIM401
    bias = own["bias"] if "bias" in own else layer.bias  # noqa: SIM401
    return (weight,) if bias is None else (weight, bias)


def attempt(tensors: Sequence[Any], count: int, fusion: Fusion) -> Sequence[Tensor] | None:
    """The results for an input, `count` weights and a bias for each or none. None if PyTorch has to do it."""
    if is_dynamo_compiling():
        dtype = admitted(tensors, count, fusion.transposed)
        return None if dtype is None else project([each.to(dtype) for each in tensors], count, fusion)
    if type(tensors[0]) not in PLAIN or type(tensors[1]) not in PLAIN:
        return None
    if _is_torch_function_mode_enabled():  # a default device, which would run Python for each use of a tensor
        with torch._C.DisableTorchFunction():
            return attempt(tensors, count, fusion)
    key = fusion, count, len(tensors), tensors[1].numel(), is_grad_enabled(), tensors[0].numel()
    for route in routes.get(key, ()):
        if (results := route(*tensors)) is not None:
            return results
    if (results := _at_a_new_length(key, tensors)) is not None:
        return results
    if (dtype := admitted(tensors, count, fusion.transposed)) is None:
        return None
    x, learns = tensors[0], needs_gradient(tensors)
    if fusion.preparer:
        fusion.preparer.prepare(x.device, dtype, "forward" if learns else "inference")
    action: Action
    if learns and (first := trained(tensors, count, fusion, dtype)):
        action = node_of(first, None)
    elif learns or not _is_one_step(tensors, count, fusion, dtype):
        action = functools.partial(_in_general, count, fusion, dtype)
    elif not is_rows(x) or any(each.dtype is not dtype for each in tensors):
        action = functools.partial(_converting, _step(fusion, count, len(tensors)), dtype)
    else:
        results, direct = _step(fusion, count, len(tensors)).first(tensors)
        plain = dtype is not torch.float32 and not torch.is_autocast_enabled(x.device.type)
        _keep(key, x, direct if plain or not direct else guarded(direct, tensors, dtype))
        return results
    _keep(key, x, guarded(action, tensors, dtype))
    return action(*tensors)


def attempt_with_next(
    tensors: Sequence[Any], count: int, fusion: Fusion, following: Sequence[Any], its_fusion: Fusion
) -> Sequence[Tensor] | None:
    """In training, the result of the layer that comes next too, whose parameters are `following`. Else None."""
    x, weight = tensors[:2]
    if type(x) not in PLAIN or type(weight) not in PLAIN or not (x.requires_grad or weight.requires_grad):
        return None
    if not x.dim() or x.is_nested or not fusion.saves(x.shape[-1]):
        return None
    key = its_fusion, fusion, len(tensors) + len(following), weight.numel(), x.numel()
    for route in routes.get(key, ()):
        if (results := route(*tensors, *following)) is not None:
            return results
    if (results := _at_a_new_length(key, (*tensors, *following))) is not None:
        return results
    if (dtype := admitted(tensors, count, fusion.transposed)) is None:
        return None
    width = weight.shape[fusion.transposed] // (1 if fusion.gate_half is None else 2)
    after = [x.new_empty((1, width), dtype=dtype), *following]
    if admitted(after, 1, its_fusion.transposed) is None:
        return None
    first, last = trained(tensors, count, fusion, dtype), trained(after, 1, its_fusion, dtype)
    if not first or not last:
        return None
    if fusion.preparer:
        fusion.preparer.prepare(x.device, dtype, "forward")
    _keep(key, x, guarded(action := node_of(first, last), [*tensors, *following], dtype))
    return action(*tensors, *following)


def attempt_joined(tensors: Sequence[Any], ahead: Sequence[Any], fusion: Fusion) -> Sequence[Tensor] | None:
    """In training, the results of a pair of layers, after that of the layer whose parameters are `ahead`, if any."""
    x, weight = tensors[:2]
    # A catalog need not have the GEMMs that this takes.
    if type(x) not in PLAIN or type(weight) not in PLAIN or not x.requires_grad or fusion.extras is not None:
        return None
    key = Joined, fusion, len(tensors) + len(ahead), weight.numel(), x.numel()
    for route in routes.get(key, ()):
        if (results := route(*tensors, *ahead)) is not None:
            return results
    if (results := _at_a_new_length(key, (*tensors, *ahead))) is not None:
        return results
    if (dtype := admitted(tensors, 2, fusion.transposed)) is None or weight.dtype is not tensors[2].dtype:
        return None
    if ahead and admitted((x, *ahead), 1, fusion.transposed) is None:
        return None
    pair, first = (
        trained((x, *tensors[1::2]), 1, fusion, dtype),
        trained((x, *ahead), 1, fusion, dtype) if ahead else None,
    )
    if not pair or (ahead and not first):
        return None
    if fusion.preparer:
        fusion.preparer.prepare(x.device, dtype, "forward")
    _keep(key, x, guarded(action := kept(Joined, pair, first), [*tensors, *ahead], dtype))
    return action(*tensors, *ahead)


def _keep(key: tuple[Any, ...], x: Tensor, route: Route | None) -> None:
    """A key ends with the size of the input. Without that, it has the routes that may serve other lengths."""
    remember(key, route)
    if _has_rows(x):
        remember(key[:-1], route)


def _has_rows(x: Tensor) -> bool:
    return bool(x.dim() > 1 and x.is_contiguous() and x.numel() > x.shape[-1])


def _at_a_new_length(key: tuple[Any, ...], tensors: Sequence[Tensor]) -> Sequence[Tensor] | None:
    for route in routes.get(key[:-1], ()) if key[-1] else ():
        if (results := route(*tensors)) is not None:
            remember(key, route)
            return results
    return None


def guarded(action: Callable[..., Any], tensors: Sequence[Tensor], dtype: torch.dtype) -> Route | None:
    """A test of forms sees whether autocast is on, but neither its type nor whether TF32 is allowed."""
    if len(set(map(id, tensors))) < len(tensors) or not (alike := kind_of(tensors[0]).form_test(tensors)):
        return None
    if _has_rows(tensors[0]):  # the decision did not depend on their number
        alike = kind_of(tensors[0]).rows_test(tensors, [0])
    kind, exact = tensors[0].device.type, dtype is torch.float32
    autocasting = torch.is_autocast_enabled(kind)

    def route(*given: Tensor) -> Any:
        if not alike(*given) or (autocasting and torch.get_autocast_dtype(kind) is not dtype):
            return None
        return None if exact and allows_tf32() else action(*given)

    return route


def _formula(fusion: Fusion, count: int, tensors: int) -> tuple[str | None, int, bool]:
    return fusion.activation, count if fusion.gate_half is None else 2, tensors > 1 + count


def _is_one_step(tensors: Sequence[Tensor], count: int, fusion: Fusion, dtype: torch.dtype) -> bool:
    x, (epilogue, _) = tensors[0], formula(*_formula(fusion, count, len(tensors)))
    filled = all(each.numel() for each in tensors)
    return filled and x.dim() > 1 and (dtype, epilogue) not in fusion.lacking


@functools.lru_cache(maxsize=256)
def _step(fusion: Fusion, count: int, tensors: int) -> Step:
    as_b = whole if fusion.transposed else Tensor.t
    views: list[View] = [(at, as_b if at <= count else whole) for at in range(1, tensors)]
    if fusion.gate_half is not None:
        order = fusion.gate_half, 1 - fusion.gate_half
        views = [(at, functools.partial(_half, view, half)) for at, view in views for half in order]
    form = _formula(fusion, count, tensors)
    epilogue, names = formula(*form)
    return Step(Call(form[1], False, names, epilogue, None, fusion.catalog, fusion.device), [(0, whole), *views])


def _half(view: Callable[[Tensor], Tensor], half: int, tensor: Tensor) -> Tensor:
    return view(tensor).chunk(2, -1)[half]


def _converting(step: Step, dtype: torch.dtype, x: Tensor, *parameters: Tensor) -> Sequence[Tensor]:
    parameters = tuple(each if each.dtype is dtype else converted(each, dtype) for each in parameters)
    return step(x.to(dtype).contiguous(), *parameters)


def _in_general(count: int, fusion: Fusion, dtype: torch.dtype, *tensors: Tensor) -> Sequence[Tensor]:
    return project([each.to(dtype) for each in tensors], count, fusion)


def trained(tensors: Sequence[Tensor], count: int, fusion: Fusion, dtype: torch.dtype) -> tuple[Any, ...] | None:
    """The arguments of `Layers`, unless the general backward pass is needed."""
    activation, products, biased = form = _formula(fusion, count, len(tensors))
    x, stored = tensors[0], tensors[1].dtype
    if not _is_one_step(tensors, count, fusion, dtype) or flushes(dtype, x.device, fusion.catalog, fusion.device):
        return None
    if activation and not (fusion.saves(x.shape[-1]) and fusion.offers(dtype, saving_formula(*form))):
        return None
    # A catalog has no GEMM that gives f32, so autograd converts the gradient.
    wide = stored is torch.float32 and fusion.extras is None
    found = fusion, products, biased, dtype, stored if wide else dtype, tensors[1].shape
    return found if activation or products == 1 else None


def node_of(first: tuple[Any, ...], last: tuple[Any, ...] | None) -> Action:
    node, fusion = node_for(first, last), first[0]
    if fusion.gate_half is None:
        return node
    end = 1 + node.first.size // 2
    return lambda *tensors: node(*halves(tensors[:end], fusion), *tensors[end:])
