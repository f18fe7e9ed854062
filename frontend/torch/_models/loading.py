"""`load`: transformers builds the model and reads its wide tensors, and the low-bit ones go to their modules."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor

from gemmery._checkpoints import Checkpoint, Module, Quantisation, Scheme
from gemmery._checkpoints.shards import Shards
from gemmery._checkpoints.skeleton import Stack, building, class_and_config, is_transposed, on_meta
from gemmery._checkpoints.storage import matrix_of, own_encoding
from gemmery._quantized.matrix import Quantized
from gemmery.codegen.spec.dtypes import DType
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.formats import TENSOR
from gemmery.torch._call import FLOATS
from gemmery.torch._models.modules import Activations, QuantizedExperts, QuantizedLinear, QuantizedWeight, become
from gemmery.torch._models.quantizing import read_directly, state_formats
from gemmery.torch._models.stacks import biases_of, formula_of, halves, stack_of
from gemmery.torch._models.stored import Layer, as_they_were, quantised_layers

# These serve to round activations or a key-value cache, which lose nothing by staying wide.
_ROUNDING = re.compile(
    r"(input|output|activation|[kvq]|kv|prob)_(global_)?(scale(_ub|_2)?|zero_point)|[kv]_bias|weight_shape"
)
_LINEAR = ("Linear", "FalconLinear")  # transformers' other subclasses of nn.Linear compute something else
_INPUT_SCALES = ("input_scale", "activation_scale")


def loaded(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype | None, activations: bool) -> Any:
    folder, quantisation = checkpoint.path.parent, checkpoint.quantisation()
    for statement in quantisation.statements.values():
        if statement.obstacle:
            raise GemmeryError(
                f"its quantisation ({statement.method}) has {statement.obstacle}; use another checkpoint"
            )
    kind, config = class_and_config(checkpoint.config)
    skeleton = on_meta(kind, config)
    tensors = as_they_were(Shards(folder), skeleton)
    layers, taken = quantised_layers(tensors, skeleton)
    state = {key: tensors[key] for key in tensors if key not in taken}
    if any("data" in own[0].keys for own in layers.values()):  # saving may have renamed or joined their empty weights
        state = {key: tensor for key, tensor in state.items() if tensor.numel() or key in skeleton.state_dict()}
    if device.type == "cpu":  # or the model would change with its files
        state = {key: tensor.clone() for key, tensor in state.items()}
    dtype = dtype or _own_type(config, state.values())
    reader = _Reader(tensors, quantisation, device, dtype, activations)

    for name in layers:  # a stand-in with no memory, so that transformers neither misses a weight nor makes one
        for own, tensor in skeleton.get_submodule(name).named_parameters(recurse=False):
            if f"{name}.{own}" not in state and (tensor.dim() == 3 or _is_held(own, layers[name])):
                state[f"{name}.{own}"] = torch.zeros((), dtype=dtype).expand(tensor.shape)
    model = _assembled(kind, config, state, dtype, skeleton, strict=bool(layers))
    for name, own in layers.items():
        module = model.get_submodule(name)
        if stack := stack_of(module):
            reader.fill_experts(name, module, stack, own)
        else:
            reader.fill_linear(name, module, own[0])
    for layer in read_directly(model):
        if isinstance(layer, QuantizedLinear):
            layer.shows_values = True
    state_formats(model)
    model.name_or_path = model.config.name_or_path = str(folder)
    if model.can_generate() and (folder / "generation_config.json").exists():
        with building():
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model.to(device)


def _is_held(name: str, layers: Sequence[Layer]) -> bool:
    return name == "weight" or (name.endswith("bias") and "bias" in layers[0].keys)


def _own_type(config: Any, tensors: Iterable[Tensor]) -> torch.dtype:
    found = (tensor.dtype for tensor in tensors if tensor.dim() > 1)
    offered = (config.get_text_config().dtype, config.dtype, *found)
    return next((one for one in offered if one in FLOATS), torch.bfloat16)


def _assembled(
    kind: Any, config: Any, state: dict[str, Tensor], dtype: torch.dtype, skeleton: Any, strict: bool
) -> Any:
    for key, tensor in state.items():
        if tensor.dim() > 1 and tensor.element_size() == 1 and tensor.dtype is not torch.bool and "weight" in key:
            raise GemmeryError(f"{key} is {tensor.dtype} and has no scales; check that no file is missing")
    with building():
        model, report = kind.from_pretrained(
            None, config=config, state_dict=state, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True
        )
    for key, given, expected in sorted(report["mismatched_keys"]):
        raise GemmeryError(f"{key} is {tuple(given)}, and the configuration implies {tuple(expected)}; mend that")
    for key in sorted(report["missing_keys"]):
        raise GemmeryError(f"its files have no {key}; check that none is missing, and that they belong together")
    modules = dict(skeleton.named_modules())
    for key in sorted(report["unexpected_keys"]) if strict else ():
        owner, _, name = key.rpartition(".")
        if not _ROUNDING.fullmatch(name) and (owner in modules or "scale" in name) and "bias" not in name:
            raise GemmeryError(f"{key} is not understood, and may change what the model computes")
    return model


@contextmanager
def _about(layer: Layer) -> Iterator[None]:
    try:
        yield
    except GemmeryError as error:
        raise GemmeryError(f"{layer.prefix}: {error}") from None


class _Reader:
    def __init__(
        self, tensors: Mapping[str, Tensor], quantisation: Quantisation, device: torch.device, dtype: torch.dtype,
        activations: bool,
    ) -> None:  # fmt: skip
        self._tensors, self._quantisation, self._device, self._dtype = tensors, quantisation, device, dtype
        self._activations = activations
        self._inferred: dict[str, Scheme] = {}  # by module, where the configuration is silent

    def fill_linear(self, name: str, module: Any, layer: Layer) -> None:
        with _about(layer):
            groups = module.n_groups if type(module).__name__ == "DeepseekV4GroupedLinear" else 0
            if type(module).__name__ not in _LINEAR and not is_transposed(module) and not groups:
                raise GemmeryError(
                    f"its class is {type(module).__name__}, and only linear layers and experts can be low-bit; "
                    "use a checkpoint that leaves it out"
                )
            n, k = module.weight.shape[:: -1 if is_transposed(module) else 1]
            grouped = groups and "data" in layer.keys
            matrix, bias, activations = self._read(name, layer, (groups, n // groups, k) if grouped else (n, k))
            if groups and not grouped:
                matrix = _mapped(lambda each: each.unflatten(0, (groups, -1)), matrix)
        if bias is None or (module.bias is None and not bias.any()):  # GPTQ stores zeros for none
            bias = module.bias  # which transformers has read, if it is stored under another name
        become(module, QuantizedLinear).hold(matrix, bias, self._dtype, activations)

    def fill_experts(self, name: str, module: Any, stack: Stack, layers: Sequence[Layer]) -> None:
        if (formula := formula_of(module, stack)) is None:
            raise GemmeryError(f"{name} is a {type(module).__name__}, whose experts compute what no formula says")
        found, activations = defaultdict[str, dict[int | None, tuple[Quantized, Any]]](dict), None
        # The deepest first, since its scales tell the most about the format.
        for layer in sorted(layers, key=lambda one: (one.part == "down") != (stack.width > stack.hidden)):
            n, k = (stack.hidden, stack.width) if layer.part == "down" else (stack.width, stack.hidden)
            shape = (*[stack.experts] * (layer.expert is None), n * (1 + (layer.part == "gate_up")), k)
            with _about(layer):
                if layer.expert is None and "weight" in layer.keys and "data" not in layer.keys and shape[-2] == k:
                    raise GemmeryError("its matrices are square, so it cannot be told whether they are transposed")
                matrix, bias, activations = self._read(name, layer, shape)
                if activations and activations.scale is not None:
                    raise GemmeryError("experts' inputs cannot have calibrated scales; leave activations out")
            found[layer.part][layer.expert] = matrix, bias
        whole = {part: _stacked(name, part, found.pop(part), stack.experts) for part in list(found)}
        if "gate_up" in whole:
            matrix, bias = whole.pop("gate_up")
            cuts = zip(halves(matrix, stack), [None] * 2 if bias is None else halves(bias, stack), strict=True)
            whole |= {
                part: (_mapped(Tensor.contiguous, one), own) for part, (one, own) in zip(_PARTS, cuts, strict=False)
            }
        parts = _PARTS[not stack.gated :]
        if lacking := [part for part in parts if part not in whole]:
            raise GemmeryError(f"{name} has no low-bit {lacking[0]} projection, and its experts run as one layer")
        matrices = _alike(name, [whole[part][0] for part in parts])
        biases = [whole[part][1] for part in parts]
        biases = (
            biases_of(module, stack) if not stack.biased or biases[0] is None else [each.clone() for each in biases]
        )
        held = [QuantizedWeight().hold(*each, self._dtype, activations) for each in zip(matrices, biases, strict=True)]
        become(module, QuantizedExperts).hold(formula, *[None] * (not stack.gated), *held)

    def _read(self, name: str, layer: Layer, shape: tuple[int, ...]) -> tuple[Quantized, Any, Activations | None]:
        held = {own: self._tensors[key].to(self._device, copy=True) for own, key in layer.keys.items()}
        scheme = self._quantisation.scheme_of(Module([layer.prefix, name]))
        if "data" in held:  # if only a part of the model was given to `swap`, its configuration was out of reach
            if scheme is None and name not in self._inferred:
                self._inferred[name] = Scheme(own_encoding(held, shape))
            scheme, storage = scheme or self._inferred[name], "gemmery"
        elif scheme is None:
            raise GemmeryError("it is stored quantised, but the configuration does not say how; restore that")
        else:
            storage = next(iter(self._quantisation.statements.values())).storage
        matrix = matrix_of(held, storage, scheme.weights, shape, DType.parse(self._dtype))
        bias = held.pop("bias").to(self._dtype) if "bias" in held else None
        if bias is not None and bias.shape != shape[:-1]:
            raise GemmeryError(f"its bias is {tuple(bias.shape)}, and the configuration implies {shape[:-1]}")
        if unknown := sorted(own for own in held if not _ROUNDING.fullmatch(own)):
            raise GemmeryError(f"its {unknown[0]} cannot be honoured; use a checkpoint without it")
        return matrix, bias, _activations(scheme, matrix, held) if self._activations else None


_PARTS = ("gate", "up", "down")


def _activations(scheme: Scheme, matrix: Quantized, held: Mapping[str, Tensor]) -> Activations | None:
    if (stated := scheme.activations) is None:
        return None
    scale = next((held[name] for name in _INPUT_SCALES if name in held), None)
    name = stated.name.replace(scheme.weights.element, matrix.format.partition("/")[0])
    if not stated.zero_point and stated.format(DType.F32):
        if (
            scale is not None
            and scale.numel() == 1
            and (stated.element, stated.block) == (scheme.weights.element, TENSOR)
        ):
            return Activations(name, scale.float().reshape(1, 1))
        if scale is None and stated.dynamic:
            return Activations(name)
    raise GemmeryError(
        f"its calibrated or asymmetric activations in {stated} cannot be honoured; leave activations out"
    )


def _mapped(change: Any, matrix: Quantized) -> Quantized:
    return Quantized(matrix.format, *(None if each is None else change(each) for each in matrix._parts))


def _stacked(name: str, part: str, found: Mapping[int | None, tuple[Quantized, Any]], count: int) -> Any:
    """All the experts' matrices as one, and their biases if they have any."""
    if None in found:
        return found[None]
    if found.keys() != set(range(count)):
        raise GemmeryError(f"{name} has {count} experts, and {len(found)} low-bit {part} projections; check its files")
    matrices, biases = zip(*(found[at] for at in range(count)), strict=True)
    matrices = _alike(name, matrices)
    arrays = zip(*(one._parts for one in matrices), strict=True)
    made = Quantized(matrices[0].format, *(None if each[0] is None else torch.stack(each) for each in arrays))
    return made, None if biases[0] is None else torch.stack(biases)


def _alike(name: str, matrices: Sequence[Quantized]) -> Any:
    """With their scales in one type."""
    if len(formats := {one.format + " with zero points" * (one.zeros is not None) for one in matrices}) > 1:
        raise GemmeryError(f"{name} has {' and '.join(sorted(formats))}, and its experts run as one layer")
    if len({one.scales.dtype for one in matrices}) == 1:
        return matrices
    return [Quantized(one.format, one.data, one.scales.float(), one.zeros) for one in matrices]
