"""The model of one of `quantized_model.py`'s two workers."""

import argparse
from typing import Any

import torch
from architectures import make
from model_steps import decoding, seconds

import gemmery.torch

_own: dict[str, Any] = {}  # the model, and then its decode steps


def held(model: torch.nn.Module) -> int:
    return sum(each.nbytes for each in (*model.parameters(), *model.buffers()))


def error(model: torch.nn.Module) -> float:
    mlp = model.model.layers[0].mlp
    gate, up, down = (layer.matrix.dequantize() for layer in (mlp.gate_proj, mlp.up_proj, mlp.down_proj))
    x = torch.randn(1, gate.shape[1], device=model.device, dtype=torch.bfloat16)
    exact = (torch.nn.functional.silu(x.float() @ gate.T) * (x.float() @ up.T)) @ down.T
    return float((mlp(x) - exact).norm() / exact.norm())


@torch.no_grad()
def build(options: argparse.Namespace, format: str | None) -> tuple[int, float]:
    """The model's bytes, and its error."""
    torch.backends.cuda.enable_cudnn_sdp(False)
    _own["model"] = model = make("Llama 8B", "cpu" if options.tiny else "cuda", options.layers)
    if format:
        gemmery.torch.swap(model, quantize=format, m=1)
    size, found = held(model) if options.tiny else torch.cuda.memory_allocated(), error(model) if format else 0.0
    torch.cuda.empty_cache()
    return size, found


@torch.no_grad()
def capture(context: int) -> None:
    _own["steps"] = decoding(_own["model"], "reduce-overhead", context)
    _own["steps"]()


@torch.no_grad()
def timed() -> float:
    return seconds(_own["steps"])
