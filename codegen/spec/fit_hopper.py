"""Fitting a tile to `wgmma` and the `tma` pipeline."""

from gemmery.codegen.spec.axes import SCHEDULES
from gemmery.codegen.spec.choices import Choices
from gemmery.codegen.spec.expressions import round_up
from gemmery.codegen.spec.geometry import Geometry, Side, UnworkableError, sides_of
from gemmery.codegen.spec.instructions import Instruction, instructions_for
from gemmery.codegen.spec.operation import Operation

_MOST_STAGES = 16
BARRIER_BYTES = 8 * (2 * _MOST_STAGES + 2)
COUNTED_GROUPS = 512
# By the number of consumers: the registers that the producer keeps and that each consumer gets.
_REGISTER_SPLITS = {1: None, 2: (40, 232), 3: (32, 160)}


def fit_hopper(choices: Choices) -> Geometry:
    target, depth = choices.target, choices.tile[2]
    if choices.pipeline != "tma":
        raise UnworkableError("pipeline", f"wgmma is fed only by tma; for {choices.pipeline} use the mma instruction")
    if choices.aligned == "none":
        raise UnworkableError("aligned", "tma loads only aligned inputs; use 'inputs', or the mma instruction")
    left, right = _orient(choices)
    instruction = instructions_for("wgmma", target, left.stored, right.stored)[0]
    if choices.instruction_shape not in (None, instruction.shape):
        raise UnworkableError("instruction_shape", "wgmma is as wide as the tile; leave this out")
    _check_operands(choices, instruction, left, right)

    groups = _warpgroups(choices, left)
    consumers = 2 if choices.pingpong else groups
    split = _REGISTER_SPLITS[consumers]
    registers = left.extent // groups * right.extent // 128 + 28
    if instruction.a.is_fp8:
        registers += right.extent // 2
    elif left.stored != instruction.a:
        registers += depth // 4 + 8
    if registers > (available := split[1] if split else 255):
        raise UnworkableError(
            "tile", f"a lane needs about {registers} registers and has {available}; use a smaller tile"
        )

    strip, store_run, warp_bytes = _store(choices, right)
    buffer_bytes = sum(side.extent * depth * side.stored.size for side in (left, right))
    fixed = 4 * consumers * warp_bytes + 4 * COUNTED_GROUPS * counts_groups(choices) + BARRIER_BYTES
    most = min((target.lds_per_block - fixed) // buffer_bytes, _MOST_STAGES)
    stages = choices.stages or most
    if most < 2:
        raise UnworkableError("tile", f"two stages need {2 * buffer_bytes + fixed} bytes of LDS; use a smaller tile")
    if not 2 <= stages <= most:
        raise UnworkableError("stages", f"{stages} cannot work with this tile; use 2 to {most}")

    # A wgmma reads 64 + COLS rows of 32 bytes at 128 bytes a clock, and multiplies for COLS / 2 clocks.
    rate = min(instruction.rate, instruction.rate * 2 * right.extent // (64 + right.extent))
    return Geometry(
        instruction=instruction,
        left=left,
        right=right,
        depth=depth,
        waves_down=4 * groups,
        waves_across=1,
        threads=128 * consumers + (128 if split else 32),
        stages=stages,
        buffer_bytes=buffer_bytes,
        right_offset=left.extent * depth * left.stored.size,
        strip=strip,
        store_run=store_run,
        store_offset=stages * buffer_bytes,
        lds_bytes=stages * buffer_bytes + fixed,
        resident=1,
        occupancy=1,
        rate=rate,
        cluster_size=choices.cluster[0] * choices.cluster[1],
        consumers=consumers,
        register_split=split,
    )


def counts_groups(choices: Choices) -> bool:
    """Whether each block keeps a table of where the packed groups' tiles start. A second kernel would not have it."""
    return choices.pipeline == "tma" and choices.operation.grouping == "packed" and choices.schedule == "tiles"


def _orient(choices: Choices) -> tuple[Side, Side]:
    """wgmma takes 64 rows by 8 to 256 columns, and only its left operand can be converted in registers."""
    operation = choices.operation
    column_major = operation.layout[2] == "c"
    mixed = operation.a.size != operation.b.size
    for transposed in (operation.b.size < operation.a.size,) if mixed else (column_major, not column_major):
        left, right = sides_of(operation, choices.tile, transposed)
        if left.extent % 64 == 0 and left.extent <= 256 and right.extent % 8 == 0 and right.extent <= 256:
            return left, right
    which = "the 8-bit operand's side" if mixed else "one of M and N"
    raise UnworkableError("tile", f"for wgmma make {which} 64, 128, 192 or 256, and the other a multiple of 8 to 256")


def _check_operands(choices: Choices, instruction: Instruction, left: Side, right: Side) -> None:
    depth = choices.tile[2]
    if right.stored != instruction.b:
        raise UnworkableError("instruction", f"wgmma cannot convert both {left.stored} and {right.stored}; use mma")
    if choices.cluster[0] * choices.cluster[1] > 4:
        raise UnworkableError("cluster", f"{list(choices.cluster)} is more than four blocks; use [2, 1] or [1, 2]")
    for side in (left, right):
        line, name = 128 // side.stored.size, side.tensor.upper()
        if instruction.a.size == 1 and not side.k_major:
            raise UnworkableError("instruction", "8-bit wgmma takes only operands that run along K (rc?); use mma")
        if depth % line or depth > 256:
            raise UnworkableError("tile", f"TMA loads 128-byte lines; make K a multiple of {line}, up to 256")
        if not side.k_major and side.extent % line:
            raise UnworkableError("tile", f"{name} runs along {side.axis.upper()}; make that a multiple of {line}")
        sharers = choices.cluster[side.tensor == "a"]
        if (side.extent if side.k_major else depth) % (8 * sharers):
            raise UnworkableError("cluster", f"{name}'s tile does not split {sharers} ways into 8-line parts; use less")


def _warpgroups(choices: Choices, left: Side) -> int:
    """How many share one tile."""
    slabs = left.extent // 64
    allowed = [1] if choices.pingpong else [count for count in (2, 3, 1) if slabs % count == 0]
    grids = [(4 * count, 1) if left.tensor == "a" else (1, 4 * count) for count in allowed]
    if choices.waves and choices.waves not in grids:
        raise UnworkableError("waves", f"this tile takes {' or '.join(str(list(grid)) for grid in grids)}; use that")
    return max(choices.waves) // 4 if choices.waves else allowed[0]


def _store(choices: Choices, right: Side) -> tuple[tuple[int, int], int, int]:
    """The strip that a warp stores at a time, a lane's run, and the LDS that a warp needs."""
    operation = choices.operation
    widths = [width for width in (64, 32, 16, 8) if right.extent % width == 0]
    if choices.store == "direct":
        return (0, 0), 2, 0
    if choices.store == "shuffle":
        # Unaligned runs would go out an element at a time, so neighbouring lanes take neighbouring elements instead.
        run = min(16 // operation.outs[0].size, widths[0]) if choices.aligned == "all" else 1
        return (16, widths[0]), run, 16 * widths[0] * 4
    if choices.aligned != "all":
        raise UnworkableError("store", "tma stores only aligned outputs; use shuffle")
    if not SCHEDULES[choices.schedule].has_whole_tiles:
        raise UnworkableError("store", f"{choices.schedule} stores partial sums from registers; use direct")
    if operation.grouping == "packed" and operation.layout[2] == "c":
        raise UnworkableError("store", "packed groups start anywhere in a column-major output; use direct")
    if widths[0] < 16:
        raise UnworkableError(
            "store", f"tma stores 16 columns at a time; use direct, or a {right.axis.upper()} that 16 divides"
        )
    total = sum(out.size for out in operation.outs)
    width = next((width for width in widths if 16 < width <= 128 // total), 16)
    return (16, width), 2, 2 * box_offsets(operation, width)[-1]


def box_offsets(operation: Operation, width: int) -> list[int]:
    """Where each output's box starts in a warp's set, and the size of the set."""
    offsets = [0]
    for out in operation.outs:
        offsets.append(offsets[-1] + round_up(16 * width * out.size, 1024))
    return offsets
