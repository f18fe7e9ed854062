"""Whole expert layers, from given ids and weights to the combined result, with even and with skewed routing.

The peer is sort, gather, `torch._grouped_mm`, SwiGLU, `torch._grouped_mm` and the weighted sum under `torch.compile`.
`forward` is in bf16. `training` adds the backward pass, and gives each side's peak memory beyond its inputs. `low-bit`
has 4-bit weights, and its peer is gemmery's own bf16 layer. Each takes two fixed layers, and others that are drawn.
Timing is as in `harness.py`. `model` is `experts_model.py`.

Other processes first fill both sides' caches of kernels. They have ended before anything is timed.
"""

import argparse
import gc
import multiprocessing
import os
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
import torch._inductor.config
from workloads import SEED

import gemmery
import gemmery.torch
from gemmery.torch._timing import Replay, interleaved

Layer = tuple[int, int, int, int]  # experts, top, H, I
FIXED: list[Layer] = [(128, 8, 2048, 768), (8, 2, 4096, 14336)]  # of Qwen3 30B and Mixtral
OTHERS: list[Layer] = [
    (64, 6, 2048, 1408),  # DeepSeek-V2-Lite
    (60, 4, 2048, 1408),  # Qwen1.5-MoE
    (64, 8, 2048, 1024),  # OLMoE
    (16, 2, 4096, 6400),  # Phi-3.5-MoE
    (512, 10, 2048, 512),  # Qwen3-Next
    (32, 4, 2944, 2944),  # gpt-oss 20B, rounded up to whole blocks of scales
    (64, 8, 4096, 1536),  # half of Qwen3 235B's experts
    (32, 8, 7168, 2048),  # an eighth of DeepSeek-V3's
    (40, 8, 1536, 512),  # Granite 3B
    (64, 6, 2560, 1536),  # ERNIE 4.5 21B
]
# For each part: the tokens of the fixed layers, between whose ends those of the others are drawn, and how many others.
PARTS = {"forward": ((1, 16, 128, 1024, 8192), 8), "training": ((1024, 8192), 3), "low-bit": ((16, 64, 128), 3)}
FORMATS = ("mxfp4", "i4/128")
_ROUNDS = {"forward": 7, "training": 5, "low-bit": 7}
_REPLAYED_BYTES = 8 << 30  # of bf16 weights
Call = Callable[..., Any]


class Case(NamedTuple):
    part: str
    layer: Layer
    tokens: int


def cases_of(part: str, seed: int) -> list[Case]:
    (counts, others), chance = PARTS[part], random.Random(f"{seed} {part}")
    least, most = counts[0], counts[-1]
    drawn = [
        Case(part, layer, round(least * (most / least) ** ((at + chance.random()) / others)))
        for at, layer in enumerate(chance.sample(OTHERS, others))
    ]
    return [Case(part, layer, tokens) for layer in FIXED for tokens in counts] + drawn


class Weights(NamedTuple):
    both: Any  # [G, 2I, H]: the gate's rows, and then the others
    down: Any  # [G, H, I]


def draw(*shape: int) -> Any:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def routed(tokens: int, experts: int, top: int, h: int, skewed: bool) -> dict[str, Any]:
    """When skewed, the r-th most popular expert is drawn 1/r times as often as the first."""
    odds = 1 / (1 + torch.randperm(experts, device="cuda")) if skewed else torch.ones(experts, device="cuda")
    ids = torch.multinomial(odds.expand(tokens, -1), top)
    return {"x": draw(tokens, h), "ids": ids, "shares": draw(tokens, top).softmax(-1)}


def in_torch(weights: Weights, x: Any, ids: Any, shares: Any) -> Any:
    experts, order = ids.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(len(weights.down), device=x.device), right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // ids.shape[1]], weights.both.mT, offs=ends).chunk(2, -1)
    results = torch._grouped_mm(torch.nn.functional.silu(gate) * up, weights.down.mT, offs=ends)
    places = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=x.device))
    return (results[places].view(*ids.shape, -1).float() * shares[..., None]).sum(1).to(x.dtype)


def ours(weights: Weights, x: Any, ids: Any, shares: Any) -> Any:
    both, i = weights.both, weights.down.shape[2]
    up = both.mT if isinstance(both, torch.Tensor) else (both[:, :i].mT, both[:, i:].mT)
    return gemmery.torch.moe(x, up, weights.down.mT, ids, shares, epilogue="silu(acc0) * acc1")


def exact(weights: Weights, x: Any, ids: Any, shares: Any) -> Any:
    total = torch.zeros(x.shape, device=x.device)
    for expert in ids.unique().tolist():
        both, down = (one[expert].float() if torch.is_tensor(one) else one[expert].dequantize() for one in weights)
        tokens, slots = torch.where(ids == expert)
        gate, up = (x[tokens].float() @ both.T).chunk(2, -1)
        total.index_add_(0, tokens, (torch.nn.functional.silu(gate) * up) @ down.T * shares[tokens, slots, None])
    return total


def check(name: str, results: Any, wanted: Any) -> None:
    """Of one tensor, or of a tuple of them."""
    norm = partial(torch.linalg.vector_norm, dtype=torch.float32)
    for result, true in zip(results, wanted, strict=True) if isinstance(results, tuple) else [(results, wanted)]:
        if not (error := float(norm(result.sub_(true)) / norm(true))) < 0.02:
            raise SystemExit(f"{name} has error {error:.2e}")


def trained(layer: Call, weights: Weights, x: Any, ids: Any, shares: Any) -> Any:
    leaves = [each.detach().requires_grad_() for each in (*weights, x, shares)]
    result = layer(Weights(*leaves[:2]), leaves[2], ids, leaves[3])
    return torch.autograd.grad(result, leaves, x)


def peak_megabytes(call: Call, tensors: dict[str, Any]) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call(**tensors)
    return float(torch.cuda.max_memory_allocated() - before) / 1e6


@lru_cache(maxsize=1)
def weights_of(layer: Layer) -> Weights:
    experts, _, h, i = layer
    return Weights(draw(experts, 2 * i, h).div_(h**0.5), draw(experts, h, i).div_(i**0.5))


def contests(case: Case) -> Iterator[tuple[str, Call, Call, Call]]:
    """A label, ours, the peer, and what ours should agree with."""
    weights = weights_of(case.layer)
    torch.compiler.reset()
    compiled = torch.compile(in_torch, fullgraph=True, dynamic=False)
    if case.part == "forward":
        yield "bf16", partial(ours, weights), partial(compiled, weights), partial(exact, weights)
    elif case.part == "training":
        yield "bf16", partial(trained, ours, weights), (peer := partial(trained, compiled, weights)), peer
    else:
        for format in FORMATS:
            low = Weights(*(gemmery.quantize(each, format) for each in weights))
            yield format, partial(ours, low), partial(ours, weights), partial(exact, low)


def release() -> None:
    gc.collect()  # a function that has just been compiled leaves its results in cycles
    torch.cuda.empty_cache()


def warm(case: Case | None) -> None:
    """Compile, but keep no choice of Inductor's that was timed on a busy GPU."""
    try:
        if case is None:
            import experts_model

            return experts_model.warm()
        with torch._inductor.config.patch(autotune_local_cache=False, compile_threads=1):
            for call in (call for _, mine, peer, _ in contests(case) for call in (mine, peer)):
                call(**routed(case.tokens, *case.layer[:3], skewed=False))
    finally:
        weights_of.cache_clear()
        release()


def measure(case: Case) -> Iterator[tuple[str, float]]:
    """Prints each row, and gives its kind and its ratio."""
    part, (experts, top, h, i), tokens = case
    # Each set chooses other experts. Between them they read far more than the L2 holds, and outlast a graph's launch.
    read = min(tokens * top, experts) * 3 * h * i * 2
    count = 1 if tokens * top > 256 * experts or part == "training" else min(_REPLAYED_BYTES // read + 1, 32)
    first = routed(tokens, experts, top, h, skewed=True)
    for label, mine, peer, reference in contests(case):
        check(f"{case}, {label}", mine(**first), reference(**first))
        note = label
        if part == "training":
            release()
            note = f"{peak_megabytes(peer, first):.0f} and {peak_megabytes(mine, first):.0f} MB"
        for routing in ("even", "skewed"):
            sets = [routed(tokens, experts, top, h, routing == "skewed") for _ in range(count)]
            times = interleaved({"ours": Replay(mine, sets), "peer": Replay(peer, sets)}, _ROUNDS[part])
            ratio, row = times["peer"] / times["ours"], f"{part:10}{f'{experts}, {top}, {h}, {i}':22}{tokens:7}"
            print(f"{row}{routing:>8}{times['peer']:9.1f}{times['ours']:9.1f}{ratio:7.2f}  {note}", flush=True)
            torch.cuda.empty_cache()
            yield f"{label if part == 'low-bit' else part}, {'fixed' if case.layer in FIXED else 'drawn'}", ratio


def main() -> None:
    every, started = [*PARTS, "model"], time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(every)}; all if none is named")
    parser.add_argument("--seed", type=int, default=SEED, help="of the other layers, their tokens, and all routing")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 10), help="processes that compile, or 0")
    parser.add_argument("--compile-seconds", type=float, default=55, help="after which they are stopped")
    arguments = parser.parse_args()
    if unknown := set(parts := arguments.parts or every) - set(every):
        parser.error(f"no part is called {' or '.join(unknown)}")
    cases = [case for part in parts if part in PARTS for case in cases_of(part, arguments.seed)]
    if arguments.jobs:
        longest_first = sorted(cases, key=lambda case: ["training", "forward", "low-bit"].index(case.part))
        # Whatever fails here, or is not done in time, is compiled below, where a failure is reported.
        with multiprocessing.get_context("spawn").Pool(arguments.jobs) as pool:
            tasks = [pool.apply_async(warm, (case,)) for case in [*[None] * ("model" in parts), *longest_first]]
            for task in tasks:
                task.wait(max(started + arguments.compile_seconds - time.monotonic(), 0))
        print(
            f"{sum(task.ready() and task.successful() for task in tasks)} of {len(tasks)} cases compiled ahead",
            end=", ",
        )
        print(f"in {time.monotonic() - started:.0f} s", flush=True)

    torch.manual_seed(arguments.seed)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, seed {arguments.seed}; times in microseconds")
    print(f"{'':10}{'experts, top, H, I':22}{'tokens':>7}{'routing':>8}{'peer':>9}{'ours':>9}{'ratio':>7}")
    ratios = defaultdict(list)
    for kind, ratio in (row for case in cases for row in measure(case)):
        ratios[kind].append(ratio)
    for kind, own in ratios.items():
        print(f"{kind:18}geometric mean {statistics.geometric_mean(own):.2f}, least {min(own):.2f}", flush=True)
    if "model" in parts:
        import experts_model

        weights_of.cache_clear()
        experts_model.measure(arguments.seed)
    print(f"{time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    main()
