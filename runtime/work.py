"""How a problem's work falls on a device, for many instances at once. This is counting; `cost` gives it a price.

Every value is a number, or an array with one entry for each instance and number of splits. A truth is 0 or 1.
`add_group` and `lay_out` also become an export's C++, so they keep to what `tracing` allows. The `of`
methods of `Demands` and `Traits` run only in Python, and may do anything.
"""

from typing import Any, NamedTuple

from numpy import ceil, floor, maximum, minimum, sqrt, where

from gemmery.codegen.spec.axes import (
    BAND_ROWS,
    GRAIN,
    LARGEST_CLUSTER,
    PIPELINES,
    SCHEDULES,
    STREAMING_BYTES,
    STREAMING_ROWS,
)
from gemmery.codegen.spec.operation import Operation
from gemmery.codegen.spec.record import Record
from gemmery.runtime.request import Request, Values, row_alignment

Numbers = Any
# Split-K is tried with the numbers of splits that fill the device so many times over. The first gives two.
# In a cluster, they stand for 2, 3, 4, 6 and 8 splits.
FILLS = (0, 0.25, 0.5, 1, 2, 4)
MOST_SPLITS = 256
CACHE_LINE = 128
_DECODING_ROWS = 90  # weights take about as long to decode as to multiply by so many, and the two partly overlap


class Demands(NamedTuple):
    """What the model knows of an operation. Sizes are in bytes, for one element."""

    a_size: Numbers
    b_size: Numbers  # of both matrices, if there are two
    products: Numbers
    written: Numbers  # by the epilogue
    further: Numbers  # of those, beyond its first result
    read: Numbers
    arithmetic: Numbers  # the epilogue's instructions
    packed: Numbers
    packed_k: Numbers  # whether the groups share out K, and not M
    a_line: Numbers  # the rows that a copy engine takes together: one, unless they are what is contiguous
    b_line: Numbers

    @staticmethod
    def of(operation: Operation) -> "Demands":
        written, read = (
            sum(tensor.dtype.bits / 8 for tensor in tensors.values() if len(tensor.axes) == 2)
            for tensors in (operation.outputs, operation.inputs)
        )
        a, b = (factor.bytes_per_element * factor.copies for factor in operation.factors.values())
        lines = (1 if one.data.axes[-1] == "k" else one.dtype.within(CACHE_LINE) for one in operation.factors.values())
        packed = (operation.groups.ragged == axis for axis in "mk")
        further = max(written - operation.outputs["out"].dtype.bits / 8, 0)
        return Demands(a, b, operation.products, written, further, read, operation.formula.cost, *packed, *lines)


class Traits(NamedTuple):
    """What the model knows of an instance."""

    tile_m: Numbers
    tile_n: Numbers
    tile_k: Numbers
    cluster_m: Numbers
    cluster_n: Numbers
    resident: Numbers
    waves: Numbers  # that multiply one tile
    multiply: Numbers  # the clocks of one K step, at best
    lds_reads: Numbers  # its bytes, if a copy engine's writes compete with them
    conversions: Numbers  # elements that a wave converts in one
    chain: Numbers  # asynchronous multiplies in one that each need the one before
    ahead: Numbers  # K tiles on their way
    overlap: Numbers
    engine: Numbers  # whether a copy engine loads
    pingpong: Numbers
    defers_store: Numbers
    shuffle_store: Numbers
    engine_store: Numbers
    short_lines: Numbers  # how many more of its lines it takes to write a cache line, beyond one
    staged: Numbers  # whether the engine brings the epilogue's matrices
    split_k: Numbers
    in_cluster: Numbers  # whether those splits meet in a cluster, and not in the workspace
    stream_k: Numbers
    any_inputs: Numbers
    any_outputs: Numbers
    copies: Numbers
    gathers: Numbers  # whether A's rows are copied first
    elastic: Numbers  # whether a tile loads only its share of a packed group's rows
    picks: Numbers  # whether threads gather those, beside a copy engine
    narrows: Numbers  # whether it multiplies no more than those
    searches: Numbers  # whether it is sought among packed groups on its own, and not with the next 31
    finishes_lines: Numbers  # in a second kernel
    normalises: Numbers  # there

    @staticmethod
    def of(record: Record) -> "Traits":
        operation, (m, n, k), waves = record.operation, record.tile, record.waves[0] * record.waves[1]
        pipeline, schedule = PIPELINES[record.pipeline], SCHEDULES[record.schedule]
        a, b, kernels = operation.a, operation.b, {step.kernel for step in record.launch.steps}
        # The cost of decoding is in the record's rate. With a copy engine, that covers any weights that run along K.
        decoded = a.decodes, b.decodes or (pipeline.engine and b.runs_along_k)
        converted = sum(
            extent * bool(own.formula or (own.dtype.bits < other.dtype.bits and not decodes))
            for extent, own, other, decodes in zip((m, n), (a, b), (b, a), decoded, strict=True)
        )
        mapped = {one.value: one.map for one in record.launch.row or record.launch.arguments if one.map}
        line = "out" in mapped and mapped["out"].swizzle_bytes
        packed, arguments = operation.groups.ragged == "m", {argument.name for argument in record.launch.arguments}
        picks = packed and pipeline.engine and "a_map" not in arguments
        elastic = picks or (packed and "a_edge" in arguments)
        narrows = elastic and not converted and not a.multiplied.is_fp8
        second = not kernels.isdisjoint(("reduce", "combine", "normalise"))
        return Traits(
            m, n, k, *record.cluster,
            resident=record.resident,
            waves=waves,
            multiply=m * n * k * operation.products / record.rate,
            lds_reads=record.lds_reads,
            conversions=converted * k / min(waves, 12),
            chain=pipeline.engine * k * max(a.dtype.bits, b.dtype.bits) / 256,
            ahead=record.stages - 1 if pipeline.engine else pipeline.ahead + 0.5,
            overlap=pipeline.overlap,
            engine=pipeline.engine,
            pingpong=record.pingpong,
            defers_store=record.defers_store,
            shuffle_store=record.store == "shuffle",
            engine_store=not mapped.keys().isdisjoint(operation.outputs),
            short_lines=CACHE_LINE / (line or CACHE_LINE) - 1,
            staged=not mapped.keys().isdisjoint(operation.inputs),
            split_k=schedule.division == "split_k",
            in_cluster=schedule.in_cluster,
            stream_k=schedule.division == "stream_k",
            any_inputs=record.aligned == "none",
            any_outputs=record.aligned != "all",
            copies="copy" in kernels,
            gathers="gather" in kernels,
            elastic=elastic,
            picks=picks,
            narrows=narrows,
            searches=packed and (second or not pipeline.engine),
            finishes_lines="normalise" in kernels or "combine" in kernels,
            normalises="normalise" in kernels,
        )  # fmt: skip


class Matrices(NamedTuple):
    """What the model knows of a problem, or of one of a list's groups. Any variable of a record may be a field."""

    m: Numbers
    n: Numbers
    k: Numbers
    batch: Numbers
    b_g: Numbers

    @staticmethod
    def of(group: Values) -> "Matrices":
        return Matrices(*(float(group[name]) for name in Matrices._fields))


class Call(NamedTuple):
    """What it knows of the request as a whole. An export fills these in library/src/selection.cpp."""

    units: Numbers
    splits: Numbers  # or 0, to leave them to the model
    a_aligned: Numbers  # as `row_alignment` gives them
    a_pitch: Numbers
    b_aligned: Numbers
    b_pitch: Numbers

    @staticmethod
    def of(request: Request) -> "Call":
        rows = *row_alignment(request, "a"), *row_alignment(request, "b")
        return Call(*map(float, (request.units, request.splits or 0, *rows)))


class Totals(NamedTuple):
    """Over the groups so far. Each starts at 0."""

    tiles: Numbers = 0.0
    steps: Numbers = 0.0
    row_tiles: Numbers = 0.0
    col_tiles: Numbers = 0.0
    rows: Numbers = 0.0
    cols: Numbers = 0.0
    matrices: Numbers = 0.0
    elements: Numbers = 0.0
    a_bytes: Numbers = 0.0
    b_bytes: Numbers = 0.0


class Work(NamedTuple):
    all_units: Numbers
    units: Numbers  # that the blocks can use
    splits: Numbers
    blocks: Numbers
    tiles: Numbers
    depth: Numbers  # the K steps of an average tile
    pieces: Numbers  # that the busiest unit takes
    together: Numbers  # of those at a time, which hide each other's waits
    steps: Numbers  # that it takes
    staggered: Numbers  # of those that no other unit takes at the same K
    partials: Numbers  # tiles of partial sums, in all
    addends: Numbers  # of those that make one tile
    down: Numbers  # tiles along M in an average matrix
    across: Numbers
    area: Numbers  # of an average tile that lies inside the output
    height: Numbers  # that is multiplied in one, as a share of the whole
    a_step: Numbers  # bytes that an average K step loads
    b_step: Numbers
    a_readers: Numbers  # clusters that ask for the same bytes of A at about the same time
    b_readers: Numbers
    streams_b: Numbers  # whether L2 drops the weights first
    a_straddles: Numbers  # how badly lines lie across cache lines
    b_straddles: Numbers
    a_bytes: Numbers  # in all
    b_bytes: Numbers
    elements: Numbers  # of the output
    copied_bytes: Numbers


def add_group(totals: Totals, kernel: Traits, demands: Demands, group: Matrices) -> Totals:
    m, n, packed = group.m, group.n, demands.packed
    k = where(demands.packed_k, group.k / maximum(group.batch, 1), group.k)
    down = ceil(m / (kernel.tile_m * kernel.cluster_m)) * kernel.cluster_m
    across = ceil(n / (kernel.tile_n * kernel.cluster_n)) * kernel.cluster_n
    live, spans = _uneven(m, group.batch, kernel.tile_m * kernel.cluster_m)
    batch: Numbers = where(packed, live, group.batch)
    packed_down = maximum(minimum(spans * kernel.cluster_m, down + (live - 1) * kernel.cluster_m), down)
    down, m = where(packed, packed_down, batch * down), where(packed, m, batch * m)
    return Totals(
        tiles=totals.tiles + down * across,
        steps=totals.steps + down * across * ceil(k / kernel.tile_k),
        row_tiles=totals.row_tiles + down,
        col_tiles=totals.col_tiles + batch * across,
        rows=totals.rows + m,
        cols=totals.cols + batch * n,
        matrices=totals.matrices + batch,
        elements=totals.elements + m * n,
        a_bytes=totals.a_bytes + m * k * demands.a_size,
        b_bytes=totals.b_bytes + where(group.b_g + demands.packed_k, batch, 1) * n * k * demands.b_size,
    )


def _uneven(rows: Numbers, groups: Numbers, span: Numbers) -> tuple[Numbers, Numbers]:
    """How many packed groups have rows, and how many spans of rows they take between them.

    The offsets are on the device, so every way to cut the rows is taken to be as likely. A group's size is then
    geometric, and it takes 1 / (1 - exp(-1 / x)) spans, where x is its mean beyond the first row, in spans.
    """
    live = ceil(rows * groups / maximum(rows + groups - 1, 1))
    x = maximum(rows / maximum(live, 1) - 1, 0) / span
    return live, floor(live * (1 + x * x * x / (x * x + x / 2 + 1 / 6)) + 0.5)


def lay_out(kernel: Traits, demands: Demands, call: Call, totals: Totals, fill: Numbers) -> Work:
    """Unless the call gives the splits, a split-K instance takes as many as fill the device `fill` times over."""
    tiles, row_tiles, col_tiles = maximum(totals.tiles, 1), maximum(totals.row_tiles, 1), maximum(totals.col_tiles, 1)
    depth = maximum(ceil(totals.steps / tiles), 1)
    sharers = kernel.cluster_m * kernel.cluster_n
    least, most = where(call.splits, call.splits, 2), where(call.splits, call.splits, MOST_SPLITS)
    wanted = where(kernel.in_cluster, 2 + 4 * fill, floor(_usable(call.units, sharers) * fill / tiles))
    most = minimum(most, where(kernel.in_cluster, floor(LARGEST_CLUSTER / sharers), depth))
    splits = minimum(maximum(wanted, least), where(kernel.split_k, minimum(most, depth), 1))
    units = _usable(call.units, sharers * where(kernel.in_cluster, splits, 1))

    # Stream-K takes full rounds of tiles whole, and deals out the steps of the rest.
    slots = units * kernel.resident
    rounds = floor(tiles / slots)
    shared = tiles - rounds * slots
    staggered = kernel.stream_k * ceil(shared * depth / units)
    blocks = where(kernel.stream_k, minimum(slots, tiles * depth), tiles * splits)
    pieces = where(kernel.stream_k, (rounds + 2 * (shared > 0)) * kernel.resident, ceil(blocks / units))
    partials = (kernel.split_k - kernel.in_cluster) * blocks
    partials = partials + kernel.stream_k * (shared > 0) * (minimum(blocks, shared * depth) + shared)

    rows, cols, matrices = totals.rows / row_tiles, totals.cols / col_tiles, maximum(totals.matrices, 1)
    down, across = maximum(row_tiles / matrices, 1), maximum(col_tiles / matrices, 1)
    height = minimum(down, maximum(floor(BAND_ROWS / (kernel.tile_m * kernel.cluster_m)), 1) * kernel.cluster_m)
    # A copy engine is asked only for the rows that exist, but a packed group's last tile runs on into the next group.
    a_rows: Numbers = where(kernel.engine * (1 - demands.packed), _whole(rows, demands.a_line), kernel.tile_m)
    a_rows = where(kernel.elastic, minimum(maximum(rows + GRAIN / 2, GRAIN), kernel.tile_m), a_rows)
    fixed = _DECODING_ROWS * _DECODING_ROWS * (demands.b_size < demands.a_size * demands.products)
    b_rows = where(kernel.engine, _whole(cols, demands.b_line), kernel.tile_n)
    streamable = maximum(kernel.tile_m <= STREAMING_ROWS, totals.b_bytes <= STREAMING_BYTES * matrices)
    a_copied, b_copied = kernel.copies * (call.a_aligned < 16), kernel.copies * (call.b_aligned < 16)
    a_copied = maximum(a_copied, kernel.gathers)
    return Work(
        all_units=call.units,
        units=units,
        splits=splits,
        blocks=blocks,
        tiles=tiles,
        depth=depth,
        pieces=pieces,
        together=minimum(kernel.resident, pieces),
        steps=where(kernel.stream_k, rounds * kernel.resident * depth + staggered, pieces * ceil(depth / splits)),
        staggered=staggered,
        partials=partials,
        addends=partials / where(kernel.stream_k, maximum(shared, 1), tiles),
        down=down,
        across=across,
        area=rows * cols,
        height=where(kernel.narrows, sqrt((a_rows * a_rows + fixed) / (kernel.tile_m * kernel.tile_m + fixed)), 1),
        a_step=a_rows * (kernel.tile_k * demands.a_size),
        b_step=b_rows * (kernel.tile_k * demands.b_size),
        a_readers=maximum(minimum(across, slots / height) / kernel.cluster_n, 1),
        b_readers=maximum(height / kernel.cluster_m, 1),
        streams_b=kernel.engine * streamable * (down <= kernel.cluster_m),
        a_straddles=_straddles(call.a_pitch, a_copied, kernel.tile_m, demands.a_line),
        b_straddles=_straddles(call.b_pitch, b_copied, kernel.tile_n, demands.b_line),
        a_bytes=totals.a_bytes,
        b_bytes=totals.b_bytes,
        elements=totals.elements,
        copied_bytes=totals.a_bytes * a_copied + totals.b_bytes * b_copied,
    )


def _straddles(pitch: Numbers, copied: Numbers, tile: Numbers, line: Numbers) -> Numbers:
    """1 if a tile's lines start inside sectors of 32 bytes, and a quarter if only inside cache lines."""
    return maximum(where(pitch < 32, 1, (pitch < CACHE_LINE) / 4) * (1 - copied), (_whole(tile, line) > tile) / 4)


def _whole(rows: Numbers, line: Numbers) -> Numbers:
    return where(line > 1, ceil(rows / line) * line, rows)


def _usable(units: Numbers, cluster: Numbers) -> Numbers:
    """Units come in pairs, in groups of uneven size that no cluster spans. These shares were measured on an H100."""
    share = where(cluster == 3, 0.887, where(cluster == 4 * floor(cluster / 4), 0.91, 0.78))
    return where(cluster <= 2, units, maximum(floor(units * share / cluster), 1) * cluster)
