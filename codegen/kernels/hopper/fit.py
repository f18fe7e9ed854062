"""Fitting a tile to `wgmma` and the `tma` pipeline."""

from collections.abc import Iterator
from dataclasses import dataclass

from gemmery.codegen.kernels.choices import Choices
from gemmery.codegen.kernels.geometry import Geometry, Side, TooLargeError, UnworkableError, sides_of
from gemmery.codegen.kernels.hopper.copies import can_copy, check_gather
from gemmery.codegen.kernels.hopper.decoding import (
    chunk_depth,
    decodes_weights,
    decoding_rate,
    grid_span,
    obstacle,
    widens,
)
from gemmery.codegen.kernels.hopper.fit_memory import fit_memory
from gemmery.codegen.kernels.hopper.fit_store import Store
from gemmery.codegen.kernels.hopper.groups import FINDER_REGISTERS, TALL_BOX, counts_groups, is_elastic, pickers
from gemmery.codegen.kernels.hopper.promoting import (
    overlaps_steps,
    part_cols,
    promotes,
    promoting_registers,
    scales_vary,
)
from gemmery.codegen.kernels.instructions import Instruction, instructions_for
from gemmery.codegen.spec.axes import LARGEST_CLUSTER, SCHEDULES
from gemmery.codegen.spec.dtypes import DType
from gemmery.codegen.spec.expressions import round_up
from gemmery.codegen.spec.operation import Operation
from gemmery.codegen.spec.tensors import Role, Tensor

_RELAY_BYTES = 512  # of K
HEAVY_FORMULA = 12  # instructions for each element
_SHORT_STEP = 640  # clocks; one warp takes about 300 to ask for a stage
# By the number of consumers: the registers that the producer keeps and that each consumer gets.
# With one or four, the producer is only the warps that it needs, and all have the same.
_REGISTER_SPLITS = {1: None, 2: (40, 232), 3: (32, 160), 4: None}
_SPLITS_WITH_SCALES = {2: (56, 224), 3: (56, 152)}
_SPLIT_WITH_GROUPS = 72, 216  # of a kernel that decodes, whose loading warps also find tiles and pick rows
_UNSPLIT_REGISTERS = {1: 255, 2: 168, 3: 128, 4: 96}
_WIDEST_OF_THREE = 192  # ptxas fits each wgmma into the 128 registers that a lane starts with, whatever it gets later


@dataclass(frozen=True, kw_only=True)
class Hopper(Geometry):
    consumers: int  # warpgroups that multiply
    producers: int  # warps that take turns to fill the stages
    scale_warps: int  # and that put scales in them
    pickers: int  # threads that gather the rows of A
    chunk: int  # the depth that is decoded at a time, if the weights are
    grid_span: int  # and the stages whose scales are then loaded together
    overlaps_steps: bool  # whether one K step's fp8 sums are added while the next is multiplied
    store: Store
    register_split: tuple[int, int] | None  # the producer's and a consumer's registers

    @property
    def staged(self) -> tuple[str, ...]:
        return self.store.staged

    @property
    def relay_steps(self) -> int:
        """A tile's store takes about as long as this many steps. The ring must hold them, and the one before."""
        shared = self.waves_down > 4 and not (self.schedule.in_cluster or self.holds_rows or self.store.team > 1)
        shared = shared and (self.store.parks or not self.defers_store)
        return min(self.stages - 1, max(_RELAY_BYTES // self.right.stored.bytes(self.depth), 1)) * shared

    @property
    def sums_pitch(self) -> int:
        """Of a block's sums in LDS, where a cluster adds them. The padding spreads a warp's writes over the banks."""
        return self.rows + 4 if self.flipped else self.cols + (8 - self.cols) % 16

    def cuts(self, side: Side) -> bool:
        """Whether only the rows that exist are loaded. A packed group's last tile runs on into the next group."""
        return side.axis != self.operation.groups.ragged

    def has_edge_map(self, side: Side) -> bool:
        return (self.cuts(side) or self.elastic) and side.k_major

    @property
    def converts(self) -> bool:
        return self.left.decoding == "registers"


def fit(choices: Choices) -> Hopper:
    operation, depth = choices.operation, choices.tile[2]
    if choices.aligned == "none":
        raise UnworkableError("aligned", "tma loads only aligned inputs; use 'copied', or the mma instruction")
    if choices.aligned == "copied" and not can_copy(operation):
        raise UnworkableError("aligned", "groups in a list, or along K, are not copied; use 'none'")
    check_gather(operation)
    left, right = _orient(choices)
    multiplied = DType.E4M3 if widens(operation) else left.factor.multiplied, right.factor.multiplied
    instruction = instructions_for("wgmma", choices.target, *multiplied)[0]
    left, right = left.decoded(instruction.a.dtype, "registers"), right.decoded(instruction.b.dtype, "registers")
    shape = f"64x{part_cols(left, right)}x{instruction.k}"
    if choices.instruction_shape not in (None, shape, instruction.shape):
        raise UnworkableError("instruction_shape", "wgmma is as wide as the tile; leave this out")
    _check_operands(choices, instruction, left, right)

    groups = _warpgroups(choices, left)
    consumers = 2 if choices.pingpong else groups
    decodes = decodes_weights(choices)
    has_grids = bool(operation.b.scales or operation.b.zeros)
    picks = pickers(choices, left, right)
    in_cluster = SCHEDULES[choices.schedule].in_cluster
    roomy = bool(picks) or (has_grids and (decodes or (in_cluster and consumers == 2)))
    split = _SPLITS_WITH_SCALES.get(consumers) if roomy else _REGISTER_SPLITS[consumers]
    lane_sums = left.extent // groups * right.extent // 128
    matrix_bytes = _stage_bytes(left, depth), _stage_bytes(right, depth)
    buffer_bytes = matrix_bytes[0] * left.copies + matrix_bytes[1] * right.copies
    store, stages, memory = fit_memory(choices, left, right, consumers, buffer_bytes)
    registers = lane_sums * operation.products + _working_registers(choices, left, right, store)
    registers += FINDER_REGISTERS * (decodes and counts_groups(choices))
    loading_registers = split and split[0]
    if decodes and counts_groups(choices) and consumers == 2 and registers + 16 <= _SPLIT_WITH_GROUPS[1]:
        split = _SPLIT_WITH_GROUPS
    if decodes and registers + 32 <= _UNSPLIT_REGISTERS[consumers]:
        split = None  # which leaves more for loading the scales
    if registers > (available := split[1] if split else _UNSPLIT_REGISTERS[consumers]):
        raise TooLargeError("tile", f"a lane needs about {registers} registers and has {available}; use a smaller tile")
    if consumers == 3 and right.extent > _WIDEST_OF_THREE:
        raise UnworkableError(
            "tile", f"with three warpgroups, {right.axis.upper()} is at most {_WIDEST_OF_THREE}; use a smaller tile"
        )

    # A wgmma reads 64 + COLS rows of 32 bytes at 128 bytes a clock, and multiplies for COLS / 2 clocks.
    rate = min(instruction.rate, instruction.rate * 2 * right.extent // (64 + right.extent))
    rate = rate * 2 // 3 if scales_vary(operation, right) else rate  # each sum then needs a product of its own
    rate = decoding_rate(instruction.rate, operation, right.extent, consumers) if decodes else rate
    short = left.extent * right.extent * depth * operation.products < _SHORT_STEP * rate
    converts_much = left.decoding == "registers" and left.extent > 64  # and so needs the other warps' clocks
    shares = short and not (has_grids or picks or converts_much or store.exchange_bytes)
    producers = 4 - bool(store.slots) if shares else 1
    loading_warps = 4 if split or picks == 128 or (decodes and has_grids) else producers + has_grids
    parts = right.extent // part_cols(left, right)
    read_rows = right.extent + (16 if decodes else 64 * parts)  # that 64 rows' wgmmas cost LDS, at 32 bytes each
    geometry = Hopper(
        choices=choices,
        instruction=instruction,
        shape=shape,
        labels=("wgmma", f"tma{stages}"),
        left=left,
        right=right,
        depth=depth,
        waves_down=4 * groups,
        waves_across=1,
        threads=128 * consumers + 32 * loading_warps,
        stages=stages,
        matrix_bytes=matrix_bytes,
        strip=store.strip,
        store_run=store.run,
        memory=memory,
        persistent=not in_cluster,
        flipped=bool(in_cluster or store.team) and right.axis != ("n" if operation.out_order == "r" else "m"),
        boxes=dict(_boxes(choices, left, right, store)),
        resident=1,
        occupancy=1,
        rate=rate,
        lds_reads=operation.products * left.extent // 64 * instruction.a.dtype.bytes(read_rows * depth),
        elastic=is_elastic(choices, right),
        pickers=picks,
        consumers=consumers,
        producers=producers,
        scale_warps=(loading_warps - 1) * has_grids,
        grid_span=decodes and grid_span(choices, left.extent, stages, (split and loading_registers) or available),
        chunk=chunk_depth(depth, available - registers) * decodes,
        overlaps_steps=overlaps_steps(choices, left, right, consumers, available - registers),
        store=store,
        holds_rows=bool(store.exchange_bytes),
        defers_store=store.parks or _defers_store(choices, left, right, groups, available - registers),
        register_split=split,
    )
    lines = operation.products * (right if geometry.flipped else left).extent
    if in_cluster and 4 * lines * geometry.sums_pitch > stages * buffer_bytes:
        raise UnworkableError("stages", f"{stages} cannot hold the tile's sums for the cluster; leave this out")
    return geometry


def line_bytes(side: Side, depth: int) -> int:
    """Along the side's contiguous axis, in one of TMA's boxes."""
    return min(side.stored.bytes(depth), 128) if side.k_major else 128


def _stage_bytes(side: Side, depth: int) -> int:
    return side.stored.bytes(depth * round_up(side.extent, 1 if side.k_major else side.stored.within(128)))


def _working_registers(choices: Choices, left: Side, right: Side, store: Store) -> int:
    """What a lane needs beside its sums."""
    operation = choices.operation
    by_element = store.turned and any(operation.inputs[name].dtype.size != 2 for name in store.staged)
    registers = 28 + (28 if by_element else 4 * (store.turned and bool(store.stage_parcels)))
    registers += 16 * bool(operation.out_scales)  # for the values that are being quantised
    if promotes(left):
        return max(registers, promoting_registers(operation, left, right))
    if decodes_weights(choices):
        return registers + 40 + (right.extent // 2 + 8) * widens(operation)
    return registers + (choices.tile[2] // 4 + 8) * (left.decoding == "registers")


def _boxes(choices: Choices, left: Side, right: Side, store: Store) -> Iterator[tuple[str, tuple[int, int]]]:
    for name, tensor in choices.operation.tensors.items():
        if tensor.role == Role.MATRIX:
            side = left if tensor.owner == left.tensor else right
            lines = side.extent if side.k_major else choices.tile[2]
            if side is right and is_elastic(choices, right):
                lines = min(lines, TALL_BOX)
            if side is left or not pickers(choices, left, right):
                yield name, (side.stored.within(line_bytes(side, choices.tile[2])), lines)
        elif name in store.staged:
            turned = (_turned_line(tensor), store.strip[1])
            yield name, turned if store.turned else (store.strip[1], store.parcel_rows)
        elif tensor.role == Role.OUTPUT and choices.store == "tma":
            yield name, (_turned_line(tensor), store.piece) if store.turned else store.strip[::-1]


def _turned_line(tensor: Tensor) -> int:
    return min(tensor.dtype.within(128), 64)


def _defers_store(choices: Choices, left: Side, right: Side, groups: int, spare_registers: int) -> bool:
    """Ping-pong hides the store already, and a main loop that converts or promotes has no time to spare."""
    operation, atoms = choices.operation, left.extent // groups // 64
    busy = left.factor.multiplied.is_fp8 or converted_side(operation)
    heavy = operation.formula.cost >= HEAVY_FORMULA  # then consumers relay, which hides the store with the formula
    if choices.store != "tma" or choices.pingpong or busy or heavy or operation.formula.norm or operation.out_scales:
        return False
    results = atoms * right.extent // 2 * sum(out.size for out in operation.outs) // 4
    matrices = any(len(kind.axes) == 2 for kind in operation.inputs.values())
    return results + 8 + 4 * (atoms + (choices.schedule != "tiles")) * matrices <= spare_registers


def converted_side(operation: Operation) -> str | None:
    """The matrix that must pass through registers, if one must."""
    a, b = operation.a, operation.b
    if a.formula or b.formula:
        return "b" if b.formula else "a"
    return None if a.dtype.bits == b.dtype.bits else "b" if b.dtype.bits < a.dtype.bits else "a"


def _orient(choices: Choices) -> tuple[Side, Side]:
    """wgmma takes 64 rows by 8 to 256 columns, and only its left operand can be converted in registers."""
    operation = choices.operation
    column_major = operation.out_order == "c"
    mixed = converted_side(operation)
    if operation.formula.norm and mixed == "b":
        raise UnworkableError(
            "instruction", "wgmma converts B only as its rows, and a norm needs those along M; use mma"
        )
    options = [mixed == "b"] if mixed else [False] if operation.formula.norm else [column_major, not column_major]
    if choices.waves and len(options) == 2:
        options = [choices.waves[0] == 1, choices.waves[0] != 1]  # the warps lie along the left operand
    for transposed in options:
        left, right = sides_of(operation, choices.tile, transposed)
        if left.extent % 64 == 0 and left.extent <= 256 and right.extent % 8 == 0 and right.extent <= 256:
            return left, right
    which = "N" if mixed == "b" else "M" if len(options) == 1 else "one of M and N"
    raise UnworkableError("tile", f"for wgmma make {which} 64, 128, 192 or 256, and the other a multiple of 8 to 256")


def _check_operands(choices: Choices, instruction: Instruction, left: Side, right: Side) -> None:
    depth = choices.tile[2]
    operation = choices.operation
    if right.decoding != "instruction":
        raise UnworkableError("instruction", "wgmma can convert or transform only one of A and B; use mma")
    moving = any("k" in kind.axes for kind in left.factor.operands.values())
    if left.transformed and (moving or instruction.a.dtype.bits != 16):
        raise UnworkableError(
            "instruction", "wgmma takes a formula to 16 bits with no operand that varies along K; use mma"
        )
    if instruction.a.dtype.is_integer and right.extent > 24 and right.extent % 16:
        raise UnworkableError("tile", f"for integer wgmma make {right.axis.upper()} 8, 24 or a multiple of 16")
    if operation.scale_block and (not instruction.a.dtype.is_fp8 or operation.scale_block[2] % depth):
        raise UnworkableError("instruction", "wgmma scales only fp8, in blocks that the tile's K divides; use mma")
    if choices.cluster[0] * choices.cluster[1] > LARGEST_CLUSTER:
        raise UnworkableError(
            "cluster", f"{list(choices.cluster)} is over {LARGEST_CLUSTER} blocks; use [2, 1] or [1, 2]"
        )
    if (decodes := decodes_weights(choices)) and (refusal := obstacle(choices)):
        raise refusal
    for side in (right,) if decodes else (left, right):
        line, name = side.stored.within(128), side.tensor.upper()
        if side.factor.scales and side.factor.scales.dtype.bits != 32:
            raise UnworkableError("instruction", "wgmma takes only f32 scales; use mma")
        if instruction.a.dtype.bits == 8 and not side.k_major:
            raise UnworkableError("instruction", "8-bit wgmma takes only operands that run along K (rc?); use mma")
        if depth % line or depth > 256:
            raise UnworkableError("tile", f"TMA loads 128-byte lines; make K a multiple of {line}, up to 256")
        multiple = line if side is left else line // 2  # half a line more is loaded, and goes unused
        if not side.k_major and side.extent % multiple:
            raise UnworkableError("tile", f"{name} runs along {side.axis.upper()}; make that a multiple of {multiple}")


def _warpgroups(choices: Choices, left: Side) -> int:
    """How many share one tile."""
    slabs = left.extent // 64
    allowed = [1] if choices.pingpong else [count for count in (2, 3, 4, 1) if slabs % count == 0]
    grids = [(4 * count, 1) if left.tensor == "a" else (1, 4 * count) for count in allowed]
    if choices.waves and choices.waves not in grids:
        raise UnworkableError("waves", f"this tile takes {' or '.join(str(list(grid)) for grid in grids)}; use that")
    return max(choices.waves) // 4 if choices.waves else allowed[0]
