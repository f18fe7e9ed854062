"""The cost model: how long an instance would take, from its record and the target's row, with nothing timed.

Its constants are fitted to measurements, and kept in `instances/cost`. It uses only the four operations, rounding and
comparisons, so that an exported C library, which follows it line by line, gets the very same numbers.
"""

import functools
import tomllib
from importlib import resources
from typing import NamedTuple

from numpy import maximum, minimum, where

from gemmery.codegen.spec.targets import Target
from gemmery.runtime.work import Demands, Numbers, Traits, Work


class Constants(NamedTuple):
    """Times are in clocks, and rates in bytes a clock for one unit."""

    launch: float
    second_kernel: float  # its start, and its one round of loads
    cluster: float  # to start and end together
    piece: float  # to find a tile and get its loads going
    step: float  # of waiting at each K step
    latency: float  # of memory
    load_rate: float
    l2_rate: float  # when all units are loading
    direct_rate: float
    shuffle_rate: float
    tma_rate: float
    partial_rate: float
    outside: float
    unaligned_load: float
    unaligned_store: float
    idle_refund: float
    unhidden: float
    l2_power: float


class Terms(NamedTuple):
    """In seconds."""

    total: Numbers
    main_loop: Numbers
    stores: Numbers
    memory: Numbers  # a floor under the two above
    other_kernels: Numbers  # that copy, reduce or normalise


@functools.cache
def constants_for(platform: str) -> Constants:
    file = resources.files("gemmery.instances") / "cost" / f"{platform}.toml"
    return Constants(**tomllib.loads(file.read_text(encoding="utf-8")))


def price(kernel: Traits, demands: Demands, work: Work, target: Target, c: Constants) -> Terms:
    together = minimum(kernel.resident, work.pieces)
    average_steps = work.tiles * work.depth / work.units
    a_row, b_row = kernel.tile_k * demands.a_size, kernel.tile_k * demands.b_size
    outside = (kernel.tile_m - work.rows) * a_row + (kernel.tile_n - work.cols) * b_row
    load = (work.rows * a_row + work.cols * b_row + outside * where(kernel.tma, c.outside, 1)) / c.load_rate
    load = load * where(kernel.any_inputs, c.unaligned_load, 1)
    multiply = kernel.tile_m * kernel.tile_n * kernel.tile_k * demands.products / kernel.rate
    exposed = maximum((1 - kernel.overlap) / together, c.unhidden)
    step = (
        maximum(maximum(multiply, load), c.latency / (kernel.ahead * together))
        + exposed * minimum(multiply, load)
        + c.step
    )
    refund = c.idle_refund * multiply * (work.steps - average_steps) * average_steps / work.steps
    through_l2 = (
        average_steps * (work.rows * a_row / kernel.cluster_n + work.cols * b_row / kernel.cluster_m) / c.l2_rate
    )
    main_loop = maximum(work.steps * step - refund, through_l2) + c.l2_power * through_l2
    rate = where(kernel.tma_store, c.tma_rate, where(kernel.shuffle_store, c.shuffle_rate, c.direct_rate))
    store = kernel.tile_m * kernel.tile_n * where(kernel.split_k, 4, demands.written + demands.read) / rate
    store = c.piece + store * where(kernel.any_outputs * (1 - kernel.split_k), c.unaligned_store, 1)
    stores = where(
        kernel.pingpong,
        2 * store + (work.pieces - 1) * maximum(2 * store - work.depth * step, 0) / 2,
        store * work.pieces / together,
    )
    clock, bandwidth = target.clock_ghz * 1e9, target.memory_gb_per_s * 1e9
    extra_bytes = 2 * work.copied_bytes + 8 * work.elements * kernel.normalises
    extra_clocks = work.partials * work.rows * work.cols * 4 / (work.units * c.partial_rate)
    extra_clocks = extra_clocks + c.second_kernel * (kernel.combines + (work.partials > 0) + (extra_bytes > 0))
    other_kernels = extra_clocks / clock + extra_bytes / bandwidth
    busy = (main_loop + stores) / clock
    memory = (work.a_bytes + work.b_bytes + work.elements * (demands.written + demands.read)) / bandwidth + 0 * busy
    start = (c.launch + c.cluster * (kernel.cluster_m * kernel.cluster_n > 1)) / clock
    total = start + maximum(busy, memory) + c.unhidden * minimum(busy, memory) + other_kernels
    return Terms(total, main_loop / clock, stores / clock, memory, other_kernels)
