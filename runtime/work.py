"""How a problem's work falls on a device, for many instances at once. This is counting; `cost` gives it a price.

Every value is a number, or an array with one entry for each instance and number of splits.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ceil, floor, maximum, minimum, where
from numpy.typing import NDArray

from gemmery.codegen.spec.axes import PIPELINES, SCHEDULES
from gemmery.codegen.spec.operation import Operation
from gemmery.codegen.spec.record import Record
from gemmery.runtime.request import Request

Numbers = Any
# Split-K is tried with the numbers of splits that fill the device so many times over. The first gives two.
FILLS = (0, 0.25, 0.5, 0.75, 1, 2, 3, 4)
MOST_SPLITS = 256


class Traits(NamedTuple):
    """What the model knows of an instance. A truth is 0 or 1."""

    tile_m: Numbers
    tile_n: Numbers
    tile_k: Numbers
    cluster_m: Numbers
    cluster_n: Numbers
    resident: Numbers
    waves: Numbers  # that multiply
    rate: Numbers
    ahead: Numbers  # K tiles on their way
    overlap: Numbers
    tma: Numbers
    pingpong: Numbers
    defers_store: Numbers
    shuffle_store: Numbers
    tma_store: Numbers
    split_k: Numbers
    stream_k: Numbers
    any_inputs: Numbers
    any_outputs: Numbers
    copies: Numbers
    normalises: Numbers  # in a second kernel
    combines: Numbers

    @staticmethod
    def of(record: Record) -> "Traits":
        pipeline, division = PIPELINES[record.pipeline], SCHEDULES[record.schedule].division
        tma, kernels = record.pipeline == "tma", [step.kernel for step in record.launch.steps]
        return Traits(
            *record.tile, *record.cluster, record.resident, record.waves[0] * record.waves[1], record.rate,
            record.stages - 1 if tma else pipeline.ahead + 0.5, pipeline.overlap, tma, record.pingpong,
            record.defers_store, record.store == "shuffle", record.store == "tma", division == "split_k",
            division == "stream_k", record.aligned == "none", record.aligned != "all", "copy" in kernels,
            "normalise" in kernels, "combine" in kernels,
        )  # fmt: skip


class Demands(NamedTuple):
    """What the model knows of an operation. Sizes are in bytes, for one element."""

    a_size: Numbers
    b_size: Numbers  # of both matrices, if there are two
    products: Numbers
    written: Numbers  # by the epilogue
    read: Numbers
    arithmetic: Numbers  # the epilogue's instructions
    promotes: Numbers  # whether sums are added again in registers at each step
    converts: Numbers  # whether a factor is converted or transformed on its way
    packed: Numbers

    @staticmethod
    def of(operation: Operation) -> "Demands":
        written, read = (
            sum(tensor.dtype.size for tensor in tensors.values() if len(tensor.axes) == 2)
            for tensors in (operation.outputs, operation.inputs)
        )
        a, b, products = operation.a, operation.b, operation.products
        converts = bool(operation.a_op or operation.b_op) or a.size != b.size
        return Demands(
            a.size, b.size * products, products, written, read, operation.formula.cost,
            a.is_fp8 and not converts, converts, operation.grouping == "packed",
        )  # fmt: skip


class Work(NamedTuple):
    units: Numbers  # that the blocks can use
    splits: Numbers
    blocks: Numbers
    tiles: Numbers
    depth: Numbers  # the K steps of an average tile
    pieces: Numbers  # that the busiest unit takes
    steps: Numbers  # likewise
    staggered: Numbers  # those of its steps that no other unit takes at the same K
    partials: Numbers  # tiles of partial sums, in all
    rows: Numbers  # of an average tile that lie inside the problem
    cols: Numbers
    down: Numbers  # tiles along M in an average matrix
    across: Numbers
    a_bytes: Numbers
    b_bytes: Numbers
    elements: Numbers  # of the output
    copied_bytes: Numbers


class Table:
    """The instances of one operation, a split-K one in a row for each of FILLS."""

    def __init__(self, records: Sequence[Record]) -> None:
        traits = [Traits.of(record) for record in records]
        rows = [(owner, fill) for owner, own in enumerate(traits) for fill in (FILLS if own.split_k else FILLS[:1])]
        self.owners: NDArray[np.intp] = np.array([owner for owner, _ in rows])
        self.starts = np.searchsorted(self.owners, range(len(records)))
        self.fills = np.array([fill for _, fill in rows])
        self.traits = Traits(*np.ascontiguousarray(np.array(traits, float)[self.owners].T))
        self.demands = Demands.of(records[0].operation)


def lay_out(table: Table, request: Request, unreadable: tuple[bool, bool], splits: Numbers = None) -> Work:
    """`unreadable` says if TMA cannot read A, and B, as they are."""
    kernel, demands = table.traits, table.demands
    span_m, span_n = kernel.tile_m * kernel.cluster_m, kernel.tile_n * kernel.cluster_n
    cluster = kernel.cluster_m * kernel.cluster_n
    tiles = steps = row_tiles = col_tiles = all_rows = all_cols = matrices = a_bytes = b_bytes = elements = 0.0
    for group in request.groups:
        m, n, k, batch = float(group["m"]), float(group["n"]), float(group["k"]), float(group["batch"])
        down, across = ceil(m / span_m), ceil(n / span_n)
        if demands.packed:  # The offsets are on the device. On average a group's last tile is half empty.
            down, rows, used = maximum(down + floor(batch / 2), min(batch, m)), m, min(batch, m)
        else:
            down, rows, used = batch * down, batch * m, batch
        count = down * across * cluster
        tiles += count
        steps += count * ceil(k / kernel.tile_k)
        row_tiles += down * kernel.cluster_m
        col_tiles += used * across * kernel.cluster_n
        all_rows, all_cols, matrices, elements = (
            all_rows + rows,
            all_cols + used * n,
            matrices + used,
            elements + rows * n,
        )
        a_bytes += rows * k * demands.a_size
        b_bytes += (used if group["b_g"] else 1) * n * k * demands.b_size

    tiles, row_tiles, col_tiles = maximum(tiles, 1), maximum(row_tiles, 1), maximum(col_tiles, 1)
    depth = maximum(ceil(steps / tiles), 1)
    units = where(cluster > 2, max(request.units * 10 // 11, 1), request.units)  # large clusters leave some over
    if splits is None:
        splits = minimum(maximum(floor(units * table.fills / tiles), 2), MOST_SPLITS)
    splits = where(kernel.split_k, minimum(splits, depth), 1)
    pieces = ceil(tiles * splits / units)

    # Stream-K takes full rounds of tiles whole, and deals out the steps of the rest.
    slots = units * kernel.resident
    rounds = floor(tiles / slots)
    shared = tiles - rounds * slots
    staggered = kernel.stream_k * ceil(shared * depth / units)
    workers = minimum(slots, tiles * depth)
    return Work(
        units=units,
        splits=splits,
        blocks=where(kernel.stream_k, workers, tiles * splits),
        tiles=tiles,
        depth=depth,
        pieces=where(kernel.stream_k, (rounds + 2 * (shared > 0)) * kernel.resident, pieces),
        steps=where(kernel.stream_k, rounds * kernel.resident * depth + staggered, pieces * ceil(depth / splits)),
        staggered=staggered,
        partials=kernel.split_k * tiles * splits + kernel.stream_k * (shared > 0) * (workers + shared),
        rows=all_rows / row_tiles,
        cols=all_cols / col_tiles,
        down=row_tiles / max(matrices, 1),
        across=col_tiles / max(matrices, 1),
        a_bytes=a_bytes,
        b_bytes=b_bytes,
        elements=elements,
        copied_bytes=kernel.copies * (a_bytes * unreadable[0] + b_bytes * unreadable[1]),
    )
