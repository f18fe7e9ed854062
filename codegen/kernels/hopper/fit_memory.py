"""Sharing a `wgmma` block's shared memory between the ring of stages and the store."""

from typing import NamedTuple

from gemmery.codegen.kernels.choices import Choices
from gemmery.codegen.kernels.geometry import Side, TooLargeError, UnworkableError
from gemmery.codegen.kernels.hopper.decoding import Grids, decodes_weights
from gemmery.codegen.kernels.hopper.fit_store import Store, fit_store
from gemmery.codegen.kernels.hopper.groups import COUNTED_GROUPS, counts_groups
from gemmery.codegen.kernels.hopper.promoting import promotes, scale_pitch
from gemmery.codegen.kernels.memory import SharedMemory
from gemmery.codegen.spec.expressions import ceil_div

_MOST_STAGES, _MOST_SLOTS = 16, 32
# A store is made smaller to gain a stage: with narrower boxes up to so many stages, and with one set up to fewer.
_AMPLE_STAGES, _ENOUGH_STAGES = 8, 5
_PARKED_STAGES = 3  # fp8 gives up all but so many, to keep its results in LDS


class Shares(NamedTuple):
    store: Store
    stages: int
    memory: SharedMemory


def scale_bytes(choices: Choices, left: Side, right: Side) -> int:
    """For each stage."""
    operation = choices.operation
    if decodes_weights(choices):
        return sum(Grids.of(operation, choices.tile[2]).bytes(operation.products * left.extent))
    return 2 * 4 * scale_pitch(operation, left, right) if operation.scale_block else 0


def fit_memory(choices: Choices, left: Side, right: Side, consumers: int, stage_bytes: int) -> Shares:
    def memory(stages: int, store: Store) -> SharedMemory:
        return SharedMemory.of(
            stages=stages * stage_bytes,
            store=4 * consumers * store.warp_bytes * store.sets,
            slots=store.slots * store.parcel_bytes,
            exchange=store.exchange_bytes,
            scales=stages * scale_bytes(choices, left, right),
            counts=(4 * COUNTED_GROUPS + 8) * counts_groups(choices),  # and their total
            ring_barriers=8 * (2 * _MOST_STAGES + 2),
            row_barriers=8 * 2 * 16,  # two for each warp that exchanges a norm's statistics
            slot_barriers=8 * 3 * store.slots,
        )

    def most(store: Store) -> int:
        fixed = memory(0, store).size
        return min((choices.target.lds_per_block - fixed) // (memory(1, store).size - fixed), _MOST_STAGES)

    store = fit_store(choices, left, right, consumers, stage_bytes, 64)
    if store.turned:  # whose lines are as long, however narrow its boxes are
        narrow = fit_store(choices, left, right, consumers, stage_bytes, 32)
        store = narrow if store.staged or most(store) < min(most(narrow), _AMPLE_STAGES) else store
    if most(store) < min(most(single := store._replace(sets=1)), _ENOUGH_STAGES):
        store = single
    parked = _parked(choices, left, right, consumers, store)
    worth_stages = parked and promotes(left) and most(parked) >= _PARKED_STAGES
    stages = choices.stages or min(most(store), most(parked) if parked and worth_stages else _MOST_STAGES)
    if most(store) < 2:
        raise TooLargeError("tile", f"two stages need {memory(2, store).size} bytes of LDS; use a smaller tile")
    if not 2 <= stages <= most(store):
        raise UnworkableError("stages", f"{stages} cannot work with this tile; use 2 to {most(store)}")
    if parked and most(parked) >= stages:
        store = parked
    if store.slots:  # they get what is left
        counts = range(store.slots, min(store.parcels, _MOST_SLOTS) + 1)
        store = store._replace(slots=max(each for each in counts if most(store._replace(slots=each)) >= stages))
    return Shares(store, stages, memory(stages, store))


def _parked(choices: Choices, left: Side, right: Side, consumers: int, store: Store) -> Store | None:
    """The store with room for a large tile's results, where registers cannot keep them during the next tile."""
    busy = promotes(left) or (choices.operation.out_scales and left.decoding == "instruction")
    if not busy or choices.store != "tma" or choices.pingpong or store.exchange_bytes or store.turned or consumers == 1:
        return None
    boxes = ceil_div(right.extent, store.strip[1]) * left.extent // (64 * consumers)
    if len(outs := choices.operation.outs) == 1:  # a box needs aligning only to eight of its own lines
        size = outs[0].bytes(16 * store.strip[1])
        store = store._replace(warp_bytes=size, offsets=(0, size))
    return store._replace(sets=boxes, parks=True)
