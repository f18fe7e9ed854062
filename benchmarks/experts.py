"""Whole expert layers, from given ids and weights to the combined result, with even and with skewed routing.

The peer is sort, gather, `torch._grouped_mm`, SwiGLU, `torch._grouped_mm` and the weighted sum under `torch.compile`.
`forward` is in bf16. `training` adds the backward pass, and gives each side's peak memory. `low-bit` has 4-bit
weights, and its peer is gemmery's own bf16 layer. Timing is as in `harness.py`.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch

import gemmery
import gemmery.torch
from gemmery.torch._timing import ROTATED_BYTES, Replay, interleaved

LAYERS = [(128, 8, 2048, 768), (8, 2, 4096, 14336)]  # experts, top, H, I
TOKENS = {"forward": (1, 16, 128, 1024, 8192), "training": (1024, 8192), "low-bit": (16, 64, 128)}
FORMATS = ("mxfp4", "i4/128")
_ROUNDS = 15
Call = Callable[..., Any]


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


def check(name: str, result: Any, wanted: Any) -> None:
    if not (error := float((result.float() - wanted.float()).norm() / wanted.float().norm())) < 0.02:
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


def contests(part: str, weights: Weights, first: dict[str, Any]) -> Iterator[tuple[str, Call, Call]]:
    """A label, ours and the peer, once ours has been checked."""
    torch.compiler.reset()
    compiled = torch.compile(in_torch, fullgraph=True, dynamic=False)
    if part == "forward":
        check(part, ours(weights, **first), exact(weights, **first))
        yield "bf16", partial(ours, weights), partial(compiled, weights)
    elif part == "training":
        mine, peer = partial(trained, ours, weights), partial(trained, compiled, weights)
        for found, wanted in zip(mine(**first), peer(**first), strict=True):
            check("a gradient", found, wanted)
        yield f"{peak_megabytes(peer, first):.0f} and {peak_megabytes(mine, first):.0f} MB", mine, peer
    else:
        for format in FORMATS:
            low = Weights(*(gemmery.quantize(each, format) for each in weights))
            check(format, ours(low, **first), exact(low, **first))
            yield format, partial(ours, low), partial(ours, weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=TOKENS, default="forward")
    parser.add_argument("--tokens", type=int, nargs="+", help="in place of the part's own")
    parser.add_argument("--layer", type=int, nargs=4, metavar=("G", "TOP", "H", "I"), help="in place of the two")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; times in microseconds")
    print(f"{'experts, top, H, I':24}{'tokens':>7}{'routing':>8}{'peer':>9}{'ours':>9}{'ratio':>7}")
    for experts, top, h, i in [arguments.layer] if arguments.layer else LAYERS:
        weights = Weights(draw(experts, 2 * i, h) / h**0.5, draw(experts, h, i) / i**0.5)
        for tokens, skewed in product(arguments.tokens or TOKENS[arguments.part], (False, True)):
            # Each set chooses other experts, so that between them they read more weights than the L2 holds.
            read = min(tokens * top, experts) * 3 * h * i // 2
            sets = [routed(tokens, experts, top, h, skewed) for _ in range(min(ROTATED_BYTES // read + 2, 32))]
            for label, mine, peer in contests(arguments.part, weights, sets[0]):
                peer(**sets[0])
                times = interleaved({"ours": Replay(mine, sets), "peer": Replay(peer, sets)}, _ROUNDS)
                row = f"{f'{experts}, {top}, {h}, {i}':24}{tokens:7}{'skewed' if skewed else 'even':>8}"
                ratio = times["peer"] / times["ours"]
                print(f"{row}{times['peer']:9.1f}{times['ours']:9.1f}{ratio:7.2f}  {label}", flush=True)


if __name__ == "__main__":
    main()
