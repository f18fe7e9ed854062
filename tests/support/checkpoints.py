"""Tiny models, and checkpoints of them in each library's layout.

compressed-tensors writes its own. For the others the codes are drawn here and packed as the library packs them, so
the weights that they stand for are known without reading them back.
"""

import copy
import json

import torch
import transformers
from safetensors.torch import load_file, save_file

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "head_dim": 32, "vocab_size": 96, "pad_token_id": 0}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
TOKENS = torch.tensor([[5, 17, 3, 80, 44, 9, 61]])


def tiny(model_type="llama", **changes):
    torch.manual_seed(0)
    sizes = {key: value for key, value in (SIZES | changes).items() if value is not None}
    config = transformers.AutoConfig.for_model(model_type, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            if "bias" in name and tensor.is_floating_point():
                tensor.normal_(0, 0.1)
            elif tensor.dim() > 1:  # large enough that every layer shows in the logits
                tensor.normal_(0, 0.08)
    return model.eval()


def logits(model):
    with torch.no_grad():
        return model(TOKENS).logits.float()


def distance(got, expected):
    return float((got - expected).norm() / expected.norm())


def assert_as_near_as_bf16(model, exact):
    """No further from the f32 model than twice what that is from itself in bf16."""
    expected, rounded = logits(exact), logits(torch.nn.Module.bfloat16(copy.deepcopy(exact)))
    assert distance(logits(model), expected) < 2 * distance(rounded, expected) < 0.04


def compressed(folder, preset, model=None, **saving):
    """`preset` is one's name, or the options for the weights."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, own = model or tiny(), {"targets": ["Linear"], "weights": preset}
    scheme = preset_name_to_scheme(preset, ["Linear"]) if isinstance(preset, str) else own
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"]))
    for layer in (one for one in model.modules() if hasattr(one, "quantization_scheme")):
        weight, own, whole = layer.weight.detach(), layer.quantization_scheme.weights, None
        n, k = weight.shape
        rows, depth = own.block_structure or (n if own.strategy == "tensor" else 1, own.group_size or k)
        rows = min(rows, n)
        blocks = weight.view(n // rows, rows, k // depth, depth)
        if hasattr(layer, "weight_global_scale"):
            layer.weight_global_scale.data = whole = generate_gparam(weight.min(), weight.max())
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), own, global_scale=whole)
        layer.weight_scale.data = scale.to(layer.weight_scale.dtype).view(layer.weight_scale.shape)
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.data = zero.to(layer.weight_zero_point.dtype).view(layer.weight_zero_point.shape)
        for name, value in ("input_scale", 0.05), ("input_global_scale", 100.0):
            if hasattr(layer, name):
                getattr(layer, name).data.fill_(value)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, **saving)
    compressor.update_config(folder)
    return folder


def rewritten(folder, model, stated, pack, chosen=lambda key: "proj.weight" in key):
    """Each chosen weight is replaced by `pack`'s tensors. Returns the model with the values that they stand for."""
    model.save_pretrained(folder)
    plain, stored = load_file(folder / "model.safetensors"), {}
    for key, weight in plain.items():
        if chosen(key):
            tensors, values = pack(*weight.shape)
            prefix = key.removesuffix("weight") if key.endswith("weight") else f"{key}_"
            stored |= {prefix + name: tensor.contiguous() for name, tensor in tensors.items()}
            plain[key] = values
        else:
            stored[key] = weight
    reference = type(model).from_pretrained(None, config=model.config, state_dict=plain, dtype=torch.float32)
    save_file(stored, folder / "stored")
    (folder / "stored").replace(folder / "model.safetensors")
    edit(folder, quantization_config=stated)
    return reference


def edit(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def words(codes, bits=4, order=None):
    """Along the last axis, into int32, the first in the lowest bits."""
    each = codes.long().unflatten(-1, (-1, 32 // bits))[..., order or slice(None)] & (1 << bits) - 1
    return (each << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def nibbles(codes):
    return (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8)


def _integers(n, k, group, bits, symmetric):
    middle = 1 << bits - 1
    codes, scales = torch.randint(2 * middle, (n, k)), ((0.5 + torch.rand(n, k // group)) * 0.12 / middle).half()
    zeros = torch.full(scales.shape, middle) if symmetric else middle + torch.randint(-2, 3, scales.shape)
    return (
        codes,
        scales,
        zeros,
        (codes - zeros.repeat_interleave(group, 1)) * scales.float().repeat_interleave(group, 1),
    )


def awq(n, k):
    codes, scales, zeros, values = _integers(n, k, 64, 4, False)
    return {"qweight": words(codes.T, 4, AWQ_ORDER), "qzeros": words(zeros.T, 4, AWQ_ORDER), "scales": scales.T}, values


def gptq(n, k, bits=4, symmetric=True, less=1):
    codes, scales, zeros, values = _integers(n, k, 64, bits, symmetric)
    tensors = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T - less, bits), "scales": scales.T}
    return tensors | {"g_idx": (torch.arange(k) // 64).int(), "bias": torch.zeros(n).half()}, values


def quark_int4(n, k, signed):
    codes, scales, zeros, values = _integers(n, k, 64, 4, signed)
    data, zeros = (words(each.T - 8 * signed, 4, AWQ_ORDER) for each in (codes, zeros))
    return {"weight": data, "weight_scale": scales.T, "weight_zero_point": zeros}, values


def fp8(n, k, name="weight_scale", rows=None, depth=None, shape=None):
    rows, depth = rows or n, depth or k
    data, scales = (torch.randn(n, k) * 64).to(torch.float8_e4m3fn), (0.5 + torch.rand(-(-n // rows), k // depth)) / 900
    values = data.float() * scales.repeat_interleave(rows, 0)[:n].repeat_interleave(depth, 1)
    return {"weight": data, name: scales if shape is None else scales.reshape(shape)}, values


def nvfp4(n, k):
    codes, scales = torch.randint(16, (n, k)), (64 + 128 * torch.rand(n, k // 16)).to(torch.float8_e4m3fn)
    whole = (1 + torch.rand(())) / 7000
    tensors = {"weight": nibbles(codes), "weight_scale": scales, "weight_scale_2": whole, "input_scale": torch.ones(())}
    return tensors, E2M1[codes] * scales.float().repeat_interleave(16, 1) * whole


def mxfp4(*shape):
    codes, scales = torch.randint(16, shape), torch.randint(120, 123, (*shape[:-1], shape[-1] // 32))
    values = E2M1[codes] * 2.0 ** (scales - 127).repeat_interleave(32, -1)
    return {"weight": nibbles(codes), "weight_scale": scales.to(torch.uint8)}, values


def gpt_oss(experts, k, n):
    tensors, values = mxfp4(experts, n, k)
    return {"blocks": tensors["weight"].unflatten(-1, (-1, 16)), "scales": tensors["weight_scale"]}, values.mT
