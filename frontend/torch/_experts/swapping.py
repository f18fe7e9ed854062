"""What `swap` and `problems` do for a transformers model's experts. transformers is imported only if it has some."""

import inspect
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from gemmery._calls.ahead import Sweep, prepare
from gemmery._calls.lookup import listed_catalogs
from gemmery._settings import Settings
from gemmery.codegen.formula.gradient import with_products
from gemmery.codegen.spec.dtypes import DType
from gemmery.codegen.spec.operation import product_names
from gemmery.runtime.catalog import Catalog, family_for
from gemmery.runtime.devices.base import Device
from gemmery.runtime.problem import Problem, key_of, request_of
from gemmery.torch._call import FLOATS
from gemmery.torch._decision import PLAIN
from gemmery.torch._experts.arguments import Flat, products_of
from gemmery.torch._experts.operators import COMBINE, GROUPED, JOINED, LAYER, first_formula, read_by

_TOPS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")
_TOKENS = 1024  # for a rehearsal that stands for any number of them


def register_experts() -> None:
    """Let a transformers model be given `experts_implementation="gemmery"`. `swap` does not need this."""
    import gemmery.torch._experts.registry  # noqa: F401


def experts_in(model: nn.Module) -> dict[str, Any]:
    """By name, the modules that find their `forward` in transformers' registry, under a configuration that may be
    switched. One may not if a module that shares it has another registry, or weights that were repacked for one."""
    found = {
        name: module
        for name, module in model.named_modules()
        if hasattr(module, "is_concatenated") and hasattr(type(module).forward, "__wrapped__")
    }
    if not found:
        return {}
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    fixed = {
        id(module.config)
        for module in found.values()
        if inspect.getclosurevars(type(module).forward).nonlocals.get("experts_interface") is not ALL_EXPERTS_FUNCTIONS
        or module.config._experts_implementation == "deepgemm_megamoe"
    }
    return {name: module for name, module in found.items() if id(module.config) not in fixed}


def _is_plain(module: Any) -> bool:
    from gemmery.torch._experts.registry import parameters_of

    parameters = parameters_of(module)
    return all(type(each) in PLAIN and each.dtype in FLOATS for each in parameters) and parameters[1].dim() == 3


def swap_experts(
    model: nn.Module, catalogs: Sequence[Catalog], path: str | None, recompute: bool
) -> dict[str, tuple[nn.Module, str]]:
    """By the name of each module that gemmery will run: the module, and what it computes."""
    if not (modules := experts_in(model)):
        return {}
    from gemmery.torch._experts.registry import NAME, recipe_for

    changed = {}
    for name, module in modules.items():
        before, current = vars(module).get("_gemmery"), module.config._experts_implementation
        previous = current if current != NAME else before.previous if before else "eager"
        module._gemmery = recipe = recipe_for(module)._replace(previous=previous, catalog=path, recompute=recompute)
        if _is_plain(module) and _offered(module, catalogs):
            changed[name] = module, f"experts, {recipe.epilogue or 'in parts'}"
        else:
            module._gemmery = recipe._replace(taken=False)
    for module, _ in changed.values():
        module.config._experts_implementation_internal = NAME
    return changed


def _offered(module: Any, catalogs: Sequence[Catalog]) -> bool:
    """Whether the only catalogs, if there are such, have its forward pass in some type."""
    targets = {target for catalog in catalogs for target in catalog.targets}

    def has(dtype: torch.dtype) -> bool:
        requests = (
            request_of(one) for target in targets for one in rehearse(module, _TOKENS, dtype, {"target": target})
        )
        return all(any(family_for(catalog, request) for catalog in catalogs) for request in requests)

    own = module.down_proj.dtype
    return not catalogs or any(map(has, FLOATS if own is torch.float32 else [own]))  # f32 may yet be autocast


def _top_of(module: Any) -> int:
    stated = (getattr(module.config, name, None) for name in _TOPS)
    return next((each for each in stated if isinstance(each, int) and each > 0), 2)


def _distinct(model: nn.Module) -> list[Any]:
    modules = [module for module in experts_in(model).values() if _is_plain(module)]
    forms = {
        (type(one), _top_of(one), *((each.shape, each.dtype) for each in one.parameters())): one for one in modules
    }
    return list(forms.values())


def prepare_experts(model: nn.Module, gpu: Device, ms: Sequence[int] | None) -> None:
    """Build what inference needs."""
    place = {"target": gpu.target.name, "compute_units": gpu.compute_units, "device_model": gpu.model}
    for module in _distinct(model):
        top = _top_of(module)
        with ThreadPoolExecutor(1) as clean:  # of the caller's modes and autocast
            found = clean.submit(rehearse, module, _TOKENS, None, place).result()
        if isinstance(ms, range):
            slots: Sequence[int] | None = range(ms.start * top, ms.stop * top, ms.step * top)
        else:
            slots = ms and [m * top for m in ms]
        sweeps, listed = [Sweep(request_of(problem), "m") for problem in found], listed_catalogs(Settings.current())
        prepare(gpu, repr(list(map(key_of, found))), sweeps.copy, slots, "the experts", listed)


def expert_problems(
    model: nn.Module, rows: Sequence[int], dtype: torch.dtype | None, place: dict[str, Any], training: bool,
    recompute: bool,
) -> Iterator[Problem]:  # fmt: skip
    for module in _distinct(model):
        for tokens in rows:
            yield from rehearse(module, tokens, dtype, place)
            yield from rehearse(module, tokens, dtype, place, recompute, learns=True) if training else ()


def rehearse(
    module: Any, tokens: int, dtype: torch.dtype | None, place: dict[str, Any], recompute: bool = False,
    learns: bool = False,
) -> list[Problem]:  # fmt: skip
    """What the module runs, found by running it on tensors that have no memory."""
    from gemmery.torch._experts.registry import parameters_of, recipe_for, run

    recipe = recipe_for(module)._replace(recompute=recompute, device=f"sim:{place['target']}")
    dtype, slots = dtype or module.down_proj.dtype, (tokens, _top_of(module))
    with torch.inference_mode(False), torch.set_grad_enabled(learns), _Recorder(place) as recorder:
        width = module.down_proj.shape[2 if module.is_transposed else 1]
        shapes = [(tokens, width), slots, *(each.shape for each in parameters_of(module))]
        x, weights, *parameters = (torch.empty(one, dtype=dtype, device="meta", requires_grad=learns) for one in shapes)
        result = run(module, recipe, parameters, x, torch.empty(slots, dtype=torch.int64, device="meta"), weights)
        if learns:
            torch.autograd.grad(result, [x, weights, *parameters], torch.empty_like(result))
    return list(recorder.found)


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, place: dict[str, Any]) -> None:
        super().__init__()
        self._place, self.found = place, list[Problem]()

    def __torch_dispatch__(self, function: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        results = function(*args, **(kwargs or {}))
        if function in (GROUPED, JOINED):
            (a, *bs), operands = Flat(*args[:4]).whole()
            offsets, rows, epilogue = args[4:7]
            grouping = "packed_k" if bs[0].dim() == 2 else "packed" if rows is None else "gathered"
            outs = results[:1] * (function is JOINED) + results
            self._add(grouping, len(a if rows is None else rows), len(offsets), a, bs[0], epilogue, operands, outs)
        elif function is COMBINE:
            a, b, addend, _, _, ids = args[:6]
            formula, operands = (None, {}) if addend is None else ("acc + d", {"d": addend})
            self._add("combine", len(a), len(b), a, b, formula, operands, [results], top=ids.shape[1])
        elif function is LAYER:
            (x, *ups, down), operands = Flat(*args[:4]).whole()
            ids, _, epilogue, later = args[4:8]
            ups = products_of(ups, down, epilogue)
            formula, slots, top = first_formula(epilogue, len(ups)), ids.numel(), ids.shape[1]
            formula = with_products(formula, product_names(len(ups))) if results[4:] else formula
            self._add("dispatch", slots, len(down), x, ups[0], formula, operands, results[4:] or [x], top=top)
            self._add("combine", slots, len(down), x, down, later, operands, results[:1], top=top)
        return results

    def _add(
        self, grouping: str, m: int, groups: int, a: Tensor, b: Tensor, epilogue: str | None, operands: dict[str, Any],
        results: Sequence[Tensor], top: int = 1,
    ) -> None:  # fmt: skip
        """Of `a` and the results, only the types and the layout count."""

        def kind(operand: Any) -> str:
            if not isinstance(operand, Tensor):
                return "f32"
            axes = (
                axis
                for axis, size in zip("mn", (1, *operand.shape)[-2:], strict=True)
                if size > 1 or (axis, m, operand.dim()) == ("m", 1, 2)
            )
            return f"{DType.parse(operand.dtype)}[{','.join(axes)}]"

        self.found.append(
            Problem(
                m, b.shape[-1], b.shape[-2], groups=groups, grouping=grouping, top=top, epilogue=epilogue,
                dtype=(DType.parse(a.dtype), DType.parse(b.dtype)),
                layout="".join("r" if matrix.stride(-1) == 1 else "c" for matrix in (a, b)) + "r",
                operands={name: kind(operand) for name, operand in read_by(epilogue, operands).items()},
                out_dtype=tuple(DType.parse(result.dtype) for result in results), **self._place,
            )
        )  # fmt: skip
