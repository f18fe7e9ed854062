"""Qwen3-MoE 30B cut to four layers, after `gemmery.torch.swap`, over the unchanged model. Above 1, swap is faster.

The weights are random, and the method is that of `models.py`.
"""

import random
from functools import partial
from typing import Any

import torch
import transformers
from architectures import tokens, twin
from models import backward, generation, medians, ratio

import gemmery.torch

SIZES = {
    **{"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 151936},
    **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
}
LAYERS, NEW_TOKENS, ROUNDS = 4, 16, 5
SEQUENCES, LENGTH = 4, 1024  # of a training step


def pair(layers: int) -> tuple[Any, Any]:
    config = transformers.Qwen3MoeConfig(**SIZES, num_hidden_layers=layers, pad_token_id=0, eos_token_id=2)
    torch.backends.cuda.enable_cudnn_sdp(False)
    with torch.device("cuda"):
        theirs = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    gemmery.torch.swap(ours := twin(theirs), m=1)
    return theirs, ours


def warm() -> None:
    _, ours = pair(1)
    backward(ours.train(), tokens(ours, SEQUENCES, LENGTH), False)


def measure(seed: int, layers: int = LAYERS) -> None:
    models = theirs, _ = pair(layers)
    print(f"Qwen3-MoE, {layers} layers, beside transformers' {theirs.config._experts_implementation}")
    chance = random.Random(seed)
    with torch.no_grad():
        for batch in (1, 16):
            length = chance.randint(16, 256)
            times = medians([generation(model, batch, length, NEW_TOKENS) for model in models], ROUNDS)
            print(f"{f'generate, batch {batch}, {length} + {NEW_TOKENS} tokens':44}{ratio(*times)}", flush=True)

    batch, optimiser = tokens(theirs, SEQUENCES, LENGTH), torch.optim.AdamW(theirs.parameters(), 0.0, fused=True)

    def step(model: Any, updates: bool) -> None:
        backward(model.train(), batch, False)
        if updates:
            optimiser.step()
        optimiser.zero_grad()

    for updates, work in enumerate(("forward and backward", "those and AdamW")):
        times = medians([partial(step, model, bool(updates)) for model in models], ROUNDS)
        print(f"{f'{work}, {SEQUENCES} x {LENGTH} tokens':44}{ratio(*times)}", flush=True)


if __name__ == "__main__":
    measure(0)
