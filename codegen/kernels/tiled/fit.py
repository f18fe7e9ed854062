"""Fitting a tile to the pipelines that every target shares."""

from dataclasses import dataclass, field

from gemmery.codegen.kernels.choices import Choices
from gemmery.codegen.kernels.geometry import (
    Geometry,
    Side,
    TooLargeError,
    UnworkableError,
    atom_of,
    sides_of,
    strip_planes,
    widest_run,
)
from gemmery.codegen.kernels.instructions import Instruction
from gemmery.codegen.kernels.kernel import Point
from gemmery.codegen.kernels.memory import SharedMemory
from gemmery.codegen.kernels.quantising import strip_for_blocks, with_whole_blocks
from gemmery.codegen.kernels.tiled import estimates
from gemmery.codegen.kernels.tiled.decoding import is_low_bit, recipes, scale_depth, scale_rows
from gemmery.codegen.kernels.tiled.share import Share, Ways, skips_lds, sum_sets
from gemmery.codegen.spec.axes import PIPELINES, SCHEDULES
from gemmery.codegen.spec.expressions import ceil_div
from gemmery.codegen.spec.operation import Operation
from gemmery.codegen.spec.targets import Target

STACK_PADDING = 4  # rows, where LDS holds one k after another: it moves each k to other banks


@dataclass(frozen=True, kw_only=True)
class Tiled(Geometry):
    share: Share = field(compare=False)
    slices_ahead: int  # whose fragments the registers can hold
    loads_early: bool  # whether the epilogue's operands wait in registers through the main loop

    def row_bytes(self, side: Side) -> int:
        return self.fragment(side).dtype.bytes(self.depth)


def adapt(point: Point, target: Target, operation: Operation) -> Point:
    point = with_whole_blocks(point, operation)
    m, n, k = point["tile"]
    if any(one.formula for one in operation.factors.values()) and target.generation.startswith("rdna"):
        m = min(m, 64)  # their temporaries would not fit RDNA's registers beside a larger tile's sums
        if target.generation == "rdna2" and not all(one.runs_along_k for one in operation.factors.values()):
            n = min(n, 64)  # nor would they beside a transposing load and the vector units' fragments
    point = {**point, "tile": (m, n, k)}
    return {**point, "tile": _low_bit_tile(point, target, operation)} if is_low_bit(operation) else point


def _low_bit_tile(point: Point, target: Target, operation: Operation) -> tuple[int, int, int]:
    """Cut down to leave registers for what this operation's formats and layouts need."""
    (m, n, k), factors = point["tile"], (operation.b, operation.a)
    if not all(one.runs_along_k for one in factors):  # it is transposed in registers
        m = min(m, 128)
    found = recipes(point["instruction"], target, *factors)
    for way, factor in zip(found[0].ways if found else (), factors, strict=False):
        if way.scaling == "sums" and scale_rows(factor) == 1:  # a lane holds several scales for each block
            k = min(k, scale_depth(factor) * (2 if factor is operation.b else 4))
            m = m if scale_depth(factor) >= 128 else min(m, 128)
        if way.element.is_integer and point["aligned"] == "none":  # each byte that is gathered takes a register
            k = min(k, 64)
    if m <= 32 and k > 128:  # such a tile is deep, and may be too narrow to halve for two weights
        k //= operation.products
    return m, n, max(k, *(one.dtype.within(16) for one in factors))


def read_transposed(target: Target, instruction: Instruction, side: Side) -> bool:
    """Whether the side lies in LDS as it does in memory, along its rows, and is transposed by each read."""
    return (
        target.transposing_read and instruction.kind == "mfma" and instruction.a.dtype.bits == 16 and not side.k_major
    )


def fit(choices: Choices) -> Tiled:
    """The first instruction shape and wave grid that work. If none does, the likeliest one's fault is raised."""
    # A kernel stores along its columns, so for a column-major output it computes the transpose.
    # A norm's second kernel walks along the columns too, which must then be N.
    operation = choices.operation
    left, right = sides_of(operation, choices.tile, operation.out_order == "c" and not operation.formula.norm)
    _check_pipeline(choices, left, right)
    faults = []
    for grid in _wave_grids(choices, left, right):
        for instruction, ways in _recipes(choices, left, right):
            try:
                return _fit(Share(choices, instruction, ways, (left, right), grid))
            except UnworkableError as fault:
                faults.append(fault)
    raise next((fault for fault in faults if isinstance(fault, TooLargeError)), faults[0])


def _check_pipeline(choices: Choices, left: Side, right: Side) -> None:
    target, operation, pipeline = choices.target, choices.operation, PIPELINES[choices.pipeline]
    if choices.aligned == "copied":
        raise UnworkableError("aligned", "only tma copies inputs; use 'none'")
    for side in (left, right):
        along_k = side.factor.data.axes[-1] == "k"
        if (side.stored.per_byte > 1 or side.factor.data.packing) and not along_k:
            raise UnworkableError("layout", f"{side.factor} must run along K; transpose {side.tensor.upper()}")
        if side.factor.zeros and not along_k and choices.aligned != "none":
            raise UnworkableError("aligned", "a matrix with zero points is gathered unless it runs along K; use 'none'")
    for side in (side for side in (left, right) if side.factor.data.indexed_axis):
        if not side.k_major:
            raise UnworkableError("layout", f"indexed rows must run along K; transpose {side.tensor.upper()}")
        if skips_lds(choices, side):
            raise UnworkableError("pipeline", "skip_b_lds cannot gather B's rows; use double")
    if SCHEDULES[choices.schedule].in_cluster:
        raise UnworkableError("schedule", f"only wgmma's blocks form clusters; with {choices.instruction} use split_k")
    if choices.store not in ("direct", "shuffle"):
        raise UnworkableError("store", f"tma stores only after wgmma; with {choices.instruction} use shuffle")
    if choices.cluster != (1, 1) or choices.pingpong or choices.stages not in (None, pipeline.buffers):
        raise UnworkableError("pipeline", f"{choices.pipeline} takes no cluster, stages or pingpong; leave them out")
    if choices.pipeline == "skip_b_lds" and operation.b.order != "c":
        raise UnworkableError("pipeline", "skip_b_lds needs B to run along K (layout ?c?); use double")
    if choices.pipeline == "skip_b_lds" and operation.b.formula:
        raise UnworkableError("pipeline", "skip_b_lds takes no formula on B; use double")
    if choices.pipeline == "direct_lds":
        if not target.direct_load_bytes:
            raise UnworkableError("pipeline", f"{target.name} cannot load straight to LDS; use double")
        if choices.aligned == "none":
            raise UnworkableError("aligned", "direct_lds cannot mask elements; use 'inputs', or the prefetch pipeline")
        instruction, ways = _recipes(choices, left, right)[0]
        sides = zip((left, right), ways, strict=True)
        as_stored = (side for side, way in sides if side.stored == way.element and not side.transformed)
        if not any(side.k_major or read_transposed(target, instruction, side) for side in as_stored):
            raise UnworkableError("pipeline", "direct_lds can neither transpose nor convert A and B; use double")


def _recipes(choices: Choices, left: Side, right: Side) -> list[tuple[Instruction, Ways]]:
    few_rows = choices.tile[0] <= choices.target.wave  # up to there, a weight costs more to decode than to multiply
    found = recipes(choices.instruction, choices.target, left.factor, right.factor, few_rows)
    if not found:
        types = f"{choices.operation.a} x {choices.operation.b}"
        raise UnworkableError("instruction", f"{choices.instruction} cannot scale {types} exactly; use another, or dot")
    rows = [(one.instruction, one.ways) for one in found]
    if rows[0][0].sums.runs_down:
        found = recipes(choices.instruction, choices.target, right.factor, left.factor, few_rows)
        rows = [(one.instruction, (one.second, one.first)) for one in found]
    shape = choices.instruction_shape
    matching = [(row, ways) for row, ways in rows if shape is None or f"{row.shape}x".startswith(f"{shape}x")]
    if not matching:
        offered = ", ".join(dict.fromkeys(row.shape for row, _ in rows))
        raise UnworkableError("instruction_shape", f"{choices.target.name} has no {shape} here; use one of {offered}")
    return matching


def _wave_grids(choices: Choices, left: Side, right: Side) -> list[tuple[int, int]]:
    if choices.waves:
        if any(count & (count - 1) for count in choices.waves):
            raise UnworkableError("waves", f"{list(choices.waves)} are not powers of two; use 1, 2, 4 or 8 each way")
        return [choices.waves[::-1] if left.tensor == "b" else choices.waves]
    # One wave for each SIMD, or more while a lane would hold too many sums. The squarest share reads LDS least.
    most = 128 if choices.target.max_registers > 256 else 64
    instruction, ways = _recipes(choices, left, right)[0]
    sets = sum_sets(choices, ways)
    crowded = left.extent * right.extent * sets > 4 * choices.target.wave * most
    # A wave decodes all of B that it loads for itself, so there the one with the fewest rows of B does least.
    own_b = choices.pipeline == "skip_b_lds" and is_low_bit(choices.operation)
    down, across = (1 + 64 * (own_b and side.tensor == "b") for side in (left, right))
    if ways[1].scaling == "sums" and scale_rows(right.factor) == 1 and instruction.sums.runs_down:
        across *= 4  # a lane loads a scale for each of several columns of an atom
    return [
        grid
        for count in ((8, 4, 16, 2, 1) if crowded else (4, 2, 1, 8))
        for grid in sorted(
            ((1 << shift, count >> shift) for shift in reversed(range(count.bit_length()))),
            key=lambda grid: down * left.extent / grid[0] + across * right.extent / grid[1],
        )
    ]


def _check_division(share: Share) -> None:
    choices, instruction, depth = share.choices, share.instruction, share.depth
    for side, waves, atom in zip(share.sides, share.grid, atom_of(instruction), strict=True):
        if side.extent % (waves * atom):
            multiple = atom if side.extent % atom and not choices.waves else waves * atom
            raise UnworkableError(
                "tile",
                f"{side.axis.upper()} = {side.extent} does not divide among the waves' {instruction.shape} "
                f"instructions; use a multiple of {multiple}",
            )
        if not side.k_major and side.extent % side.stored.within(16):
            raise UnworkableError("tile", f"{side.axis.upper()} is loaded 16 bytes at a time; use a multiple of 16")
    interleaved = choices.pipeline == "interleaved"
    least = max(instruction.slice_k * (1 + interleaved), *(side.stored.within(16) for side in share.sides))
    if depth & (depth - 1) or depth < least:
        reason = f"K = {depth} does not suit {choices.pipeline}; use a power of two from {least} up"
        raise UnworkableError("tile", reason)
    if interleaved and share.segments and min(share.atoms(side) * side.copies for side in share.sides) < 2:
        raise UnworkableError("tile", "interleaved scales one atom while it multiplies another; use a larger tile")


def _fit(share: Share) -> Tiled:
    _check_division(share)
    choices, instruction, (left, right) = share.choices, share.instruction, share.sides
    target, operation, pipeline, waves = choices.target, choices.operation, choices.pipeline, share.waves
    threads = waves * target.wave + (share.loaders if pipeline == "wavelet" else 0)
    if threads > 1024:
        raise UnworkableError("waves", f"{threads} threads are more than a block's 1024; use fewer waves")

    stacked = instruction.sums.stack > 1
    if stacked and pipeline in ("direct_lds", "skip_b_lds"):
        raise UnworkableError("instruction_shape", f"{pipeline} cannot stack rows for {instruction.shape}; use 4x8x1")
    in_lds = [
        0 if skips_lds(choices, side) else (side.extent + STACK_PADDING * stacked) * way.element.bytes(share.depth)
        for side, way in zip(share.sides, share.ways, strict=True)
    ]
    stages, buffer_bytes = PIPELINES[pipeline].buffers, in_lds[0] * left.copies + in_lds[1] * right.copies
    if pipeline == "direct_lds" and any(size % (target.wave * target.direct_load_bytes) for size in in_lds):
        raise UnworkableError("tile", "direct_lds moves whole waves' loads; use a larger tile")
    strip, store_run, planes = (0, 0), instruction.sums.run, waves * strip_planes(operation)
    if choices.store == "shuffle":
        budget = max(stages * buffer_bytes, 16384) // planes
        strip = _strip(share.extent(left), share.extent(right), atom_of(instruction), budget)
        strip, store_run = strip_for_blocks(choices, strip, min(widest_run(operation), strip[1]), share.extent(right))
    memory = SharedMemory.of(stages=stages * buffer_bytes).overlaid(store=planes * strip[0] * strip[1] * 4)
    if memory.size > target.lds_per_block:
        raise TooLargeError(
            "tile",
            f"{pipeline} needs {memory.size} bytes of LDS and {target.name} has {target.lds_per_block}; "
            "use a smaller tile, or a smaller K",
        )

    registers, block_waves = estimates.registers(share), threads // target.wave
    available = min(target.max_registers, target.register_file // ceil_div(block_waves, target.simds))
    if registers > available:
        raise TooLargeError(
            "tile",
            f"a lane needs about {registers} registers and has {available}; use a smaller tile or K, or more waves",
        )
    registers, early = registers + estimates.comfort(share), estimates.early_registers(share)
    loads_early = 0 < early <= min(available, 256) * 3 // 4 - registers
    registers += early * loads_early

    # The compiler uses more than the least that it could, so room is left before occupancy is promised.
    likely = min(registers if stacked else registers * 5 // 4 + 24, available)
    resident = max(target.resident_blocks(block_waves, likely, memory.size), 1)
    occupancy = resident if target.platform == "nvidia" else ceil_div(resident * block_waves, target.simds)

    def decoded(side: Side) -> Side:
        return side.decoded(share.way(side).element, "registers" if skips_lds(choices, side) else "before_lds")

    return Tiled(
        choices=choices,
        instruction=instruction,
        shape=instruction.shape,
        labels=(instruction.kind + instruction.shape, pipeline),
        left=decoded(left),
        right=decoded(right),
        depth=share.depth,
        waves_down=share.grid[0],
        waves_across=share.grid[1],
        threads=threads,
        stages=stages,
        matrix_bytes=(in_lds[0], in_lds[1]),
        strip=strip,
        store_run=store_run,
        memory=memory,
        persistent=choices.aligned == "none",
        resident=resident,
        # A register file that holds four full waves needs no limit, which older compilers would set too low.
        occupancy=1 if target.register_file >= 4 * target.max_registers else min(occupancy, 2),
        rate=max(estimates.rate(share, buffer_bytes) * min(resident * waves, target.simds) // target.simds, 1),
        share=share,
        loads_early=loads_early,
        slices_ahead=min(max(64 // estimates.slice_registers(share), 1), share.slices),
    )


def _strip(wave_rows: int, wave_cols: int, atom: tuple[int, int], budget: int) -> tuple[int, int]:
    """The widest strip of a wave's sums that fits its share of the LDS that the pipeline has anyway."""
    rows = next(count for count in (max(atom[0], 16), atom[0]) if wave_rows % count == 0)
    widths = [width for width in (64, 32, 16, 8) if wave_cols % width == 0 and width % atom[1] == 0]
    return rows, next((width for width in widths if rows * width * 4 <= budget), widths[-1])
