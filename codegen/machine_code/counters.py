"""The counters that a wave keeps of its unfinished memory instructions, and the waits on them.

Two matter to LDS. "lds" is lgkmcnt (dscnt on gfx12), and "memory" is vmcnt (loadcnt on gfx12). A wait for `n` stalls
the wave until the counter is at most `n`.
"""

import re
from typing import Literal

from gemmery.codegen.machine_code.listing import Instruction
from gemmery.codegen.spec.errors import GemmeryError

Counter = Literal["lds", "memory"]

_COUNTER_OF: dict[str, Counter] = {"lgkmcnt": "lds", "dscnt": "lds", "vmcnt": "memory", "loadcnt": "memory"}
_NAMED_LIMIT = re.compile(r"([a-z]+cnt)(?:_sat)?\((\w+)\)")


def major_version(assembly: str) -> int:
    """9 for gfx90a, 10 for gfx1030, and so on."""
    found = re.search(r"\.amdgcn_target\s.*?gfx(\d+)[0-9a-f]{2}\b", assembly)
    if found is None:
        raise GemmeryError("this is not AMD assembly: it has no .amdgcn_target")
    return int(found[1])


def queue(instruction: Instruction, major: int) -> Counter | None:
    """The counter on which `instruction` finishes in order with its like, if there is one.

    Scalar loads and flat accesses raise lgkmcnt too, but may overtake anything, so they have no place in a queue.
    """
    if instruction.mnemonic.startswith("flat_"):
        return None
    if instruction.kind in ("lds_read", "lds_write"):
        return "lds"
    if instruction.kind in ("global_load", "load_to_lds"):
        return "memory"
    # From gfx10 on, stores have a counter of their own. An atomic that returns a value is a load.
    if instruction.kind == "global_store" and (major == 9 or _returns_value(instruction)):
        return "memory"
    return None


def limits(wait: Instruction, major: int) -> dict[Counter, int]:
    """The most that each counter can be once `wait` has passed."""
    if wait.mnemonic == "s_wait_idle":
        return {"lds": 0, "memory": 0}
    if wait.mnemonic == "s_waitcnt":
        if named := _NAMED_LIMIT.findall(wait.operands):
            return {_COUNTER_OF[name]: int(limit, 0) for name, limit in named if name in _COUNTER_OF}
        return _unpack(int(wait.operands, 0), major)

    # s_wait_dscnt N, s_waitcnt_vmcnt null, N and their kin. Where two counters are named, each has a byte of N.
    names = wait.mnemonic.split("_")[2:]
    register, _, immediate = wait.operands.rpartition(",")
    if register not in ("", "null"):  # the limit depends on a register's value
        return {}
    return {
        _COUNTER_OF[name]: int(immediate, 0) >> 8 * byte & 63
        for byte, name in enumerate(reversed(names))
        if name in _COUNTER_OF
    }


def _returns_value(atomic: Instruction) -> bool:
    return "_atomic_" in atomic.mnemonic and "glc" in atomic.operands.split()


def _unpack(bits: int, major: int) -> dict[Counter, int]:
    """The fields of an s_waitcnt that was written as a number. A field of all ones asks for no wait."""
    lds_mask = 15 if major == 9 else 63
    if major >= 11:
        lds, memory = bits >> 4 & lds_mask, bits >> 10 & 63
    else:
        lds, memory = bits >> 8 & lds_mask, (bits & 15) | (bits >> 14 & 3) << 4
    fields: list[tuple[Counter, int, int]] = [("lds", lds, lds_mask), ("memory", memory, 63)]
    return {counter: limit for counter, limit, mask in fields if limit != mask}
