"""A checkpoint's configuration, and every place in its files where a quantisation may be stated."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gemmery._checkpoints.dialects import read_statement
from gemmery._checkpoints.modules import Quantisation
from gemmery._checkpoints.schemes import MXFP4, Encoding, Scheme
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.formats import Block

CONFIG = "config.json"
# Files beside it, and the method that each stands for unless it names one.
COMPANIONS = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_map.json": "quanto",
    "quantization_config.json": None,
}
KEYS = ("quantization_config", "compression_config", "quantization")
_TOP = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "top_k_experts",
    "moe_top_k",
    "moe_topk",
    "moe_k",
    "num_selected_experts",
    "top_k",
)


class Checkpoint(NamedTuple):
    path: Path  # of its configuration
    config: dict[str, Any]

    def quantisation(self) -> Quantisation:
        """Raises if any statement is not understood."""
        stated, experts = dict(self._statements()), self._experts()
        own, beside = stated.get("quantization_config"), stated.get("hf_quant_config.json")
        if isinstance(own, dict) and own.get("quant_method") == "gemmery":
            # It was saved last. Other files are left from the checkpoint that the model was loaded from.
            return Quantisation({"quantization_config": read_statement(own)})
        if isinstance(own, dict) and isinstance(beside, dict) and isinstance(added := beside.get("quantization"), dict):
            # ModelOpt's file has only what it added to an fp8 checkpoint, and the configuration has both.
            layers = own.get("quantized_layers")
            if own.get("quant_method") == "fp8" and layers and layers == added.get("quantized_layers"):
                del stated["hf_quant_config.json"]
        return Quantisation({place: read_statement(one, experts) for place, one in stated.items()})

    def _experts(self) -> Scheme | None:
        """DeepSeek-V4 states its routed experts' type apart."""
        text = self.config.get("text_config")
        dtype = (text if isinstance(text, dict) else {}).get("expert_dtype", self.config.get("expert_dtype"))
        if dtype not in (None, "fp8", "fp4"):
            raise GemmeryError(f"its quantisation (expert_dtype {dtype!r:.40}) is not understood")
        return Scheme(MXFP4, Encoding("e4m3", Block(1, 128), dynamic=True)) if dtype == "fp4" else None

    def _statements(self) -> Iterator[tuple[str, object]]:
        for prefix, part in (("", self.config), ("text_config.", self.config.get("text_config"))):
            if isinstance(part, dict):
                yield from ((prefix + key, part[key]) for key in KEYS if part.get(key))
        # A configuration under another name may share its folder with other models' files.
        for name, method in COMPANIONS.items() if self.path.name == CONFIG else ():
            if (file := self.path.with_name(name)).is_symlink() or file.exists():
                yield name, {"quant_method": method} | _object_in(file)


def read_checkpoint(path: Path, text: str | None = None) -> Checkpoint:
    """From its `config.json`, whose text may have been read already."""
    return Checkpoint(path, _object_in(path, text))


def experts_per_token(config: object) -> int:
    """From a transformers configuration. The most, where blocks differ."""
    for name in _TOP:
        value = getattr(config, name, None)
        if isinstance(value := max(value) if isinstance(value, list) and value else value, int) and value > 0:
            return value
    raise GemmeryError("it does not say how many experts a token takes; add num_experts_per_tok")


def _text_of(path: Path) -> str:
    data = path.read_bytes()
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")


def _object_in(path: Path, text: str | None = None) -> dict[str, Any]:
    try:
        found = json.loads(_text_of(path) if text is None else text)
    except FileNotFoundError:
        raise GemmeryError(f"cannot read {path}: there is no such file; give the folder of a whole model") from None
    except OSError as error:
        raise GemmeryError(f"cannot read {path}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise GemmeryError(f"{path}, line {error.lineno}: this is not valid JSON ({error.msg}); mend it") from None
    except (ValueError, RecursionError) as error:
        raise GemmeryError(f"{path}: this is not valid JSON ({error}); mend it") from None
    if not isinstance(found, dict):
        raise GemmeryError(f"{path} holds no JSON object; restore it from the checkpoint")
    return found
