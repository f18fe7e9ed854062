"""The places in a model where gemmery can run a GEMM."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from torch import nn

from gemmery.codegen.spec.errors import GemmeryError
from gemmery.torch._activations import Activation
from gemmery.torch._blocks import activation_finder, leave_the_input
from gemmery.torch._call import FLOATS
from gemmery.torch._classes import original_of
from gemmery.torch._decision import PLAIN
from gemmery.torch._layers import parameters_of
from gemmery.torch._models.modules import QuantizedLinear
from gemmery.torch._modules import ActivatedLinear, Linear, SwiGLU
from gemmery.torch._recognition import Pattern, patterns_in
from gemmery.torch._watchers import unpatched


class Site(NamedTuple):
    """A module, or a pattern in its code, that can run as one GEMM on the weights of `layers`."""

    name: str
    module: nn.Module
    layers: list[nn.Module]
    activation: str | None
    last: nn.Module | None = None  # the linear layer that takes the result, and is all that does
    pattern: Pattern | None = None  # in a block that is not one of gemmery's own
    recognised: Activation | None = None

    @property
    def gate_half(self) -> int | None:
        return self.pattern.gate_half if self.pattern else None

    @property
    def is_low_bit(self) -> bool:
        return type(self.layers[0]) is QuantizedLinear

    @property
    def products(self) -> int:
        return len(self.layers) if self.gate_half is None else 2


def swappable(model: nn.Module) -> Iterator[Site]:
    if not isinstance(model, nn.Module):
        raise GemmeryError(f"the model is a {type(model).__name__}; give a torch.nn.Module")
    for name, module in model.named_modules():
        if is_linear(module) or type(module) is QuantizedLinear:
            yield Site(name, module, [module], None)
        elif type(module) is ActivatedLinear:
            yield Site(name, module, [module], module.activation)
        elif type(module) is SwiGLU:
            if _alike(layers := [module.gate_proj, module.up_proj]):
                last = module.down_proj if is_linear(module.down_proj) else None
                yield Site(name, module, layers, module._fusion.activation, last)
        elif any(is_linear(child) or type(child) is QuantizedLinear for child in module.children()):
            yield from _block_sites(name, module)


def _block_sites(name: str, module: nn.Module) -> Iterator[Site]:
    forward = original_of(type(module)).forward
    if "forward" in vars(module) or hasattr(module, "parametrizations") or not hasattr(forward, "__closure__"):
        return
    taken = set[str]()
    children: dict[str | None, Any] = {
        each: child for each, child in module._modules.items() if getattr(module, each) is child
    }
    for pattern in patterns_in(forward.__code__):
        names = {*pattern.layers, *filter(None, (pattern.last, pattern.ahead, *(pattern.activation or ())))}
        layers: list[Any] = [children.get(each) for each in pattern.layers]
        last = children.get(pattern.last)
        if names & taken or not _alike(layers) or (pattern.last and not is_linear(last)):
            continue
        if pattern.ahead and not is_linear(children.get(pattern.ahead)):
            continue
        if not leave_the_input(module, pattern.between):
            continue
        if type(layers[0]) is QuantizedLinear:
            if not layers[0].joins(layers[-1], pattern.gate_half is not None):
                continue
        elif pattern.gate_half is not None and layers[0].weight.shape[is_transposed(layers[0])] % 2:
            continue
        activation = None
        with suppress(AttributeError, NameError):  # its `forward` would raise them too
            activation = Activation.of(activation_finder(forward, pattern)(module)) if pattern.activation else None
        if activation or not pattern.activation:
            taken |= names
            yield Site(name, module, layers, activation.name if activation else None, last, pattern, activation)


def is_transposed(module: Any) -> bool:
    """Whether it is the linear layer of GPT-2 and its kin, whose weight is [K, N]."""
    kind = original_of(type(module))
    return (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")


def refusal(module: Any) -> str | None:
    """Why a linear layer is left alone. Any of these may compute something else."""
    if hasattr(module, "parametrizations"):
        return "it is parametrized"
    if type(module) not in (nn.Linear, Linear) and not is_transposed(module):
        return f"{type(module).__name__} is not exactly nn.Linear"
    if "forward" in module.__dict__ or (is_transposed(module) and not unpatched(original_of(type(module)))):
        return "its forward has been replaced"
    for tensor in parameters_of(module):
        if type(tensor) not in PLAIN:
            return f"it holds a {type(tensor).__name__}, not a plain tensor"
        if tensor.dtype not in FLOATS:
            return f"it is {tensor.dtype}, not f32, f16 or bf16"
    return None


def is_linear(module: Any) -> bool:
    return refusal(module) is None


def _alike(layers: list[Any]) -> bool:
    if type(layers[0]) is QuantizedLinear:
        return layers[0].joins(layers[-1], False)
    if not all(map(is_linear, layers)):
        return False
    return len({(each.weight.shape, each.weight.dtype, each.bias is None, is_transposed(each)) for each in layers}) == 1
