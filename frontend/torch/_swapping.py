"""`swap`: a model's own modules get gemmery's `forward`.

Each module stays the same object, and only its class changes, to a subclass. So parameters, their names and ties,
hooks, attributes, `isinstance` and references from elsewhere all hold.
"""

import functools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from gemmery._calls.lookup import CatalogLike, open_catalog
from gemmery.codegen.spec.dtypes import DType
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.runtime.catalog import Catalog
from gemmery.torch._call import FLOATS
from gemmery.torch._modules import Fusion, Linear, SwiGLU, formula, fusable, fused, unhooked
from gemmery.torch._recognition import Block, recognise


def swap(model: nn.Module, *, catalog: CatalogLike | None = None) -> dict[str, str]:
    """Make a model's linear layers run on gemmery, in place, and fuse its gated MLPs and its layers' activations.

    Whatever is not known to compute the same afterwards is left alone. Calling it again changes the catalog.

    Args:
        catalog: The only place to look for instances. Nothing is compiled.

    Returns:
        By the name of each module that was changed, what it now computes.
    """
    Fusion.of(None, catalog)  # a wrong catalog is refused before anything changes
    changed, sites = {}, list(swappable(model))
    if catalog is not None:
        _warn_of_absent_dtypes(sites, open_catalog(catalog))
    for name, module, layers, activation, block in sites:
        module._fusion = Fusion.of(activation, catalog)
        if block:
            # In a tuple, an activation that is a module is not registered a second time.
            module._block, module._held = block, (getattr(module, block.holder),) if block.holder else ()
            module.__class__ = _fused_class(module.__class__)
        elif type(module) is nn.Linear:
            module.__class__ = Linear
        epilogue, _ = formula(activation, len(layers), layers[0].bias is not None)
        if layers[0] is not module and not all(map(unhooked, layers)):
            epilogue += ", in parts while its layers have hooks"
        elif (layers[0].weight.dtype, epilogue) in module._fusion.lacking:
            epilogue += ", in parts, since the catalog lacks it"
        changed[name] = epilogue
    return changed


class Site(NamedTuple):
    """A module that can run as one GEMM on the weights of `layers`."""

    name: str
    module: nn.Module
    layers: list[nn.Module]
    activation: str | None
    block: Block | None = None  # if it has yet to be fused


def _warn_of_absent_dtypes(sites: list[Site], catalog: Catalog) -> None:
    """It is no error, since the model may yet be converted. f32 weights often are, by autocast."""
    wanted = {DType.parse(site.layers[0].weight.dtype) for site in sites} - {DType.F32}
    for dtype in sorted(wanted - {record.operation.b for record in catalog}):
        warnings.warn(
            f"the model has {dtype} weights and {catalog.path} has nothing for {dtype}, so it will not run as it is; "
            "convert it, or build the catalog from gemmery.torch.problems(model)",
            stacklevel=3,
        )


def swappable(model: nn.Module) -> Iterator[Site]:
    if not isinstance(model, nn.Module):
        raise GemmeryError(f"the model is a {type(model).__name__}; give a torch.nn.Module")
    for name, module in model.named_modules():
        if _is_linear(module):
            yield Site(name, module, [module], module.activation if type(module) is Linear else None)
            continue
        block, new = None, False
        if type(module) is SwiGLU:
            block = Block(("gate_proj", "up_proj"), "down_proj", module._fusion.activation or "", None)
        elif isinstance(module, _Fused):
            block = module._block
        elif any(map(_is_linear, module.children())) and not hasattr(module, "parametrizations"):
            block, new = recognise(module), True
        layers = [getattr(module, layer, None) for layer in block.layers] if block else []
        if block and all(map(_is_linear, layers)) and _alike(layers):
            yield Site(name, module, layers, block.activation, block if new else None)


def _is_linear(module: Any) -> bool:
    """Subclasses, parametrized layers and quantised or distributed weights may all compute something else."""
    if type(module) not in (nn.Linear, Linear) or "forward" in module.__dict__:
        return False
    tensors = [module.weight] if module.bias is None else [module.weight, module.bias]
    return all(type(tensor) in (nn.Parameter, Tensor) and tensor.dtype in FLOATS for tensor in tensors)


def _alike(layers: list[Any]) -> bool:
    forms = {(layer.weight.shape, layer.weight.dtype, layer.bias is None) for layer in layers}
    return len(forms) == 1 and not any(type(layer) is Linear and layer.activation for layer in layers)


class _Fused:
    """Goes before a recognised module's own class, whose `forward` still runs whenever the block has been altered."""

    _block: Block
    _held: tuple[Any, ...]  # the activation that was recognised
    _fusion: Fusion

    def forward(self, *given: Tensor, **named: Tensor) -> Tensor:
        block, arguments = self._block, (*given, *named.values())
        layers = [getattr(self, name) for name in block.layers]
        intact = len(arguments) == 1 and fusable(layers)
        if intact and block.holder:
            activation = getattr(self, block.holder)
            intact = activation is self._held[0] and (not isinstance(activation, nn.Module) or unhooked(activation))
        if not intact:
            return super().forward(*given, **named)  # type: ignore[misc]
        hidden = fused(arguments[0], layers, self._fusion)
        return getattr(self, block.last)(hidden) if block.last else hidden

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        """pickle cannot find a class that was made at run time by its name."""
        return _blank, (type(self).__bases__[1],), self.__getstate__()


@functools.cache
def _fused_class(original: type) -> type:
    """It keeps the name, by which transformers and FSDP find the modules to treat specially."""
    return type(original.__name__, (_Fused, original), {"__module__": __name__})


def _blank(original: type) -> object:
    return object.__new__(_fused_class(original))
