"""`transformers` models at their published sizes, with random bf16 weights."""

import copy
from typing import Any

import torch
import transformers


def _decoder(hidden: int, inner: int, layers: int, heads: int, kv_heads: int, words: int, **more: Any) -> Any:
    names = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
    return dict(zip(names.split(), (hidden, inner, layers, heads, kv_heads, words), strict=True)) | more


TIED = {"tie_word_embeddings": True}
SIZES: dict[str, tuple[str, dict[str, Any]]] = {
    "Llama 8B": ("llama", _decoder(4096, 14336, 32, 32, 8, 128256)),
    "Mistral 7B": ("mistral", _decoder(4096, 14336, 32, 32, 8, 32768, sliding_window=None)),
    "Qwen3 0.6B": ("qwen3", _decoder(1024, 3072, 28, 16, 8, 151936, head_dim=128, **TIED)),
    "Phi-3 3.8B": ("phi3", _decoder(3072, 8192, 32, 32, 32, 32064)),
    "Qwen2 1.5B": ("qwen2", _decoder(1536, 8960, 28, 12, 2, 151936, **TIED)),
    "Gemma 2B": ("gemma", _decoder(2048, 16384, 18, 8, 1, 256000, head_dim=256)),
    "GPT-2 0.8B": ("gpt2", {"n_embd": 1280, "n_layer": 36, "n_head": 20, "n_positions": 2048}),
    "Llama 1B": ("llama", _decoder(2048, 8192, 16, 32, 8, 128256, **TIED)),
}
_TINY = {
    **_decoder(192, 192, 1, 2, 2, 192, head_dim=96),
    **{"n_embd": 192, "n_layer": 1, "n_head": 2},
}


def make(name: str, device: str, layers: int | None = None) -> Any:
    """On the CPU it is tiny, since the simulator runs it."""
    family, sizes = SIZES[name]
    if device == "cpu":
        sizes = {key: _TINY.get(key, value) for key, value in sizes.items()} | {"vocab_size": _TINY["vocab_size"]}
    elif layers:
        sizes = sizes | {"n_layer" if family == "gpt2" else "num_hidden_layers": layers}
    config = transformers.AutoConfig.for_model(family, **sizes, pad_token_id=0, bos_token_id=1, eos_token_id=2)
    if family == "gpt2":  # gradients could not be compared
        config.attn_pdrop = config.embd_pdrop = config.resid_pdrop = 0.0
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for key, parameter in model.named_parameters():
        if key.endswith("bias"):  # they start at zero, where one that was dropped would not show
            torch.nn.init.normal_(parameter, std=0.02)
    return model


def twin(model: Any) -> Any:
    """Other modules, with the very same parameters."""
    return copy.deepcopy(model, {id(each): each for each in model.parameters()})


def tokens(model: Any, *shape: int) -> Any:
    drawn = torch.randint(3, model.config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
    return drawn.to(model.device)
