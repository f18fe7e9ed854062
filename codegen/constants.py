"""The named constants with which a generated source opens."""

from typing import NamedTuple

from gemmery.codegen.spec.access import REDUCE_RUN, has_lines, has_whole_runs, slot_words
from gemmery.codegen.spec.axes import SCHEDULES
from gemmery.codegen.spec.contract import LINE_BLOCKS, LINE_THREADS, REDUCE_THREADS, is_persistent
from gemmery.codegen.spec.copies import COPY_CHUNKS, COPY_THREADS
from gemmery.codegen.spec.fit_hopper import BARRIER_BYTES, COUNTED_GROUPS, RING_BARRIERS, counts_groups
from gemmery.codegen.spec.fit_hopper_store import box_offsets
from gemmery.codegen.spec.fit_tiled import STACK_PADDING
from gemmery.codegen.spec.geometry import strip_planes
from gemmery.codegen.spec.instance import Instance


class Constants(NamedTuple):
    type: str
    definitions: str
    comment: str


def _line(comment: str, **values: int) -> Constants:
    kind = "bool" if isinstance(next(iter(values.values())), bool) else "int"
    return Constants(kind, ", ".join(f"{name} = {str(value).lower()}" for name, value in values.items()), comment)


def constants_of(instance: Instance) -> list[Constants]:
    geometry, target, schedule = instance.geometry, instance.target, SCHEDULES[instance.schedule]
    (m, n, k), hopper = instance.tile, instance.pipeline == "tma"
    band = max(2048 // (m * instance.cluster[0]), 1) if target.platform == "nvidia" else 8
    lines = [
        _line("a block's share of the problem", TILE_M=m, TILE_N=n, TILE_K=k),
        _line("the same tile as the kernel holds it", ROWS=geometry.rows, COLS=geometry.cols),
        _line(
            "blocks that work together",
            CLUSTER_M=instance.cluster[0],
            CLUSTER_N=instance.cluster[1],
            CLUSTER=geometry.cluster_size,
        ),
        _line("matrices that A is multiplied by", PRODUCTS=instance.operation.products),
        _line("the order of tiles", BAND=band, CHIPLETS=target.chiplets),
        _line("a block", WAVE=target.wave, THREADS=geometry.threads, OCCUPANCY=geometry.occupancy),
        _line(
            "one instruction's sums",
            ATOM_ROWS=geometry.atom[0],
            ATOM_COLS=geometry.atom[1],
            RUN=geometry.instruction.lanes.run,
        ),
        _line(
            "a wave's sums",
            ROW_ATOMS=geometry.atoms[0],
            COL_ATOMS=geometry.atoms[1],
            ROW_PITCH=64 if hopper else geometry.atom[0],
        ),
        _line("one K tile, and all", BUFFER_BYTES=geometry.buffer_bytes, LDS_BYTES=geometry.lds_bytes),
        *(_hopper(instance) if hopper else _tiled(instance)),
        *_store(instance),
        _line("whether a block takes several pieces of work", PERSISTENT=is_persistent(instance)),
        _line("whether the output's edge never cuts a run of columns", WHOLE_RUNS=has_whole_runs(instance, geometry)),
    ]
    if schedule.has_partials:
        lines.append(_line("whether a tile's partial sums share one slot", ATOMIC=schedule.atomic))
        lines.append(_line("the kernel that adds them", REDUCE_THREADS=REDUCE_THREADS))
    if has_lines(instance, geometry):
        lines.append(_line("the kernel that finishes lines", LINE_THREADS=LINE_THREADS, LINE_BLOCKS=LINE_BLOCKS))
    if schedule.has_partials or has_lines(instance, geometry):
        words = slot_words(instance, geometry)
        lines.append(_line("a tile's slot in the workspace, and a run in it", SLOT_WORDS=words, REDUCE_RUN=REDUCE_RUN))
    if instance.aligned == "copied":
        lines.append(_line("the kernel that copies matrices", COPY_THREADS=COPY_THREADS, COPY_CHUNKS=COPY_CHUNKS))
    if norm := instance.operation.formula.norm:
        lines.append(_line("whether the norm takes off the mean", CENTRED=norm == "layernorm"))
    if block := instance.operation.scale_block:
        lines.append(_line("the depth of a block of scales", SCALE_K=block[2]))
    return lines


def _tiled(instance: Instance) -> list[Constants]:
    geometry = instance.geometry
    instruction, waves = geometry.instruction, geometry.waves_down * geometry.waves_across
    slices, parts = geometry.depth // instruction.slice_k, instruction.slice_k // instruction.k
    lines = [
        _line(
            "waves that multiply; threads that load",
            WAVES=waves,
            WAVES_ACROSS=geometry.waves_across,
            LOADERS=geometry.loaders,
        ),
        _line(
            "a row of a K tile",
            ROW_BYTES=geometry.row_bytes,
            SLICES=slices,
            SLICES_AHEAD=geometry.slices_ahead,
            READ_BYTES=instruction.read_bytes,
            PARTS=parts,
        ),
        _line("whether A and B are loaded in aligned, whole 16 bytes", ALIGNED_INPUTS=instance.aligned != "none"),
    ]
    if instruction.lanes.stack > 1:
        lines.append(_line("rows between one k and the next in LDS, beyond the tile's", STACK_PADDING=STACK_PADDING))
    if instance.pipeline == "direct_lds":
        lines.append(_line("a lane's load to LDS", DIRECT_BYTES=instance.target.direct_load_bytes))
    if instance.pipeline == "interleaved":
        lines.append(_line("in one multiply of an atom", ATOM_INSTRUCTIONS=8 if instruction.kind == "dpp" else 1))
    return lines


def _hopper(instance: Instance) -> list[Constants]:
    geometry, operation = instance.geometry, instance.operation
    table = _line("groups whose tiles are counted in LDS", COUNTED_GROUPS=COUNTED_GROUPS)
    table_bytes, scale_bytes = 4 * COUNTED_GROUPS * counts_groups(instance), 4 * (geometry.rows + geometry.cols)
    scales_offset = geometry.lds_bytes - BARRIER_BYTES - table_bytes - geometry.stages * scale_bytes
    scale_warps = geometry.threads // 32 - 4 * geometry.consumers - 1
    scales = _line(
        "the stages' scales, and the warps that load them", SCALES_OFFSET=scales_offset, SCALE_WARPS=scale_warps
    )
    return [
        *([table] if counts_groups(instance) else []),
        *([scales] if operation.scale_block else []),
        _line("the ring of K tiles", STAGES=geometry.stages, BARRIER_OFFSET=geometry.lds_bytes - BARRIER_BYTES),
        _line(
            "warpgroups that multiply; one wgmma's depth", CONSUMERS=geometry.consumers, PART_K=geometry.instruction.k
        ),
        _line(
            "threads for which one frees a stage",
            RELEASERS=32 if geometry.converts or geometry.staged or operation.scale_block else 128,
        ),
        _line("whether consumers take tiles in turn", PINGPONG=instance.pingpong),
        _line(
            "whether one then passes over the other's operands",
            SKIPS_UNSEEN=instance.pingpong and bool(geometry.staged),
        ),
        _line("whether tensor maps come from a table", MAPS_IN_MEMORY=operation.grouping == "list"),
    ]


def _store(instance: Instance) -> list[Constants]:
    geometry, operation = instance.geometry, instance.operation
    rows, cols = geometry.strip
    where = {"STORE_OFFSET": geometry.store_offset}
    if instance.store == "shuffle":
        strip = {"STRIP_ROWS": rows, "STRIP_COLS": cols, "PLANES": strip_planes(operation)}
        return [_line("the shuffle", **strip, WIDE_RUN=geometry.store_run, **where)]
    if instance.store == "tma":
        along_cols = operation.outputs["out"].axes[-1] == geometry.col_axis
        set_bytes = box_offsets(operation, cols)[-1]
        lines = [
            _line("a warp's boxes", BOX_COLS=cols, BOX_SET_BYTES=set_bytes, **where),
            _line("whether the output is contiguous along the kernel's columns", OUT_ALONG_COLS=along_cols),
            _line("whether results leave during the next tile", DEFERS_STORE=geometry.defers_store),
        ]
        if geometry.staged:
            lines.append(
                _line("boxes of each of the epilogue's operands in a stage", STAGED_BOXES=geometry.staged_boxes)
            )
        if geometry.holds_rows:
            offset = geometry.store_offset + 4 * geometry.consumers * 2 * set_bytes
            barriers = geometry.lds_bytes - BARRIER_BYTES + 8 * RING_BARRIERS
            lines.append(_line("where blocks exchange statistics", EXCHANGE_OFFSET=offset, EXCHANGE_BARRIERS=barriers))
        return lines
    return []
