"""A checkpoint's model as transformers builds it, with no weights. Only transformers' own code is run."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, rename_source_key

from gemmery._checkpoints.files import KEYS
from gemmery.codegen.spec.errors import GemmeryError

# These name code to fetch and run, or a quantiser's library.
_FOREIGN = (*KEYS, "auto_map", "custom_pipelines", "trust_remote_code")
_MOST = {"layer": 2**12, "block": 2**12, "depth": 2**12, "experts": 2**14}  # by a word of the field that counts them
_TASKS = ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM")


class Stack(NamedTuple):
    """The sizes of a module that holds all of a block's experts, as tensors of three axes."""

    experts: int
    hidden: int
    width: int
    gated: bool
    transposed: bool  # whether each matrix is [K, N]
    interleaved: bool  # whether the gate's and the up projection's rows alternate
    biased: bool

    @property
    def first(self) -> str:
        return "gate_up_proj" if self.gated else "up_proj"


def class_and_config(stated: Mapping[str, Any]) -> tuple[Any, Any]:
    """By its `model_type`, or else by the class that it names, as checkpoints of one architecture often differ."""
    kind, listed = stated.get("model_type"), stated.get("architectures")
    named = [_model_class(name) for name in listed] if isinstance(listed, list) else []
    if isinstance(kind, str) and kind in transformers.CONFIG_MAPPING:
        configured = transformers.CONFIG_MAPPING[kind]
    elif not (configured := next((one.config_class for one in named if one), None)):
        raise GemmeryError(
            f"transformers {transformers.__version__} does not know the architecture {kind!r:.60}, and a checkpoint's "
            "own code is never run; install a transformers that does, or log the model's GEMMs instead"
        )
    fields = _harmless(stated) | {"model_type": configured.model_type}
    with building():
        config = configured.from_dict(fields)
        mappings = [getattr(transformers, f"MODEL_FOR_{task}_MAPPING") for task in _TASKS]
        mappings = [*(mappings[1::-1] if "text_config" in fields else mappings[:2]), mappings[2]]
        offered = [one[configured] for one in (*mappings, transformers.MODEL_MAPPING) if configured in one]
        found = next((one for one in named if one and one.config_class is configured), offered[0] if offered else None)
    if found is None:
        raise GemmeryError(f"transformers has no model for {kind!r:.60}; give the configuration of the whole model")
    return found[0] if isinstance(found, tuple) else found, config


def on_meta(kind: Any, config: Any) -> Any:
    with building(), torch.device("meta"):
        return kind(config)


@contextmanager
def building() -> Iterator[None]:
    """transformers meets a wrong field with an error of any kind. Its advice on running a model does not apply."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except GemmeryError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:300]
        raise GemmeryError(
            f"transformers cannot build it ({type(error).__name__}: {reason}); check its fields"
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def _model_class(name: object) -> Any:
    found = getattr(transformers, name, None) if isinstance(name, str) and name[:1].isupper() else None
    is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
    return found if is_model and getattr(found, "config_class", None) else None


def _harmless(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Without what would have transformers fetch or run anything, such as an attention kernel from a hub."""
    if isinstance(fields.get("backbone"), str) and not fields.get("backbone_config"):
        raise GemmeryError(f"its backbone, {fields['backbone']!r:.60}, is described elsewhere; add a backbone_config")
    kept = {}
    for key, value in fields.items():
        most = next((most for word, most in _MOST.items() if word in key and key.startswith(("n", "dep"))), None)
        if most and isinstance(value, int) and value > most:
            raise GemmeryError(f"{key} is {value}; give at most {most}")
        if key not in _FOREIGN and "_implementation" not in key and not key.startswith("_"):
            kept[key] = _decoded(value)
    return kept


def _decoded(value: Any) -> Any:
    """transformers writes a number that JSON lacks as an object."""
    if isinstance(value, dict):
        return float(value["__float__"]) if value.keys() == {"__float__"} else _harmless(value)
    return [_decoded(one) for one in value] if isinstance(value, list) else value


def is_transposed(module: nn.Module) -> bool:
    """Whether it is the linear layer of GPT-2 and its kin, whose weight is [K, N]."""
    return isinstance(module, transformers.Conv1D)


def stack_of(module: nn.Module) -> Stack | None:
    own = {name: tuple(tensor.shape) for name, tensor in module.named_parameters(recurse=False) if tensor.dim() == 3}
    if own.keys() not in ({"gate_up_proj", "down_proj"}, {"up_proj", "down_proj"}):
        return None
    gated, (experts, *down) = "gate_up_proj" in own, own["down_proj"]
    # With a gate, the shapes tell: [2I, H] and [H, I], or [H, 2I] and [I, H].
    transposed = own["gate_up_proj"][2] == 2 * down[0] if gated else getattr(module, "is_transposed", False)
    hidden, width = down[::-1] if transposed else down
    interleaved = not getattr(module, "is_concatenated", True)
    return Stack(experts, hidden, width, gated, transposed, interleaved, hasattr(module, "down_proj_bias"))


class Keys:
    """transformers renames and joins a checkpoint's tensors as it loads them."""

    def __init__(self, model: Any) -> None:
        self._prefix, self._own = model.base_model_prefix, dict(model.named_parameters(remove_duplicate=False))
        transforms = get_model_conversion_mapping(model, add_legacy=False)
        self._forward = self._split(transforms)
        self._backward = self._split([one.reverse_transform() for one in reversed(transforms)])

    @staticmethod
    def _split(transforms: list[Any]) -> tuple[list[Any], list[Any]]:
        converters = [one for one in transforms if isinstance(one, WeightConverter)]
        return [one for one in transforms if not isinstance(one, WeightConverter)], converters

    def renamed(self, stored: str) -> str:
        """A checkpoint's key in the model's terms, but not joined with others."""
        return str(rename_source_key(stored, self._forward[0], [], self._prefix, self._own)[0])

    def joined(self, stored: str) -> tuple[str, int]:
        """The parameter that a checkpoint's tensor becomes, and its place among those that are joined into it."""
        renamings, converters = self._forward
        key, pattern = rename_source_key(stored, renamings, converters, self._prefix, self._own)
        places = (one.source_patterns.index(pattern) for one in converters if pattern in one.source_patterns)
        return key, next(places, 0)

    def converted(self, tensors: Mapping[str, Any], model: Any) -> dict[str, Any]:
        """Tensors that transformers splits, joins or permutes, as it would leave them."""
        renamings, converters = self._forward
        work: dict[str, Any] = {}
        for stored in sorted(tensors):
            key, pattern = rename_source_key(stored, renamings, converters, self._prefix, self._own)
            converter = next(one for one in converters if pattern in one.source_patterns)
            work.setdefault(key, deepcopy(converter)).add_tensor(key, stored, pattern, tensors[stored])
        made = (
            pair for key, one in work.items() for pair in one.convert(key, model=model, config=model.config).items()
        )
        return {key: tensor[0] if isinstance(tensor, list) else tensor for key, tensor in made}

    def stored(self, key: str) -> list[str]:
        """The tensors from which a parameter is made. A `*` stands for each expert's number."""
        renamings, converters = self._backward
        keys = [key]
        for converter in converters:
            renamed, matched = converter.rename_source_key(key)
            if matched:
                keys = [renamed.replace(converter.target_patterns[0], one) for one in converter.target_patterns]
                break
        return [rename_source_key(one, renamings, [])[0] for one in keys]
