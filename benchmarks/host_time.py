"""Host time for one call on torch tensors, beside `torch.mm`'s. The GPU keeps up, so the host is what is timed."""

import statistics
import time
from collections.abc import Callable
from itertools import cycle

import torch

import gemmery
import gemmery.torch

CALLS, ROUNDS = 500, 15


def microseconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS * 1e6


if __name__ == "__main__":
    a, w, out = (torch.randn(rows, 256, device="cuda", dtype=torch.bfloat16) for rows in (16, 256, 16))
    b, plan = w.T, gemmery.plan(a, w.T, out=out)
    unseen = cycle(torch.randn(CALLS * ROUNDS, 16, 256, device="cuda", dtype=torch.bfloat16).unbind())
    split = gemmery.plan(a, b, splits=2)
    workspace = torch.empty(split.workspace_bytes, device="cuda", dtype=torch.uint8)
    calls: dict[str, Callable[[], object]] = {
        "torch.mm": lambda: torch.mm(a, b),
        "gemmery.gemm, repeated": lambda: gemmery.gemm(a, b),
        "gemmery.torch.gemm, repeated": lambda: gemmery.torch.gemm(a, b),
        "plan(a, b, out=out), repeated": lambda: plan(a, b, out=out),
        "plan(a, b, out=out), at a new address": lambda: plan(next(unseen), b, out=out),
        "split-K plan, given a workspace": lambda: split(a, b, out=out, workspace=workspace),
        "split-K plan, allocating a workspace": lambda: split(a, b, out=out),
    }
    rounds = [{label: microseconds(call) for label, call in calls.items()} for _ in range(ROUNDS)]
    for label in calls:
        print(f"{label:40}{statistics.median(times[label] for times in rounds):6.1f} us")
