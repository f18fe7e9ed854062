"""What a model's low-bit modules run, and where they look for it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from gemmery._calls.ahead import Sweep, prepare
from gemmery._calls.lookup import CatalogLike, listed_catalogs
from gemmery._settings import Settings
from gemmery.codegen.spec.dtypes import DType
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.runtime.catalog import family_for
from gemmery.runtime.devices.base import Device
from gemmery.runtime.problem import Problem, key_of, request_of
from gemmery.torch._fusion import formula, only_catalogs
from gemmery.torch._models.modules import QuantizedExperts, QuantizedLinear, QuantizedWeight
from gemmery.torch._sites import Site

_TOKENS = 1024  # for a problem that stands for any number of them


def direct(model: nn.Module, sites: Sequence[Site], catalog: CatalogLike | None) -> dict[str, str]:
    """Point them at a catalog. Returns what each computes, by its name."""
    catalogs, described = only_catalogs(catalog), {}
    for name, module in model.named_modules():
        if isinstance(module, QuantizedWeight):
            module.catalog = None if catalog is None else str(catalogs[0].path)
        if isinstance(module, QuantizedLinear):
            described[name] = f"{formula(None, 1, module.bias is not None)[0]}, in {module.format}"
        elif isinstance(module, QuantizedExperts):
            described[name] = f"experts of {module.epilogue}, in {module.down.format}"
    targets = {target for one in catalogs for target in one.targets}
    for site in sites:
        if site.layers[0] is not site.module:
            requests = (request_of(_problem(site, 1, None, {"target": target})) for target in targets)
            site.layers[0].fuses = all(any(family_for(one, request) for one in catalogs) for request in requests)
    return described


def low_bit_problems(
    model: nn.Module, sites: Sequence[Site], rows: Iterable[int], dtype: Any, training: bool, place: dict[str, Any]
) -> Iterator[Problem]:
    experts = [module for module in model.modules() if isinstance(module, QuantizedExperts)]
    if training and (sites or experts):
        raise GemmeryError("the backward pass through low-bit weights is not listed; let it compile on demand")
    # Layers with no activation are joined only while gradients are off.
    absorbed = {layer for site in sites if site.activation for layer in site.layers}
    # A model has many blocks, but few that differ.
    alike = {
        (site.layers[0].extra_repr(), site.layers[0].dtype, site.activation, site.products, site.gate_half): site
        for site in sites
        if site.module not in absorbed
    }
    stacks = {(repr(module), module.epilogue): module for module in experts}
    for m in rows:
        yield from (_problem(site, m, dtype, place) for site in alike.values())
        for module in stacks.values():
            yield from module.problems(m, DType.parse(dtype or module.down.dtype), **place)


def prepare_low_bit(model: nn.Module, sites: Sequence[Site], gpu: Device, ms: Sequence[int] | None) -> None:
    """Build what inference needs. An expert layer has `top` rows for each token."""
    place = {"target": gpu.target.name, "compute_units": gpu.compute_units, "device_model": gpu.model}
    found = {key_of(each): each for each in low_bit_problems(model, sites, [_TOKENS], None, False, place)}
    for top in {each.top for each in found.values()}:
        own = {key: each for key, each in found.items() if each.top == top}
        rows = (
            range(ms.start * top, ms.stop * top, ms.step * top)
            if isinstance(ms, range)
            else ms and [m * top for m in ms]
        )
        sweeps, listed = [Sweep(request_of(each), "m") for each in own.values()], listed_catalogs(Settings.current())
        prepare(gpu, repr(list(own)), sweeps.copy, rows, "the low-bit layers", listed)


def _problem(site: Site, m: int, dtype: torch.dtype | None, place: dict[str, Any]) -> Problem:
    layer: QuantizedLinear = site.layers[0]
    n = layer.out_features // (1 if site.gate_half is None else 2)
    return layer.problem(m, DType.parse(dtype or layer.dtype), site.activation, site.products, n, **place)
