"""The timing method that the GPU benchmarks share.

Ours and the peers run in one process, interleaved, on random data, as graph replays that rotate through more operands
than the L2 holds. A GPU throttles, so only a ratio within one run means anything. Ours is the instance that gemmery
picks by itself, and its result is checked.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from workloads import SEED

import gemmery
from gemmery._calls.on_demand import compile_into_cache, family
from gemmery._settings import Settings
from gemmery.codegen.kernels.instance import Instance
from gemmery.runtime.problem import request_of
from gemmery.runtime.selection import Family
from gemmery.torch._timing import ROTATED_BYTES, Replay, interleaved

Call = Callable[..., Any]
RESULTS = Path(__file__).parent.parent / "build" / "benchmarks"
_REPLAY_SECONDS = 1.5e-3
_ROUNDS = 25


@dataclass
class Case:
    name: str
    group: str
    problem: gemmery.Problem
    make: Callable[[], dict[str, Any]]  # one set of tensors, as keywords
    ours: Call  # takes a set and `workspace`
    peers: Mapping[str, Call]  # each takes a set
    exact: Call  # takes a set, and gives the result in higher precision
    # Where the peers compute something else, as unquantised weights do: the error that ours may have.
    error: float | None = None


@dataclass
class Result:
    name: str
    group: str
    peer: str
    peer_us: float
    us: float
    instance: str
    error: float  # the norm of our error over that of the result
    peer_error: float

    @property
    def ratio(self) -> float:
        return self.peer_us / self.us


def _error(result: Any, exact: Any) -> float:
    result = result.dequantize() if isinstance(result, gemmery.Quantized) else result
    return float((result.double() - exact).norm() / exact.norm())


def choice(problem: gemmery.Problem) -> Instance:
    request = request_of(problem)
    instances = family(request)
    return instances[Family(one.record for one in instances.values()).choose(request).instance.name]


@cache
def workspace() -> Any:
    return torch.empty(4 << 30, dtype=torch.uint8, device="cuda")


def measure(case: Case, instance: str) -> Result:
    sets = [case.make()]
    size = sum(tensor.nbytes for name, tensor in sets[0].items() if not name.startswith("peer"))
    sets += [case.make() for _ in range(min(ROTATED_BYTES // size + 1, 63))]
    exact, ours = case.exact(**sets[0]).double(), partial(case.ours, workspace=workspace())
    peer_error = case.error or max(_error(peer(**sets[0]), exact) for peer in case.peers.values())
    sets[0]["out"].fill_(torch.nan if sets[0]["out"].is_floating_point() else -1)
    if not (error := _error(ours(**sets[0]), exact)) <= 1.25 * peer_error + 1e-6:
        raise SystemExit(f"{case.name}: {instance} has error {error:.2e}, and the peer {peer_error:.2e}")

    once = interleaved({"ours": Replay(ours, sets)}, 1)["ours"] * len(sets) * 1e-6
    repeats, calls = max(round(_REPLAY_SECONDS / once), 1), {"ours": ours, **case.peers}
    times = interleaved({label: Replay(call, sets, repeats) for label, call in calls.items()}, _ROUNDS)
    peer = min(case.peers, key=times.__getitem__)
    return Result(case.name, case.group, peer, times[peer], times["ours"], instance, error, peer_error)


def target() -> str:
    properties = torch.cuda.get_device_properties(0)
    return str(properties.gcnArchName) if torch.version.hip else f"sm_{properties.major}{properties.minor}"


def save(results: Sequence[Result]) -> None:
    """Every timing so far, in a file that is named after the script."""
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{Path(sys.argv[0]).stem}.json").write_text(json.dumps([asdict(result) for result in results]))


def summarise(label: str, results: Sequence[Result]) -> None:
    ratios = [result.ratio for result in results]
    mean, tenth = statistics.geometric_mean(ratios), np.percentile(ratios, 10)
    print(f"{label:16}{len(ratios):4} cases: mean {mean:.3f}, tenth percentile {tenth:.3f}, worst {min(ratios):.3f}")


def run(description: str | None, draw: Callable[[int], Sequence[Case]]) -> list[Result]:
    """`draw` gives a seed's cases."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("only", nargs="*", help="groups or cases to run; all if none is named")
    parser.add_argument("--seed", type=int, default=SEED, help="of the drawn shapes")
    arguments = parser.parse_args()
    cases = [one for one in draw(arguments.seed) if not arguments.only or {one.name, one.group} & set(arguments.only)]
    if not cases:
        parser.error(f"no group or case is called {' or '.join(arguments.only)}")

    chosen = [choice(case.problem) for case in cases]
    compile_into_cache(list({one.name: one for one in chosen}.values()), Settings.current()).raise_failures()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; times in microseconds")
    print(f"{'case':40}{'peer':>9}{'ours':>9}{'ratio':>7}  error/peer's     instance")
    results = []
    for case, instance in zip(cases, chosen, strict=True):
        results.append(result := measure(case, instance.name.partition(f"{instance.operation.slug}_")[2]))
        torch.cuda.empty_cache()
        times = f"{result.name:40}{result.peer_us:9.1f}{result.us:9.1f}{result.ratio:7.2f}"
        print(f"{times}  {result.error:.1e}/{result.peer_error:.1e}  {result.instance}", flush=True)
        save(results)
    for group in dict.fromkeys(result.group for result in results):
        summarise(group, [result for result in results if result.group == group])
    return results
