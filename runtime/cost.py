"""The cost model: how long an instance would take, from its record and the target's row, with nothing timed.

Its constants are fitted to measurements, and kept in `instances/cost`. `estimate` also becomes an export's C++, so all
that it calls keeps to what `tracing` allows. Factors that no problem bears on are bracketed together, since they are
then worked out once for a family.
"""

import functools
import tomllib
from importlib import resources
from typing import NamedTuple

from numpy import ceil, maximum, minimum, sqrt, where

from gemmery.codegen.spec.operation import Operation
from gemmery.codegen.spec.targets import Target
from gemmery.runtime.work import Call, Demands, Numbers, Totals, Traits, Work, lay_out


class Constants(NamedTuple):
    """Times are in clocks, and rates in bytes a clock for one unit. The rest are factors."""

    # To start
    launch: float
    cluster_launch: float  # more, for blocks that share their loads
    ramp: float  # for each byte of the K tiles that are first asked for
    # One K step
    multiply: float  # of the time at the instruction's nominal rate
    tiled_multiply: float  # more, where the multiplying waves also load
    tiled_load: float  # and for each byte that they load
    convert: float  # for each element that a wave converts
    chain: float  # for each asynchronous multiply that waits for the one before
    lds_rate: float  # for those multiplies' reads
    lds_write: float  # a byte that the copy engine writes meanwhile, beside one that they read
    load_rate: float
    unaligned_load: float
    latency: float  # of memory
    unhidden: float  # of the lesser of loading and multiplying, where the pipeline does not overlap them
    step: float
    shallow: float  # more, with few K tiles on their way
    straddled_load: float  # for each byte that a block asks for in rows that start inside cache lines
    # Traffic between L2 and the units
    l2_rate: float
    straddle: float  # more, for rows that do not start on a cache line
    a_fetches: float  # the most that one line of A causes, since neighbouring units' requests are merged
    b_fetches: float
    merged: float  # what a merged request costs, beside one that reaches L2
    traffic: float  # the share of its time that is added to the main loop's, even where L2 keeps up
    # Finishing a tile
    piece: float
    group_search: float  # more, to find the next tile among packed groups
    direct_rate: float
    shuffle_rate: float
    engine_rate: float
    unaligned_store: float
    arithmetic: float  # for each of the epilogue's instructions, and each element
    lone_arithmetic: float  # the same in ping-pong, where one warpgroup does it all
    beside_arithmetic: float  # and what that costs the other's main loop
    slot_read: float  # likewise, for each byte of the epilogue's matrices
    further_write: float  # what each byte of a second or third result costs any main loop
    short_line: float  # and each of those bytes, or of the matrices', if the copy engine takes short lines of them
    staged_read: float  # for each byte of its matrices, if the copy engine brings them
    gathered_read: float  # and if not
    hidden: float  # the share of a store that is left where the next tile's main loop hides it
    meeting: float  # for each split that meets in a cluster
    cluster_rate: float  # at which their sums pass between the blocks
    # Memory
    bandwidth: float  # of the nominal one
    idle: float  # more time, for the share of units that have no work and so ask for nothing
    l2_bytes: float  # an A beyond about this many is read from memory again
    reread_a: float
    reread_b: float
    streamed: float  # less, for weights that L2 drops first
    staggered: float  # more, for stream-K's steps that no other unit takes at the same K
    write: float  # some is still in L2 when the kernel ends
    partial_write: float  # likewise, of partial sums
    # Other kernels
    second_kernel: float
    partial_rate: float
    unaligned_finish: float  # for each element that L2 cannot keep, if the second kernel writes them one by one
    split: float  # for each partial sum that one thread adds
    copy_kernel: float
    copy: float  # bytes moved for each one copied
    norm: float  # and for each element
    # Packed groups, under a copy engine
    uneven: float  # pieces that the busiest unit takes beyond its share
    counting: float  # for each block that is not persistent, to find out whether it has a tile
    apart: float  # of the main loop's time, since memory idles while the large groups are multiplied
    stalled: float  # of the stores' time, in which no load is asked for
    tail: float  # for each byte of one piece's weights, since the last ones keep too few units asking
    picked: float  # for each byte of A that threads gather, whose requests no neighbour shares
    unshared: float  # for each byte that a block asks for, since blocks drift apart and so share less in L2
    scattered: float  # bytes that each row of a K tile of weights costs beyond its own


class Card(NamedTuple):
    """What the model knows of a target. Any number in its row may be a field."""

    clock_ghz: Numbers
    memory_gb_per_s: Numbers

    @staticmethod
    def of(target: Target) -> "Card":
        return Card(*(float(getattr(target, name)) for name in Card._fields))


class Estimate(NamedTuple):
    seconds: Numbers
    splits: Numbers
    blocks: Numbers
    main_loop: Numbers  # the terms, in seconds
    stores: Numbers
    memory: Numbers  # a floor under the two above
    other_kernels: Numbers  # that copy, reduce or normalise


def kind_of(operation: Operation, target: Target) -> str | None:
    """Which set of constants of its own it has on NVIDIA, if any. Such kernels spend their time differently."""
    a, b, ragged = operation.a, operation.b, operation.groups.ragged
    if target.generation == "hopper" and ragged != "k" and (operation.scale_block or not (a.decodes or b.decodes)):
        if a.multiplied.is_fp8 and b.multiplied.is_fp8:
            return "fp8_packed" if ragged else "fp8"
        if operation.out_scales and not ragged:
            return "quantising"
    if target.generation == "hopper" and ragged == "m":
        if b.dtype.bits < a.dtype.bits:
            return "packed_decoding"
        if sum(len(one.axes) == 2 for one in operation.inputs.values()) > 1:
            return "packed_operands"
    return f"packed_{ragged}" if ragged else None


@functools.cache
def constants_for(platform: str, kind: str | None = None) -> Constants:
    """On NVIDIA, those of a `kind` replace some of the platform's."""
    names = [platform, *[f"nvidia_{kind}"] * bool(kind and platform == "nvidia")]
    files = (resources.files("gemmery.instances") / "cost" / f"{name}.toml" for name in names)
    return Constants(**{key: one for file in files for key, one in tomllib.loads(file.read_text("utf-8")).items()})


def estimate(
    kernel: Traits, demands: Demands, call: Call, totals: Totals, fill: Numbers, card: Card, c: Constants
) -> Estimate:
    return price(kernel, demands, lay_out(kernel, demands, call, totals, fill), card, c)


def price(kernel: Traits, demands: Demands, work: Work, card: Card, c: Constants) -> Estimate:
    bandwidth = card.memory_gb_per_s / card.clock_ghz * c.bandwidth
    step, l2 = _step(kernel, work, c), _traffic(kernel, work, c)
    likely = maximum(work.blocks / work.units + c.uneven, 1) * ceil(work.depth / work.splits)
    steps = where((demands.packed + demands.packed_k) * kernel.engine * (1 - kernel.stream_k), likely, work.steps)
    main_loop = (steps + c.staggered * work.staggered) * step + c.traffic * l2
    last_store, earlier_stores = _stores(kernel, demands, work, c, step)
    memory = _memory_bytes(kernel, demands, work, c) / bandwidth

    start = c.launch + c.cluster_launch * (kernel.cluster_m * kernel.cluster_n > 1)
    start = start + c.ramp * minimum(kernel.ahead, work.steps) * (work.a_step + work.b_step)
    others = _other_kernels(kernel, demands, work, c, bandwidth)
    total = start + _bound(main_loop + earlier_stores, l2, memory) + last_store + others
    total = total + _unevenness(kernel, demands, work, c, main_loop, earlier_stores, memory)
    clock = card.clock_ghz * 1e9
    terms = main_loop / clock, (last_store + earlier_stores) / clock, memory / clock, others / clock
    return Estimate(total / clock, work.splits, work.blocks, *terms)


def _unevenness(
    kernel: Traits, demands: Demands, work: Work, c: Constants, main_loop: Numbers, stores: Numbers, memory: Numbers
) -> Numbers:
    """What packed groups add. Most of their problems are bound by memory, where only these tell instances apart."""
    waiting = _fourth(memory) / (_fourth(memory) + _fourth(main_loop) + 1)  # the share of the time, for memory
    line = kernel.tile_k * demands.b_size / demands.products
    gaps = c.stalled * stores * (1 - kernel.pingpong) + c.apart * main_loop + c.scattered / line * memory
    loads = (c.picked * kernel.picks + c.unshared / kernel.cluster_n) * work.a_step * work.steps
    loads = loads + c.unshared / kernel.cluster_m * work.b_step * work.steps
    ends = c.tail * work.b_step * work.depth / work.splits + c.counting * kernel.in_cluster * work.pieces
    return (demands.packed + demands.packed_k) * kernel.engine * (waiting * gaps + (1 - waiting) * loads + ends)


def _step(kernel: Traits, work: Work, c: Constants) -> Numbers:
    """One K step on one unit."""
    loaded = work.a_step + work.b_step
    load = loaded * (where(kernel.any_inputs, c.unaligned_load, 1) / c.load_rate)
    multiply = kernel.multiply * (c.multiply + c.tiled_multiply * (1 - kernel.engine)) * work.height
    multiply = multiply + c.convert * kernel.conversions
    multiply = multiply + loaded * (c.tiled_load * (1 - kernel.engine))
    reads = kernel.lds_reads * ((64 + kernel.tile_m * work.height) / (64 + kernel.tile_m))
    lds = (reads + loaded * (c.lds_write * (kernel.lds_reads > 0))) / c.lds_rate
    unhidden = c.unhidden * (1 - kernel.overlap) / work.together * minimum(multiply, load)
    waits = c.latency / (kernel.ahead * work.together)
    asked = work.a_step * work.a_straddles / kernel.cluster_n + work.b_step * work.b_straddles / kernel.cluster_m
    step = _bound(multiply, c.chain * kernel.chain, lds, load + c.straddled_load * asked, waits)
    return step * (1 + c.shallow * kernel.engine / (kernel.ahead * kernel.ahead)) + unhidden + c.step


def _traffic(kernel: Traits, work: Work, c: Constants) -> Numbers:
    """The time in which L2 could serve all the loads."""

    def share(readers: Numbers, most: float) -> Numbers:
        """Of the requests for a line, those that reach L2."""
        fetches = readers * most / sqrt(sqrt(_fourth(readers) + _fourth(most)))
        return c.merged + fetches / readers

    a = work.a_step * share(work.a_readers, c.a_fetches) * (1 + c.straddle * work.a_straddles) / kernel.cluster_n
    b = work.b_step * share(work.b_readers, c.b_fetches) * (1 + c.straddle * work.b_straddles) / kernel.cluster_m
    return work.tiles * work.depth * (a + b) / (c.l2_rate * work.all_units)


def _memory_bytes(kernel: Traits, demands: Demands, work: Work, c: Constants) -> Numbers:
    """With what L2 cannot keep read again, and more as fewer units ask."""
    spilled = work.a_bytes / (work.a_bytes + c.l2_bytes)
    a = work.a_bytes * (1 + c.reread_a * spilled * minimum(work.pieces - 1, work.across - 1))
    b = work.b_bytes * (1 + c.reread_b * minimum(work.b_readers - 1, 2) - c.streamed * work.streams_b)
    busy = work.tiles * work.depth / (work.all_units * work.steps)
    partials = work.partials * work.area * (4 * demands.products * c.partial_write)
    return (a + b + partials + work.elements * (demands.written * c.write + demands.read)) * (1 + c.idle * (1 - busy))


def _stores(kernel: Traits, demands: Demands, work: Work, c: Constants, step: Numbers) -> tuple[Numbers, Numbers]:
    """The last one of the busiest unit, and what its main loops do not hide of the others."""
    area, partial = kernel.tile_m * kernel.tile_n, kernel.split_k - kernel.in_cluster
    whole = where(kernel.engine_store + kernel.in_cluster, c.engine_rate, c.direct_rate)
    rate = where(kernel.shuffle_store * (1 - kernel.in_cluster), c.shuffle_rate, whole)
    element = demands.written / rate * where(kernel.any_outputs, c.unaligned_store, 1)
    element = where(partial, 4 * demands.products / c.direct_rate, element)
    brought = where(kernel.pingpong, c.slot_read, c.staged_read)
    read = demands.read * where(kernel.staged + kernel.in_cluster, brought, c.gathered_read)
    read = read * where(kernel.any_outputs, c.unaligned_store, 1)
    arithmetic = demands.arithmetic * where(kernel.pingpong, c.lone_arithmetic, c.arithmetic)
    formula = (arithmetic + read) * (area * (1 - partial)) * work.height
    # In a cluster, each block finishes its share of the tile, after it has read that of every other.
    share = 1 / where(kernel.in_cluster, work.splits, 1)
    meeting = c.meeting * kernel.in_cluster * work.splits + (1 - share) * (4 * demands.products * area / c.cluster_rate)
    out = c.piece + c.group_search * kernel.searches + work.area * element * share
    store = out + formula * share + meeting
    contention = (read * kernel.staged + c.beside_arithmetic * demands.arithmetic) * area
    beside = c.hidden * c.piece + maximum(store - work.steps / work.pieces * step, contention)
    earlier = where(kernel.defers_store, c.hidden * out + formula, store + c.launch * kernel.in_cluster)
    earlier = where(kernel.pingpong, beside, earlier)
    further = demands.further * c.further_write + (demands.further + demands.read) * (c.short_line * kernel.short_lines)
    further = further * (area * kernel.engine_store)
    return (store + further) / work.together, (work.pieces - 1) * (earlier + further) / work.together


def _other_kernels(kernel: Traits, demands: Demands, work: Work, c: Constants, bandwidth: float) -> Numbers:
    starts = c.second_kernel * (kernel.finishes_lines + kernel.copies + kernel.gathers + (work.partials > 0))
    starts = starts + c.copy_kernel * (work.copied_bytes > 0)
    partials = work.partials * work.area * (4 * demands.products / c.partial_rate) / work.units
    spilled = work.elements * work.elements / (work.elements + c.l2_bytes / 4) * (work.partials > 0)
    partials = partials + spilled * (c.unaligned_finish * kernel.any_outputs * kernel.engine)
    moved = c.copy * work.copied_bytes + c.norm * work.elements * kernel.normalises
    return starts + partials + c.split * work.addends + moved / bandwidth


def _fourth(value: Numbers) -> Numbers:
    return (value * value) * (value * value)


def _bound(*times: Numbers) -> Numbers:
    """The greatest of times that overlap, and 9% more where two are alike: their 8-norm."""
    for _ in range(3):
        times = tuple(time * time for time in times)
    return sqrt(sqrt(sqrt(sum(times[1:], times[0]))))
