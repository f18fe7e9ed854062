"""Fits the cost model's constants for NVIDIA to the timings that `timings.py` took. It needs no GPU."""

import argparse
import gzip
import json
import math
import zlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from fitting import FIRST_GUESS, Array, Efficiency, Rows, fit, save

import gemmery
from gemmery._calls.on_demand import family
from gemmery.runtime.cost import Constants, constants_for, kind_of
from gemmery.runtime.problem import request_of

TIMINGS = Path(__file__).with_name("h100_timings.jsonl.gz")
GROUP_TIMINGS = Path(__file__).with_name("h100_group_timings.jsonl.gz")
LOW_BIT_TIMINGS = Path(__file__).with_name("h100_low_bit_timings.jsonl.gz")
_DOUBT = 0.03  # modelled times that differ by about this much are taken to be chosen about as often
# Few of the timings bear on these two, and they would be bent to explain others' errors.
_OF_GROUPS = ["uneven", "counting", "apart", "stalled", "tail", "picked", "unshared", "scattered"]
_FREE = [name for name in Constants._fields if name not in ("unhidden", "unaligned_load", *_OF_GROUPS)]
# Packed groups take the others from that fit, which saw other types and formulas too.
_FREE_PACKED = [
    *("cluster_launch", "shallow", "l2_rate", "traffic", "group_search", "hidden", "bandwidth", "idle", "reread_a"),
    *("reread_b", "write", "second_kernel", "copy_kernel", "copy", *_OF_GROUPS),
]
_FREE_LOW_BIT = [
    *("launch", "cluster_launch", "ramp", "multiply", "chain", "lds_rate", "lds_write", "load_rate", "latency", "step"),
    *("shallow", "l2_rate", "traffic", "piece", "shuffle_rate", "engine_rate", "hidden", "meeting", "cluster_rate"),
    *("bandwidth", "idle", "staggered", "second_kernel"),
]
# For each kind that has constants of its own: which they are, and the kind from whose constants its fit starts.
KINDS = {
    "packed_m": (_FREE_PACKED, None),
    "packed_k": (_FREE_PACKED, None),
    "packed_decoding": (_FREE_PACKED, "packed_m"),
    "packed_operands": (_FREE_PACKED, "packed_m"),
    "fp8": (_FREE_LOW_BIT, None),
    "quantising": (_FREE_LOW_BIT, None),
    "fp8_packed": ([*_FREE_PACKED, "piece", "engine_rate", "latency", "load_rate"], "fp8"),
}


def read(path: Path) -> list[dict[str, Any]]:
    with gzip.open(path, "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def timings_for(kind: str | None, path: Path | None = None) -> list[dict[str, Any]]:
    if kind and kind.startswith("packed_"):
        requests = ((line, request_of(gemmery.Problem(**line["problem"]))) for line in read(path or GROUP_TIMINGS))
        return [line for line, request in requests if kind_of(request.operation, request.target) == kind]
    return [line for line in read(path or LOW_BIT_TIMINGS) if line["kind"] == kind] if kind else read(path or TIMINGS)


def is_held_out(line: dict[str, Any]) -> bool:
    """A fifth of the problems only score the fit. The sizes decide, so one keeps its side when it is timed again."""
    return zlib.crc32("{m}x{n}x{k}".format_map(line["problem"]).encode()) % 5 == 0


class Timed(Rows):
    def __init__(self, lines: Sequence[dict[str, Any]]) -> None:
        problems, times, self.labels = [], [], []
        for line in lines:
            request = request_of(gemmery.Problem(**line["problem"]))
            instances, prefix = family(request), f"{request.target.name}_{request.operation.slug}_"
            timed = [
                (prefix + label.split()[0], int(label.split()[1]), us) for label, us in line["microseconds"].items()
            ]
            known = [(instances[name].record, splits, us) for name, splits, us in timed if name in instances]
            # Selection takes an instance that takes everything only where there is no other.
            known = [row for row in known if row[0].aligned != "none"] or known
            problems.append((request, [row[0] for row in known], [row[1] for row in known]))
            self.labels += [f"{record.name.removeprefix(prefix)} {splits}" for record, splits, _ in known]
            times += [row[2] * 1e-6 for row in known]
        super().__init__(problems)
        self.measured = np.array(times)
        self.share = self.least(self.measured)[self.problem] / self.measured  # of the best candidate's speed
        counts = Counter(line["kind"] for line in lines)  # a problem of a rare kind counts for more
        self._stakes = np.array([math.sqrt(len(lines) / len(counts) / counts[line["kind"]]) for line in lines])
        self._weights = self.share**6 / self.total(self.share**6)[self.problem]

    def efficiency(self, constants: Constants) -> Array:
        seconds = self.seconds(constants)
        return -self.least(np.where(seconds == self.least(seconds)[self.problem], -self.share, 0))

    def time_errors(self, constants: Constants) -> Array:
        """Among each problem's faster candidates, and of their common level, which the card's clock moves."""
        errors = np.log(self.seconds(constants) / self.measured)
        level = self.total(errors * self._weights)
        errors -= level[self.problem]
        softened = errors / (1 + np.square(errors / 0.04)) ** 0.25  # a few timings are far out, for no modelled cause
        return np.concatenate([5 * np.sqrt(self._weights) * softened, level / 2])

    def regrets(self, constants: Constants) -> Array:
        """Those errors, and the speed that each problem's likely choices lose. A large loss counts for more."""
        seconds = self.seconds(constants)
        odds = (self.least(seconds)[self.problem] / seconds) ** (1 / _DOUBT)
        lost = self.total(odds * (1 - self.share)) / self.total(odds)
        return np.concatenate(
            [self.time_errors(constants) / 2, np.sqrt(self._stakes * (lost + 6 * lost * lost) + 0.003)]
        )


def refit(lines: Sequence[dict[str, Any]], rounds: int = 12, kind: str | None = None) -> Constants:
    timed = Timed([line for line in lines if not is_held_out(line)])
    start, free = (constants_for("nvidia", KINDS[kind][1]), KINDS[kind][0]) if kind else (FIRST_GUESS, _FREE)
    return fit(timed.regrets, fit(timed.time_errors, start, free, rounds), free, rounds)


def score(lines: Sequence[dict[str, Any]], constants: Constants) -> Efficiency:
    """On the problems that `refit` never sees."""
    return Efficiency.of(Timed([line for line in lines if is_held_out(line)]).efficiency(constants))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timings", nargs="?", type=Path)
    parser.add_argument("--kind", choices=KINDS, help="fit the constants that such operations have of their own")
    parser.add_argument(
        "--write", type=Path, metavar="TOML", help="where to put the constants, as instances/cost/nvidia.toml"
    )
    arguments = parser.parse_args()
    lines = timings_for(arguments.kind, arguments.timings)
    after = refit(lines, kind=arguments.kind)
    print(f"{sum(map(is_held_out, lines))} of {len(lines)} problems are held out. On those:")
    print(f"the shipped constants: {score(lines, constants_for('nvidia', arguments.kind))}")
    print(f"this fit: {score(lines, after)}")
    if arguments.write:
        origin = f"benchmarks/fit.py to timings of an {lines[0]['problem']['device_model']}"
        free, start = KINDS[arguments.kind] if arguments.kind else (Constants._fields, None)
        save(arguments.write, after, origin, [*free, *(KINDS[start][0] if start else ())])
