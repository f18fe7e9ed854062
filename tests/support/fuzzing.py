"""A differential fuzzer: random instances, on random problems, against numpy in f64.

A seed gives an operation and an instance of it, and then problems with random sizes, strides, pointer offsets, splits
and compute units. Outputs and workspace start poisoned, and every array lies between guard bytes. Every
third seed multiplies low-bit formats, and every sixth quantises its result.

    PYTHONPATH=tests python -m support.fuzzing sim:gfx942 cuda:0 --seeds 100 --cases 50 -j 8
"""

import argparse
import multiprocessing
import random
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import product

import numpy as np
from pydantic import ValidationError

from gemmery import Catalog, GemmeryError
from gemmery._calls.cache import forget_calls
from gemmery._devices import open_device
from gemmery._settings import Settings
from gemmery.codegen.builder import build_instances
from gemmery.codegen.expansion import default_instances
from gemmery.codegen.kernels.instance import Instance
from gemmery.codegen.kernels.instructions import kinds_for
from gemmery.codegen.spec.axes import PIPELINES, SCHEDULES
from gemmery.codegen.spec.definition import define
from gemmery.codegen.spec.dtypes import DType
from support import low_bit_products
from support.fusion import Fusion, check
from support.fusions import FUSIONS
from support.low_bit_products import LowBit
from support.random_formulas import random_fusion
from support.rigs import SimulatorRig, TorchRig

TYPES = ["f16 f16"] * 3 + ["bf16 bf16"] * 3 + ["f32 f32", "i8 i8", "fp8 fp8", "e5m2 e4m3", "f16 i8", "i8 bf16"]
TYPES += ["f16 e4m3fnuz", "bf16 f16"]
EXTENTS = (8, 16, 32, 48, 64, 64, 96, 128, 128, 128, 176, 192, 256)
_REFUSALS = ("no instance supports", "no instance named")


def draw_fusion(chance):
    luck = chance.random()
    if luck < 0.3:
        return chance.choice(list(FUSIONS.values()))
    if luck < 0.5:
        return replace(random_fusion(chance.randrange(10**9)), types=chance.choice(["f16 f16", "bf16 bf16"]))
    types = chance.choice(TYPES)
    if types == "i8 i8":
        return Fusion({}, types=types, outs="i32")
    # The tensor cores sum fp8 products in fewer bits than f32 has, which only data on a grid is proof against.
    outs, rough = chance.choice(["f16", "bf16", "f32"]), types not in ("fp8 fp8", "e5m2 e4m3")
    if luck < 0.8:
        return Fusion({}, types=types, outs=outs, rough=rough)
    operands = {"d": f"{chance.choice(['f16', 'bf16', 'f32'])} {chance.choice(['n', 'm1', 'mn', 'mn', 'nm'])}"}
    return Fusion(
        {"epilogue": "relu(acc + d)"}, lambda v: np.maximum(v.acc + v.d, 0), operands, types, outs, rough=rough
    )


def operation_of(fusion, target, layout, grouping):
    def dtype(name):
        return DType({"fp8": "e4m3fnuz" if target.name == "gfx942" else "e4m3"}.get(name, name))

    def declared(kind):
        if not isinstance(kind, str):
            return "i32" if isinstance(kind, int) and fusion.types == "i8 i8" else "f32"
        name, axes = kind.split()
        return f"{dtype(name)}[{','.join(axes.strip('1'))}]"

    formulas = {name: fusion.keywords.get(name) for name in ("a_op", "b_op", "scale_block")}
    operands = {name: declared(kind) for name, kind in fusion.operands.items()}
    a, b = map(dtype, fusion.types.split())
    return define(a, b, layout, fusion.keywords.get("epilogue"), operands, fusion.outs.split(), grouping, **formulas)


def draw_instance(chance, target, operation):
    """A third are from the default family, which users get. The rest are any that validation lets through."""
    kinds = kinds_for(target, *operation.multiplied)
    for _ in range(3000 if chance.random() < 2 / 3 else 0):
        kind = kinds[0] if chance.random() < 0.6 else chance.choice(kinds)
        hopper, narrower = kind == "wgmma", min(operation.a.dtype, operation.b.dtype, key=lambda dtype: dtype.bits)
        choices = {
            "pipeline": "tma" if hopper else chance.choice(list(PIPELINES)),
            "schedule": chance.choice(["tiles"] * 2 + list(SCHEDULES)),
            "store": chance.choice(["direct", "shuffle", "tma", "tma"]),
            "aligned": chance.choice(["all", "all", "inputs", "copied", "none", "none"]),
            "tile": (
                *chance.choices(EXTENTS, k=2),
                narrower.within(chance.choice([128, 256] if hopper else [32, 64, 128])),
            ),
        }
        if hopper:
            choices["cluster"] = chance.choice([(1, 1), (1, 1), (2, 1), (1, 2), (2, 2), (1, 4), (4, 1), (3, 1)])
            choices["waves"] = chance.choice([None, None, None, (1, 4), (1, 8), (4, 1)])
            choices |= {"pingpong": chance.random() < 0.3, "stages": chance.choice([None, None, 2, 3])}
        try:
            return Instance(target=target, operation=operation, instruction=kind, **choices)
        except ValidationError:
            continue
    return chance.choice(default_instances(target, operation, range(1, 2**31)))


class Scatterer:
    """A rig that lays each array out at random. `wild` is the chance that one is given any strides and offset."""

    def __init__(self, rig, chance, wild, column_major):
        self._rig, self._chance, self._wild, self._column_major = rig, chance, wild, column_major
        self.device, self.get, self.run, self.put_densely = rig.device, rig.get, rig.run, rig.put

    def put_tamely(self, values):
        return self.put(values, tame=True)

    def put(self, values, mutable=False, tame=False):
        chance, wild = self._chance, self._chance.random() < self._wild and not tame
        order = list(reversed(range(values.ndim)))
        if values.ndim > 1 and (self._column_major if mutable else values.strides[-1] > values.strides[-2]):
            order[:2] = order[1::-1]
        strides, reach = [0] * values.ndim, chance.choice([1] * 8 + [2, 3]) if wild else 1
        for axis in order:
            backwards = wild and isinstance(self._rig, SimulatorRig) and chance.random() < 0.1  # torch cannot
            strides[axis] = -reach if backwards else reach
            reach *= max(values.shape[axis], 1)
            if wild:
                reach += chance.choice([0, 0, 1, 2, 5])
            elif reach > 1:
                reach += -reach % 16 + chance.choice([0, 0, 16, 48])
        skew = chance.choice([0, 1, 2, 3, 4, 7]) if wild else chance.choice([0, 16])
        return self._rig.put(values, strides, skew=skew, mutable=mutable)

    def blank(self, shape, dtype, tame=False):
        return self.put(np.full(shape, -1, f"i{np.dtype(dtype).itemsize}").view(dtype), mutable=True, tame=tame)

    def blank_tamely(self, shape, dtype):
        return self.blank(shape, dtype, tame=True)


def draw_sizes(chance, instance, multiple):
    def size(span, most):
        near_edge = chance.randint(1, most) * span + chance.choice([-1, 0, 0, 1])
        drawn = chance.choice([near_edge, near_edge, chance.randint(1, most * span), chance.randint(1, 20)])
        return 0 if chance.random() < 0.01 else drawn

    spans = (tile * cluster for tile, cluster in zip(instance.tile, instance.cluster, strict=False))
    m, n = (size(span, max(min(3, 400 // span), 1)) for span in spans)
    k = size(instance.tile[2], min(instance.geometry.stages + 3, max(640 // instance.tile[2], 3)))
    if instance.instruction == "wgmma" and chance.random() < 0.3:  # deep enough to go twice round the ring
        k += (2 * instance.geometry.stages + 4) * instance.tile[2]
    whole_m = multiple if "c" in instance.operation.layout[::2] else 1
    return m + -m % whole_m, n + -n % multiple, k + -k % multiple


@contextmanager
def compute_units(device, count):
    """With few, persistent blocks take many tiles, and stream-K has both whole and shared ones."""
    real, device.compute_units = device.compute_units, count
    forget_calls()
    try:
        yield
    finally:
        device.compute_units = real
        forget_calls()


def run_case(chance, device, fusion, instance, catalog):
    """Raises if the result is wrong. False if the instance refuses the problem, or there is nothing to compute."""
    if device.simulated:
        rig = SimulatorRig(device.name, fence_at_end=chance.random() < 0.5)
    else:
        import torch

        rig = TorchRig(torch, device.name, "cuda:0")
    operation, tolerant = instance.operation, instance.aligned in ("none", "copied")
    multiple = chance.choice([1, 1, 1, 8] if tolerant else [16, 16, 8, 4, 1])
    low_bit = isinstance(fusion, LowBit)
    multiple *= 2 if low_bit and not tolerant else 1
    sizes, count = draw_sizes(chance, instance, multiple), chance.randint(1, 4)
    form, groups = chance.choice(["single"] * 4 + ["batched", "shared"]), [0] * count
    if operation.groups.ragged:
        form, groups = "packed", [*sorted(chance.randint(0, sizes[0]) for _ in range(count)), sizes[0]]
    elif operation.groups.listed:
        form, groups = "list", [sizes, *(draw_sizes(chance, instance, multiple) for _ in range(count - 1))]
    keywords = {**fusion.keywords, "instance": instance.name, "catalog": catalog}
    if SCHEDULES[instance.schedule].division == "split_k":
        keywords["splits"] = chance.choice([None, 2, 3, 5, 40])
    scatterer = Scatterer(
        rig, chance, chance.choice([0, 0.3, 1] if tolerant else [0, 0, 0.2]), operation.layout[2] == "c"
    )
    try:
        with compute_units(device, chance.choice([1, 2, 4, 5, 8, 12, device.compute_units])):
            checker = low_bit_products.check if low_bit else check
            checker(scatterer, replace(fusion, keywords=keywords), sizes, form, operation.layout[:2], groups)
        rig.check_guards()
    except Exception as error:
        if isinstance(error, GemmeryError) and str(error).startswith(_REFUSALS):
            return False
        raise AssertionError(f"{form} {sizes} {groups}, splits {keywords.get('splits')}: {error}") from error
    return min(sizes[:2]) > 0


def fuzz(device_name, seed, cases):
    """The instance, how many cases ran on it, and what went wrong."""
    device = open_device(device_name)
    chance = random.Random(f"{device.target.name} {seed}")
    fusion = {0: LowBit.draw, 3: LowBit.draw, 5: LowBit.draw_quantising}.get(seed % 6, draw_fusion)(chance)
    layout = chance.choice(["rcr"] * 3 + list(map("".join, product("rc", repeat=3))))
    grouping = chance.choice(["none"] * 4 + ["packed", "list"])
    if isinstance(fusion, LowBit):
        operation = fusion.operation(layout, grouping)
    else:
        operation = operation_of(fusion, device.target, layout, grouping)
    return try_out(device, fusion, draw_instance(chance, device.target, operation), seed, cases)


def try_out(device, fusion, instance, seed, cases):
    folder = Settings.current().cache_path / "fuzz" / f"{device.target.name}-{seed}"
    faults, ran = list(build_instances([instance], folder, jobs=1).failures.values()), 0
    for attempt in range(0 if faults else 12 * cases):
        try:
            ran += run_case(random.Random(f"{seed} {attempt}"), device, fusion, instance, Catalog(folder))
        except AssertionError as error:
            faults.append(f"attempt {attempt}: {error}")
        if ran == cases or len(faults) == 3:
            break
    return instance.name, ran, faults


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("devices", nargs="+")
    parser.add_argument("--first", type=int, default=0, help="seed")
    parser.add_argument("--seeds", type=int, default=20, help="instances for each device")
    parser.add_argument("--cases", type=int, default=45, help="for each instance")
    parser.add_argument("-j", "--jobs", type=int)
    given, totals = parser.parse_args(), Counter()
    seeds, devices = zip(*product(range(given.first, given.first + given.seeds), given.devices), strict=True)
    with ProcessPoolExecutor(given.jobs, multiprocessing.get_context("spawn")) as pool:
        results = pool.map(fuzz, devices, seeds, [given.cases] * len(seeds))
        for seed, device, (name, ran, faults) in zip(seeds, devices, results, strict=True):
            totals.update({device: ran, "faults": len(faults)})
            print(f"seed {seed}: {ran} cases on {name}", *faults, sep="\n    FAULT ", flush=True)
    print(", ".join(f"{key}: {count}" for key, count in totals.items()))
    return bool(totals["faults"])


if __name__ == "__main__":
    sys.exit(main())
