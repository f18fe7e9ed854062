"""Low-bit weights beside a 16-bit or fp8 A: they give `wgmma` its rows, and are decoded in registers."""

import math
from typing import NamedTuple

from gemmery.codegen.kernels.choices import Choices
from gemmery.codegen.kernels.geometry import TooLargeError, UnworkableError
from gemmery.codegen.kernels.kernel import beyond_block_scales
from gemmery.codegen.spec.dtypes import DType
from gemmery.codegen.spec.expressions import ceil_div
from gemmery.codegen.spec.operation import Operation
from gemmery.codegen.spec.targets import Target
from gemmery.codegen.spec.tensors import Role

DEPTHS = (64, 128, 256)  # of a K tile
# Decoding takes as long as multiplying by so many columns, and a fifth longer with one warpgroup. Measured on an H100.
_COLUMNS_IN_PAIRS = {DType.U4: 80, DType.I8: 90, DType.E2M1: 110}
_COLUMNS_THROUGH_F32, _COLUMNS_TO_FP8 = 140, 110
_LOADING_REGISTERS = 44  # that a warp needs beside the scales that it holds


class Grids(NamedTuple):
    """The scales and zero points of one K tile, as they wait in its stage. Each is None if the format has none."""

    scale: DType | None
    zero: DType | None
    blocks: int  # along K
    in_pairs: bool  # whether codes are decoded two at a time, in A's type, and not through f32

    @staticmethod
    def of(operation: Operation, depth: int) -> "Grids":
        weights, scales = operation.b, operation.b.scales
        wide = DType.F32 if widens(operation) else operation.a.dtype  # such scales are applied to the sums
        held = not scales or wide.holds(scales.dtype)
        in_pairs = weights.dtype.bits == 4 or (weights.dtype == DType.I8 and held and not weights.zeros)
        working = wide if in_pairs else DType.F32
        blocks = max(depth // scales.block_along("k"), 1) if scales else 1
        return Grids(scales and (working if held else DType.F32), working if weights.zeros else None, blocks, in_pairs)

    def bytes(self, rows: int) -> tuple[int, int]:
        scales, zeros = (dtype.bytes(rows * self.blocks) if dtype else 0 for dtype in (self.scale, self.zero))
        return scales, zeros


def widens(operation: Operation) -> bool:
    """Whether integer nibbles become fp8, to meet an A of that. Their sums are scaled for each 128 steps of K."""
    a, b = operation.a, operation.b
    plain = a.dtype in (DType.E4M3, DType.E5M2) and not a.formula and not a.decodes and a.runs_along_k
    return plain and b.dtype == DType.U4 and not b.zeros and not (b.scales and b.scales.block_along("k") % 128)


def can_decode(operation: Operation) -> bool:
    a, b = operation.a, operation.b
    if widens(operation):
        return True
    plain = a.dtype in (DType.F16, DType.BF16) and not a.formula and not a.decodes
    beyond_f16 = a.dtype == DType.F16 and b.scales is not None and b.scales.dtype == DType.E8M0
    return plain and b.dtype.bits <= 8 and not b.formula and b.data.axes[-1] == "k" and not beyond_f16


def obstacle(choices: Choices) -> UnworkableError | None:
    if choices.tile[2] not in DEPTHS:
        return UnworkableError("tile", "for wgmma to decode weights, make K 64, 128 or 256")
    if widens(choices.operation) and choices.tile[2] % 128:
        return UnworkableError("tile", "for wgmma to decode weights to fp8, make K 128 or 256")
    nibbles = choices.operation.b.dtype.bits == 4
    if choices.pingpong or choices.cluster != (1, 1) or (nibbles and choices.aligned == "copied"):
        return UnworkableError("pipeline", "tma decodes weights with no copy, pingpong or cluster; use prefetch")
    return None


def decodes_weights(choices: Choices) -> bool:
    """Bytes that need only be converted have another main loop, which is slower and takes any choices."""
    return can_decode(choices.operation) and (choices.operation.b.decodes or not obstacle(choices))


def undecoded(operation: Operation) -> str | None:
    return None if can_decode(operation) else beyond_block_scales(operation)


def space_of(kind: str, target: Target, operation: Operation) -> tuple[str, DType] | None:
    return ("widener" if widens(operation) else "decoder", operation.a.dtype) if can_decode(operation) else None


def grid_span(choices: Choices, rows: int, stages: int, registers: int) -> int:
    """The stages whose scales a warp with so many registers loads together.

    It then passes over the other two warps' stages, and must not come round the ring to its own.
    """
    operation = choices.operation
    blocks = Grids.of(operation, choices.tile[2]).blocks
    grids = [*operation.having(Role.SCALES).values(), *operation.having(Role.ZEROS).values()]
    for span in (4, 2, 1):
        held = rows // 32 * sum(ceil_div(grid.dtype.bytes(span * blocks), 4) for grid in grids)
        if not grids or (2 * span < stages and held <= min(registers - _LOADING_REGISTERS, 64 if span == 1 else 32)):
            return span
    if stages < 3:
        raise TooLargeError("tile", "for wgmma to decode weights, three stages must fit; use a smaller tile")
    raise TooLargeError("tile", f"a lane would hold {held} registers of scales; use a smaller tile")


def decoding_rate(peak: int, operation: Operation, columns: int, consumers: int) -> int:
    """Multiply-adds in a clock. The two kinds of work partly overlap."""
    grids = Grids.of(operation, DEPTHS[0])
    in_pairs = grids.in_pairs and grids.scale != DType.F32
    usual = _COLUMNS_IN_PAIRS[operation.b.dtype] if in_pairs else _COLUMNS_THROUGH_F32
    decoding = (_COLUMNS_TO_FP8 if widens(operation) else usual) * (1.2 if consumers == 1 else 1)
    return round(peak * columns / math.hypot(1.06 * columns, decoding))


def chunk_depth(depth: int, spare_registers: int) -> int:
    """How much of K is decoded while the last chunk is multiplied. A K tile has at least two."""
    return 64 if depth > 64 and spare_registers >= 32 else 32
