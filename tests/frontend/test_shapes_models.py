"""The shapes that follow from a model's config.json."""

import json
import sys

import pytest

from gemmery import GemmeryError
from gemmery._shapes import read_shapes
from gemmery.runtime.problem import request_of

LLAMA_70B = {
    **{"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80},
    **{"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256, "torch_dtype": "bfloat16"},
}
DEEPSEEK_V3 = {
    **{"model_type": "deepseek_v3", "hidden_size": 7168, "intermediate_size": 18432, "moe_intermediate_size": 2048},
    **{"num_attention_heads": 128, "q_lora_rank": 1536, "kv_lora_rank": 512, "v_head_dim": 128, "vocab_size": 129280},
    **{"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "num_hidden_layers": 61, "first_k_dense_replace": 3},
    **{"n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8, "torch_dtype": "bfloat16"},
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}


@pytest.fixture
def layers(tmp_path):
    def run(config, **keywords):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return {shape.origin.removeprefix("config.json:"): shape for shape in read_shapes(tmp_path, **keywords).shapes}

    return run


def weights(layers):
    return [(shape.n, shape.k) for shape in layers.values()]


def test_llama_70b_on_eight_gpus(layers):
    found = layers(LLAMA_70B, tp=8)
    assert weights(found) == [(1280, 8192), (8192, 1024), (7168, 8192), (8192, 3584), (16032, 8192)]
    assert [shape.count for shape in found.values()] == [80, 80, 80, 80, 1]
    assert {(one.ms, one.layout, one.dtypes, one.epilogue) for one in found.values()} == {
        (range(1, 8193), "rcr", ("bf16",) * 3, None)
    }


def test_fields_count_as_they_do_in_transformers(layers, tmp_path):
    assert layers(DEEPSEEK_V3 | {"attention_bias": True})["attention_out"].epilogue == "acc + bias"
    assert layers(LLAMA_70B | {"model_type": "opt", "word_embed_proj_dim": 512})["qkv"].n == 3 * 8192
    assert read_shapes(tmp_path).describe_passed_over() == "passed over 2 projections of the embeddings"
    layers(LLAMA_70B | {"model_type": "bert", "add_cross_attention": True})
    assert read_shapes(tmp_path).describe_passed_over() == "passed over 80 layers of cross-attention"


def test_key_value_heads_are_copied_where_gpus_outnumber_them(layers):
    assert layers(LLAMA_70B, tp=16)["qkv"].n == (4 + 2) * 128


def test_a_text_config_with_its_own_head_size_and_bias(layers, tmp_path):
    text = LLAMA_70B | {"model_type": "qwen2", "head_dim": 96, "torch_dtype": None}
    found = layers({"model_type": "llava", "dtype": "float32", "text_config": text, "vision_config": {"depth": 2}})
    assert weights(found)[:2] == [(80 * 96, 8192), (8192, 64 * 96)]
    assert (found["qkv"].operands, found["attention_out"].operands) == ({"bias": "f32[n]"}, {})
    assert read_shapes(tmp_path).describe_passed_over() == "passed over 1 tower for vision"


def test_a_text_config_leaves_out_its_defaults(layers):
    gemma = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    expected = [(4096, 2560), (2560, 2048), (20480, 2560), (2560, 10240), (262208, 2560)]
    assert weights(layers({"model_type": "gemma3", "text_config": gemma})) == expected
    assert layers({"text_config": gemma | {"num_attention_heads": 16, "vocab_size": 8}})["qkv"].n == (16 + 2 * 4) * 256
    llava = layers({"model_type": "llava", "text_config": {"model_type": "llama", "vocab_size": 32064}})
    assert weights(llava) == [(12288, 4096), (4096, 4096), (22016, 4096), (4096, 11008), (32064, 4096)]


def test_gpt2_stores_its_weights_by_k(layers):
    gpt2 = {"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_layer": 12, "n_inner": None, "vocab_size": 50257}
    found = layers(gpt2 | {"activation_function": "gelu_new"})
    assert weights(found) == [(2304, 768), (768, 768), (3072, 768), (768, 3072), (50257, 768)]
    assert [shape.layout for shape in found.values()] == [*["rrr"] * 4, "rcr"]
    assert (found["up"].epilogue, found["head"].epilogue) == ("gelu_tanh(acc + bias)", None)


def test_phi_has_a_bias_in_its_head(layers):
    assert layers(LLAMA_70B | {"model_type": "phi"})["head"].epilogue == "acc + bias"


def test_experts_are_packed_groups_with_a_row_for_each_choice(layers):
    mixtral = LLAMA_70B | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
    found = layers(mixtral, tp=2, m=[16, 1])
    assert list(found) == ["qkv", "attention_out", "router", "experts_gate_up", "experts_down", "head"]
    experts = found["experts_down"]
    assert (experts.ms, experts.groups, experts.n, experts.k) == ((2, 32), 8, 8192, 14336)
    assert request_of(experts.problem("gfx942")).operation.groups.ragged


def test_serving_has_absorbed_attention_an_f32_router_fused_gates_and_expert_layers(layers, tmp_path):
    layers(DEEPSEEK_V3)
    serving = read_shapes(tmp_path, tp=8, ep=8, m=[1, 48]).serving

    def forms(name):
        return [one for one in serving if one.origin == f"config.json:{name}"]

    absorbed = [
        (one.batch, one.n, one.k, one.layout) for name in ("keys", "values") for one in forms(f"absorbed_{name}")
    ]
    assert absorbed == [(16, 512, 128, "rrr"), (16, 128, 512, "rcr")]
    assert [one.dtypes for one in forms("router")] == [("bf16", "bf16", "f32"), ("f32",) * 3]
    assert {(one.n, one.epilogue) for one in forms("gate_up")} == {(4608, None), (2304, "silu(acc0) * acc1")}
    experts = {(one.grouping, one.ms, one.groups, one.n) for one in forms("experts_gate_up") + forms("experts_down")}
    assert experts == {("dispatch", (8, 384), 32, 2048), ("combine", (8, 384), 32, 7168)}
    operations = [request_of(one.problem("gfx942")).operation for one in forms("q_up")]
    assert {(one.a.dtype, one.b.dtype) for one in operations} == {
        (a, b) for a in ("bf16", "e4m3") for b in ("e4m3", "e4m3fnuz")
    }


def test_experts_are_dealt_before_they_are_split(layers):
    for ep, groups, width in (2, 128, 512), (8, 32, 2048), (32, 8, 2048):
        found = layers(DEEPSEEK_V3, tp=8, ep=ep)
        assert (found["experts_down"].groups, found["experts_down"].k, found["shared_down"].k) == (groups, width, 256)
    with pytest.raises(GemmeryError, match="256 experts cannot be dealt among 3 GPUs"):
        layers(DEEPSEEK_V3, ep=3)


def test_without_transformers_other_architectures_say_what_to_install(layers, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert layers(LLAMA_70B)
    with pytest.raises(GemmeryError, match=r"'mamba' .* `pip install torch transformers`"):
        layers({"model_type": "mamba"})


def test_deepseek_has_latent_attention_and_block_scales(layers):
    found = layers(DEEPSEEK_V3, tp=8)
    assert weights(found) == [
        *[(2112, 7168), (3072, 1536), (4096, 512), (7168, 2048), (4608, 7168), (7168, 2304), (256, 7168)],
        *[(512, 7168), (7168, 256), (512, 7168), (7168, 256), (16160, 7168)],
    ]
    assert (found["down"].count, found["shared_down"].count, found["experts_down"].ms) == (3, 58, range(8, 65537, 8))
    operation = request_of(found["q_up"].problem("gfx942")).operation
    assert (operation.a.dtype, operation.scale_block, found["head"].dtypes.a) == ("e4m3fnuz", (1, 128, 128), "bf16")


def test_an_encoder_has_biases_an_activation_and_no_head(layers):
    bert = {"model_type": "bert", "hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
    found = layers(bert | {"hidden_act": "gelu", "vocab_size": 30522})
    assert weights(found) == [(2304, 768), (768, 768), (3072, 768), (768, 3072)]
    assert [shape.epilogue for shape in found.values()] == [
        "acc + bias",
        "acc + bias",
        "gelu(acc + bias)",
        "acc + bias",
    ]


def test_a_model_with_no_dtype_says_what_is_assumed(layers, tmp_path):
    assert layers(LLAMA_70B | {"torch_dtype": None})["qkv"].dtypes.a == "f16"
    assert "f16 is assumed" in read_shapes(tmp_path).warnings[0]


def test_a_dtype_takes_the_place_of_the_models_own(layers):
    found = layers(LLAMA_70B | {"quantization_config": {"quant_method": "awq"}}, dtype="f16")
    assert {shape.dtypes for shape in found.values()} == {("f16",) * 3}


@pytest.mark.parametrize(
    ("change", "tp", "message"),
    [
        ({"model_type": None}, 1, "model_type is missing"),
        ({"hidden_size": None}, 1, "hidden_size is missing"),
        ({"intermediate_size": [1, 2]}, 1, r"intermediate_size is \[1, 2\]"),
        ({"num_attention_heads": 0}, 1, "num_attention_heads is 0"),
        ({"num_local_experts": 8}, 1, "the model has experts"),
        ({"quantization_config": {"quant_method": "hqq"}}, 1, r"its quantisation \(hqq\) is not understood"),
        ({}, 3, "num_attention_heads, 64, cannot be split among 3 GPUs"),
        ({"num_key_value_heads": 6}, 4, "6 key-value heads cannot be shared"),
    ],
)
def test_what_is_not_understood_is_an_error(layers, change, tp, message):
    with pytest.raises(GemmeryError, match=rf"config\.json: {message}"):
        layers(LLAMA_70B | change, tp=tp)
