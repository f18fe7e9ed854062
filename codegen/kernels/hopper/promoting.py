"""fp8 on both sides: each 128 steps of K are summed from zero, and then added in f32, with any block scales."""

import math

from gemmery.codegen.kernels.choices import Choices
from gemmery.codegen.kernels.geometry import Side
from gemmery.codegen.spec.operation import Operation

_WIDEST = 208  # of one wgmma: a lane holds its sums beside the tile's


def promotes(left: Side) -> bool:
    return left.factor.multiplied.is_fp8 and left.decoding == "instruction"


def part_cols(left: Side, right: Side) -> int:
    """The width of one wgmma."""
    halved = promotes(left) and right.extent > _WIDEST and right.extent % 16 == 0
    return right.extent // 2 if halved else right.extent


def grain(operation: Operation, side: Side) -> int:
    """So many neighbouring rows of any tile share a scale. A packed group may start anywhere in a block."""
    assert side.factor.scales
    block = side.factor.scales.block_along(side.axis)
    return 1 if side.axis == operation.groups.ragged else math.gcd(block, side.extent)


def scale_pitch(operation: Operation, left: Side, right: Side) -> int:
    """One K step's scales in LDS, in words. The padding puts four steps of eight rows in different banks."""
    words = sum(side.copies * side.extent // grain(operation, side) for side in (left, right))
    return words + (8 - words) % 16


def scales_vary(operation: Operation, right: Side) -> bool:
    """Within an atom's columns."""
    return bool(operation.scale_block and grain(operation, right) % 8)


def reads_scales_early(operation: Operation, right: Side, consumers: int) -> bool:
    return bool(operation.scale_block) and (consumers == 1 or scales_vary(operation, right))


def overlaps_steps(choices: Choices, left: Side, right: Side, consumers: int, spare_registers: int) -> bool:
    """Whether a consumer adds one K step's sums while it multiplies the next. Alone, or with more turns, it loses."""
    operation, shared = choices.operation, consumers == 2 and not choices.pingpong
    one_turn = (left.extent, choices.tile[2], operation.products) == (128, 128, 1)
    roomy = spare_registers >= promoting_registers(operation, left, right) and not scales_vary(operation, right)
    return promotes(left) and shared and one_turn and roomy


def promoting_registers(operation: Operation, left: Side, right: Side) -> int:
    """What a lane needs beside the tile's sums: one wgmma's, and one K step's scales. The epilogue has them after."""
    held = 0
    if operation.scale_block:
        held = right.extent // 4 + 48 if scales_vary(operation, right) else right.extent // grain(operation, right) - 1
    return (
        8 + 8 * (bool(operation.groups.ragged) or left.axis == "n") + part_cols(left, right) // 2 + held * right.copies
    )
