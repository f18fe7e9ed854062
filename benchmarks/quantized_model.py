"""Llama 8B's decode step with low-bit weights, beside the unchanged bf16 model's. Above 1, low-bit is faster.

Both run under torch.compile with CUDA graphs, head included, and take turns. Nothing is tuned. The memory is what the
allocator holds for each model alone. The error is against PyTorch on the dequantised weights, of the first layer's MLP.
"""

import argparse
import copy
import sys

import torch
from architectures import make
from model_steps import decoding, medians, ratio

import gemmery.torch


def held(model: torch.nn.Module) -> int:
    return sum(each.nbytes for each in (*model.parameters(), *model.buffers()))


def error(model: torch.nn.Module) -> float:
    mlp = model.model.layers[0].mlp
    gate, up, down = (layer.matrix.dequantize() for layer in (mlp.gate_proj, mlp.up_proj, mlp.down_proj))
    x = torch.randn(1, gate.shape[1], device=model.device, dtype=torch.bfloat16)
    exact = (torch.nn.functional.silu(x.float() @ gate.T) * (x.float() @ up.T)) @ down.T
    return float((mlp(x) - exact).norm() / exact.norm())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--format", default="i4/128")
    parser.add_argument("--layers", type=int, default=32, help="fewer compile sooner, but give the head more weight")
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--tiny", action="store_true", help="try the script in the simulator")
    options = parser.parse_args()
    torch.backends.cuda.enable_cudnn_sdp(False)
    allocated = int if options.tiny else torch.cuda.memory_allocated

    theirs = make("Llama 8B", "cpu" if options.tiny else "cuda", options.layers)
    wide = allocated() or held(theirs)
    gemmery.torch.swap(ours := copy.deepcopy(theirs), quantize=options.format, m=1)
    low = allocated() - wide if allocated() else held(ours)
    print(f"memory: {low / wide:.1%}, {low / 1e9:.2f} GB, unchanged {wide / 1e9:.2f}")
    print(f"error: {(found := error(ours)):.2e}", flush=True)
    steps = [decoding(model, "reduce-overhead", options.context) for model in (theirs, ours)]
    print(f"decode: {ratio(*medians(steps, 1 if options.tiny else 15))}, for 20 steps of {options.layers} layers")
    if not found < 2**-7:
        sys.exit("WRONG")


if __name__ == "__main__":
    main()
