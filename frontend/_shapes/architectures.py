"""The layers of the most common architectures, from their configurations alone. `built` reads all others."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gemmery._checkpoints import Module
from gemmery._shapes.layers import Latent, Layer, Split, own_key_heads, shard
from gemmery._shapes.module_names import ModuleNames
from gemmery._shapes.shape import ShapeFile
from gemmery._shapes.values import whole
from gemmery.codegen.spec.errors import GemmeryError

_DEEPEST = 2**16


class _Kind(NamedTuple):
    gated: bool = True
    head: bool = True
    biased: tuple[str, ...] = ()  # of "qkv", "out", "mlp" and "head", unless the configuration says otherwise
    head_size: int | None = None  # where its default is not the hidden size over the heads
    own_heads: bool = False  # whether it has a key for every head, whatever num_key_value_heads says
    experts: bool = False
    latent: bool = False
    layout: str = "rcr"  # of all but the head
    widening: int | None = None  # the intermediate size over the hidden one, where it may be left out
    activation: str = "silu"  # of a gate, unless the configuration says otherwise
    gate: str | None = None  # the whole formula, where it is more than an activation


_ALL = ("qkv", "out", "mlp")
_CLAMPED = "(clamp({up}, -7.0, 7.0) + 1.0) * (min({gate}, 7.0) * sigmoid(min({gate}, 7.0) * 1.702))"
_KINDS = {
    name: kind
    for names, kind in {
        "llama mistral ministral phi3 granite olmo olmo2 cohere cohere2 internlm2 smollm3": _Kind(),
        "qwen2 qwen2_vl qwen2_vl_text qwen2_5_vl qwen2_5_vl_text": _Kind(biased=("qkv",)),
        "qwen3 qwen3_vl_text": _Kind(head_size=128),
        "gemma gemma2 gemma3_text": _Kind(head_size=256, activation="gelu_pytorch_tanh"),
        "mixtral qwen3_moe qwen3_vl_moe_text olmoe granitemoe llama4_text": _Kind(experts=True),
        "qwen2_moe": _Kind(biased=("qkv",), experts=True),
        "gpt_oss": _Kind(biased=_ALL, experts=True, gate=_CLAMPED),
        "deepseek_v2 deepseek_v3 kimi_k2": _Kind(experts=True, latent=True),
        "gpt_neox opt": _Kind(gated=False, biased=_ALL, own_heads=True),
        "starcoder2": _Kind(gated=False, biased=_ALL),
        "phi": _Kind(gated=False, biased=(*_ALL, "head")),
        "gpt2": _Kind(gated=False, biased=_ALL, own_heads=True, layout="rrr", widening=4),  # its Conv1D stores [K, N]
        "bert roberta xlm-roberta camembert electra mpnet distilbert vit": _Kind(
            gated=False, head=False, biased=_ALL, own_heads=True
        ),
    }.items()
    for name in names.split()
}
_SPELLINGS = {
    "hidden_size": ("dim", "n_embd"),
    "intermediate_size": ("ffn_dim", "hidden_dim", "n_inner"),
    "num_attention_heads": ("n_heads", "n_head"),
    "num_hidden_layers": ("n_layers", "n_layer"),
    "num_experts": ("num_local_experts", "n_routed_experts"),
    "hidden_act": ("activation_function", "activation", "hidden_activation"),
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


def text_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the language model, which may be one part of the whole."""
    if not isinstance(text := config.get("text_config"), dict):
        return dict(config)
    defaults = _LEFT_OUT.get(str(text.get("model_type")), ())
    return {"model_type": config.get("model_type"), **dict(zip(_FIELDS.split(), defaults, strict=False)), **text}


def is_listed(model_type: str) -> bool:
    return model_type in _KINDS


class ListedModel:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config, self._text = config, text_fields(config)
        self._names = ModuleNames(self._text["model_type"], isinstance(config.get("text_config"), dict))
        self._whole = self.layers(Split())

    def layers(self, split: Split) -> list[Layer]:
        return list(_Shards(self._text, split).layers())

    def modules(self, at: int, part: str, block: int, each_expert: bool) -> Iterator[Module]:
        return self._names.of(part, block, self._whole[at].experts if each_expert else None)

    def notes(self, split: Split) -> ShapeFile:
        towers = (f"tower for {name}" for name in ("vision", "audio") if self._config.get(f"{name}_config"))
        found, hidden = Counter(towers), self._whole[0].k
        if self._text.get("add_cross_attention") is True:
            found["layer of cross-attention"] = len(self._whole[0].blocks)
        if self._text.get("word_embed_proj_dim") not in (None, hidden):
            found["projection of the embeddings"] = 2
        return ShapeFile(passed_over=found)


class _Shards:
    def __init__(self, config: Mapping[str, Any], split: Split) -> None:
        self._config, self._gpus, self._tp = config, split, split.tp
        self._kind = _KINDS[config["model_type"]]
        self._hidden = self._size("hidden_size")
        self._all = range(whole("num_hidden_layers", self._size("num_hidden_layers", 1), 1, _DEEPEST))
        if self._kind.widening and self._get("intermediate_size") is None:
            self._config = {**config, "intermediate_size": self._kind.widening * self._hidden}

    def layers(self) -> Iterator[Layer]:
        yield from (layer._replace(layout=self._kind.layout) for layer in self._blocks())
        if self._kind.head:
            words, width = -(-self._size("vocab_size") // self._tp), self._size("word_embed_proj_dim", self._hidden)
            yield Layer("head", {"head": words}, width, [0], "head" in self._kind.biased)

    def _blocks(self) -> Iterator[Layer]:
        yield from self._latent_attention() if self._kind.latent else self._attention()
        sparse = self._sparse_blocks() if self._kind.experts else []
        if not self._kind.experts and self._size("num_experts", 0) > 1:
            raise GemmeryError("the model has experts, which its model_type has not; log its GEMMs instead")
        if dense := sorted({*self._all} - {*sparse}):
            width = self._split("intermediate_size_mlp" if self._get("intermediate_size_mlp") else "intermediate_size")
            yield from self._mlp("", width, dense)
        if sparse:
            yield from self._experts(sparse)

    def _attention(self) -> Iterator[Layer]:
        heads, own = self._size("num_attention_heads"), self._split("num_attention_heads")
        shared = own if self._kind.own_heads else own_key_heads(self._size("num_key_value_heads", heads), self._tp)
        size = self._size("head_dim", self._kind.head_size or (None if self._hidden % heads else self._hidden // heads))
        keys = shared * size
        yield Layer("qkv", {"q": own * size, "k": keys, "v": keys}, self._hidden, self._all, self._bias("qkv"))
        yield Layer("attention_out", {"attention_out": self._hidden}, own * size, self._all, self._bias("out"))

    def _latent_attention(self) -> Iterator[Layer]:
        """The projections down to the latents are whole on each GPU, and run as one."""
        heads, queries, latent = (
            self._split("num_attention_heads"),
            self._size("q_lora_rank", 0),
            self._size("kv_lora_rank"),
        )
        plain, rotary, value = map(self._size, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
        down = ({"q_down": queries} if queries else {}) | {"kv_down": latent + rotary}
        yield Layer("qkv_down", down, self._hidden, self._all, self._bias("qkv"))
        yield Layer("q_up", {"q_up" if queries else "q": heads * (plain + rotary)}, queries or self._hidden, self._all)
        yield Layer("kv_up", {"kv_up": heads * (plain + value)}, latent, self._all, latent=Latent(heads, plain, value))
        yield Layer("attention_out", {"attention_out": self._hidden}, heads * value, self._all, self._bias("out"))

    def _mlp(self, prefix: str, width: int, blocks: Sequence[int]) -> Iterator[Layer]:
        bias, up, down = self._bias("mlp"), f"{prefix}up", f"{prefix}down"
        if self._kind.gated:
            activation = _ACTIVATIONS.get(str(self._get("hidden_act") or self._kind.activation))
            gate = self._kind.gate or (activation and activation + "({gate}) * {up}")
            parts = {f"{prefix}gate": width, up: width}
            yield Layer(f"{prefix}gate_up", parts, self._hidden, blocks, bias, formula=gate)
        else:
            activation = _ACTIVATIONS.get(str(self._get("hidden_act")))
            formula = activation and activation + "({up})"
            yield Layer(up, {up: width}, self._hidden, blocks, bias, activation, formula=formula)
        yield Layer(down, {down: self._hidden}, width, blocks, bias, is_last=prefix == "experts_")

    def _experts(self, blocks: Sequence[int]) -> Iterator[Layer]:
        experts, active = self._size("num_experts"), self._size("num_experts_per_tok")
        field = "moe_intermediate_size" if self._get("moe_intermediate_size") else "intermediate_size"
        width = shard(field, self._size(field), self._gpus.within_expert)
        yield Layer("router", {"router": experts}, self._hidden, blocks, self._bias("mlp"), in_f32=True)
        for layer in self._mlp("experts_", width, blocks):
            yield layer._replace(experts=self._gpus.own_experts(experts), experts_per_token=active)
        if self._get("shared_expert_intermediate_size"):
            yield from self._mlp("shared_", self._split("shared_expert_intermediate_size"), blocks)
            yield Layer("shared_expert_gate", {"shared_expert_gate": 1}, self._hidden, blocks)
        elif shared := self._size("n_shared_experts", int(self._config["model_type"] == "llama4_text")):
            yield from self._mlp("shared_", shard(field, shared * self._size(field), self._tp), blocks)

    def _sparse_blocks(self) -> list[int]:
        """Those that have experts."""
        step = self._size("decoder_sparse_step", 1) * self._size("interleave_moe_layer_step", 1)
        first, every = self._size("first_k_dense_replace", 0), self._size("moe_layer_freq", 1)
        listed, dense = self._get("moe_layers"), self._get("mlp_only_layers")
        sparse = [
            at
            for at in self._all[first:]
            if (at in listed if isinstance(listed, list) else (at + 1) % step == 0 and at % every == 0)
            and not (isinstance(dense, list) and at in dense)
        ]
        # A configuration that leaves out its depth still has experts.
        return sparse if self._get("num_hidden_layers") else [0]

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
        return shard(name, self._size(name), self._tp)
