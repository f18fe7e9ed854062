"""The kernels for a product whose sizes change in several ways at once, as attention's do with the length.

No sweep finds all that would win somewhere. So such a product keeps to a few instances, which between them are nearly
the best at drawn sizes, and which are built at its first call.
"""

import random
from collections.abc import Iterator, Sequence

import numpy as np

from gemmery._building.slimming import cover, eligible
from gemmery.codegen.expansion import default_instances
from gemmery.codegen.kernels.instance import Instance
from gemmery.runtime.request import Request
from gemmery.runtime.selection import Family

_DRAWS = 128
_OCTAVES = 5  # by which a drawn size may be above or below the first one


def drawn_sizes(first: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Alignment decides which instances can run, so half are whole numbers of vectors."""
    chance = random.Random(0)
    for draw in range(_DRAWS):
        unit = 8 if draw % 2 else 1
        yield tuple(
            max(round(size * 2 ** chance.uniform(-_OCTAVES, _OCTAVES) / unit) * unit, unit, 2) for size in first
        )


def repertoire(requests: Sequence[Request]) -> list[Instance]:
    """For requests of one operation. One of the instances takes everything."""
    instances = {one.name: one for one in default_instances(requests[0].target, requests[0].operation)}
    family = Family(one.record for one in instances.values())
    general = np.array([record.aligned == "none" for record in family.records])
    seconds = eligible(np.array([family.modelled(request) for request in requests]), general)
    seconds = seconds[np.isfinite(seconds).any(axis=1)]
    kept = [family.records[at] for at in sorted(cover(seconds / seconds.min(axis=1, keepdims=True)))]
    fallbacks = [record for record in family.records if record.aligned == "none" and record.schedule == "tiles"]
    return [instances[name] for name in dict.fromkeys(record.name for record in (*kept, *fallbacks[:1]))]
