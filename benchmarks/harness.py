"""The timing method that the GPU benchmarks share.

Ours and the peers run in one process, interleaved, on random data, as graph replays that rotate through more operands
than the L2 holds. A GPU throttles, so only a ratio within one run means anything. Every timed kernel's result is
checked, and the winner among many is timed afresh.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

import gemmery
from gemmery._settings import Settings
from gemmery.runtime.problem import request_of
from gemmery.torch._timing import ROTATED_BYTES, Replay, interleaved

Call = Callable[..., Any]
RESULTS = Path(__file__).parent.parent / "build" / "benchmarks"
_REPLAY_SECONDS = 1.5e-3
_ROUNDS = 25
_FINALISTS = 4
_HOPELESS = 1.8  # times the leader's modelled time


@dataclass
class Case:
    name: str
    group: str
    problem: gemmery.Problem
    make: Callable[[], dict[str, Any]]  # one set of tensors, as keywords
    ours: Call  # takes a set, `catalog`, `instance` and `splits`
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
    untuned: str
    untuned_us: float
    best: str
    best_us: float
    error: float  # the norm of the best instance's error over that of the result
    peer_error: float
    screened: dict[str, float] = field(repr=False)


def _error(result: Any, exact: Any) -> float:
    return float((result.double() - exact).norm() / exact.norm())


def _candidates(case: Case, catalog: gemmery.Catalog, most: int) -> dict[str, Call]:
    """The cost model's leaders, its own choice first. A split is also tried with half and twice the model's number."""
    ranked = [
        (verdict.instance.name, verdict.estimate) for verdict in catalog.explain(case.problem) if verdict.estimate
    ]
    ours = partial(case.ours, catalog=catalog, workspace=workspace())
    return {
        f"{name} /{count}" if count else name: partial(ours, instance=name, splits=count)
        for name, (seconds, splits, *_) in ranked[:most]
        if seconds < _HOPELESS * ranked[0][1].seconds
        for count in ((splits, max(splits // 2, 2), splits * 2) if splits > 1 else (None,))
    }


@cache
def workspace() -> Any:
    return torch.empty(4 << 30, dtype=torch.uint8, device="cuda")


def measure(case: Case, catalog: gemmery.Catalog, most: int) -> Result:
    sets = [case.make()]
    size = sum(tensor.nbytes for name, tensor in sets[0].items() if not name.startswith("peer"))
    sets += [case.make() for _ in range(min(ROTATED_BYTES // size + 1, 63))]
    exact = case.exact(**sets[0]).double()
    peer_error = case.error or max(_error(peer(**sets[0]), exact) for peer in case.peers.values())
    calls = _candidates(case, catalog, most)
    untuned = next(iter(calls))
    once = interleaved({untuned: Replay(calls[untuned], sets)}, 1)[untuned] * len(sets) * 1e-6
    repeats = max(round(_REPLAY_SECONDS / once), 1)

    def checked(label: str, call: Call) -> float:
        sets[0]["out"].fill_(torch.nan if sets[0]["out"].is_floating_point() else -1)
        error = _error(call(**sets[0]), exact)
        if not error <= 1.25 * peer_error + 1e-6:
            raise SystemExit(f"{case.name}: {label} has error {error:.2e}, and the peer {peer_error:.2e}")
        return error

    errors = {label: checked(label, call) for label, call in calls.items()}
    screened = interleaved({label: Replay(call, sets, -(-repeats // 3)) for label, call in calls.items()}, 3)

    finalists = [untuned, *sorted(screened, key=screened.__getitem__)[:_FINALISTS]]
    replays = {
        label: Replay(call, sets, repeats)
        for label, call in ({n: calls[n] for n in finalists} | dict(case.peers)).items()
    }
    times = interleaved(replays, 7)
    best = min(finalists, key=times.__getitem__)
    times = interleaved({label: replays[label] for label in (untuned, best, *case.peers)}, _ROUNDS)
    peer = min(case.peers, key=times.__getitem__, default=best)
    return Result(
        case.name,
        case.group,
        peer,
        times[peer],
        untuned,
        times[untuned],
        best,
        times[best],
        errors[best],
        peer_error,
        screened,
    )


def target() -> str:
    properties = torch.cuda.get_device_properties(0)
    return str(properties.gcnArchName) if torch.version.hip else f"sm_{properties.major}{properties.minor}"


def family_of(problem: gemmery.Problem) -> gemmery.Spec:
    same = {name: getattr(problem, name) for name in ("epilogue", "out_dtype", "a_op", "b_op", "scale_block")}
    given = {name: value for name, value in (same | {"operands": problem.operands}).items() if value}
    groups = "packed" if problem.groups else "none"
    return gemmery.Spec(dtypes=problem.dtype, layouts=problem.layout, groups=groups, **given)


def save(results: Sequence[Result]) -> None:
    """Every timing so far, in a file that is named after the script."""
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{Path(sys.argv[0]).stem}.json").write_text(json.dumps([asdict(result) for result in results]))


def run(description: str | None, cases: Sequence[Case], most: int = 24) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("only", nargs="*", help="groups or cases to run; all if none is named")
    parser.add_argument("--spec", action="append", default=[], help="a TOML file of further instances to try")
    parser.add_argument("--most", type=int, default=most, help="how many of the cost model's leaders to time")
    arguments = parser.parse_args()
    cases = [case for case in cases if not arguments.only or {case.name, case.group} & set(arguments.only)]
    if not cases:
        parser.error(f"no group or case is called {' or '.join(arguments.only)}")

    specs = [family_of(case.problem) for case in cases]
    folder = Settings.current().cache_path / "benchmarks"
    catalog = gemmery.build([*specs, *arguments.spec], targets=[target()], out=folder)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; times in microseconds")
    print(f"{'case':24}{'peer':>9}{'untuned':>9}{'best':>9}{'untuned':>9}{'best':>7}  error/peer's  instance")
    results = []
    for case in cases:
        results.append(result := measure(case, catalog, arguments.most))
        torch.cuda.empty_cache()
        short = result.best.partition(request_of(case.problem).operation.slug + "_")[2]
        print(
            f"{result.name:24}{result.peer_us:9.1f}{result.untuned_us:9.1f}{result.best_us:9.1f}"
            f"{result.peer_us / result.untuned_us:9.2f}{result.peer_us / result.best_us:7.2f}"
            f"  {result.error:.1e}/{result.peer_error:.1e}  {short}",
            flush=True,
        )
        save(results)
    for group in (*dict.fromkeys(result.group for result in results), None):
        members = [result for result in results if group in (None, result.group)]
        untuned = statistics.geometric_mean(result.peer_us / result.untuned_us for result in members)
        best = [result.peer_us / result.best_us for result in members]
        print(f"{group or 'all':24}{'':27}{untuned:9.3f}{statistics.geometric_mean(best):7.3f}  lowest {min(best):.2f}")
