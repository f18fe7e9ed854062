"""As `timings.py`, for the halves of expert layers and their weights' gradients. `fit.py` reads this."""

import argparse
import random
from functools import partial
from pathlib import Path
from typing import Any

import timings
import torch
import workloads

from gemmery.runtime.request import Request

_EXPERTS = {8: (2,), 16: (1, 2, 4), 32: (4, 8), 64: (6, 8), 128: (1, 4, 8), 256: (8,), 512: (10,)}  # and their tops
_MOST_WEIGHTS, _MOST_WORK = 5e8, 6e11  # of one matrix for each expert, and its multiply-adds
_GRADIENT = {"dtype": "bf16", "layout": "crr", "grouping": "packed_k"}
_DERIVATIVE = {
    "dtype": "bf16",
    "layout": "rrr",
    "grouping": "packed",
    "epilogue": "s = sigmoid(g); d = acc * w; h = g * s * u; d * u * s * (1 + g * (1 - s)), d * g * s, acc * h, w * h",
    "operands": {"g": "bf16[m,n]", "u": "bf16[m,n]", "w": "f32[m]"},
}
_LEAST_TRAINED = 2048  # slots
_DECODED = 40  # layers that are timed with 4-bit weights too


def problems(seed: int = 1, count: int = 110) -> list[tuple[str, dict[str, Any]]]:
    """Layers as models have them, and a fifth that are too small to fill the device."""
    chance, found = random.Random(seed), list[tuple[str, dict[str, Any]]]()
    between = partial(workloads.between, chance)
    while len(found) < 2 * count:
        groups, small = chance.choice(list(_EXPERTS)), len(found) % 10 == 0
        top, h = chance.choice(_EXPERTS[groups]), 512 * between(3, 14)
        m, i = top * between(1, 256 if small else 16384), 64 * between(1, 8) if small else 128 * between(4, 128)
        if groups * h * i <= _MOST_WEIGHTS and m * h * i <= _MOST_WORK and m * max(h, i) <= _MOST_WEIGHTS:
            shared = {"m": m, "dtype": "bf16", "groups": groups, "top": top}
            found.append(
                ("dispatch", shared | {"n": i, "k": h, "grouping": "dispatch", "epilogue": "silu(acc0) * acc1"})
            )
            found.append(("combine", shared | {"n": h, "k": i, "grouping": "combine"}))
    gradients = [
        ("gradient", {"m": one["n"], "n": one["k"], "k": one["m"], "groups": one["groups"], **_GRADIENT})
        for _, one in found
        if one["m"] >= _LEAST_TRAINED
    ]
    derivatives = [
        ("derivative", {size: one[size] for size in ("m", "n", "k", "groups")} | _DERIVATIVE)
        for kind, one in found
        if kind == "dispatch" and one["m"] >= _LEAST_TRAINED and 4 * one["m"] * one["n"] <= _MOST_WEIGHTS
    ]
    decoded = [
        ("4-bit", one | {"dtype": f"bf16 x {('i4/128', 'mxfp4')[at // 2 % 2]}", "out_dtype": "bf16"})
        for at, (_, one) in enumerate(found[-2 * _DECODED :])
        if one["k"] % 128 == 0
    ]
    return found + gradients + derivatives + decoded


def routed(request: Request, sets: int) -> list[dict[str, Any]]:
    """For half of the problems, the r-th most popular expert is drawn 1/r times as often as the first."""
    (sizes,), made = request.groups, []
    groups, slots = sizes["batch"], sizes[request.operation.groups.ragged]
    top = sizes.get("top", _EXPERTS[groups][-1])
    skewed = random.Random(sizes["m"] * sizes["n"] * sizes["k"]).random() < 0.5
    for _ in range(sets):
        odds = (1.0 + torch.randperm(groups, device="cuda")) ** -skewed
        ids = torch.multinomial(odds.expand(slots // top, -1), top).int()
        experts, order = ids.flatten().sort()
        ends = torch.searchsorted(experts, torch.arange(groups, device="cuda").int(), right=True, out_int32=True)
        tensors = {"ids": ids, "ia": order.int(), "offsets": ends, "places": order.argsort().int()}
        tensors["weights"] = torch.rand(slots, device="cuda")
        tensors["combined"] = torch.empty(slots // top, sizes["n"], device="cuda", dtype=torch.bfloat16)
        made.append({name: one for name, one in tensors.items() if name in request.operation.tensors})
    return made


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="where to write them, as timings.jsonl.gz")
    timings.main(parser.parse_args().out, problems(), routed)
