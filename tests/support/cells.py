"""A small set of instances that between them use every value of every axis, and the pairs that share code."""

import functools
import random
import statistics
from itertools import product

from pydantic import ValidationError

from gemmery.codegen.kernels.instance import Instance
from gemmery.codegen.kernels.instructions import INSTRUCTIONS
from gemmery.codegen.spec.axes import PIPELINES, SCHEDULES
from gemmery.codegen.spec.definition import define
from gemmery.codegen.spec.dtypes import DType
from gemmery.codegen.spec.formats import parse_stored
from gemmery.codegen.spec.targets import find_target
from support.refusals import expected_refusal

GROUPINGS = ("none", "packed", "list")  # those of expert layers have tests of their own
DRAWS = 400  # for a cell; the hardest to meet takes about a fifth of them
AMD_TARGETS = ("gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1201")
FUSED = ("gfx942", "gfx1100")  # the targets whose quick set has every kind of fusion
LAYOUTS = ["".join(letters) for letters in product("rc", repeat=3)]
EPILOGUES = [
    (None, {}),
    ("bias_relu", {}),
    ("bilinear", {}),
    ("y = acc * scale + row; y, relu(y - d)", {"scale": "f32", "row": "bf16[m]", "d": "f16[n,m]"}),
]
FUSION_KEYS = ("epilogue", "operands", "a_op", "b_op", "scale_block", "out_dtype")
NORM = {"bias": "f32[n]", "gamma": "[n]", "d": "[m,n]"}
FUSIONS = [
    {"types": ("bf16", "i8"), "b_op": "b * scale", "operands": {"scale": "f32[n]"}},
    {"types": ("f16", "i8"), "b_op": "(b - zero) * 0.25", "operands": {"zero": "i8[k,n]"}},
    {"types": ("f16", "f16"), "a_op": "a * gain + 1", "operands": {"gain": "f16[m]"}},
    {"types": ("f16", "f16"), "a_op": "a + shift", "b_op": "b * by", "operands": {"shift": "f16[k]", "by": "f32"}},
    {"types": ("e4m3", "e4m3"), "scale_block": (1, 128, 128)},
    {"types": ("e4m3", "e4m3"), "scale_block": (128, 128, 128), "epilogue": "bias_relu"},
    {"epilogue": "silu(acc0) * acc1"},
    {"epilogue": "y = acc + bias; y, row_max(y), col_sum(y)", "operands": {"bias": "f32[n]"}},
    {"epilogue": "row_mean(acc0 - acc1), col_reduce(acc0, lambda p, q: where(p != 0, p, q), 0)"},
    {"epilogue": "layernorm(acc + bias + d, gamma)", "operands": NORM},
    {"epilogue": "rmsnorm(acc), acc"},
    {"epilogue": "gated", "aligned": "all"},
]
WIDENED = {"types": ("i8", "i8"), "a_op": "a - 100"}  # no matrix is i32, but a transform's values may need it
CONVERTED = [("f16", "i8"), ("i8", "bf16"), ("f16", "e4m3"), ("e5m2", "f16"), ("e4m3fnuz", "e4m3"), ("bf16", "f16")]
LOW_BIT = [("f16", "i4/32+zeros"), ("bf16", "nvfp4+lanes1"), ("e4m3/128", "i4/128"), ("mxfp8", "mxfp4")]


def wanted(target, thorough):
    """The choices that must each be met by some instance. The rest are drawn."""
    rows = [row for row in INSTRUCTIONS if target.generation in row.generations]
    kinds = list(dict.fromkeys(row.kind for row in rows))
    for row in rows:
        shape = None if row.kind == "wgmma" else row.shape
        factors = WIDENED if row.a.dtype == DType.I32 else {"types": row.types}
        if DType.E2M1 in row.types:  # which comes only in a format, and along K
            factors = {"types": tuple("mxfp4" if one == DType.E2M1 else one for one in row.types), "layout": "rcr"}
        yield {"instruction": row.kind, **factors, "instruction_shape": shape}
    yield {"instruction": "dot", "types": ("bf16", "bf16")}  # no row has it, so it is widened
    for kind, pipeline in product(kinds, PIPELINES):
        yield {"instruction": kind, "pipeline": pipeline}
        if thorough:
            for layout in LAYOUTS:
                yield {"instruction": kind, "pipeline": pipeline, "layout": layout}
    for kind in kinds if thorough else kinds[:1]:
        for types in CONVERTED:
            for layout in LAYOUTS[::3] if thorough else [None]:
                yield {"instruction": kind, "types": types} | ({"layout": layout} if layout else {})
        for index, schedule in enumerate(sorted(SCHEDULES, key=lambda name: SCHEDULES[name].in_cluster)):
            for grouping in GROUPINGS if thorough else [GROUPINGS[index % 3]]:
                yield {"instruction": kind, "schedule": schedule, "grouping": grouping}
        for store, aligned in product(("direct", "shuffle", "tma"), ("all", "inputs", "copied", "none")):
            if thorough or aligned != "inputs":
                yield {"instruction": kind, "store": store, "aligned": aligned}
    for kind, fusion in product(kinds if thorough else kinds[:1], FUSIONS if thorough or target.name in FUSED else []):
        for grouping in GROUPINGS if thorough else [None]:
            yield {"instruction": kind, **fusion} | ({"grouping": grouping} if grouping else {})
    tiled = next(kind for kind in ("mfma", "wmma", "mma", "dot") if kind in kinds)
    pipelines = ("prefetch", "skip_b_lds", "wavelet", *["interleaved"] * (tiled != "dot"))
    for types, pipeline in product(LOW_BIT if thorough else [], pipelines):
        yield {"instruction": tiled, "types": types, "pipeline": pipeline, "layout": "rcr"}
    if "wgmma" in kinds:
        for across, grouping in zip((1, 2, 4, 8, 4, 2), GROUPINGS * 2, strict=True):
            whole_rows = {"cluster": (1, across), "store": "tma", "grouping": grouping, "size": (128, 64)}
            for pingpong in (False, True):
                yield {"instruction": "wgmma", **FUSIONS[9 + across % 2], **whole_rows, "pingpong": pingpong}
        for pingpong, schedule in product((False, True), ("tiles", "stream_k")):
            staged = {"epilogue": "gated", "store": "tma", "layout": "rcr", "pingpong": pingpong, "schedule": schedule}
            yield {"instruction": "wgmma", **staged}
        for schedule, layout in zip(SCHEDULES, LAYOUTS, strict=False):
            yield {"instruction": "wgmma", "aligned": "copied", "schedule": schedule, "layout": layout}
        for fusion in FUSIONS[::3]:
            yield {"instruction": "wgmma", "aligned": "copied", **fusion}
        yield {"instruction": "wgmma", **FUSIONS[0], "size": (16, 256), "waves": (1, 16)}
        yield {"instruction": "wgmma", **FUSIONS[9], "size": (256, 32), "store": "tma", "waves": (4, 1)}
        for cluster, pingpong, layout in product([(1, 1), (2, 1), (1, 2), (2, 2)], (False, True), ("rcr", "crc")):
            yield {"instruction": "wgmma", "cluster": cluster, "pingpong": pingpong, "layout": layout, "store": "tma"}
        for tile, grouping in product([(16, 128), (128, 176), (192, 96), (256, 128)], GROUPINGS):
            yield {"instruction": "wgmma", "size": tile, "grouping": grouping, "store": "tma", "layout": "rcr"}
        yield from ({"instruction": "wgmma", **cell} for cell in (*fitted_cells(), *slot_cells(), *quantising_cells()))


def fitted_cells():
    """Swapped operands with M in steps of 8, odd clusters, and K split among a cluster."""
    in_cluster = {"schedule": "split_k_cluster", "store": "shuffle", "pingpong": False}
    sizes = [((72, 64), (1, 4)), ((104, 128), (1, 8)), ((40, 192), (1, 12)), ((136, 256), (1, 8))]
    for (size, waves), cluster, grouping in zip(
        sizes * 3, [(1, 1), (3, 1), (1, 4)] * 4, sorted(GROUPINGS * 4), strict=True
    ):
        yield {"size": size, "waves": waves, "cluster": cluster, "grouping": grouping, "store": "tma", "layout": "rcr"}
    for (size, waves), cluster in product(sizes, [(1, 1), (2, 1), (1, 2)]):
        yield {"size": size, "waves": waves, "cluster": cluster, "layout": "rcr", **in_cluster}
    for size, waves in sizes[1::2]:
        yield {"size": size, "waves": waves, "cluster": (2, 1), "layout": "rcr", "store": "tma", "schedule": "stream_k"}
    for types, pingpong in product([("bf16", "bf16"), ("i8", "i8")], (False, True)):
        yield {
            "size": (80 if "i8" in types else 88, 128),
            "types": types,
            "epilogue": "gated",
            "store": "tma",
            "layout": "rcr",
            "pingpong": pingpong,
        }
    for fusion in (*FUSIONS[:1], *FUSIONS[4:7]):
        yield {"size": (56, 128), "layout": "rcr", "store": "tma", **fusion}
        yield {"size": (56, 128), "layout": "rcr", **fusion, **in_cluster}
    for size, layout in product([(128, 96), (160, 128)], ("crr", "rrc", "ccr")):
        yield {"size": size, "layout": layout, "store": "tma"}
    heavy = {"epilogue": "gelu(acc + bias) + d", "operands": {"bias": "[n]", "d": "[m,n]"}, "types": ("bf16", "bf16")}
    for size, pingpong in [((128, 256), False), ((192, 128), False), ((128, 128), True), ((128, 160), True)]:
        yield {"size": size, "pingpong": pingpong, "store": "tma", "layout": "rcr", **heavy}


def slot_cells():
    """Ping-pong's operands of each width, either way round and in each grouping."""
    for (size, waves), (grouping, dtype) in product(
        [((128, 192), (4, 1)), ((112, 128), (1, 4))], zip(GROUPINGS, ("i8", "bf16", "f32"), strict=True)
    ):
        fusion = {"epilogue": "acc * d + e, acc", "operands": {"d": f"{dtype}[m,n]", "e": "f16[m,n]"}}
        usual = {"pingpong": True, "store": "tma", "layout": "rcr", "types": ("f16", "f16")}
        yield {"size": size, "waves": waves, "grouping": grouping, **usual, **fusion}


def quantising_cells():
    """Quantised results beside operands, other results, reductions and norms, with the blocks either way round."""
    operands = {"epilogue": "relu(acc + bias) + d", "operands": {"bias": "f32[n]", "d": "bf16[m,n]"}}
    two = {"epilogue": "acc, relu(acc)", "out_dtype": ("e4m3/128", "bf16")}
    usual = {"types": ("bf16", "bf16"), "layout": "rcr", "out_dtype": "e4m3/128", "aligned": "all", "schedule": "tiles"}
    straight, turned = {"size": (128, 128), "store": "tma"}, {"size": (56, 128), "store": "shuffle", "pingpong": False}
    for fusion, way in product((operands, two, two | {"out_dtype": ("mxfp8", "e4m3/128")}), (straight, turned)):
        yield usual | fusion | way
    yield usual | straight | FUSIONS[10] | {"out_dtype": ("mxfp8", "bf16"), "cluster": (1, 2)}
    yield usual | straight | FUSIONS[10] | {"out_dtype": ("mxfp8", "bf16"), "store": "shuffle"}
    yield usual | straight | {"epilogue": "acc, row_sum(acc)", "out_dtype": ("e4m3/128", "f32"), "store": "shuffle"}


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
    a, b = map(parse_stored, drawn.pop("types"))
    fusion = {key: drawn.pop(key) for key in FUSION_KEYS if key in drawn}
    fusion = fusion or dict(zip(("epilogue", "operands"), chance.choice(EPILOGUES), strict=True))
    operation = define(a, b, drawn.pop("layout"), grouping=drawn.pop("grouping"), **fusion)
    size = 128 if hopper else chance.choice([32, 64, 128, 256])
    depth = max(one.dtype.within(size) for one in operation.factors.values())
    return Instance(target=target, operation=operation, tile=(*drawn.pop("size"), depth), **drawn)


def attempts(target, cell):
    """Instances that meet the cell, and the errors of those that cannot be. No other cell bears on the draws."""
    chance = random.Random(f"{target.name} {label(cell)}")
    for _ in range(DRAWS):
        try:
            yield draw(target, cell, chance)
        except ValidationError as error:
            yield str(error)


def meet(target, cell):
    """The cell's instance, which is always the same."""
    errors = []
    for outcome in attempts(target, cell):
        if isinstance(outcome, Instance):
            return outcome
        errors.append(outcome)
    raise AssertionError(
        f"{target.name} refuses {label(cell)}; if it should, add a row to refusals.py\n{statistics.mode(errors)}"
    )


def label(cell):
    return ",".join(f"{key}={value}" for key, value in cell.items()).replace(" ", "").replace("'", "")


def cells(target, thorough=False):
    """Those that can be met, by label. NVIDIA's are always thorough, since they run only where there is such a GPU."""
    asked = wanted(target, thorough or target.platform == "nvidia")
    return {label(cell): cell for cell in asked if not expected_refusal(target, cell)}


@functools.cache
def covering(target, thorough=False):
    target = find_target(getattr(target, "name", target))
    instances = (meet(target, cell) for cell in cells(target, thorough).values())
    return list({instance.name: instance for instance in instances}.values())
