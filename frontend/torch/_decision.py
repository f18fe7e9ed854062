"""Whether gemmery may do what PyTorch was asked to. It is decided at each call, since any of it can change at any time.

torch.compile traces this file, and guards on what it reads.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn import functional

from gemmery.torch._call import FLOATS
from gemmery.torch._watchers import calm, unpatched, watched

_linear = torch._C._nn.linear
PLAIN = (Tensor, nn.Parameter)
_TRACED = (*PLAIN, FakeTensor, FunctionalTensor)  # a compiler's stand-ins for plain tensors


def undisturbed(skipped: bool) -> bool:
    """Whether gemmery may stand in for `functional.linear` just now, whatever the tensors.

    If not, a module runs its own `forward`, which gives whatever PyTorch would, be that an error. `skipped` says that
    the layers themselves will not be called, as in a fused block.
    """
    if calm():
        return True
    operators, modules = watched()
    if operators or (skipped and modules):
        return False
    return forward_ad._current_level < 0 and functional.linear is _linear and unpatched(nn.Linear)


def admitted(tensors: Sequence[Any], count: int, transposed: bool) -> torch.dtype | None:
    """The type in which to multiply an input by `count` weights and add their biases, if gemmery can."""
    x, weights, biases = tensors[0], tensors[1 : 1 + count], tensors[1 + count :]
    if not _is_dense(x):
        return None
    device, kind = x.device, "cuda" if x.is_cuda else "cpu"
    autocasting = torch.is_autocast_enabled(kind)
    for tensor in tensors[1:]:
        if not _is_dense(tensor) or tensor.device != device or not (autocasting or tensor.dtype is x.dtype):
            return None
    shape, (n, k) = weights[0].shape, (1, 0) if transposed else (0, 1)
    if len(shape) != 2 or x.dim() == 0 or x.shape[-1] != shape[k] or weights[-1].shape != shape:
        return None
    if biases and not biases[0].shape == biases[-1].shape == (shape[n],):
        return None
    dtype = torch.get_autocast_dtype(kind) if autocasting else x.dtype
    return None if dtype is torch.float32 and allows_tf32() else dtype


def _is_dense(tensor: Any) -> bool:
    """Whether it is just floats in memory that a kernel can read."""
    return (
        type(tensor) in PLAIN
        and tensor.dtype in FLOATS
        and tensor.layout is torch.strided
        and (tensor.is_cuda or tensor.is_cpu)
        and not tensor.is_nested
        and (torch.compiler.is_dynamo_compiling() or (torch._C._has_storage(tensor) and not tensor._is_zerotensor()))
    )


def allows_tf32() -> bool:
    """PyTorch is then several times as fast as a GEMM in true f32."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


# torch.compile cannot trace it, and guards on the setting anyway. Its decorator for this takes seconds to import.
allows_tf32._dynamo_marked_constant = True  # type: ignore[attr-defined]


def autocast(tensors: list[Tensor]) -> list[Tensor]:
    """As autocast converts the inputs of `torch.matmul`."""
    kind = "cuda" if tensors[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(kind) or tensors[0].is_meta:
        return tensors
    dtype = torch.get_autocast_dtype(kind)
    return [tensor.to(dtype) if tensor.dtype in FLOATS else tensor for tensor in tensors]


def converted(parameter: Tensor, dtype: torch.dtype) -> Tensor:
    """Under autocast, from its cache of converted parameters, which on a GPU `einsum` reads and `to` does not."""
    return (torch.einsum("...->...", parameter) if parameter.is_cuda else parameter).to(dtype)


def unhooked(module: nn.Module) -> bool:
    """Whether the module has no hook, and no `forward` but its class's."""
    own = module.__dict__  # a module's attributes are slow to find
    hooked = own["_forward_hooks"] or own["_forward_pre_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"]
    return not hooked and "forward" not in own


def is_ordinary(gradient: Tensor) -> bool:
    """Whether gemmery's operator can take an upstream gradient, which is of whatever kind the caller chose."""
    return (
        type(gradient) in _TRACED
        and gradient.layout is torch.strided
        and (torch.compiler.is_compiling() or not gradient._is_zerotensor())  # zeros with no memory, as `sgn` gives
        and not torch._C._functorch.is_legacy_batchedtensor(gradient)
        and not torch._C._functorch.is_functorch_wrapped_tensor(gradient)
        and (forward_ad._current_level < 0 or forward_ad.unpack_dual(gradient).tangent is None)
    )
