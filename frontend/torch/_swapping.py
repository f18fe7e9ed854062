"""`swap`: a model's own modules get gemmery's `forward`.

Each module stays the same object, and only its class changes, to a subclass. So parameters, their names and ties,
hooks, attributes, `isinstance` and references from elsewhere all hold. `_decision` says which calls it then takes.
"""

import functools
import warnings
from collections.abc import Iterable
from itertools import groupby

import torch
from torch import nn

from gemmery._calls.lookup import CatalogLike, open_catalog
from gemmery._shapes.values import parse_ms
from gemmery.codegen.spec.dtypes import DType
from gemmery.runtime.catalog import Catalog
from gemmery.torch._adapters import FORMULA, adapter_members, is_lora
from gemmery.torch._blocks import block_members
from gemmery.torch._call import FLOATS
from gemmery.torch._classes import original_of, stand_in
from gemmery.torch._coverage import Swapped
from gemmery.torch._decision import allows_tf32, unhooked
from gemmery.torch._experts.swapping import prepare_experts, swap_experts
from gemmery.torch._fusion import Fusion, formula, has, only_catalogs
from gemmery.torch._models.modules import QuantizedWeight
from gemmery.torch._models.quantizing import checked_format, quantize_model
from gemmery.torch._models.workload import direct, prepare_low_bit
from gemmery.torch._modules import SwappedLinear, layer_members
from gemmery.torch._sites import Site, is_transposed, swappable
from gemmery.torch._workload import Workload, gpu_of


def swap(
    model: nn.Module,
    *,
    quantize: str | None = None,
    catalog: CatalogLike | None = None,
    m: int | str | Iterable[int] | None = None,
    recompute: bool = False,
) -> Swapped:
    """Make a model's linear layers and experts run on gemmery, in place, and fuse its gated MLPs and activations.

    Whatever is not known to compute the same afterwards is left alone. Calling it again changes the options.
    A call that gemmery cannot run as PyTorch would goes to the module's own `forward`.

    Args:
        quantize: A format, such as "i4/128", for the weights of linear layers and experts. Their memory is freed.
        catalog: The only place to look for instances. Nothing is compiled.
        m: The numbers of tokens in a batch for which to compile ahead, or text such as "1..512". Left out, any.
        recompute: Let a backward pass multiply again, and not store an activation's input. That saves memory.

    Returns:
        By the name of each module that was changed, what it now computes. Its `report()` says what was left, and why.
    """
    catalogs, sites = only_catalogs(catalog), list(swappable(model))  # wrong arguments change nothing
    ms = None if m is None else parse_ms(m)
    if quantize is not None:
        quantize_model(model, checked_format(quantize))
        sites = list(swappable(model))
    low_bit, sites = [site for site in sites if site.is_low_bit], [site for site in sites if not site.is_low_bit]
    if catalogs and not any(has(catalogs, dtype, *formula(None, 1, True), True) for dtype in FLOATS):
        sites = [site for site in sites if not is_transposed(site.layers[0])]
    # A catalog need not have the GEMMs of a fused adapter.
    loras = {name: module for name, module in model.named_modules() if is_lora(module)}
    workload = Workload(sites, ms, recompute, [] if catalogs else list(loras.values()))
    if catalog is not None:
        _warn_of_absent_dtypes(sites, open_catalog(catalog))
    preparer = workload if catalog is None else None
    for weight in [site.layers[0].weight for site in sites] if preparer else ():
        if weight.dtype is not torch.float32 or not allows_tf32():
            workload.prepare(weight.device, weight.dtype, "inference")

    @functools.cache
    def shared(activation: str | None, transposed: bool, gate_half: int | None) -> Fusion:
        return Fusion.of(activation, catalog, transposed, gate_half=gate_half, recompute=recompute, preparer=preparer)

    changed, order = direct(model, low_bit, catalog), {name: at for at, (name, _) in enumerate(model.named_modules())}
    blocks = [site for site in low_bit if site.layers[0] is not site.module and site.layers[0].fuses]
    for name, group in groupby(sorted([*sites, *blocks], key=lambda site: order[site.name]), lambda site: site.name):
        own = [(site, shared(site.activation, is_transposed(site.layers[0]), site.gate_half)) for site in group]
        (first, fusion), module = own[0], own[0][0].module
        kind = original_of(type(module))
        if first.pattern:
            module._fusion = tuple((fusion, site.recognised) for site, fusion in own)
            module.__class__ = stand_in(kind, block_members, tuple(site.pattern for site, _ in own))
        else:
            module._fusion = fusion
            if kind is nn.Linear or fusion.transposed:
                module.__class__ = SwappedLinear if kind is nn.Linear else stand_in(kind, layer_members)
        changed[name] = "; ".join(_described(site, fusion) for site, fusion in own)
    for name, module in loras.items():
        module._fusion = None if catalogs else shared(None, False, None)
        module.__class__ = stand_in(original_of(type(module)), adapter_members)
        changed |= {} if catalogs else {name: FORMULA}
    experts = swap_experts(model, catalogs, None if catalog is None else str(catalogs[0].path), recompute)
    stacks = [module for module, _ in experts.values()]
    for home in {module.down_proj.device for module in stacks} if preparer else ():
        if gpu := gpu_of(home):
            prepare_experts(model, gpu, ms)
    for home in {one.data.device for one in model.modules() if isinstance(one, QuantizedWeight)} if preparer else ():
        if gpu := gpu_of(home):
            prepare_low_bit(model, low_bit, gpu, ms)
    changed |= {name: text for name, (_, text) in experts.items()}
    return Swapped(changed, model, [*(layer for site in sites for layer in site.layers), *stacks])


def _described(site: Site, fusion: Fusion) -> str:
    epilogue, _ = formula(site.activation, site.products, site.layers[0].bias is not None)
    if site.layers[0] is not site.module and not all(map(unhooked, site.layers)):
        return f"{epilogue}, in parts while its layers have hooks"
    if not site.is_low_bit and (site.layers[0].weight.dtype, epilogue) in fusion.lacking:
        return f"{epilogue}, in parts, since the catalog lacks it"
    return epilogue


def _warn_of_absent_dtypes(sites: list[Site], catalog: Catalog) -> None:
    """It is no error, since the model may yet be converted. f32 weights often are, by autocast."""
    wanted = {DType.parse(site.layers[0].weight.dtype) for site in sites} - {DType.F32}
    for dtype in sorted(wanted - {record.operation.b.dtype for record in catalog}):
        warnings.warn(
            f"the model has {dtype} weights and {catalog.path} has nothing for {dtype}, so it will not run as it is; "
            "convert it, or build the catalog from gemmery.torch.problems(model)",
            stacklevel=3,
        )
