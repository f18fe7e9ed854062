"""Llama 8B's decode step with low-bit weights, beside the unchanged bf16 model's. Above 1, low-bit is faster.

Both run under torch.compile with CUDA graphs, head included. Each has a process of its own, so that they are compiled
side by side, and they take turns. Nothing is tuned. The memory is what the allocator holds for each model. The error is
against PyTorch on the dequantised weights, of the first layer's MLP.
"""

import argparse
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from architectures import make
from model_steps import decoding, ratio, seconds

import gemmery.torch

_own: dict[str, Any] = {}  # a worker's model, and then its decode steps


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--format", default="i4/128")
    parser.add_argument("--layers", type=int, default=32, help="fewer compile sooner, but give the head more weight")
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--tiny", action="store_true", help="try the script in the simulator")
    options = parser.parse_args()
    start, spawn = time.monotonic(), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as theirs, ProcessPoolExecutor(1, spawn) as ours:
        theirs.submit(int)  # it starts now, but takes its memory only when the other has freed its wide weights
        low, found = ours.submit(build, options, options.format).result()
        compiling = [ours.submit(capture, options.context)]
        wide, _ = theirs.submit(build, options, None).result()
        print(f"memory: {low / wide:.1%}, {low / 1e9:.2f} GB, unchanged {wide / 1e9:.2f}")
        print(f"error: {found:.2e}", flush=True)
        for each in (*compiling, theirs.submit(capture, options.context)):
            each.result()
        print(f"compiled after {time.monotonic() - start:.0f} s", flush=True)
        rounds = [[one.submit(timed).result() for one in (theirs, ours)] for _ in range(1 if options.tiny else 11)]
    times = map(statistics.median, zip(*rounds, strict=True))
    print(f"decode: {ratio(*times)}, for 20 steps of {options.layers} layers")
    if not found < 2**-7:
        sys.exit("WRONG")


if __name__ == "__main__":
    main()
