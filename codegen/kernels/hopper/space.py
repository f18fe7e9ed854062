"""Which of Hopper's default spaces serve an operation."""

from gemmery.codegen.kernels.hopper.copies import can_copy
from gemmery.codegen.kernels.hopper.fit import converted_side
from gemmery.codegen.kernels.kernel import Point
from gemmery.codegen.kernels.quantising import result_block
from gemmery.codegen.spec.operation import Operation
from gemmery.codegen.spec.targets import Target


def types(operation: Operation, name: str) -> str:
    if side := converted_side(operation):
        return f"converted {side}"
    return f"{name} norm" if operation.formula.norm else name


def adapt(point: Point, target: Target, operation: Operation) -> Point:
    if operation.scale_block:
        point = {**point, "tile": (*point["tile"][:2], min(point["tile"][2], operation.scale_block[2]))}
    if point["aligned"] == "copied" and not can_copy(operation):
        point = {**point, "aligned": "inputs"}
    if operation.formula.norm and converted_side(operation) and not operation.reduces:
        point = {**point, "store": "direct"}
    if operation.groups.routes:
        # Blocks with few stages fit two to an SM, and would crowd onto the SMs that the kernel ahead frees first.
        point = {**point, "stages": None}
    if operation.groups.ragged and converted_side(operation) == "b" and point["tile"][:2] == (128, 64):
        point = {**point, "tile": (128, 128, point["tile"][2])}  # one warpgroup alone would spill
    if operation.groups.ragged and sum(len(one.axes) == 2 for one in operation.inputs.values()) > 1:
        # As in a gate's derivative. Larger tiles and turned ones measure up to twice as slow.
        tile = min(point["tile"][0], 128), min(point["tile"][1], 128), point["tile"][2]
        point = {axis: value for axis, value in point.items() if axis != "waves"} | {"tile": tile}
    if point["schedule"] == "stream_k" and operation.groups.ragged and operation.scale_block:
        point = {**point, "schedule": "tiles"}  # its second kernel makes it search for each tile, and it never wins
    if point["schedule"] == "stream_k" and operation.groups.ragged and point["tile"][1] > 192:
        point = {**point, "tile": (point["tile"][0], 192, point["tile"][2])}  # a wider one would spill
    point = _with_whole_blocks(point, operation) if operation.out_scales else point
    if operation.groups.ragged and "waves" in point:  # a second product has halved N
        point = {**point, "waves": (1, min(point["waves"][1], point["tile"][1] // 16))}
    return point


def _with_whole_blocks(point: Point, operation: Operation) -> Point:
    """For a quantised result. A narrow tile is widened to a block; any other that blocks do not divide is refused."""
    m, n, k = point["tile"]
    turned = converted_side(operation) == "b" or m % 64 or point.get("waves", (0, 0))[0] == 1
    store = "tma" if point["store"] == "tma" and not turned else "shuffle"
    if n < result_block(operation) and point.get("waves") == (1, 4):
        point = {**point, "waves": (1, 8)}
    return {**point, "tile": (m, max(n, result_block(operation)), k), "store": store}
