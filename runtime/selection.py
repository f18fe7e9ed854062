"""Which instances support a problem, and in what order they rank."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from gemmery.codegen.spec.axes import SCHEDULES
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.expressions import evaluate
from gemmery.codegen.spec.record import Record
from gemmery.runtime.cost import Estimate, estimate
from gemmery.runtime.request import Request


@dataclass(frozen=True)
class Verdict:
    """One instance's answer to a problem: an estimate if it supports it, or else the reasons why not."""

    instance: Record
    reasons: tuple[str, ...]
    estimate: Estimate | None
    passed_over: str | None = None  # in the first verdict: why the operation has no instance of other schedules

    @property
    def supported(self) -> bool:
        return not self.reasons

    def __str__(self) -> str:
        note = f"; split_k and stream_k are passed over: {self.passed_over}" if self.passed_over else ""
        return self._answer() + note

    def _answer(self) -> str:
        if self.estimate is None:
            return f"{self.instance.name}: refused; it {'; it '.join(self.reasons)}"
        seconds, splits, blocks, *terms = self.estimate
        named = zip(("main loop", "stores", "memory floor", "other kernels"), terms, strict=True)
        parts = [f"{blocks} blocks", *([f"{splits} splits"] if splits > 1 else [])]
        parts += [f"{name} {term * 1e6:.1f}" for name, term in named if term]
        return f"{self.instance.name}: modelled {seconds * 1e6:.1f} us ({', '.join(parts)})"


def judge(records: Iterable[Record], request: Request) -> list[Verdict]:
    """A verdict for each record of the request's operation: the supported ones first, and the best first of all."""
    holds: dict[str, bool] = {}
    verdicts = []
    for record in records:
        reasons = []
        for condition, reason in record.rules:
            if condition not in holds:
                holds[condition] = all(evaluate(condition, group) for group in request.groups)
            if not holds[condition]:
                reasons.append(f"needs {reason}")
        if request.schedule and record.schedule != request.schedule:
            reasons.append(f"has the {record.schedule} schedule, not {request.schedule}")
        elif SCHEDULES[record.schedule].atomic and not request.schedule:
            reasons.append(f"is not repeatable, so it runs only with schedule='{record.schedule}'")
        verdicts.append(Verdict(record, tuple(reasons), None if reasons else estimate(record, request)))
    verdicts.sort(key=_rank)
    if verdicts and (limit := request.operation.schedule_limit):
        verdicts[0] = replace(verdicts[0], passed_over=limit)
    return verdicts


def _rank(verdict: Verdict) -> tuple[bool, bool, float, str]:
    """An instance that takes everything is there for what the others refuse."""
    record = verdict.instance
    return (
        not verdict.supported,
        record.aligned == "none",
        verdict.estimate.seconds if verdict.estimate else 0,
        record.name,
    )


def best(verdicts: list[Verdict], request: Request) -> Verdict:
    if verdicts and verdicts[0].supported:
        return verdicts[0]
    raise refusal(verdicts, request)


def refusal(verdicts: list[Verdict], request: Request) -> GemmeryError:
    reasons = "".join(f"\n  {verdict}" for verdict in verdicts)
    return GemmeryError(f"no instance supports this problem ({request.operation}) on {request.target.name}:{reasons}")
