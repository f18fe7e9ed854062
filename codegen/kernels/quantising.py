"""What a quantised result asks of a tile and its store: that the lanes of one wave finish a block of a row together."""

import math
from collections.abc import Mapping
from typing import Any

from gemmery.codegen.kernels.choices import Choices
from gemmery.codegen.kernels.geometry import UnworkableError
from gemmery.codegen.spec.axes import SCHEDULES
from gemmery.codegen.spec.expressions import round_up
from gemmery.codegen.spec.operation import Operation

_LONGEST_RUN = 16  # its values and their operands are all in registers at once
_LEAST_DEPTH = 64


def result_block(operation: Operation) -> int:
    """The columns that a tile must keep together; 1 if no result is quantised."""
    return math.lcm(*(scales.block_along("n") for scales in operation.output_scales.values()))


def with_whole_blocks(point: Mapping[str, Any], operation: Operation) -> Mapping[str, Any]:
    """A tile that has to be wider is lower, and then shallower, so as to need no more registers or LDS."""
    if not operation.out_scales:
        return point
    m, n, k = point["tile"]
    wide, sums, stage = round_up(n, result_block(operation)), m * n, (m + n * operation.products) * k
    while m * wide > sums and m % 32 == 0:
        m //= 2
    while (m + wide * operation.products) * k > stage * 3 // 2 and k > _LEAST_DEPTH:
        k //= 2
    return {**point, "tile": (m, wide, k), "store": "shuffle"}


def check_blocks(choices: Choices) -> None:
    if choices.tile[1] % (block := result_block(choices.operation)):
        raise UnworkableError("tile", f"{block} columns of the result share a scale; use a multiple of that for N")
    if block > 1 and choices.store == "direct":
        raise UnworkableError("store", "a quantised result passes through LDS; use shuffle")


def _finishes(choices: Choices) -> bool:
    """Whether the main kernel quantises, and does not leave that to a second one."""
    operation = choices.operation
    return bool(operation.out_scales) and SCHEDULES[choices.schedule].has_whole_tiles and not operation.formula.norm


def strip_for_blocks(choices: Choices, strip: tuple[int, int], run: int, wave_cols: int) -> tuple[tuple[int, int], int]:
    """The strip, and a lane's run of it. It holds whole blocks, or the strips of neighbouring waves together do."""
    if not _finishes(choices):
        return strip, min(run, _LONGEST_RUN)
    block, wave = result_block(choices.operation), choices.target.wave
    rows, cols = strip[0], min(max(block, strip[1]), wave_cols)
    run = min(run, _LONGEST_RUN, rows * cols // wave)
    if wave_cols % cols or max(cols, block) % min(cols, block) or run * wave < max(block, 2 * wave):
        raise UnworkableError("waves", f"{wave_cols} columns each do not suit blocks of {block}; use fewer along N")
    if cols < block and choices.pipeline == "wavelet":
        raise UnworkableError("pipeline", f"wavelet's waves cannot share a block of {block} columns; use double")
    return (rows, cols), run


def strip_sharers(choices: Choices, cols: int) -> int:
    """The waves whose strips, of so many columns, make up a block."""
    return max(result_block(choices.operation) // cols, 1) if cols and _finishes(choices) else 1
