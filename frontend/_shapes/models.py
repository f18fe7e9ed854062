"""A Hugging Face `config.json`."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from gemmery._shapes.architectures import Layer, Model, completed
from gemmery._shapes.shape import PER_TENSOR, Defaults, Ms, Scales, Shape, ShapeFile, Types, fused
from gemmery._shapes.values import whole
from gemmery.codegen.spec.definition import define
from gemmery.codegen.spec.dtypes import DType
from gemmery.codegen.spec.errors import GemmeryError

USUAL_MS = range(1, 8193)


class _Numbers(NamedTuple):
    """How a layer's matrices are stored."""

    dtypes: Types
    scales: Scales = (None, None)
    scale_block: tuple[int, int, int] | None = None
    native_fp8: bool = False


def read(config: Mapping[str, Any], defaults: Defaults) -> ShapeFile:
    """Each shape's origin is its layer's name."""
    text = completed(config["text_config"]) if isinstance(config.get("text_config"), dict) else config
    layers = list(Model({"model_type": config.get("model_type"), **text}, defaults.tp).layers())
    stated = (part.get(name) for part in (text, config) for name in ("dtype", "torch_dtype"))
    a, b = defaults.dtypes or (DType.parse(next(filter(None, stated), DType.F16)),) * 2
    plain = quantised = _Numbers(Types(a, b, define(a, b).outs[0]))
    scheme = config.get("quantization_config") or text.get("quantization_config")
    if scheme and not defaults.dtypes:
        quantised = _quantised(scheme, plain.dtypes.out)
    shapes = [_shape(layer, defaults.ms or USUAL_MS, quantised if layer.quantised else plain) for layer in layers]
    towers = [name for name in ("vision", "audio") if config.get(f"{name}_config")]
    return ShapeFile(shapes, Counter(f"tower for {name}" for name in towers), is_model=True)


def _shape(layer: Layer, tokens: Ms, numbers: _Numbers) -> Shape:
    copies = layer.experts_per_token
    if isinstance(tokens, range):
        rows: Ms = range(tokens[0] * copies, tokens[-1] * copies + 1, tokens.step * copies)
    else:
        rows = tuple(m * copies for m in tokens)
    return Shape(
        rows, layer.n, layer.k, numbers.dtypes, layer.layout, groups=layer.experts, scale_block=numbers.scale_block,
        native_fp8=numbers.native_fp8, count=layer.repeats, origin=layer.name,
        **fused(numbers.scales, f"{numbers.dtypes.out}[n]" if layer.bias else None, layer.activation),
    )  # fmt: skip


def _quantised(scheme: object, out: DType) -> _Numbers:
    """The schemes in which both weights and activations have 8 bits."""
    fp8 = _Numbers(Types(DType.E4M3, DType.E4M3, out), native_fp8=True)
    match scheme:
        case {"quant_method": "fp8", "weight_block_size": [n, k]}:
            return fp8._replace(scale_block=(1, whole("weight_block_size", n, 1), whole("weight_block_size", k, 1)))
        case {"quant_method": "fp8"}:
            return fp8._replace(scales=PER_TENSOR)
        case {"quant_method": "compressed-tensors", "config_groups": dict(groups)}:
            match list(groups.values()):
                case [
                    {
                        "weights": {
                            "num_bits": 8,
                            "type": "float" | "int" as kind,
                            "strategy": "tensor" | "channel" as b,
                        },
                        "input_activations": {"num_bits": 8, "strategy": "tensor" | "token" as a},
                    }
                ]:
                    scales = ("f32[m]" if a == "token" else "f32", "f32[n]" if b == "channel" else "f32")
                    return (fp8 if kind == "float" else _Numbers(Types(DType.I8, DType.I8, out)))._replace(
                        scales=scales
                    )
    method = scheme.get("quant_method") if isinstance(scheme, dict) else scheme
    raise GemmeryError(
        f"its quantisation ({method}) is not understood; give the type in which its GEMMs run, as in --dtype {out}"
    )
