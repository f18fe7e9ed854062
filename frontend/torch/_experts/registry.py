"""gemmery as one of transformers' implementations of experts. Importing this registers it.

torch.compile traces `forward` and all that it calls.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from gemmery._checkpoints.formulas import between
from gemmery.codegen.formula import bind, evaluate
from gemmery.codegen.formula.gradient import substituted
from gemmery.codegen.spec.operation import product_names
from gemmery.torch._decision import _is_dense, allows_tf32, undisturbed, unhooked
from gemmery.torch._experts.functional import grouped_gemm, moe

NAME = "gemmery"


class Recipe(NamedTuple):
    """How a module of experts runs."""

    epilogue: str | None  # or None, if PyTorch must do what lies between the two GEMMs
    interleaved: bool
    settings: tuple[Any, ...]  # all that the epilogue was read from
    previous: str | None = "eager"  # the implementation for calls that gemmery does not take
    taken: bool = True
    catalog: str | None = None
    recompute: bool = False
    device: str | None = None


def settings_of(module: Any) -> tuple[Any, ...]:
    own, activation = module.__dict__, getattr(module, "act_fn", None)
    numbers = [
        own[name] for name in own if isinstance(own[name], (int, float)) and name[0] != "_" and name != "training"
    ]
    is_module = isinstance(activation, torch.nn.Module)
    kind = (
        (type(activation), unhooked(activation), getattr(activation, "approximate", None)) if is_module else activation
    )
    return kind, type(module)._apply_gate, "_apply_gate" in own, *numbers


def recipe_for(module: Any) -> Recipe:
    """The formula that the module's code seems to give is tried against it, for each order of its columns."""
    activation, settings = getattr(module, "act_fn", None), settings_of(module)
    hooked = isinstance(activation, torch.nn.Module) and not unhooked(activation)
    if hooked or not (text := between(module, module.has_gate)):
        return Recipe(None, False, settings)
    names = product_names(1 + module.has_gate)
    probe = np.sinh(np.random.default_rng(0).uniform(-5, 5, (64, 8)))
    with torch.autocast("cpu", enabled=False):
        wanted = _between(module, torch.from_numpy(probe.copy())).numpy()
    formula = bind(text.format(gate=names[0], up=names[-1]), dict.fromkeys(names, False), {})
    for interleaved in (False, True):
        parts = (probe[:, ::2], probe[:, 1::2]) if interleaved else np.split(probe, len(names), 1)
        (found,) = evaluate(formula, dict(zip(names, parts, strict=False)))
        # With the weights stored as [K, N], a gate in every other column could be loaded only an element at a time.
        if (
            found.shape == wanted.shape
            and np.allclose(found, wanted, 1e-5, 1e-6)
            and not (interleaved and module.is_transposed)
        ):
            sums = [f"({name} + {name.replace('acc', 'bias')})" if module.has_bias else name for name in names]
            return Recipe(substituted(text.format(gate=sums[0], up=sums[-1]), {}), interleaved, settings)
    return Recipe(None, False, settings)


def _formula_of(module: Any) -> tuple[str | None, bool]:
    return recipe_for(module)[:2]


_formula_of._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _between(module: Any, sums: Tensor) -> Tensor:
    return module._apply_gate(sums) if module.has_gate else module.act_fn(sums)


def parameters_of(module: Any) -> list[Any]:
    """The first weight and the second, and then any biases."""
    names = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    return [getattr(module, name, None) for name in names + [f"{name}_bias" for name in names if module.has_bias]]


def forward(module: Any, hidden_states: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
    """Modules differ in their names for the ids and the weights."""
    recipe = module.__dict__.get("_gemmery")
    if recipe is None:  # it was chosen by name, and not by `swap`
        recipe = module.__dict__["_gemmery"] = Recipe(*_formula_of(module), settings_of(module))
    parameters, given = parameters_of(module), [*routing, *named.values()]
    if recipe.taken and len(given) == 2 and undisturbed(True) and _admitted(hidden_states, parameters, given):
        ids, weights = given[::-1] if given[0].is_floating_point() else given
        recipe = recipe if recipe.settings == settings_of(module) else recipe._replace(epilogue=None)
        return run(module, recipe, parameters, hidden_states, ids, weights).to(hidden_states.dtype)
    own = ALL_EXPERTS_FUNCTIONS.get_interface(recipe.previous or "eager", type(module).forward.__wrapped__)
    return own(module, hidden_states, *routing, **named)


def _admitted(x: Tensor, parameters: list[Any], routing: list[Tensor]) -> bool:
    if not _is_dense(x) or x.dim() != 2:
        return False
    kind = "cuda" if x.is_cuda else "cpu"
    autocasting = torch.is_autocast_enabled(kind)
    for each in parameters:
        if not _is_dense(each) or each.device != x.device or not (autocasting or each.dtype is x.dtype):
            return False
    for each in routing:
        if type(each) is not Tensor or each.device != x.device or each.dim() != 2:
            return False
    return not ((torch.get_autocast_dtype(kind) if autocasting else x.dtype) is torch.float32 and allows_tf32())


def run(module: Any, recipe: Recipe, parameters: list[Tensor], x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    first, down = [each if module.is_transposed else each.mT for each in parameters[:2]]
    biases = [each.unsqueeze(1) for each in parameters[2:]]
    if recipe.epilogue is None:
        return _in_parts(module, recipe, first, down, biases, x, ids, weights)
    joined = not recipe.interleaved and "acc1" in recipe.epilogue  # as `moe` takes it, with one gradient
    ups, operands = [first] if joined else _halves(first, module.has_gate, recipe.interleaved), {}
    if biases:
        own = _halves(biases[0], module.has_gate, recipe.interleaved)
        operands = dict(zip(("bias0", "bias1") if module.has_gate else ("bias",), own, strict=True))
        operands["down_bias"] = biases[1]
    return moe(
        x, ups[0] if len(ups) == 1 else (ups[0], ups[1]), down, ids, weights, epilogue=recipe.epilogue,
        down_epilogue="acc + down_bias" if biases else None, operands=operands or None, recompute=recipe.recompute,
        catalog=recipe.catalog, device=recipe.device,
    )  # fmt: skip


def _halves(joined: Tensor, gated: bool, interleaved: bool) -> list[Tensor]:
    """Of its columns."""
    if not gated:
        return [joined]
    if interleaved:
        return list(joined.unflatten(-1, (-1, 2)).unbind(-1))
    return list(joined.chunk(2, -1))


def _in_parts(
    module: Any, recipe: Recipe, first: Tensor, down: Tensor, biases: list[Tensor], x: Tensor, ids: Tensor,
    weights: Tensor,
) -> Tensor:  # fmt: skip
    """Two grouped GEMMs, with PyTorch's own work before, between and after them."""
    count, named = down.shape[0], (ids >= 0) & (ids < down.shape[0])
    experts, order = torch.where(named, ids, count).flatten().sort(stable=True)
    offsets = torch.searchsorted(experts, torch.arange(count, device=ids.device), right=True, out_int32=True)

    def multiplied(a: Tensor, b: Tensor, bias: list[Tensor], rows: Tensor | None) -> Tensor:
        return grouped_gemm(
            a, b, offsets=offsets, rows=rows, epilogue="acc + bias" if bias else None,
            operands={"bias": bias[0]} if bias else None, catalog=recipe.catalog, device=recipe.device,
        )  # fmt: skip

    hidden = _between(module, multiplied(x, first, biases[:1], (order // ids.shape[1]).int()))
    results = multiplied(hidden, down, biases[1:], None)[order.argsort()].view(*ids.shape, down.shape[2])
    return (results * torch.where(named, weights, 0)[..., None]).sum(1)


ALL_EXPERTS_FUNCTIONS.register(NAME, forward)
