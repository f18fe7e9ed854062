"""From a spec to its instances: the axes that it sets, over the target's default space for those that it leaves out."""

import functools
import math
import tomllib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib import resources
from itertools import product
from typing import Any

from pydantic import ValidationError

from gemmery.codegen.spec.axes import SCHEDULES
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.family import Spec, explain
from gemmery.codegen.spec.fit_hopper import converted_side
from gemmery.codegen.spec.instance import Instance
from gemmery.codegen.spec.instructions import instructions_for, kinds_for
from gemmery.codegen.spec.operation import Operation
from gemmery.codegen.spec.targets import Target

Point = Mapping[str, Any]  # one value on each axis
_AXES_OF_A_TILE = ("instruction_shape", "waves", "cluster", "stages", "pingpong")
_AXES = ("instruction", "pipeline", "schedule", "store", "aligned", *_AXES_OF_A_TILE)
_SIZES = ((16, 64), (64, 128), (128, 128))
_USUAL = {"schedule": "tiles", "aligned": "all", "pingpong": False}


@dataclass
class Expansion:
    instances: dict[str, Instance] = field(default_factory=dict)
    dropped: Counter[str] = field(default_factory=Counter)  # combinations that cannot work, by reason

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
    whole = Expansion()
    operations: dict[Operation, None] = {}
    for spec in specs:
        if not spec.applies_to(target):
            continue
        given, part = given_axes(spec), Expansion()
        for operation, values in product(spec.operations(), product(*given.values())):
            _add(part, target, operation, dict(zip(given, values, strict=True)))
        if not part.instances:
            raise GemmeryError(f"the spec has no instance for {target.name}: {next(iter(part.dropped))}")
        if spec.compact:
            part.instances = {one.name: one for one in _three_sizes(part.instances.values())}
        whole.instances |= {name: one for name, one in part.instances.items() if name not in whole.instances}
        whole.dropped.update(part.dropped)
        operations |= dict.fromkeys(instance.operation for instance in part.instances.values())
    covered = {one.operation for one in whole.instances.values() if one.aligned == "none" and one.schedule == "tiles"}
    for operation in operations.keys() - covered:
        general = next(iter(default_instances(target, operation, aligned="none")))
        whole.instances[general.name] = general
    whole.instances = dict(sorted(whole.instances.items()))
    return whole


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


def default_instances(target: Target, operation: Operation, **given: object) -> list[Instance]:
    """The family from which compile on demand chooses."""
    found = Expansion()
    _add(found, target, operation, given)
    return list(found.instances.values())


def _add(found: Expansion, target: Target, operation: Operation, given: Point) -> None:
    kinds = [given["instruction"]] if "instruction" in given else kinds_for(target, *operation.factors)
    # A spec that picks its kernels gets no more than the one instance that takes everything.
    picky = given.keys() - {"schedule"}
    reasons: list[str] = []
    for general in [given["aligned"] == "none"] if "aligned" in given else [False] if picky else [False, True]:
        for kind in kinds:  # the fastest that has anything to offer
            instances, faults = _instances(target, operation, kind, general, given)
            if instances:
                found.instances |= {instance.name: instance for instance in instances}
                reasons = []
                found.dropped.update(faults)
                break
            reasons += faults
    found.dropped.update(reasons[:1])


def _instances(
    target: Target, operation: Operation, kind: str, general: bool, given: Point
) -> tuple[list[Instance], list[str]]:
    points = [point for point in _space(target, operation, kind) if (point["aligned"] == "none") == general]
    # A spec that picks its kernels means the usual schedule and alignment, unless it says otherwise.
    usual = {"schedule": "tiles", **({} if general else {"aligned": "all"})} if given.keys() - {"schedule"} else {}
    wanted = {**usual, **given}
    if "schedule" in given:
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
        try:
            instances.append(Instance(target=target, operation=operation, **choices))
        except ValidationError as error:
            faults.append(explain(error))
        if own_tile and instances:
            return instances, []
    return instances, faults


def _unique(points: Iterable[Point]) -> Iterable[Point]:
    return {frozenset(point.items()): point for point in points}.values()


def _space(target: Target, operation: Operation, kind: str) -> Iterator[Point]:
    rows = instructions_for(kind, target, *operation.factors)
    if not rows:
        return
    element = rows[0].a
    types = {"fp8" if element.is_fp8 else "16-bit" if element.size == 2 else str(element)}
    if kind == "wgmma" and (side := converted_side(operation)):
        types = {f"converted {side}"}
    elif kind == "wgmma" and operation.formula.norm:
        types = {f"{name} norm" for name in types}
    for space in _spaces():
        applies = kind in space["instructions"] and target.generation in space.get("generations", target.generation)
        if applies and types & set(space.get("types", types)):
            shared = {
                axis: value for axis, value in space.items() if axis not in ("instructions", "generations", "types")
            }
            for m, n, k_bytes in shared.pop("tiles"):
                point = {**_USUAL, **shared, "instruction": kind, "tile": (m, n, k_bytes // element.size)}
                point = {axis: tuple(value) if isinstance(value, list) else value for axis, value in point.items()}
                if point["aligned"] == "copied" and operation.grouping == "list":
                    point["aligned"] = "inputs"
                if point["schedule"] == "tiles" or not operation.schedule_limit:
                    yield _adapted(point, target, operation)


def _adapted(point: dict[str, Any], target: Target, operation: Operation) -> Point:
    """The spaces are written for a plain GEMM. This is the nearest point that suits what else the operation does."""
    m, n, k = point["tile"]
    hopper = point["instruction"] == "wgmma"
    if operation.products == 2:
        n //= 2 if n >= 128 else 1
    if (operation.a_op or operation.b_op or operation.scale_block) and target.generation.startswith("rdna"):
        m = min(m, 64)  # their temporaries would not fit RDNA's registers beside a larger tile's sums
    if operation.scale_block:
        k = min(k, operation.scale_block[2])
        if point["pipeline"] == "interleaved":
            point["pipeline"] = "prefetch"
    if operation.reduces:
        point["store"] = "shuffle"
    elif operation.formula.norm and hopper and converted_side(operation):
        point["store"] = "direct"
    return point | {"tile": (m, n, k)}


@functools.cache
def _spaces() -> list[dict[str, Any]]:
    folder = resources.files("gemmery.instances") / "spaces"
    files = sorted(folder.iterdir(), key=lambda file: file.name)
    return [space for file in files for space in tomllib.loads(file.read_text(encoding="utf-8"))["space"]]
