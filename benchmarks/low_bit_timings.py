"""As `timings.py`, for block-scaled fp8 and quantised results. `fit.py` reads what this writes."""

import argparse
import random
from itertools import accumulate
from pathlib import Path
from typing import Any

import low_bit
import timings
import torch

from gemmery.runtime.request import Request

_SCALED = {"dtype": "e4m3/128 x e4m3/128x128"}
_GATED = {"epilogue": "silu(acc0) * acc1", "out_dtype": "e4m3/128"}
_MOST_WEIGHTS = 2.5e8


def problems() -> list[tuple[str, dict[str, Any]]]:
    """Each is of the kind whose constants it is for."""

    def layers(band: tuple[int, int], counts: dict[int, int]) -> list[dict[str, int]]:
        drawn = (sizes for seed, count in counts.items() for sizes in low_bit.shapes(seed, band, count))
        return [{"m": m, "n": n, "k": k} for m, n, k in drawn]

    few = [{"m": m, "n": n, "k": k} for m in (16, 64) for n, k in ((7168, 2048), (4096, 7168), (18432, 7168))]
    scaled = few + layers((65, 256), {8: 10}) + layers(low_bit.LARGE, {7: 12, 8: 20, 9: 20})
    experts = (2048, 7168, 16), (768, 4096, 64), (1536, 5120, 32)
    gated = [{"m": m, "n": n, "k": k, "groups": count} for n, k, count in experts for m in (9, 33, 129, 1025, 8193)]
    each = dict.fromkeys((7, 8, 9), low_bit.EACH)
    plain = [one for band in (low_bit.FEW, low_bit.MANY) for one in layers(band, each)]
    more = (one for band in (low_bit.FEW, low_bit.MANY) for one in layers(band, dict.fromkeys(range(13, 18), 12)))
    plain += [one for one in more if one["k"] <= 1536 or one["n"] <= 1536]  # where the store counts for most
    return [
        *(("fp8", one | _SCALED) for one in scaled),
        *(("fp8_packed", one | _SCALED) for one in _grouped()),
        *(("fp8_packed", one | _SCALED | _GATED) for one in gated),
        *(
            ("quantising", one | {"dtype": "bf16", "out_dtype": "e4m3/128"})
            for one in plain
            if one["n"] * one["k"] < _MOST_WEIGHTS
        ),
    ]


def _grouped() -> list[dict[str, int]]:
    """Groups of whole blocks of rows, and then the same weights with fewer rows."""
    layers = low_bit.expert_layers(8)
    whole = [{"m": m, "n": n, "k": k, "groups": len(rows)} for (m, n, k), rows in (next(layers) for _ in range(30))]
    return whole + [one | {"m": one["m"] // 3 ** (1 + at % 4) | 1} for at, one in enumerate(whole)]


def rows_of(m: int, groups: int) -> list[int]:
    """Within half of their mean and in whole blocks, if M is; otherwise cut anywhere."""
    chance = random.Random(m)
    if m % low_bit.BLOCK:
        ends = [*sorted(chance.randint(0, m) for _ in range(groups - 1)), m]
    else:
        shares = list(accumulate(chance.uniform(0.5, 1.5) for _ in range(groups)))
        ends = [round(share / shares[-1] * m / low_bit.BLOCK) * low_bit.BLOCK for share in shares]
    return [end - start for start, end in zip([0, *ends], ends, strict=False)]


def routed(request: Request, sets: int) -> list[dict[str, Any]]:
    (sizes,) = request.groups
    ends = list(accumulate(rows_of(sizes["m"], sizes["batch"])))
    return [{"offsets": torch.tensor(ends, device="cuda", dtype=torch.int32)}] * sets


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="where to write them, as timings.jsonl.gz")
    timings.main(parser.parse_args().out, problems(), routed)
