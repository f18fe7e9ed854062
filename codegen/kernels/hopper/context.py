"""What Hopper's templates are told."""

from collections.abc import Iterator
from itertools import accumulate

from gemmery.codegen.kernels.access import has_whole_runs
from gemmery.codegen.kernels.constants import Constants, line
from gemmery.codegen.kernels.context import side_context
from gemmery.codegen.kernels.hopper.copies import COPY_CHUNKS, COPY_THREADS, GATHER_THREADS, copied_matrices
from gemmery.codegen.kernels.hopper.decoding import Grids, widens
from gemmery.codegen.kernels.hopper.fit import Hopper, line_bytes
from gemmery.codegen.kernels.hopper.fit_memory import scale_bytes
from gemmery.codegen.kernels.hopper.groups import COUNTED_GROUPS, SORTED_SLOTS, TALL_BOX, counts_groups, widths
from gemmery.codegen.kernels.hopper.promoting import grain, part_cols, reads_scales_early, scale_pitch
from gemmery.codegen.kernels.quantising import result_block
from gemmery.codegen.kernels.views import Member, matrix_member, member, views_of
from gemmery.codegen.spec.axes import GRAIN, STREAMING_BYTES, STREAMING_ROWS
from gemmery.codegen.spec.dtypes import DType
from gemmery.codegen.spec.tensors import Role

_LONG_FORMULA = 8  # instructions for each element


def context(geometry: Hopper) -> dict[str, object]:
    operation, element, copied = geometry.operation, geometry.instruction.a.dtype, copied_matrices(geometry.choices)
    # After the operands come their signs, for floats, and for 16-bit ones in shared memory whether to transpose them.
    immediates = [] if element.is_integer else [1, 1]
    if element.bits == 16:
        immediates += [int(not side.k_major) for side in geometry.sides if side.decoding == "instruction"]
    defers = geometry.defers_store and not geometry.store.parks
    return {
        "sides": [
            side_context(geometry, side) | {"cut": geometry.cuts(side), "line_bytes": line_bytes(side, geometry.depth)}
            for side in geometry.sides
        ],
        "tile_members": list(_members(geometry)),
        "helpers": {"lds_address", *["sync_block"] * operation.groups.sorts},
        "copied": copied,
        "other_views": ["views/panel.j2"] * bool(copied),
        "counts_groups": counts_groups(geometry.choices),
        "lists_few": bool(geometry.pickers) and operation.groups.sorts,
        "consumer": _consumer(geometry),
        **(_decoding(geometry) if geometry.chunk else {"grids": None}),
        # Where groups differ in K, a piece of work may have no steps.
        "keeps_sums": defers and not operation.groups.listed and operation.groups.ragged != "k",
        "waits_late": operation.groups.is_batch and (geometry.chunk or not geometry.scale_warps),
        "wgmma_widths": widths(geometry.cols, _consumer(geometry)) if geometry.elastic else (),
        "wgmma_cols": part_cols(*geometry.sides),
        "wgmma_immediates": "".join(f", {value}" for value in immediates),
        "has_own_cluster": (geometry.cluster_size > 1 or geometry.holds_rows) and not geometry.schedule.in_cluster,
        "has_outbox": geometry.choices.store == "tma",
        **_stores(geometry),
        **(_tma_store(geometry) if geometry.choices.store == "tma" else {}),
    }


def _consumer(geometry: Hopper) -> str:
    if widens(geometry.operation):
        return "widening"
    if geometry.converts:
        return "decoding" if geometry.chunk else "converting"
    if geometry.overlaps_steps:
        return "overlapping"
    return "promoting" if geometry.instruction.a.dtype.is_fp8 else "streaming"


def _decoding(geometry: Hopper) -> dict[str, object]:
    operation = geometry.operation
    tensors = operation.having(Role.SCALES) | operation.having(Role.ZEROS)
    return {
        "type": geometry.instruction.a.dtype,
        "weights": operation.b,
        "grids": Grids.of(operation, geometry.depth),
        "grid_tensors": tensors,
        "has_e4m3": any(one.dtype == DType.E4M3 for one in (operation.b.data, *tensors.values())),
    }


def _stores(geometry: Hopper) -> dict[str, object]:
    schedule, store = geometry.schedule, geometry.choices.store
    if schedule.in_cluster:
        return {"stores": []}
    if geometry.store.team:
        return {"stores": ["pool"]}
    if not schedule.has_partials or store == "shuffle":
        return {}
    return {"stores": ["wide", *[store] * schedule.has_whole_tiles], "partial_store": "wide", "slot_panels": True}


def _members(geometry: Hopper) -> Iterator[Member]:
    for name, tensor in geometry.operation.tensors.items():
        if tensor.role == Role.MATRIX and name in geometry.boxes:
            most = 0 if geometry.choices.tile[0] <= STREAMING_ROWS else tensor.dtype.within(STREAMING_BYTES)
            own, side = matrix_member(geometry, name), geometry.side_of(tensor)
            details = {"streamed": tensor.owner == "b", "most": most, "has_edge": geometry.has_edge_map(side)}
            yield member(geometry, "hopper/source", name, own, axis=side.axis, **details)
            continue
        if geometry.chunk and tensor.role in (Role.SCALES, Role.ZEROS):
            block = tensor.block_along("n"), tensor.block_along("k")
            yield member(geometry, "views/blocks", name, axis="n", offset="i64", block=block)
            continue
        yield from views_of(geometry, name)
        if name in geometry.boxes:
            yield member(geometry, "hopper/corner", name, f"{name}_corner")


def _tma_store(geometry: Hopper) -> dict[str, object]:
    inputs, box = geometry.operation.inputs, geometry.store.parcel_rows * geometry.strip[1]
    vectors = {name: one for name, one in inputs.items() if one.axes == geometry.col_axis and has_whole_runs(geometry)}
    loaded = {one.axes for name, one in inputs.items() if one.axes and name not in (*geometry.staged, *vectors)}
    formula = geometry.operation.formula
    is_paced = formula.norm or geometry.operation.out_scales or geometry.defers_store or geometry.store.slots
    return {
        "loads_by_row": loaded == {geometry.row_axis} and not formula.norm,
        "paces_formula": formula.cost >= _LONG_FORMULA and _consumer(geometry) == "streaming" and not is_paced,
        "store_extras": ["columns", "outbox", *["staged"] * bool(geometry.staged)],
        "column_vectors": vectors,
        "filled_in": [*geometry.staged, *vectors],
        "staged_offsets": list(accumulate((inputs[name].dtype.bytes(box) for name in geometry.staged), initial=0)),
        "box_offsets": geometry.store.offsets,
        "box_form": "turned" if geometry.store.turned else "straight",
    }


def constants(geometry: Hopper) -> Iterator[Constants]:
    operation, pingpong, at = geometry.operation, geometry.choices.pingpong, geometry.memory.offsets
    releasers = 32 if geometry.converts or geometry.store.stage_parcels or operation.scale_block else 128
    store = geometry.store
    yield line("rows from one of a wave's atoms to the next", ROW_PITCH=64)
    yield line("K tiles in the ring", STAGES=geometry.stages)
    yield line("where their barriers are in LDS", BARRIER_OFFSET=at["ring_barriers"])
    yield line("where their scales are", SCALES_OFFSET=at["scales"])
    yield line("warps that take turns to fill them", PRODUCERS=geometry.producers)
    yield line("warps that load the scales", SCALE_WARPS=geometry.scale_warps)
    if geometry.chunk:
        blocks, size = Grids.of(operation, geometry.depth).blocks, scale_bytes(geometry.choices, *geometry.sides)
        yield line("a row's scales in a stage, and the bytes of all", GRID_BLOCKS=blocks, GRID_BYTES=size)
        yield line("stages whose scales are loaded together", GRID_SPAN=geometry.grid_span)
        yield line("how much of K is decoded at a time", CHUNK_K=geometry.chunk)
    yield line("groups whose tiles are counted, and where", COUNTED_GROUPS=COUNTED_GROUPS, COUNTS_OFFSET=at["counts"])
    if geometry.elastic:
        tall = min(TALL_BOX, geometry.cols)
        yield line("a tile's rows of A come in grains, and are loaded in boxes", GRAIN=GRAIN, TALL_BOX=tall)
    if geometry.pickers:
        yield line("threads that gather those rows", PICKERS=geometry.pickers)
        yield line("slots that a block sorts for itself", SORTED_SLOTS=SORTED_SLOTS)
    yield line("warpgroups that multiply", CONSUMERS=geometry.consumers)
    yield line("one wgmma's depth and width", PART_K=geometry.instruction.k, PART_COLS=part_cols(*geometry.sides))
    early = reads_scales_early(operation, geometry.right, geometry.consumers)
    yield line("whether a K step's scales are read during the step before", EARLY=early)
    if operation.scale_block:
        left, right = (grain(operation, side) for side in geometry.sides)
        yield line("rows and columns that share a scale", LEFT_GRAIN=left, RIGHT_GRAIN=right)
        yield line("the words of one K step's scales in LDS", SCALE_PITCH=scale_pitch(operation, *geometry.sides))
    yield line("threads that free a stage with one arrival", RELEASERS=releasers)
    yield line("whether consumers take tiles in turn", PINGPONG=pingpong)
    yield line("a tile's last steps, which consumers take one after another", RELAY_STEPS=geometry.relay_steps)
    yield line("whether tensor maps come from a table", MAPS_IN_MEMORY=operation.groups.listed)
    yield line("the columns that a warp stores at a time", BOX_COLS=store.strip[1])
    yield line("a box of each output, and how many such sets", BOX_SET_BYTES=store.offsets[-1], BOX_SETS=store.sets)
    yield line("whether any result is quantised", QUANTISES=bool(operation.out_scales))
    yield line("the columns that are quantised together", QUANTISED_COLS=max(result_block(operation), store.strip[1]))
    yield line("the columns of a turned box that TMA takes at a time", PIECE_COLS=store.piece)
    yield line("whether results leave during the next tile", DEFERS_STORE=geometry.defers_store and not store.parks)
    yield line("the rows of a parcel of the epilogue's operands", PARCEL_ROWS=store.parcel_rows)
    yield line("parcels in a stage, or else slots for them", STAGE_PARCELS=store.stage_parcels, SLOTS=store.slots)
    yield line("where those and their barriers are", SLOTS_OFFSET=at["slots"], SLOT_BARRIERS=at["slot_barriers"])
    yield line("whether the epilogue's rows are the kernel's columns", FLIPPED=geometry.flipped)
    yield line("from one row of a block's sums to the next in LDS", SUMS_PITCH=geometry.sums_pitch)
    yield line("where blocks exchange statistics", EXCHANGE_OFFSET=at["exchange"], EXCHANGE_BARRIERS=at["row_barriers"])
    yield line("the kernel that copies matrices", COPY_THREADS=COPY_THREADS, COPY_CHUNKS=COPY_CHUNKS)
    yield line("in a block of the kernel that gathers rows", GATHER_THREADS=GATHER_THREADS)
