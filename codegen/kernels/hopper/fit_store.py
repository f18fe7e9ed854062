"""Fitting the epilogue and the store to a `wgmma` tile."""

import math
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

from gemmery.codegen.kernels.access import REDUCE_RUN
from gemmery.codegen.kernels.choices import Choices
from gemmery.codegen.kernels.geometry import Side, UnworkableError, strip_planes, widest_run
from gemmery.codegen.kernels.hopper.groups import is_elastic, pickers
from gemmery.codegen.kernels.quantising import result_block, strip_for_blocks
from gemmery.codegen.spec.axes import GRAIN, SCHEDULES
from gemmery.codegen.spec.expressions import ceil_div, round_up
from gemmery.codegen.spec.operation import Operation

_POOLED_RUN = 16  # sums that a lane quantises together


class Store(NamedTuple):
    strip: tuple[int, int]  # what a warp stores at a time
    run: int
    warp_bytes: int  # of LDS, for each set
    sets: int = 1  # of boxes, which are filled in turn
    offsets: tuple[int, ...] = (0,)  # where each output's box starts in a set, and where the last ends
    turned: bool = False  # whether the output runs along the kernel's rows, so that a warpgroup shares its boxes
    piece: int = 0  # the columns of such a box that TMA takes at a time
    staged: tuple[str, ...] = ()  # the epilogue's operands that TMA brings, in parcels of a box of each
    parcel_rows: int = 0
    parcel_bytes: int = 0
    parcels: int = 0  # in a tile
    stage_parcels: int = 0  # in one stage, if they pass through the stages
    slots: int = 0  # for one each, if they do not
    exchange_bytes: int = 0  # of LDS, for a norm's statistics
    parks: bool = False  # whether there is a set for every box of a tile, which leave during the next tile
    team: int = 0  # the warpgroups that turn their sums over together, where a quantised result's blocks run down them


def fit_store(choices: Choices, left: Side, right: Side, consumers: int, stage_bytes: int, widest: int) -> Store:
    operation = choices.operation
    widths = [width for width in (64, 32, 16, 8) if right.extent % width == 0]
    if SCHEDULES[choices.schedule].in_cluster:
        if choices.store != "shuffle" or choices.pingpong:
            raise UnworkableError(
                "store", f"{choices.schedule} passes one tile through LDS; use shuffle, and no pingpong"
            )
        return Store((0, 0), REDUCE_RUN, 0)
    if operation.out_scales and left.axis == "n":
        return _pool(choices, left.extent // (1 if choices.pingpong else consumers), right.extent)
    if choices.store == "direct":
        return Store((0, 0), 2, 0)
    if choices.store == "shuffle":
        planes = strip_planes(operation)
        width = next((width for width in widths if width * planes <= 64), widths[-1])
        # Unaligned runs would go out an element at a time, so neighbouring lanes take neighbouring elements instead.
        run = min(widest_run(operation), width) if choices.aligned == "all" else 1
        if operation.out_scales:
            (_, width), run = strip_for_blocks(choices, (16, width), min(widest_run(operation), width), right.extent)
        return Store((16, width), run, 16 * width * 4 * planes)

    turned = operation.outputs["out"].axes[-1] != right.axis
    _check_tma(choices, right, turned)
    written = sum(out.bytes(1) for out in operation.outs)
    if operation.formula.norm:
        # Narrow boxes leave room for two sets of every block's statistics, and the merged ones.
        exchange_bytes = (2 * choices.cluster[1] + 1) * left.extent * 8 * (1 + choices.pingpong)
        return _boxes(operation, min(_box_width(widths, [written]), 32), 16)._replace(exchange_bytes=exchange_bytes)

    like_out = operation.outputs["out"].axes
    staged = {name: one.dtype.size for name, one in operation.inputs.items() if one.axes == like_out}
    if operation.out_scales and not any(len(one.axes) == 2 for one in operation.inputs.values()):
        widths = [128] * (right.extent % 128 == 0) + widths
    if turned:  # the last box may be narrower than the others
        widths = [width for width in (64, 32, 16) if width < right.extent + 16 and width <= widest]
    width = _box_width(widths, [written, *staged.values()])
    if not turned and 32 in widths and written <= 8:
        width = max(width, 32)  # lines of 32 bytes are slow to write
    piece = math.gcd(GRAIN if is_elastic(choices, right) else right.extent, width)
    store = _boxes(operation, width, 64 if turned else 16)._replace(turned=turned, piece=piece)
    is_busy = operation.b.scales or operation.b.zeros or pickers(choices, left, right)  # every loading warp
    if not staged or (choices.pingpong and is_busy):
        return store
    rows = 64 if choices.pingpong else left.extent
    size, count = rows * width * sum(staged.values()), left.extent // rows * ceil_div(right.extent, width)
    parcelled = store._replace(staged=tuple(staged), parcel_rows=rows, parcel_bytes=size, parcels=count)
    if choices.pingpong:
        return parcelled._replace(slots=min(count, 2), sets=1)
    fitting = [each for each in range(1, count + 1) if count % each == 0 and each * size <= stage_bytes]
    return parcelled._replace(stage_parcels=max(fitting)) if fitting else store


def _pool(choices: Choices, rows: int, cols: int) -> Store:
    """Each warpgroup has `rows`. A strip gives every lane of the team a run."""
    operation = choices.operation
    if choices.store != "shuffle" or choices.schedule != "tiles" or operation.reduces:
        reason = "with the waves along N, wgmma quantises a result only with shuffle, whole tiles and no reduction"
        raise UnworkableError("store", f"{reason}; use those, or waves along M")
    span = math.lcm(rows, result_block(operation))
    team, run = span // rows, _POOLED_RUN // operation.products
    while run > REDUCE_RUN and 128 * run >= 2 * rows * cols:
        run //= 2
    lines = round_up(128 * run // rows, 8)
    return Store((lines, span), run, operation.products * lines * (span + 4) // team, team=team)


def _boxes(operation: Operation, width: int, rows: int) -> Store:
    """For sets that so many rows share. The swizzle needs each box aligned."""
    if rows == 16 and any(out.bytes(width) < 16 for out in operation.outs):
        raise UnworkableError("store", "tma stores 16 bytes of each result at a time, which is too many; use shuffle")
    offsets = tuple(accumulate((round_up(out.bytes(rows * width), 1024) for out in operation.outs), initial=0))
    return Store((16, width), 2, offsets[-1] * 16 // rows, 2, offsets)


def _check_tma(choices: Choices, right: Side, turned: bool) -> None:
    operation = choices.operation
    if choices.aligned != "all":
        raise UnworkableError("store", "tma stores only aligned outputs; use shuffle")
    if not SCHEDULES[choices.schedule].has_whole_tiles:
        raise UnworkableError("store", f"{choices.schedule} stores partial sums from registers; use direct")
    if operation.groups.ragged == "m" and operation.out_order == "c":
        raise UnworkableError("store", "packed groups start anywhere in a column-major output; use direct")
    if right.extent % 16 and not turned:
        axis = right.axis.upper()
        raise UnworkableError("store", f"tma stores 16 columns at a time; use direct, or an {axis} that 16 divides")
    if operation.formula.norm and (choices.cluster[0] > 1 or operation.out_order == "c"):
        raise UnworkableError("store", "tma stores a norm only from row-major rows that one cluster holds; use direct")


def _box_width(widths: list[int], element_bytes: Iterable[int]) -> int:
    """A box's line is at most 128 bytes."""
    return next((width for width in widths if 16 < width <= 128 // max(element_bytes)), 16)
