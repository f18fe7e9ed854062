"""Seeded random problems of the kinds that models have, to which the cost model is fitted."""

import csv
import math
import random
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import workloads

Fields = dict[str, Any]  # of a Problem, all but its target
OPERATIONS: Mapping[str, Fields] = {
    "plain": {"dtype": "bf16"},
    "batched": {"dtype": "bf16"},
    "fastgelu": {"dtype": "bf16", "epilogue": "fastgelu"},
    "gated": {"dtype": "bf16", "epilogue": "gated"},
    "gelu_residual": {"dtype": "bf16", "epilogue": "gelu(acc + bias) + d", "operands": {"bias": "[n]", "d": "[m,n]"}},
    "swiglu": {"dtype": "bf16", "epilogue": "silu(acc0) * acc1"},
    "grouped": {"dtype": "bf16"},
    "fp8": {"dtype": "e4m3"},
    "scaled": {"dtype": "e4m3", "scale_block": [1, 128, 128]},
    "i8 weights": {"dtype": "bf16 x i8", "b_op": "b * scale", "operands": {"scale": "f32[n]"}},
    "f32": {"dtype": "f32"},
    "layernorm": {"dtype": "bf16", "epilogue": "layernorm(acc, g, h)", "operands": {"g": "[n]", "h": "[n]"}},
}
_ROW, _FULL = "[n]", "[m,n]"
_GATE_GRADIENTS = "s = sigmoid(g); acc * silu(g), acc * u * s * (1.0 + g * (1.0 - s))"
# What a transformer's layers come to once their element-wise work is fused, in bf16.
_FUSED_LAYERS: Mapping[str, Fields] = {
    "residual": {"epilogue": "acc + bias + d", "operands": {"bias": _ROW, "d": _FULL}},
    "gelu, saved": {"epilogue": "y = acc + bias; y, gelu(y)", "operands": {"bias": _ROW}},
    "gelu's gradient": {"epilogue": "acc * gelu_slope(d)", "operands": {"d": _FULL}, "layout": "rrr"},
    "swiglu, saved": {"epilogue": "acc0, acc1, silu(acc0) * acc1"},
    "swiglu's gradients": {"epilogue": _GATE_GRADIENTS, "operands": {"g": _FULL, "u": _FULL}, "layout": "rrr"},
}
_EVERY_KIND = {"plain": 110, "batched": 15, "fastgelu": 25, "gated": 25, "gelu_residual": 30}
_EVERY_KIND |= {"swiglu": 20, "grouped": 20, "fp8": 25, "scaled": 12, "i8 weights": 25, "f32": 15, "layernorm": 10}
_WIDTHS = (768, 1024, 1280, 1536, 2048, 2560, 3072, 3584, 4096, 5120, 6144, 7168, 8192, 11008, 12288, 13824, 16384)
_EXPERTS = (4, 8, 16, 32, 60, 64, 128, 256)
_MOST_WORK, _MOST_ELEMENTS = 2.5e11, 2e8


def fitted() -> list[tuple[str, Fields]]:
    shapes = [*workloads.serving(1, 110), *workloads.backward(1, 60)]
    layers = [
        (one.group, {"m": one.m, "n": one.n, "k": one.k, "dtype": "bf16", "layout": one.layout})
        for one in shapes
        if one.m * one.n * one.k <= _MOST_WORK / 2
    ]
    return layers + _draw(1, _EVERY_KIND) + _expert_layers(4, 70) + _extremes(5, 16) + _fused_layers(6, 16)


def _fused_layers(seed: int, each: int) -> list[tuple[str, Fields]]:
    """Half of the residual sums follow attention, and the others an MLP. The other kinds open an MLP."""
    chance, layers = random.Random(seed), list[tuple[str, Fields]]()
    for kind, fields in _FUSED_LAYERS.items():
        for at in range(each):
            hidden = chance.choice(_WIDTHS[:9])
            inner = chance.choice((11, 14, 16, 23)) * hidden // 4 // 64 * 64
            n, k = (hidden, inner if at % 2 else hidden) if kind == "residual" else (inner, hidden)
            most = min(int(0.6 * _MOST_WORK / (n * k)), 20_000)
            m = workloads.between(chance, most // 5, most)
            layers.append((kind, {"m": m, "n": n, "k": k, "dtype": "bf16", **fields}))
    return layers


def _extremes(seed: int, each: int) -> list[tuple[str, Fields]]:
    """Kinds that the other draws seldom reach: a small output with a very deep K, and f32 that fills the device."""
    between = partial(workloads.between, random.Random(seed))
    deep = [
        {"m": between(96, 768), "n": 64 * between(2, 12), "k": 64 * between(200, 2000), "dtype": "bf16"}
        for _ in range(each)
    ]
    large = [
        {"m": between(600, 5000), "n": 128 * between(8, 40), "k": 128 * between(4, 24), "dtype": "f32"}
        for _ in range(each)
    ]
    return [*(("deep", one) for one in deep), *(("f32", one) for one in large)]


def _draw(seed: int, counts: Mapping[str, int]) -> list[tuple[str, Fields]]:
    with Path(__file__).with_name("dense.csv").open() as file:
        taken = {(int(row["m"]), int(row["n"]), int(row["k"])) for row in csv.DictReader(file)}
    chance = random.Random(seed)
    return [(kind, one) for kind, count in counts.items() for one in islice(_problems(chance, kind, taken), count)]


def _expert_layers(seed: int, count: int) -> list[tuple[str, Fields]]:
    """Packed groups as mixtures of experts have them, from decoding to prefill. Most "grouped" problems are smaller."""
    chance, layers = random.Random(seed), list[tuple[str, Fields]]()
    while len(layers) < count:
        groups = chance.choice(_EXPERTS)
        m = groups * workloads.between(chance, 2, 2048)
        n, k = (workloads.between(chance, 512, 16384) // 128 * 128 for _ in range(2))
        if m * n * k <= 2 * _MOST_WORK and max(m * max(n, k), groups * n * k) <= 2.5 * _MOST_ELEMENTS:
            layers.append(("experts", {"m": m, "n": n, "k": k, "dtype": "bf16", "groups": groups}))
    return layers


def _problems(chance: random.Random, kind: str, taken: set[tuple[int, int, int]]) -> Iterator[Fields]:
    between = partial(workloads.between, chance)

    def width() -> int:
        """Mostly a model's; sometimes anything that is aligned; now and then an odd one."""
        luck = chance.random()
        if luck < 0.55:
            return chance.choice(_WIDTHS)
        multiple = 64 if luck < 0.85 else 16 if luck < 0.96 else 1
        return between(64, 40000) // multiple * multiple

    while True:
        m = between(1, 16384) if chance.random() < 0.6 else between(48, 16384)
        m = 1 << round(math.log2(m)) if chance.random() < 0.2 else m
        n, k = width(), width()
        count = between(2, 64) if kind in ("batched", "grouped") else 1
        times = count if kind == "batched" else 1
        work = times * m * n * k * {"f32": 16, "swiglu": 2}.get(kind, 1)
        if (
            work <= _MOST_WORK
            and max(times * m * max(n, k), count * n * k) <= _MOST_ELEMENTS
            and (m, n, k) not in taken
        ):
            several = {"batched": {"batch": count}, "grouped": {"groups": count}}.get(kind, {})
            yield {"m": m, "n": n, "k": k, **OPERATIONS[kind], **several}
