"""The cost model: how long an instance would take, from its record and the target's table, with nothing timed."""

from typing import NamedTuple

from gemmery.codegen.spec.axes import PIPELINES, SCHEDULES
from gemmery.codegen.spec.expressions import ceil_div, evaluate
from gemmery.codegen.spec.record import Record
from gemmery.runtime.request import Request

# Fitted to an H100's timings of the dense suite. Other targets differ only by what their table row says.
_LAUNCH_CLOCKS = 2200
_SECOND_KERNEL_CLOCKS = 4300  # its start, and its one round of loads
_CLUSTER_CLOCKS = 700  # to start and end together
_PIECE_CLOCKS = 290  # to find a tile and get its loads going
_STEP_CLOCKS = 37  # of waiting at each K step
_MEMORY_LATENCY = 1100  # clocks
_LOAD_RATE = 120  # bytes a clock into one unit
_L2_RATE = 63  # and for each unit when all are loading
_DIRECT_RATE = 22  # bytes a clock out of one unit, by store
_SHUFFLE_RATE = 32
_TMA_RATE = 73
_PARTIAL_RATE = 9.1  # and back in, for partial sums
_OUTSIDE_COST = 3.0  # of a row past the edge, which TMA fills with zeros, beside one that it loads
_UNALIGNED_LOAD_COST = 1.5
_UNALIGNED_STORE_COST = 2.5
_IDLE_REFUND = 0.18  # a busy GPU is held back by its power limit, so idle units give part of their time to the others
_UNHIDDEN = 0.19  # of a lesser bound, beside the greatest
_L2_POWER = 0.08  # of the time that L2 traffic would take alone
_MOST_SPLITS = 256


class Estimate(NamedTuple):
    seconds: float
    splits: int
    blocks: int
    main_loop: float  # the terms, in seconds
    stores: float
    memory: float  # a floor under the two above
    other_kernels: float  # that copy, reduce or normalise


def estimate(record: Record, request: Request) -> Estimate:
    """With the splits that the request names, or else the best number."""
    if SCHEDULES[record.schedule].division != "split_k":
        return _estimate(record, request, 1)
    if request.splits:
        return _estimate(record, request, request.splits)
    blocks, steps = _extent(record, request)
    # The numbers that just fill the device once, twice and so on, and some that leave part of it idle.
    counts = {request.units * quarters // (4 * blocks) for quarters in (1, 2, 3, 4, 8, 12, 16)} | {2}
    options = {max(min(count, steps, _MOST_SPLITS), 2) for count in counts}
    return min(_estimate(record, request, splits) for splits in options)


def _extent(record: Record, request: Request) -> tuple[int, int]:
    """The blocks that cover the output, and the K steps of an average one."""
    (tile_m, tile_n, tile_k), (cluster_m, cluster_n) = record.tile, record.cluster
    blocks = work = 0
    for group in request.groups:
        batch, down = group["batch"], ceil_div(group["m"], tile_m * cluster_m)
        if request.operation.grouping == "packed":
            # The offsets are on the device. On average a group's last tile is half empty.
            batch, down = 1, max(down + batch // 2, min(batch, group["m"]))
        count = batch * down * cluster_m * ceil_div(group["n"], tile_n * cluster_n) * cluster_n
        blocks += count
        work += count * ceil_div(group["k"], tile_k)
    blocks = max(blocks, 1)
    return blocks, max(ceil_div(work, blocks), 1)


class _Share(NamedTuple):
    """How the work falls."""

    blocks: int
    pieces: int  # to the busiest unit
    steps: int  # likewise
    partials: int  # tiles of partial sums, in all


def _share(record: Record, units: int, tiles: int, steps: int, splits: int) -> _Share:
    schedule = SCHEDULES[record.schedule]
    if schedule.division != "stream_k":
        pieces = ceil_div(tiles * splits, units)
        return _Share(tiles * splits, pieces, pieces * ceil_div(steps, splits), tiles * splits * schedule.has_partials)
    rounds, shared = divmod(tiles, units * record.resident)
    blocks = min(units * record.resident, tiles * steps)
    unit_steps = rounds * record.resident * steps + ceil_div(shared * steps, units)
    return _Share(blocks, (rounds + 2 * bool(shared)) * record.resident, unit_steps, shared and blocks + shared)


def _estimate(record: Record, request: Request, splits: int) -> Estimate:
    operation, target, units = request.operation, request.target, request.units
    (tile_m, tile_n, tile_k), (cluster_m, cluster_n) = record.tile, record.cluster
    if cluster_m * cluster_n > 2:
        units = max(units * 10 // 11, 1)  # large clusters leave some units over
    tiles, steps = _extent(record, request)
    splits = min(splits, steps)
    share = _share(record, units, tiles, steps, splits)
    together = min(record.resident, share.pieces)  # blocks on one unit, which hide each other's waits
    average_steps = tiles * steps / units

    # One K step, in clocks.
    rows = min(tile_m, max(group["m"] for group in request.groups))
    cols = min(tile_n, max(group["n"] for group in request.groups))
    a_bytes, b_bytes = tile_k * operation.a.size, tile_k * operation.b.size * operation.products  # of a row
    outside = (tile_m - rows) * a_bytes + (tile_n - cols) * b_bytes
    load = (rows * a_bytes + cols * b_bytes + outside * (_OUTSIDE_COST if record.pipeline == "tma" else 1)) / _LOAD_RATE
    load *= _UNALIGNED_LOAD_COST if record.aligned == "none" else 1
    multiply = tile_m * tile_n * tile_k * operation.products / record.rate
    pipeline = PIPELINES[record.pipeline]
    ahead = record.stages - 1 if record.pipeline == "tma" else pipeline.ahead + 0.5
    exposed = max((1 - pipeline.overlap) / together, _UNHIDDEN)
    step = max(multiply, load, _MEMORY_LATENCY / (ahead * together)) + exposed * min(multiply, load) + _STEP_CLOCKS
    refund = _IDLE_REFUND * multiply * (share.steps - average_steps) * average_steps / share.steps
    through_l2 = average_steps * (rows * a_bytes / cluster_n + cols * b_bytes / cluster_m) / _L2_RATE
    main_loop = max(share.steps * step - refund, through_l2) + _L2_POWER * through_l2

    whole = SCHEDULES[record.schedule].has_whole_tiles
    written = sum(tensor.dtype.size for tensor in operation.tensors.values() if set(tensor.axes) == {"m", "n"})
    rate = {"direct": _DIRECT_RATE, "shuffle": _SHUFFLE_RATE, "tma": _TMA_RATE}[record.store]
    store = tile_m * tile_n * (written if whole else 4) / rate
    store = _PIECE_CLOCKS + store * (_UNALIGNED_STORE_COST if whole and record.aligned != "all" else 1)
    stores = store * share.pieces / together
    if record.pingpong:  # each store but the last runs under the next main loop, at half the rate
        stores = 2 * store + (share.pieces - 1) * max(2 * store - steps * step, 0) / 2

    clock, bandwidth = target.clock_ghz * 1e9, target.memory_gb_per_s * 1e9
    inputs, outputs = _traffic(request, written)
    kernels = [step.kernel for step in record.launch.steps]
    extra_bytes = 2 * inputs * _needs_copy(record, request) + 8 * tiles * rows * cols * ("normalise" in kernels)
    extra_clocks = share.partials * rows * cols * 4 / (units * _PARTIAL_RATE)
    extra_clocks += _SECOND_KERNEL_CLOCKS * (bool(share.partials) + bool(extra_bytes) + ("combine" in kernels))
    other_kernels = extra_clocks / clock + extra_bytes / bandwidth

    busy, memory = (main_loop + stores) / clock, (inputs + outputs) / bandwidth
    start = (_LAUNCH_CLOCKS + _CLUSTER_CLOCKS * (cluster_m * cluster_n > 1)) / clock
    seconds = start + max(busy, memory) + _UNHIDDEN * min(busy, memory) + other_kernels
    return Estimate(seconds, splits, share.blocks, main_loop / clock, stores / clock, memory, other_kernels)


def _traffic(request: Request, written: int) -> tuple[int, int]:
    """The bytes of A and B, and those of the epilogue's matrices."""
    operation, inputs, outputs = request.operation, 0, 0
    for group in request.groups:
        rows = group["m"] * (1 if operation.grouping == "packed" else group["batch"])
        weights = (group["batch"] if group["b_g"] else 1) * group["n"] * operation.products
        inputs += group["k"] * (rows * operation.a.size + weights * operation.b.size)
        outputs += rows * group["n"] * written
    return inputs, outputs


def _needs_copy(record: Record, request: Request) -> bool:
    tests = (text for name, text in record.launch.definitions if name.endswith("_copied"))
    return any(evaluate(text, request.groups[0]) for text in tests)
