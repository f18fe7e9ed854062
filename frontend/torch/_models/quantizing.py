"""Quantising a model's weights in place, and stating in its configuration what they then are."""

import dis
import functools
import inspect
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from gemmery._quantized.matrix import Quantized
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.formats import Format, parse_format
from gemmery.torch._call import FLOATS
from gemmery.torch._classes import original_of
from gemmery.torch._decision import PLAIN
from gemmery.torch._low_bit import quantize
from gemmery.torch._models.modules import QuantizedExperts, QuantizedLinear, QuantizedWeight, become
from gemmery.torch._sites import is_linear, is_transposed

_ROUTERS = ("gate", "router", "shared_expert_gate")


def checked_format(spelling: object) -> Format:
    if (format := parse_format(spelling)).packing:
        raise GemmeryError(f"{format} is a prepared format; give {format.name}")
    return format


def quantize_model(model: nn.Module, format: Format) -> None:
    """One layer at a time, so that each one's memory is free before the next is read.

    The head and the routers keep their type, as in published checkpoints. So do weights that modules share,
    adapters, and those that are used without their layers.
    """
    owners = Counter(id(each) for module in model.modules() for each in module.parameters(recurse=False))
    kept = _sensitive(model)

    def suits(weight: Tensor, depth: int) -> bool:
        is_plain = type(weight) in PLAIN and weight.dtype in FLOATS and weight.numel() > 0
        return is_plain and owners[id(weight)] == 1 and depth % format.element.per_byte == 0

    try:
        for module in [module for module in model.modules() if module not in kept]:
            if is_linear(module) and suits(module.weight, module.weight.shape[not is_transposed(module)]):
                weight = module.weight.detach()
                matrix, bias = quantize(weight.mT if is_transposed(module) else weight, str(format)), module.bias
                become(module, QuantizedLinear).hold(matrix, bias, weight.dtype, None)
                del weight
            elif isinstance(getattr(module, "down_proj", None), Tensor) and "forward" not in vars(module):
                _experts(module, str(format), suits)
    finally:
        state_formats(model)


def _sensitive(model: Any) -> set[nn.Module]:
    found = read_directly(model)
    for module in model.modules():
        if callable(head := getattr(module, "get_output_embeddings", None)):
            found.add(head())
        adapters = getattr(module, "adapter_layer_names", ())  # as PEFT marks what it trains and saves
        found |= {one for name, child in module.named_children() if name in adapters for one in child.modules()}
        if hasattr(module, "experts"):
            found |= {one for name, child in module.named_children() if name in _ROUTERS for one in child.modules()}
    return found


def read_directly(model: nn.Module) -> set[nn.Module]:
    """The layers whose weights are used without them."""
    return {
        child
        for module in model.modules()
        for name, child in module.named_children()
        if name in _read_by(original_of(type(module)))
    }


@functools.cache
def _read_by(kind: type) -> set[str]:
    """The attributes whose `weight` a class's code uses itself, as Mamba's does, for more than its type or device."""
    found = set()
    for name, method in (pair for base in kind.__mro__ if base is not nn.Module for pair in vars(base).items()):
        if inspect.isfunction(method) and not re.search("init|reset|tie|resize|^[gs]et_", name):
            code = getattr(inspect.unwrap(method), "__code__", method.__code__)
            steps = [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]
            read = [one.argval if one.opname in ("LOAD_ATTR", "LOAD_METHOD") else None for one in steps]
            for layer, tensor, use in zip(read, read[1:], read[2:], strict=False):
                found |= {layer} if tensor == "weight" and use not in ("dtype", "device") else set()
    return {name for name in found if name}


def _experts(module: Any, format: str, suits: Callable[[Tensor, int], bool]) -> None:
    if not type(module).__module__.startswith("transformers."):
        return
    from gemmery.torch._models.stacks import biases_of, formula_of, halves, stack_of

    if (stack := stack_of(module)) is None or (formula := formula_of(module, stack)) is None:
        return
    first, down = getattr(module, stack.first), module.down_proj
    if not (suits(first, stack.hidden) and suits(down, stack.width)):
        return
    first, down = (each.detach().mT if stack.transposed else each.detach() for each in (first, down))
    matrices: list[Quantized] = [quantize(each, format) for each in (*halves(first, stack), down)]
    biases = biases_of(module, stack)
    held = [QuantizedWeight().hold(one, bias, down.dtype, None) for one, bias in zip(matrices, biases, strict=True)]
    become(module, QuantizedExperts).hold(formula, *[None] * (not stack.gated), *held)


def state_formats(model: Any) -> None:
    """In a transformers model's configuration, which `save_pretrained` writes and `load` reads."""
    formats = defaultdict(list)
    for name, module in model.named_modules():
        if isinstance(module, QuantizedLinear | QuantizedExperts):
            weight = module.down if isinstance(module, QuantizedExperts) else module
            formats[" x ".join(filter(None, (weight.activations, str(weight.stored))))].append(name)
    if formats and hasattr(model, "save_pretrained") and hasattr(model, "config"):
        model.config.quantization_config = {"quant_method": "gemmery", "formats": dict(formats)}
