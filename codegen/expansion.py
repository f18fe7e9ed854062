"""From a spec to its instances: the axes that it sets, over the target's default space for those that it leaves out."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from pydantic import ValidationError

from gemmery.codegen.kernels.instance import Instance
from gemmery.codegen.kernels.instructions import kinds_for
from gemmery.codegen.kernels.kernel import Point
from gemmery.codegen.kernels.spaces import default_points
from gemmery.codegen.spec.axes import KINDS, SCHEDULES
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.family import Spec, Tile, applies_to, explain, operations_of
from gemmery.codegen.spec.operation import Operation
from gemmery.codegen.spec.targets import Target

_AXES_OF_A_TILE = ("instruction_shape", "waves", "cluster", "stages", "pingpong")
_AXES = ("instruction", "pipeline", "schedule", "store", "aligned", *_AXES_OF_A_TILE)
_SIZES = ((16, 64), (64, 128), (128, 128))


@dataclass
class Expansion:
    instances: dict[str, Instance] = field(default_factory=dict)
    dropped: Counter[str] = field(default_factory=Counter)  # combinations that cannot work, by reason
    open: set[Operation] = field(default_factory=set)  # whose specs leave the kernels to the default space
    slow: dict[Tile, str] = field(default_factory=dict)  # a warning for each tile that matrix instructions refuse

    def describe_dropped(self) -> str:
        total = self.dropped.total()
        reasons = "".join(f"\n{count:5}  {reason}" for reason, count in self.dropped.most_common())
        return f"{total} combination{'' if total == 1 else 's'} dropped{reasons}"


def given_axes(spec: Spec) -> dict[str, tuple[Any, ...]]:
    """The axes that a spec sets, by their names in an instance."""
    axes = {name: getattr(spec, name) for name in _AXES} | {"tile": spec.tiles}
    return {name: values for name, values in axes.items() if values}


def expand(specs: Iterable[Spec], target: Target) -> Expansion:
    """Every combination that works, and for each operation an instance that takes every problem."""
    return completed(merged(combinations(spec, target) for spec in specs), target)


def combinations(spec: Spec, target: Target) -> Expansion:
    """Just what one spec asks for."""
    found, given = Expansion(), given_axes(spec)
    if not applies_to(spec, target):
        return found
    for operation, values in product(operations_of(spec), product(*given.values())):
        _add(found, target, operation, dict(zip(given, values, strict=True)))
    if not found.instances:
        raise GemmeryError(f"the spec has no instance for {target.name}: {next(iter(found.dropped))}")
    if spec.compact:
        found.instances = {one.name: one for one in _three_sizes(found.instances.values())}
    elif not given:
        found.open = set(operations_of(spec))
    return found


def merged(parts: Iterable[Expansion]) -> Expansion:
    whole = Expansion()
    for part in parts:
        whole.instances |= {name: one for name, one in part.instances.items() if name not in whole.instances}
        whole.dropped.update(part.dropped)
        whole.slow |= part.slow
        whole.open |= part.open
    return whole


def completed(found: Expansion, target: Target) -> Expansion:
    """In order of name, and with an instance that takes every problem for each operation that lacks one."""
    instances = dict(found.instances)
    covered = {one.operation for one in instances.values() if one.aligned == "none" and one.schedule == "tiles"}
    for operation in {one.operation for one in instances.values()} - covered:
        general = default_instances(target, operation, aligned="none")[0]
        instances[general.name] = general
    return replace(found, instances=dict(sorted(instances.items())))


def _three_sizes(instances: Iterable[Instance]) -> Iterator[Instance]:
    """For each operation, the plainest instances whose tiles are nearest to a skinny, a medium and a large one."""
    by_operation = defaultdict(list)
    for instance in instances:
        by_operation[instance.operation].append(instance)

    def distance(instance: Instance, size: tuple[int, int]) -> tuple[object, ...]:
        special = instance.schedule != "tiles" or instance.geometry.holds_rows or instance.geometry.cluster_size > 1
        away = sum(
            weight * abs(math.log2(own / wanted))
            for weight, own, wanted in zip((2, 1), instance.tile, size, strict=False)
        )
        return instance.aligned != "all", special, away

    for family in by_operation.values():
        yield from (min(family, key=functools.partial(distance, size=size)) for size in _SIZES)


def default_instances(
    target: Target, operation: Operation, rows: range | None = None, **given: object
) -> list[Instance]:
    """The family from which compile on demand chooses, with tiles fitted to each M in `rows`."""
    found = Expansion()
    _add(found, target, operation, given, rows)
    return list(found.instances.values())


def _add(found: Expansion, target: Target, operation: Operation, given: Point, rows: range | None = None) -> None:
    kinds = [given["instruction"]] if "instruction" in given else kinds_for(target, *operation.multiplied)
    # A spec that picks its kernels gets no more than the one instance that takes everything.
    picky = given.keys() - {"schedule"}
    reasons: list[str] = []
    for general in [given["aligned"] == "none"] if "aligned" in given else [False] if picky else [False, True]:
        for kind in kinds:  # the fastest that has anything to offer, and the next if that needs rows copied for it
            instances, faults = _instances(target, operation, kind, general, given, rows)
            if instances:
                if "tile" in given and KINDS[kind].vector and not KINDS[kinds[0]].vector:
                    found.slow[given["tile"]] = (
                        f"tile {'x'.join(map(str, given['tile']))} uses {kind}, which is far slower than {kinds[0]}; "
                        f"set instruction = {kind!r} if that is meant. For {kinds[0]}, {reasons[0]}"
                    )
                found.instances |= {instance.name: instance for instance in instances}
                reasons = []
                found.dropped.update(faults)
                if picky or not _copy_rows(instances):
                    break
            elif not general or "aligned" in given:  # otherwise no one asked for it, and `completed` adds another
                reasons += faults
    found.dropped.update(reasons[:1])


def _copy_rows(instances: Iterable[Instance]) -> bool:
    return all(any(step.kernel == "gather" for step in one.record.launch.steps) for one in instances)


def _instances(
    target: Target, operation: Operation, kind: str, general: bool, given: Point, rows: range | None
) -> tuple[list[Instance], list[str]]:
    points = [one for one in default_points(target, operation, kind, rows) if (one["aligned"] == "none") == general]
    # A spec that picks its kernels means the usual schedule and alignment, unless it says otherwise.
    usual = {"schedule": "tiles", **({} if general else {"aligned": "all"})} if given.keys() - {"schedule"} else {}
    wanted = {**usual, **given}
    if "schedule" in given and SCHEDULES[given["schedule"]].atomic:
        wanted["schedule"] = SCHEDULES[given["schedule"]].division
    # Where the space already has the value asked for, its own companions go with it.
    for axis in ("schedule", "aligned", "pipeline", "store", "pingpong", "instruction_shape", "tile"):
        if axis in wanted:
            points = [point for point in points if point.get(axis) == wanted[axis]] or points
    own_tile = "tile" in given and not any(point["tile"] == given["tile"] for point in points)
    if own_tile:
        points = [{axis: point[axis] for axis in point if axis not in _AXES_OF_A_TILE} for point in points]

    instances, faults = [], []
    # With no space at all for this instruction, any point brings out the reason.
    nowhere = {"instruction": kind, "pipeline": "prefetch", "store": "direct", "tile": (64, 64, 32)}
    for choices in _unique({**point, **usual, **given} for point in points or [nowhere]):
        made = _instance(target, operation, operation.spelling, frozenset(choices.items()))
        if isinstance(made, str):
            faults.append(made)
        else:
            instances.append(made)
        if own_tile and instances:
            return instances, []
    return instances, faults


@functools.lru_cache(maxsize=8192)  # neighbouring rows have most of their families in common
def _instance(target: Target, operation: Operation, _: object, choices: frozenset[tuple[str, Any]]) -> Instance | str:
    try:
        return Instance(target=target, operation=operation, **dict(choices))
    except ValidationError as error:
        return explain(error)


def _unique(points: Iterable[Point]) -> Iterable[Point]:
    return {frozenset(point.items()): point for point in points}.values()
