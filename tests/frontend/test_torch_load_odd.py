"""`gemmery.torch.load` on what users leave in folders, and on checkpoints with rare options."""

import copy
import json
from functools import partial
from importlib.util import find_spec

import pytest

from gemmery import GemmeryError
from gemmery._shapes import read_shapes

pytestmark = [pytest.mark.models, pytest.mark.filterwarnings("ignore:no GPU was found")]

if not find_spec("transformers"):
    pytest.skip("needs transformers", allow_module_level=True)

EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 4}
FP8 = {"quant_method": "fbgemm_fp8"}


@pytest.fixture(scope="module", autouse=True)
def _imports():
    """Late, since the usual run collects this file too, and these take seconds."""
    global torch, made, load, swap
    import torch

    import gemmery.torch
    from support import checkpoints as made

    load, swap = partial(gemmery.torch.load, device="cpu"), gemmery.torch.swap


def assert_saves_and_loads(model, folder):
    model.save_pretrained(folder)
    ours, again = model.state_dict(), load(folder).state_dict()
    assert ours.keys() == again.keys()
    assert all(ours[key].float().equal(again[key].float()) for key in ours)
    return load(folder)


def test_experts_load_again_where_transformers_renames_every_gate(tmp_path):
    swap(model := made.tiny("phimoe", **EXPERTS), quantize="i4/128")
    assert_saves_and_loads(model, tmp_path)


def test_layers_load_again_where_transformers_joins_them_to_save(tmp_path):
    import transformers

    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    both = {"text_config": dict(made.SIZES), "vision_config": vision | {"attention_bias": True}}
    models = [
        transformers.NomicBertModel(transformers.NomicBertConfig(**made.SIZES | {"num_key_value_heads": 4})),
        transformers.QianfanOCRForConditionalGeneration(transformers.QianfanOCRConfig(**both)),  # only its biases
    ]
    for at, model in enumerate(models):
        swap(model.bfloat16(), quantize="i4/128")
        assert_saves_and_loads(model, tmp_path / str(at))


@pytest.mark.parametrize("format", ["i4/128", "i4/row", "i8/32+zeros", "e4m3/128x128", "mxfp4", "nvfp4"])
def test_a_model_of_which_only_parts_were_quantised_loads_again(format, tmp_path):
    model = made.tiny("mixtral", **EXPERTS)
    swap(model.model.layers[0].mlp, quantize=format)
    swap(model.model.layers[0].self_attn.o_proj, quantize="i4/32+zeros")
    again = assert_saves_and_loads(model, tmp_path).model.layers[0]
    assert (again.mlp.experts.up.format, again.self_attn.o_proj.format) == (format.partition("+")[0], "i4/32")


def test_a_model_saved_into_its_own_folder_outranks_the_files_left_there(tmp_path):
    stated = {"bits": 4, "group_size": 64, "sym": True}
    made.rewritten(tmp_path, made.tiny(), stated | {"quant_method": "gptq"}, made.gptq)
    (tmp_path / "quantize_config.json").write_text(json.dumps(stated))
    (tmp_path / "config.json").write_text((tmp_path / "config.json").read_text(), encoding="utf-16")
    assert_saves_and_loads(load(tmp_path), tmp_path)


def test_files_of_an_earlier_save_are_never_taken_for_the_model(tmp_path):
    made.tiny().save_pretrained(tmp_path)
    swap(model := made.tiny(), quantize="i4/128")
    model.save_pretrained(tmp_path, max_shard_size="60KB")
    with pytest.raises(GemmeryError, match=r"both model\.safetensors and the shards"):
        load(tmp_path)
    assert_saves_and_loads(model, tmp_path)


def test_a_loaded_model_does_not_change_with_its_files(tmp_path):
    made.tiny().save_pretrained(tmp_path)
    model, file = load(tmp_path), tmp_path / "model.safetensors"
    with file.open("r+b") as opened:
        opened.write(bytes(file.stat().st_size))
    assert model.lm_head.weight.equal(made.tiny().lm_head.weight)


@pytest.mark.parametrize(
    ("weights", "format"),
    [
        ({"num_bits": 4, "strategy": "group", "group_size": 256, "symmetric": False}, "i4/128"),
        ({"num_bits": 4, "strategy": "tensor"}, "i4/row"),
        ({"num_bits": 8, "strategy": "block", "block_structure": [128, 128]}, "i8/128"),
    ],
)
def test_blocks_larger_than_any_format_has_repeat_their_scales(weights, format, tmp_path):
    import transformers

    made.compressed(tmp_path, weights, made.tiny(hidden_size=256, intermediate_size=512, head_dim=64))
    theirs, name = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), "model.layers.0.mlp.down_proj"
    made.logits(theirs)  # it decompresses at its first call
    layer = load(tmp_path).get_submodule(name)
    assert layer.format == format
    torch.testing.assert_close(layer.matrix.dequantize("bf16"), theirs.get_submodule(name).weight.data)
    assert str(layer.stored) in {str(one.dtypes.b) for one in read_shapes(tmp_path).shapes}


@pytest.mark.parametrize(("model_type", "word"), [("mamba", "_proj.weight"), ("falcon", "_to_")])
def test_layers_that_models_multiply_in_their_own_way(model_type, word, tmp_path):
    model = made.tiny(model_type, **{"head_dim": None} if model_type == "falcon" else {})  # it derives that
    exact = made.rewritten(tmp_path, model, FP8, partial(made.fp8, rows=1), lambda key: word in key)
    made.assert_as_near_as_bf16(load(tmp_path), exact)


@pytest.mark.skipif(not find_spec("peft"), reason="needs peft")
def test_adapters_stay_wide_and_learn():
    import peft

    config = peft.LoraConfig(target_modules=["up_proj"], modules_to_save=["o_proj"], init_lora_weights=False)
    model = peft.get_peft_model(made.tiny(), config)
    exact = copy.deepcopy(model)
    swap(model, quantize="i8/32")
    for each in model, exact:
        each(made.TOKENS, labels=made.TOKENS).loss.backward()
    ours, theirs = (
        {key: one.grad for key, one in each.named_parameters() if one.requires_grad} for each in (model, exact)
    )
    assert len(theirs) == 3 and ours.keys() == theirs.keys()
    assert all(made.distance(ours[key].float(), theirs[key].float()) < 0.05 for key in ours)


@pytest.mark.parametrize("device", ["auto", "meta", "cuda:99", "sim:gfx942"])
def test_a_device_that_cannot_hold_the_model_is_refused_before_any_file_is_read(device, tmp_path):
    with pytest.raises(GemmeryError, match=r"device is .*'cpu'"):
        load(tmp_path, device=device)
