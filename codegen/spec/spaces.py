"""The default spaces: rows of choices that go well together, from `instances/spaces/`."""

import functools
import tomllib
from collections.abc import Iterator, Mapping
from importlib import resources
from typing import Any

from gemmery.codegen.spec.fit_hopper import converted_side
from gemmery.codegen.spec.instructions import instructions_for
from gemmery.codegen.spec.operation import Operation
from gemmery.codegen.spec.targets import Target

Point = Mapping[str, Any]  # one value on each axis
_USUAL = {"schedule": "tiles", "aligned": "all", "pingpong": False}


def default_points(target: Target, operation: Operation, kind: str) -> Iterator[Point]:
    """Those that use this kind of instruction."""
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
