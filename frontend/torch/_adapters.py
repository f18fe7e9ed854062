"""peft's LoRA layers: `base(x) + scaling * B(A(dropout(x)))`, with all that follows `base` as two kernels and one node.

peft's own code takes six, four of which only convert, scale or add. The base layer is called as it is, so it may be
of any kind.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling

from gemmery._calls.cache import kept, remember, routes
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.torch._call import Call, View, dtypes_text, whole
from gemmery.torch._classes import original_of
from gemmery.torch._decision import PLAIN, _is_dense, admitted, undisturbed, unhooked
from gemmery.torch._fusion import Fusion, project
from gemmery.torch._layers import guarded
from gemmery.torch._modules import SwappedLinear
from gemmery.torch._ranges import flushes
from gemmery.torch._steps import Step
from gemmery.torch._training import Differentiated, as_columns, as_rows, by_running_again, in_type
from gemmery.torch._watchers import unpatched

FORMULA = "base + scaling * acc"
# All that the `forward` which this file follows reads. One that reads more has an option that is not known here.
_READ = frozenset((
    "_check_forward_args", "pop", "VARIANT_KWARG_KEYS", "disable_adapters", "merged", "unmerge", "base_layer", "dtype",
    "_mixed_batch_forward", "lora_A", "keys", "active_adapters", "lora_B", "lora_dropout", "scaling", "weight", "to",
    "_cast_input_dtype", "lora_variant", "forward",
))  # fmt: skip


def is_lora(module: nn.Module) -> bool:
    kind = original_of(type(module))
    if (kind.__module__, kind.__name__) != ("peft.tuners.lora.layer", "Linear") or not unpatched(kind):
        return False
    return "forward" not in vars(module) and {"lora_variant"} <= {*kind.forward.__code__.co_names} <= _READ


def adapter_members(original: Any, details: None) -> dict[str, Any]:
    """For `stand_in`."""
    own, compiling, adapted = original.forward, is_dynamo_compiling, _adapted

    def forward(self: Any, *given: Any, **named: Any) -> Any:
        usual = not compiling() and not named and len(given) == 1 and original.forward is own
        if usual and (result := adapted(self, given[0])) is not None:
            return result
        return original.forward(self, *given, **named)

    return {"forward": forward}


def _adapted(module: Any, x: Any) -> Tensor | None:
    """If one plain adapter is active, whose layers may be skipped."""
    fusion, children, active = module._fusion, module._modules, module.active_adapters
    if fusion is None or len(active) != 1 or module.disable_adapters or module.merged or type(x) not in PLAIN:
        return None
    (name,) = active
    down, up = children["lora_A"]._modules.get(name), children["lora_B"]._modules.get(name)
    if (a := _weight_of(down)) is None or (b := _weight_of(up)) is None or name in module.lora_variant:
        return None
    dropout, scaling = children["lora_dropout"]._modules[name], module.scaling[name]
    if type(scaling) not in (float, int) or not undisturbed(skipped=True):
        return None
    base = children["base_layer"](x)
    idle = type(dropout) is nn.Identity or (type(dropout) is nn.Dropout and not (dropout.training and dropout.p))
    widens = a.dtype is torch.float32 and module.__dict__.get("cast_input_dtype_enabled", True)  # as a kernel does
    if not (idle and widens and unhooked(dropout)):
        x = dropout(module._cast_input_dtype(x, a.dtype))
    elif (results := _attempt(fusion, scaling, True, x, base, a, b)) is not None:
        return results[0]
    else:
        x = module._cast_input_dtype(x, a.dtype)
    results = _attempt(fusion, scaling, False, x, base, a, b)
    return (base + up(down(x)) * scaling).to(base.dtype) if results is None else results[0]


def _weight_of(layer: Any) -> Tensor | None:
    """That of a swapped layer which has nothing else."""
    if type(layer) is not SwappedLinear or layer._modules or not unhooked(layer):
        return None
    own = layer._parameters
    return own["weight"] if own.get("bias", own) is None and type(own.get("weight")) in PLAIN else None


def _attempt(fusion: Fusion, scaling: float, widens: bool, *tensors: Any) -> Sequence[Tensor] | None:
    """For the adapter's input, the base layer's result, A and B. If it `widens`, the input may be narrower than A."""
    x, base, a, b = tensors
    if type(x) not in PLAIN:
        return None
    key = Adapter, fusion, scaling, widens, a.numel(), b.numel(), is_grad_enabled(), x.numel()
    for route in routes.get(key, ()):
        if (results := route(*tensors)) is not None:
            return results
    if not _is_dense(x) or not _is_dense(base) or x.dim() < 2 or not x.numel() or base.device != x.device:
        return None
    like = x.new_empty((1, x.shape[-1]), dtype=a.dtype if widens else x.dtype)
    if (dtype := admitted((like, a), 1, False)) is None or a.dtype is not b.dtype or not a.numel() * b.numel():
        return None
    if admitted((a.new_empty((1, len(a)), dtype=dtype), b), 1, False) is None or base.shape != (*x.shape[:-1], len(b)):
        return None
    if flushes(dtype, x.device, None, fusion.device) or flushes(base.dtype, x.device, None, fusion.device):
        return None
    learns = is_grad_enabled() and any(each.requires_grad for each in tensors)
    if learns and x.is_inference():  # autograd cannot save it, but can the copy that peft converts
        return None
    if fusion.preparer:
        fusion.preparer.prepare(x.device, dtype, "forward" if learns else "inference")
    node = kept(Adapter, fusion, float(scaling), Adapter.types(x.dtype, base.dtype, a.dtype, dtype), a.shape, b.shape)
    remember(key, guarded(action := node if learns else node.unrecorded, tensors, dtype))
    return action(*tensors)


class Adapter(Differentiated):
    """Called with its input, the base layer's result, A and B. The scaling goes into their narrow product."""

    def __init__(self, fusion: Fusion, scaling: float, types: Sequence[torch.dtype], *shapes: torch.Size) -> None:
        """Each pair of `shapes` has an adapter of its own, so that its steps keep their routes."""
        self.given, base, stored, dtype = types
        super().__init__(fusion, dtype, FORMULA)
        self.scaling = scaling

        def step(epilogue: str, names: str, result: torch.dtype, views: list[View], axis: str = "m") -> Step:
            call = Call(1, False, names, epilogue, dtypes_text(result), None, fusion.device)
            return Step(call, views, axis, (scaling,) * (names == "scaling"))

        self.down = step("scaling * acc", "scaling", dtype, [(0, whole), (1, Tensor.t)])
        self.up = step("acc + d", "d", base, [(0, whole), (1, Tensor.t), (2, whole)])
        self.of_narrow = step("scaling * acc", "scaling", dtype, [(0, whole), (1, whole)])
        self.of_input = step("acc", "", self.given, [(0, whole), (1, whole)])
        self.of_a, self.of_b = (step("acc", "", stored, [(0, as_columns), (1, as_rows)], "k") for _ in "ab")
        self._apply = super(torch.autograd.Function, _Adapted).apply  # type: ignore[misc]  # as a `Node`'s is

    @staticmethod
    def types(x: torch.dtype, base: torch.dtype, weights: torch.dtype, dtype: torch.dtype) -> tuple[torch.dtype, ...]:
        """Those of the input as it is read, the result, the weights' gradients, and the weights as they are read."""
        return x if dtype is torch.float32 else dtype, base, weights if weights is torch.float32 else dtype, dtype

    def __call__(self, x: Tensor, base: Tensor, a: Tensor, b: Tensor) -> Sequence[Tensor]:
        return (self._apply(self, (x if x.dtype is self.given else x.to(self.given)).contiguous(), base, a, b),)

    def unrecorded(self, x: Tensor, base: Tensor, a: Tensor, b: Tensor) -> Sequence[Tensor]:
        return self.products(x.to(self.given).contiguous(), base, *in_type((a, b), self.dtype))[:1]

    def products(self, x: Tensor, base: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """The result, and the narrow product."""
        (narrow,) = self.down.last(x, a) or self.down(x, a)
        return (self.up.last(narrow, b, base) or self.up(narrow, b, base))[0], narrow

    def differentiable(self, x: Tensor, *parameters: Tensor) -> Tensor:
        """Less the base layer's result."""
        for each in parameters:
            (x,) = project([x.to(self.dtype), each.to(self.dtype)], 1, self.fusion)
        return x * self.scaling


class _Adapted(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, node: Adapter, x: Tensor, base: Tensor, *weights: Tensor) -> Tensor:
        ctx.node, wanted, used = node, ctx.needs_input_grad, in_type(weights, node.dtype)
        result, narrow = node.products(x, base, *used)
        read = x if wanted[3] or wanted[4] else None, narrow if wanted[4] else None
        ctx.save_for_backward(*read, *weights, *(() if used is weights else used))
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        node, (_, for_x, _, for_a, for_b), (x, narrow, *weights) = ctx.node, ctx.needs_input_grad, ctx.saved_tensors
        a, b, of_x, of_a, of_b = weights[-2], weights[-1], None, None, None
        if not (for_x or for_a or for_b):
            return None, None, upstream, None, None
        if not node.is_direct(upstream):
            if x is None:  # no gradient depends on it
                x = torch.zeros((*upstream.shape[:-1], a.shape[1]), dtype=node.given, device=a.device).requires_grad_()
            inputs, wanted = [x, *weights[:2]], (for_x, for_a, for_b)
            of_x, of_a, of_b = by_running_again(node, inputs, upstream.to(node.dtype), wanted)
            return None, of_x, upstream, of_a, of_b
        own = upstream.contiguous()
        try:
            if for_b:
                (of_b,) = node.of_b.last(own, narrow) or node.of_b(own, narrow)
            if for_x or for_a:
                (own,) = node.of_narrow.last(own, b) or node.of_narrow(own, b)
            if for_x:
                (of_x,) = node.of_input.last(own, a) or node.of_input(own, a)
            if for_a:
                (of_a,) = node.of_a.last(own, x) or node.of_a(own, x)
        except GemmeryError as error:
            raise node.failure(error) from None
        return None, of_x, upstream, of_a, of_b
