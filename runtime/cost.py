"""The cost model: how long an instance would take, from its record and the target's table, with nothing timed."""

from typing import NamedTuple

from gemmery.codegen.spec.axes import PIPELINES, SCHEDULES
from gemmery.codegen.spec.expressions import ceil_div
from gemmery.codegen.spec.record import Record
from gemmery.runtime.request import Request

_LAUNCH_SECONDS = 2e-6
_REDUCE_SECONDS = 2e-6  # a second kernel's start and its one round of loads
_MEMORY_LATENCY = 900  # clocks
_L2_BYTES_PER_CLOCK = 44  # into one unit, when all are loading
_STORE_BYTES_PER_CLOCK = {"direct": 16, "shuffle": 28, "tma": 40}
_UNALIGNED_SLOWDOWN = 1.5
_MOST_SPLITS = 256


class Estimate(NamedTuple):
    seconds: float
    splits: int
    blocks: int
    main_loop: float  # the terms, in seconds
    stores: float
    memory: float  # a floor under the two above
    reduction: float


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


def _estimate(record: Record, request: Request, splits: int) -> Estimate:
    operation, target, units = request.operation, request.target, request.units
    (tile_m, tile_n, tile_k), (cluster_m, cluster_n) = record.tile, record.cluster
    if cluster_m * cluster_n > 2:
        units = max(units * 10 // 11, 1)  # large clusters leave some units over
    schedule, pipeline, clock = SCHEDULES[record.schedule], PIPELINES[record.pipeline], target.clock_ghz * 1e9
    tiles, steps = _extent(record, request)
    splits, b_bytes = min(splits, steps), operation.b.size * operation.products

    # The pieces of work and the K steps that fall to the busiest unit, and the tiles of partial sums.
    if schedule.division == "stream_k":
        rounds, shared = divmod(tiles, units * record.resident)
        blocks = min(units * record.resident, tiles * steps)
        pieces = (rounds + 2 * bool(shared)) * record.resident
        unit_steps = rounds * record.resident * steps + ceil_div(shared * steps, units)
        partials = shared and blocks + shared
    else:
        blocks = tiles * splits
        pieces = ceil_div(blocks, units)
        unit_steps = pieces * ceil_div(steps, splits)
        partials = blocks if schedule.has_partials else 0

    # One K step, in clocks. Blocks that share a unit hide each other's waits.
    together = min(record.resident, pieces)
    multiply = tile_m * tile_n * tile_k * operation.products / record.rate
    load = tile_k * (tile_m * operation.a.size / cluster_n + tile_n * b_bytes / cluster_m) / _L2_BYTES_PER_CLOCK
    if record.aligned == "none":
        load *= _UNALIGNED_SLOWDOWN
    exposed = max(1 - pipeline.overlap, 0.1 * together) / together
    ahead = record.stages - 1 if record.pipeline == "tma" else pipeline.ahead + 0.5
    step = max(max(multiply, load) + exposed * min(multiply, load), _MEMORY_LATENCY / (ahead * together))
    main_loop = (unit_steps * step + _MEMORY_LATENCY) / clock

    written = sum(tensor.dtype.size for name, tensor in operation.tensors.items() if set(tensor.axes) == {"m", "n"})
    store = tile_m * tile_n * (written if schedule.has_whole_tiles else 4) / _STORE_BYTES_PER_CLOCK[record.store]
    if record.aligned != "all":
        store *= 2 * _UNALIGNED_SLOWDOWN
    hidden = record.pingpong and steps * step > store
    stores = store * (1 if hidden else pieces / together) / clock

    traffic = sum(
        (1 if operation.grouping == "packed" else group["batch"])
        * group["m"]
        * (group["k"] * operation.a.size + group["n"] * written)
        + (group["batch"] if group["b_g"] else 1) * group["k"] * group["n"] * b_bytes
        for group in request.groups
    )
    memory = traffic / (target.memory_gb_per_s * 1e9)
    reduction = 0.0
    if schedule.has_partials:
        filled = min(tile_m, max(group["m"] for group in request.groups))
        partial_bytes = partials * filled * tile_n * 4
        reduction = _REDUCE_SECONDS + partial_bytes / (units * _L2_BYTES_PER_CLOCK * clock)
    elif any(step.kernel == "normalise" for step in record.launch.steps):
        reduction = _REDUCE_SECONDS + tiles * tile_m * tile_n * 8 / (target.memory_gb_per_s * 1e9)

    if record.aligned == "copied":
        inputs = sum(
            group["batch"] * group["k"] * (group["m"] * operation.a.size + group["n"] * b_bytes)
            for group in request.groups
        )
        reduction += _REDUCE_SECONDS + 2 * inputs / (target.memory_gb_per_s * 1e9)

    # Neither bound is ever quite hidden by the other, which also breaks ties between instances at the same floor.
    busy = main_loop + stores
    seconds = _LAUNCH_SECONDS + max(busy, memory) + 0.1 * min(busy, memory) + reduction
    return Estimate(seconds, splits, blocks, main_loop, stores, memory, reduction)
