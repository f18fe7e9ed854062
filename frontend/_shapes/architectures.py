"""The linear layers of each kind of transformer, as one GPU of a tensor-parallel group runs them."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from gemmery._shapes.values import whole
from gemmery.codegen.spec.errors import GemmeryError, unknown


class Layer(NamedTuple):
    name: str
    n: int
    k: int
    repeats: int
    bias: bool = False
    activation: str | None = None
    experts: int | None = None
    experts_per_token: int = 1
    quantised: bool = True  # if the model is
    layout: str = "rcr"


class _Kind(NamedTuple):
    gated: bool = True
    head: bool = True
    biased: tuple[str, ...] = ()  # of "qkv", "out", "mlp" and "head", unless the configuration says otherwise
    head_size: int | None = None  # where its default is not the hidden size over the heads
    experts: bool = False
    latent: bool = False
    layout: str = "rcr"  # of all but the head
    widening: int | None = None  # the intermediate size over the hidden one, where it may be left out


_ALL = ("qkv", "out", "mlp")
_KINDS = {
    name: kind
    for names, kind in {
        "llama mistral ministral phi3 granite olmo olmo2 cohere cohere2 internlm2 smollm3": _Kind(),
        "qwen2 qwen2_vl qwen2_vl_text qwen2_5_vl qwen2_5_vl_text": _Kind(biased=("qkv",)),
        "qwen3 qwen3_vl_text": _Kind(head_size=128),
        "gemma gemma2 gemma3_text": _Kind(head_size=256),
        "mixtral qwen3_moe qwen3_vl_moe_text olmoe granitemoe llama4_text": _Kind(experts=True),
        "qwen2_moe": _Kind(biased=("qkv",), experts=True),
        "gpt_oss": _Kind(biased=_ALL, experts=True),
        "deepseek_v2 deepseek_v3 kimi_k2": _Kind(experts=True, latent=True),
        "gpt_neox starcoder2 opt": _Kind(gated=False, biased=_ALL),
        "phi": _Kind(gated=False, biased=(*_ALL, "head")),
        "gpt2": _Kind(gated=False, biased=_ALL, layout="rrr", widening=4),  # its Conv1D stores [K, N]
        "bert roberta xlm-roberta camembert electra mpnet distilbert vit": _Kind(gated=False, head=False, biased=_ALL),
    }.items()
    for name in names.split()
}
_SPELLINGS = {
    "hidden_size": ("dim", "n_embd"),
    "intermediate_size": ("ffn_dim", "hidden_dim", "n_inner"),
    "num_attention_heads": ("n_heads", "n_head"),
    "num_hidden_layers": ("n_layers", "n_layer"),
    "num_experts": ("num_local_experts", "n_routed_experts"),
    "hidden_act": ("activation_function", "activation"),
}
# A text_config is saved without the fields that equal its class's defaults.
_FIELDS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
_LEFT_OUT = {
    "llama": (4096, 11008, 32, 32, None, 32000),
    "mistral": (4096, 14336, 32, 32, 8, 32000),
    "qwen2": (4096, 22016, 32, 32, 32, 151936),
    "gemma": (3072, 24576, 28, 16, 16, 256000),
    "gemma2": (2304, 9216, 26, 8, 4, 256000),
    "gemma3_text": (2304, 9216, 26, 8, 4, 262208),
}
_ACTIVATIONS = {
    **{"gelu": "gelu", "relu": "relu", "silu": "silu", "swish": "silu", "quick_gelu": "fastgelu"},
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
}


def completed(text_config: Mapping[str, Any]) -> dict[str, Any]:
    defaults = _LEFT_OUT.get(str(text_config.get("model_type")), ())
    return {**dict(zip(_FIELDS.split(), defaults, strict=False)), **text_config}


class Model:
    def __init__(self, config: Mapping[str, Any], tp: int) -> None:
        self._config, self._tp = config, tp
        name = config.get("model_type")
        if not isinstance(name, str):
            raise GemmeryError("model_type is missing; give a Hugging Face config.json, or a table of shapes")
        if name not in _KINDS:
            raise GemmeryError(f"{unknown('architecture', name, sorted(_KINDS))}, or log the model's GEMMs instead")
        self._kind = _KINDS[name]
        self._hidden, self._depth = self._size("hidden_size"), self._size("num_hidden_layers", 1)
        if self._kind.widening and self._get("intermediate_size") is None:
            self._config = {**config, "intermediate_size": self._kind.widening * self._hidden}

    def layers(self) -> Iterator[Layer]:
        yield from (layer._replace(layout=self._kind.layout) for layer in self._blocks())
        if self._kind.head:
            words, width = -(-self._size("vocab_size") // self._tp), self._size("word_embed_proj_dim", self._hidden)
            yield Layer("head", words, width, 1, "head" in self._kind.biased, quantised=False)

    def _blocks(self) -> Iterator[Layer]:
        yield from self._latent_attention() if self._kind.latent else self._attention()
        sparse = self._sparse_layers() if self._kind.experts else 0
        if not self._kind.experts and self._size("num_experts", 0) > 1:
            raise GemmeryError("the model has experts, which its model_type has not; log its GEMMs instead")
        if sparse < self._depth:
            width = self._split("intermediate_size_mlp" if self._get("intermediate_size_mlp") else "intermediate_size")
            yield from self._mlp("", width, self._depth - sparse)
        if sparse:
            yield from self._experts(sparse)

    def _attention(self) -> Iterator[Layer]:
        heads, own = self._size("num_attention_heads"), self._split("num_attention_heads")
        shared = self._size("num_key_value_heads", heads)
        if shared % self._tp and self._tp % shared:
            raise GemmeryError(f"{shared} key-value heads cannot be shared among {self._tp} GPUs; choose another tp")
        size = self._size("head_dim", self._kind.head_size or (None if self._hidden % heads else self._hidden // heads))
        yield Layer("qkv", (own + 2 * max(1, shared // self._tp)) * size, self._hidden, self._depth, self._bias("qkv"))
        yield Layer("attention_out", self._hidden, own * size, self._depth, self._bias("out"))

    def _latent_attention(self) -> Iterator[Layer]:
        """The projections down to the latents are whole on each GPU, and run as one."""
        heads, queries, latent = (
            self._split("num_attention_heads"),
            self._size("q_lora_rank", 0),
            self._size("kv_lora_rank"),
        )
        plain, rotary, value = map(self._size, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
        yield Layer("qkv_down", queries + latent + rotary, self._hidden, self._depth)
        yield Layer("q_up", heads * (plain + rotary), queries or self._hidden, self._depth)
        yield Layer("kv_up", heads * (plain + value), latent, self._depth)
        yield Layer("attention_out", self._hidden, heads * value, self._depth)

    def _mlp(self, prefix: str, width: int, count: int) -> Iterator[Layer]:
        bias = self._bias("mlp")
        if self._kind.gated:
            yield Layer(f"{prefix}gate_up", 2 * width, self._hidden, count, bias)
        else:
            yield Layer(f"{prefix}up", width, self._hidden, count, bias, _ACTIVATIONS.get(str(self._get("hidden_act"))))
        yield Layer(f"{prefix}down", self._hidden, width, count, bias)

    def _experts(self, count: int) -> Iterator[Layer]:
        experts, active = self._size("num_experts"), self._size("num_experts_per_tok")
        width = self._split("moe_intermediate_size" if self._get("moe_intermediate_size") else "intermediate_size")
        yield Layer("router", experts, self._hidden, count, self._bias("mlp"), quantised=False)
        for layer in self._mlp("experts_", width, count):
            yield layer._replace(experts=experts, experts_per_token=active)
        if self._get("shared_expert_intermediate_size"):
            yield from self._mlp("shared_", self._split("shared_expert_intermediate_size"), count)
        elif shared := self._size("n_shared_experts", int(self._config["model_type"] == "llama4_text")):
            yield from self._mlp("shared_", shared * width, count)

    def _sparse_layers(self) -> int:
        """How many layers have experts."""
        step = self._size("decoder_sparse_step", 1) * self._size("interleave_moe_layer_step", 1)
        dense = self._get("mlp_only_layers")
        sparse = (self._depth - self._size("first_k_dense_replace", 0)) // step - len(
            dense if isinstance(dense, list) else ()
        )
        # A configuration that leaves out its depth still has experts.
        return max(sparse, 1)

    def _bias(self, part: str) -> bool:
        own = {"qkv": ("qkv_bias", "attention_bias"), "out": ("attention_bias",), "mlp": ("mlp_bias",)}[part]
        given = (self._get(name) for name in (*own, "use_bias", "enable_bias"))
        return next((value for value in given if isinstance(value, bool)), part in self._kind.biased)

    def _get(self, name: str) -> object:
        values = (self._config.get(key) for key in (name, *_SPELLINGS.get(name, ())))
        return next((value for value in values if value is not None), None)

    def _size(self, name: str, default: int | None = None) -> int:
        value = self._get(name)
        return default if value is None and default is not None else whole(name, value, int(default != 0))

    def _split(self, name: str) -> int:
        size = self._size(name)
        if size % self._tp:
            raise GemmeryError(f"{name}, {size}, cannot be split among {self._tp} GPUs; choose a tp that divides it")
        return size // self._tp
