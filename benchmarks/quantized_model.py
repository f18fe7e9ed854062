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


def call(name: str | None, *arguments: object) -> Any:
    """In a worker. Only those import PyTorch, which takes many seconds."""
    import decoder

    return getattr(decoder, name)(*arguments) if name else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--format", default="i4/128")
    parser.add_argument("--layers", type=int, default=32, help="fewer compile sooner, but give the head more weight")
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--tiny", action="store_true", help="try the script in the simulator")
    options = parser.parse_args()
    start, spawn = time.monotonic(), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as theirs, ProcessPoolExecutor(1, spawn) as ours:
        theirs.submit(call, None)  # it starts now, but takes its memory only when the other has freed its wide weights
        low, found = ours.submit(call, "build", options, options.format).result()
        compiling = [ours.submit(call, "capture", options.context)]
        wide, _ = theirs.submit(call, "build", options, None).result()
        print(f"memory: {low / wide:.1%}, {low / 1e9:.2f} GB, unchanged {wide / 1e9:.2f}")
        print(f"error: {found:.2e}", flush=True)
        for each in (*compiling, theirs.submit(call, "capture", options.context)):
            each.result()
        print(f"compiled after {time.monotonic() - start:.0f} s", flush=True)
        rounds = [
            [one.submit(call, "timed").result() for one in (theirs, ours)] for _ in range(1 if options.tiny else 11)
        ]
    peer, own = (statistics.median(each) * 1e3 for each in zip(*rounds, strict=True))
    print(f"decode: {peer / own:.3f}   {own:.2f} ms, unchanged {peer:.2f}, for 20 steps of {options.layers} layers")
    if not found < 2**-7:
        sys.exit("WRONG")


if __name__ == "__main__":
    main()
