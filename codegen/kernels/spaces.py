"""The default spaces: rows of choices that go well together, from `instances/spaces/`."""

import functools
import tomllib
from collections.abc import Iterator
from importlib import resources
from typing import Any

from gemmery.codegen.kernels.instance import kernel_of
from gemmery.codegen.kernels.instructions import instructions_for
from gemmery.codegen.kernels.kernel import Point
from gemmery.codegen.spec.expressions import ceil_div
from gemmery.codegen.spec.operation import Operation
from gemmery.codegen.spec.targets import Target

_USUAL = {"schedule": "tiles", "aligned": "all", "pingpong": False}
_CONDITIONS = ("instructions", "generations", "types", "plain", "decoding", "prepared", "ragged", "heights", "tiles")


def default_points(target: Target, operation: Operation, kind: str, rows: range | None = None) -> Iterator[Point]:
    """Those that use this kind of instruction. For problems of so many `rows`, also tiles that are fitted to them."""
    instructions = instructions_for(kind, target, *operation.multiplied)
    if not instructions:
        return
    element = instructions[0].a.dtype
    name = "fp8" if element.is_fp8 else "16-bit" if element.bits == 16 else str(element)
    for space in _spaces():
        kernel = kernel_of(space["pipeline"])
        applies = kind in space["instructions"] and target.generation in space.get("generations", target.generation)
        if not applies or ("types" in space and kernel.space_types(operation, name) not in space["types"]):
            continue
        if space.get("ragged", operation.groups.ragged) != operation.groups.ragged:
            continue
        if space.get("plain") and any(one.formula or one.decodes for one in operation.factors.values()):
            continue
        decoding, unit = kernel.low_bit_space(kind, target, operation) or ("none", element)
        prepared = bool(operation.b.data.packing)
        if decoding not in space.get("decoding", ["none"]) or space.get("prepared", prepared) != prepared:
            continue
        shared = {
            axis: tuple(one) if isinstance(one, list) else one for axis, one in space.items() if axis not in _CONDITIONS
        }
        for m, n, k_bytes in _tiles(space, rows if operation.groups.is_batch else None):
            point = {**_USUAL, **shared, "instruction": kind, "tile": (m, n, unit.within(k_bytes))}
            if point["schedule"] == "tiles" or not operation.schedule_limit:
                yield kernel.adapt(_adapted(point, operation), target, operation)


def _tiles(space: dict[str, Any], rows: range | None) -> Iterator[tuple[int, int, int]]:
    """A height is fitted to an M if one step less would take another row of tiles, or of clusters."""
    if "heights" not in space:
        yield from space["tiles"]
    elif rows:
        (least, most, step), down = space["heights"], space.get("cluster", (1, 1))[0]
        for height in range(least, most + 1, step):
            if (height - step) * down * ceil_div(rows[0], height * down) < rows[-1]:
                yield from ((height, n, k_bytes) for n, k_bytes in space["tiles"])


def _adapted(point: Point, operation: Operation) -> Point:
    """What every kernel needs changed for a second product and for reductions."""
    m, n, k = point["tile"]
    if operation.products == 2:
        n //= 2 if n >= 128 else 1
    return {**point, "tile": (m, n, k), "store": "shuffle" if operation.reduces else point["store"]}


@functools.cache
def _spaces() -> list[dict[str, Any]]:
    folder = resources.files("gemmery.instances") / "spaces"
    files = sorted(folder.iterdir(), key=lambda file: file.name)
    return [space for file in files for space in tomllib.loads(file.read_text(encoding="utf-8"))["space"]]
