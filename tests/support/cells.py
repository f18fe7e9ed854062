"""A small set of instances that between them use every value of every axis, and the pairs that share code."""

import functools
import random
from itertools import product

from pydantic import ValidationError

from gemmery.codegen.spec.axes import PIPELINES, SCHEDULES
from gemmery.codegen.spec.definition import define
from gemmery.codegen.spec.dtypes import DType
from gemmery.codegen.spec.instance import Instance
from gemmery.codegen.spec.instructions import INSTRUCTIONS
from gemmery.codegen.spec.operation import GROUPINGS
from gemmery.codegen.spec.targets import find_target

AMD_TARGETS = ("gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1201")
LAYOUTS = ["".join(letters) for letters in product("rc", repeat=3)]
EPILOGUES = [
    (None, {}),
    ("bias_relu", {}),
    ("bilinear", {}),
    ("y = acc * scale + row; y, relu(y - d)", {"scale": "f32", "row": "bf16[m]", "d": "f16[n,m]"}),
]
CONVERTED = [("f16", "i8"), ("i8", "bf16"), ("f16", "e4m3"), ("e5m2", "f16"), ("e4m3fnuz", "e4m3"), ("bf16", "f16")]


def wanted(target, thorough):
    """The choices that must each be met by some instance. The rest are drawn."""
    rows = [row for row in INSTRUCTIONS if target.generation in row.generations]
    kinds = list(dict.fromkeys(row.kind for row in rows))
    for row in rows:
        shape = None if row.kind == "wgmma" else row.shape
        yield {"instruction": row.kind, "types": (row.a, row.b), "instruction_shape": shape}
    for kind, pipeline in product(kinds, PIPELINES):
        yield {"instruction": kind, "pipeline": pipeline}
        if thorough:
            for layout in LAYOUTS:
                yield {"instruction": kind, "pipeline": pipeline, "layout": layout}
    for kind in kinds if thorough else kinds[:1]:
        for types in CONVERTED:
            for layout in LAYOUTS[::3] if thorough else [None]:
                yield {"instruction": kind, "types": types} | ({"layout": layout} if layout else {})
        for index, schedule in enumerate(SCHEDULES):
            for grouping in GROUPINGS if thorough else [GROUPINGS[index % 3]]:
                yield {"instruction": kind, "schedule": schedule, "grouping": grouping}
        for store, aligned in product(("direct", "shuffle", "tma"), ("all", "inputs", "none")):
            if thorough or aligned != "inputs":
                yield {"instruction": kind, "store": store, "aligned": aligned}
    if "wgmma" in kinds:
        for cluster, pingpong, layout in product([(1, 1), (2, 1), (1, 2), (2, 2)], (False, True), ("rcr", "crc")):
            yield {"instruction": "wgmma", "cluster": cluster, "pingpong": pingpong, "layout": layout, "store": "tma"}
        for tile, grouping in product([(16, 128), (128, 176), (192, 96), (256, 128)], GROUPINGS):
            yield {"instruction": "wgmma", "size": tile, "grouping": grouping, "store": "tma", "layout": "rcr"}


def draw(target, fixed, chance):
    hopper = fixed["instruction"] == "wgmma"
    drawn = {
        "types": chance.choice([("f16", "f16")] * 3 + [("bf16", "bf16"), ("i8", "i8"), ("f32", "f32")]),
        "layout": chance.choice(LAYOUTS),
        "grouping": chance.choice(["none"] * 6 + ["packed", "list"]),
        "pipeline": "tma" if hopper else chance.choice(list(PIPELINES)),
        "schedule": chance.choice(["tiles"] * 6 + list(SCHEDULES)),
        "store": chance.choice(["direct", "shuffle", "tma"]),
        "aligned": chance.choice(["all", "all", "inputs", "none"]),
        "size": chance.choice([(128, 128), (64, 128), (128, 64)] if hopper else [(64, 64), (32, 64), (96, 32)]),
    } | fixed
    if hopper:
        drawn = {"cluster": chance.choice([(1, 1), (2, 1), (1, 2)]), "pingpong": chance.random() < 0.3} | drawn
    a, b = map(DType, drawn.pop("types"))
    operation = define(a, b, drawn.pop("layout"), *chance.choice(EPILOGUES), grouping=drawn.pop("grouping"))
    depth = (128 if hopper else chance.choice([32, 64, 128, 256])) // min(a.size, b.size)
    return Instance(target=target, operation=operation, tile=(*drawn.pop("size"), depth), **drawn)


@functools.cache
def covering(target, thorough=False):
    """Seeded, so always the same. NVIDIA's is always thorough, since it runs only where there is such a GPU."""
    target = find_target(getattr(target, "name", target))
    chance, instances = random.Random(target.name), {}
    for fixed in wanted(target, thorough or target.platform == "nvidia"):
        for _ in range(200):
            try:
                instance = draw(target, fixed, chance)
            except ValidationError:
                continue
            instances[instance.name] = instance
            break
    return list(instances.values())
