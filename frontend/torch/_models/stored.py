"""Which of a checkpoint's tensors are a quantised layer's, and which of the model's modules each layer belongs to."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from gemmery._checkpoints.skeleton import Keys, stack_of
from gemmery._checkpoints.storage import MARKS
from gemmery.codegen.spec.errors import GemmeryError

# A stack of experts is a tensor, not a module, so its scales go by names such as `down_proj_scales`.
_STACKED = re.compile(r"(.*\.experts\.(?:gate_up|up|down)_proj)(?:_(?!bias)(\w+))?")
_STACKED_PARTS = {None: "weight", "scale_inv": "weight_scale_inv", "scale": "weight_scale"}


class Layer(NamedTuple):
    prefix: str  # as the checkpoint has it
    keys: dict[str, str]  # its tensors, by the last part of their names
    part: str = ""  # of a module of experts: "gate", "up", "down" or "gate_up"
    expert: int | None = None  # None if it has them all


def as_they_were(tensors: Mapping[str, Any], model: Any) -> Mapping[str, Any]:
    """In saving gemmery's own arrays, transformers may have joined or permuted them as it would weights."""
    names, layers = Keys(model), {key.removesuffix(".data") for key in tensors if key.endswith(".data")}
    arrays = (key for key in tensors if key.rpartition(".")[0] in layers and not key.endswith((".weight", ".bias")))
    if not (changed := {key: tensors[key] for key in arrays if names.renamed(key) != names.joined(key)[0]}):
        return tensors
    return {key: tensors[key] for key in tensors if key not in changed} | names.converted(changed, model)


def quantised_layers(keys: Iterable[str], model: Any) -> tuple[dict[str, list[Layer]], set[str]]:
    """By the name of their module, and all their keys. Those of parts that the model lacks are in no module."""
    grouped = defaultdict[str, dict[str, str]](dict)
    for key in keys:
        stacked = _STACKED.fullmatch(key)
        prefix, name = (stacked[1], _STACKED_PARTS.get(stacked[2], stacked[2])) if stacked else key.rpartition(".")[::2]
        grouped[prefix][name] = key
    names, modules = Keys(model), dict(model.named_modules())
    own = model.state_dict().keys()
    found, taken = defaultdict(list), set[str]()
    for prefix, held in grouped.items():
        if any(names.renamed(held[mark]) not in own for mark in MARKS if mark in held) and _is_matrix(held):
            taken |= set(held.values())
            if place := _place(Layer(prefix, held), names, modules):
                found[place[0]].append(place[1])
    return dict(found), taken


def _is_matrix(held: dict[str, str]) -> bool:
    return not held.keys().isdisjoint(("weight", "weight_packed", "qweight", "blocks", "data"))


def _place(layer: Layer, names: Keys, modules: dict[str, Any]) -> tuple[str, Layer] | None:
    if "data" in layer.keys and (place := _in_stack(layer, layer.prefix, names, modules)):
        return place  # before transformers' renaming, which may take the experts' `gate` for their router
    key = layer.prefix if _STACKED.fullmatch(layer.prefix) else f"{layer.prefix}.weight"
    renamed, (joined, order) = names.renamed(key), names.joined(key)
    path, _, tensor = joined.rpartition(".")
    if path in modules and (stack := stack_of(modules[path])):
        number = re.search(r"\.experts\.(\d+)\.", layer.prefix)
        apart = stack.gated and (number or renamed != joined)
        part = "down" if tensor == "down_proj" else ("gate", "up")[order] if apart else stack.first[:-5]
        return path, layer._replace(part=part, expert=int(number[1]) if number else None)
    if path in modules:
        if renamed != joined:
            raise GemmeryError(f"transformers rearranges {key} as it loads it, which low-bit weights do not allow")
        return path, layer
    return _in_stack(layer, path, names, modules)


def _in_stack(layer: Layer, path: str, names: Keys, modules: dict[str, Any]) -> tuple[str, Layer] | None:
    """Quantisers take stacks apart into layers of their own, where transformers expects none."""
    if own := re.fullmatch(r"(.*)\.(?:(\d+)\.(gate_up|gate|up|down)_proj|(gate|up|down))", path):
        for stacks in own[1], names.renamed(f"{own[1]}.down_proj").rpartition(".")[0]:
            if stacks in modules and stack_of(modules[stacks]):
                return stacks, layer._replace(part=own[3] or own[4], expert=int(own[2]) if own[2] else None)
    return None
