"""Proving that no LDS access is unfinished when its wave reaches a barrier.

The hardware barrier waits for waves, not for their memory instructions. An unfinished write may be missed by the waves
that read next, and an unfinished read may see what they write next.

Each counter's instructions finish in order, so only the latest access on it matters: a wait for `n` finishes it if at
least `n` instructions are queued behind it. Where paths join, the one with the fewest behind it stands for them all.
"""

from typing import NamedTuple

from gemmery.codegen.machine_code.counters import Counter, limits, major_version, queue
from gemmery.codegen.machine_code.listing import Block, Instruction, functions
from gemmery.codegen.spec.errors import GemmeryError

_LANE_EXCHANGES = ("ds_swizzle", "ds_permute", "ds_bpermute")  # they queue with LDS accesses, but touch no LDS
_DESCRIPTIONS = {"lds_read": "the LDS read", "lds_write": "the LDS write", "load_to_lds": "the load to LDS"}


class _Unfinished(NamedTuple):
    access: Instruction
    counter: Counter
    behind: int = 0


# By the queue that the access is in. A flat access, whose address may be in LDS, is in none: only a wait for 0 will do.
_State = dict[Counter | None, _Unfinished]


def check_barriers(assembly: str) -> None:
    """Raise `GemmeryError` if, on any path through any kernel, an LDS access can be unfinished at a barrier."""
    major = major_version(assembly)
    for kernel, blocks in functions(assembly).items():
        on_entry: dict[int, _State] = {0: {}}
        stale = {0}
        while stale:
            index = min(stale)
            stale.remove(index)
            on_exit = _run(kernel, blocks[index], on_entry[index], major)
            for successor in blocks[index].successors:
                joined = _join(on_entry.get(successor, {}), on_exit)
                if joined != on_entry.get(successor):
                    on_entry[successor] = joined
                    stale.add(successor)


def _run(kernel: str, block: Block, on_entry: _State, major: int) -> _State:
    state = dict(on_entry)
    for instruction in block.instructions:
        if instruction.kind == "barrier" and state:
            raise _hazard(kernel, instruction, next(iter(state.values())).access)
        if instruction.kind == "wait" and state:
            at_most = limits(instruction, major)
            state = {
                key: item
                for key, item in state.items()
                if item.counter not in at_most or item.behind < at_most[item.counter]
            }
        elif instruction.mnemonic.startswith("flat_"):
            state[None] = _Unfinished(instruction, "lds")
        elif counter := queue(instruction, major):
            if instruction.kind in _DESCRIPTIONS and not instruction.mnemonic.startswith(_LANE_EXCHANGES):
                state[counter] = _Unfinished(instruction, counter)
            elif counter in state:
                state[counter] = state[counter]._replace(behind=state[counter].behind + 1)
    return state


def _join(known: _State, arriving: _State) -> _State:
    return known | {key: item for key, item in arriving.items() if key not in known or item.behind < known[key].behind}


def _hazard(kernel: str, barrier: Instruction, access: Instruction) -> GemmeryError:
    what = _DESCRIPTIONS.get(access.kind, "the flat access, which may be to LDS,")
    return GemmeryError(
        f"kernel {kernel}: {what} at line {access.line} (`{access}`) can still be outstanding at the barrier at line "
        f"{barrier.line}; wait for it, or put a workgroup release fence, before the barrier"
    )
