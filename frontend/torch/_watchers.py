"""What is watching PyTorch's operators and modules, and would miss those that gemmery stands in for.

torch.compile traces this file, and guards on what it reads.
"""

from collections import defaultdict
from typing import Any
from weakref import WeakSet

import torch
from torch import compiler
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack, _len_torch_function_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Linear, functional
from torch.nn.modules import module as hooks
from torch.utils._device import DeviceContext

_linear = torch._C._nn.linear
_top_saved_tensors_default_hooks = torch._C._autograd._top_saved_tensors_default_hooks
# The checkpoints that await their backward pass, each known by its hook, under what `watched` told their forward pass.
_checkpoints: defaultdict[tuple[bool, bool], WeakSet[Any]] = defaultdict(WeakSet)


def unpatched(kind: type[torch.nn.Module]) -> bool:
    """Whether a library's class still has the `forward` that the library gave it."""
    forward = kind.forward
    return getattr(forward, "__module__", None) == kind.__module__ and not hasattr(forward, "__wrapped__")


_own_forward = Linear.forward if unpatched(Linear) else None


def watched() -> tuple[bool, bool]:
    """Whether every operator has to be seen, and whether every module has.

    A checkpoint must save the same tensors when it runs again. So it gets the answer that its forward pass got, even if
    a profiler has come or gone. Where the waiting checkpoints got different answers, as when only some are selective,
    each is taken to bring back its own watchers.
    """
    forward = hooks._global_forward_hooks or hooks._global_forward_pre_hooks
    now = observed(), bool(forward or hooks._global_backward_hooks or hooks._global_backward_pre_hooks)
    if is_dynamo_compiling():
        return now
    saving = _top_saved_tensors_default_hooks(False)
    if saving is None or getattr(saving[0], "__module__", None) != "torch.utils.checkpoint":
        return now
    if torch._C._current_graph_task_id() < 0:
        _checkpoints[now].add(saving[0])
        return now
    before = [answer for answer, waiting in list(_checkpoints.items()) if waiting]
    return before[0] if len(before) == 1 else now


def calm() -> bool:
    """Whether nothing at all is watching or patched, and no checkpoint is under way. It is quick to tell."""
    return not (
        is_dynamo_compiling()
        or _len_torch_function_stack()
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or _top_saved_tensors_default_hooks(False)
        or compiler._is_exporting_flag
        or hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
        or forward_ad._current_level >= 0
        or functional.linear is not _linear
        or Linear.forward is not _own_forward
    )


def observed() -> bool:
    """Whether a mode, a transform or a tracer other than torch.compile's has to see each operator."""
    # Some versions of torch.compile take `is_exporting()` to be true as well.
    if compiler._is_exporting_flag or _are_functorch_transforms_active():
        return True
    modes = _len_torch_function_stack()  # a default device is such a mode, and changes only constructors
    if modes and (modes > 1 or type(torch._C._get_function_stack_at(0)) is not DeviceContext):
        return True
    if is_dynamo_compiling():
        return False
    return bool(_len_torch_dispatch_stack() or _is_tracing())
