"""Times the likely instances on the problems to which the cost model is fitted. `fit.py` reads what this writes.

These timings are no claim of speed, so the operands are just stretches of one random buffer and no result is checked.
"""

import argparse
import gzip
import json
import random
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import problems
import torch
from harness import ROTATED_BYTES, Replay, interleaved, workspace

import gemmery
from gemmery._calls.on_demand import family
from gemmery._devices import open_device
from gemmery.codegen.kernels.instance import Instance
from gemmery.codegen.render import render
from gemmery.codegen.spec.dtypes import DType
from gemmery.codegen.spec.expressions import round_up
from gemmery.codegen.spec.tensors import ROUTING_ROLES, Role
from gemmery.codegen.toolchains import find_toolchain
from gemmery.runtime.launch import Runner
from gemmery.runtime.problem import request_of
from gemmery.runtime.request import Request, extents
from gemmery.runtime.selection import Family

_POOL_ELEMENTS = 1 << 31
_LEADERS, _OTHERS = 16, 8  # the others are drawn, so that the fit can learn what the model overlooks
_HOPELESS = 1.6  # times the leader's modelled time
_REPLAY_SECONDS = 1.6e-4
_ROUTING = (*ROUTING_ROLES, Role.INDICES)
Router = Callable[[Request, int], list[dict[str, Any]]]  # the tensors of those roles, for so many sets


@cache
def pool(dtype: DType, written: bool) -> Any:
    if dtype.bits == 4 or dtype == DType.E8M0:  # any codes, or scales near 1
        return torch.randint(
            *((256,) if dtype.bits == 4 else (124, 128)), (_POOL_ELEMENTS,), device="cuda", dtype=torch.uint8
        )
    values = torch.randn(_POOL_ELEMENTS, device="cuda", dtype=torch.bfloat16)
    kinds = {"bf16": torch.bfloat16, "f32": torch.float32, "e4m3": torch.float8_e4m3fn, "i8": torch.int8}
    return (values * 40 if dtype.is_integer else values).to(kinds[dtype])


def operand_sets(request: Request) -> list[dict[str, Any]]:
    """Addresses that together cover more than the L2 holds."""
    operation, (values,) = request.operation, request.groups
    sets: list[dict[str, Any]] = []
    used: dict[tuple[DType, bool], int] = {}
    while len(sets) < 2 - bool(operation.groups.ragged) or (sum(used.values()) < ROTATED_BYTES and len(sets) < 48):
        live = {}
        for name, tensor in operation.tensors.items():
            if tensor.role in _ROUTING:
                continue
            key, sizes = (tensor.dtype, name in operation.outputs), extents(tensor, values)
            span = 1 + sum((size - 1) * values[f"{name}_{axis}"] for axis, size in sizes.items())
            live[name] = pool(*key).data_ptr() + used.get(key, 0)
            used[key] = used.get(key, 0) + round_up(
                (span + (values["batch"] - 1) * values[f"{name}_g"]) * tensor.dtype.bits // 8, 512
            )
        sets.append({"live": live})
    return sets


class Compiling(NamedTuple):
    """An image whose compiler may still be running."""

    future: Future[bytes]

    def binary(self) -> bytes:
        return self.future.result()


def compiled(instance: Instance) -> bytes:
    return find_toolchain(instance.target).compile(render(instance), instance.target).binary


def candidates(request: Request) -> list[tuple[Instance, int]]:
    """With their splits. A plain GEMM, whose kernels serve many problems, gets twice as many."""
    instances, plenty = (
        family(request),
        1 + (request.operation.epilogue == "acc" and request.operation.a.dtype == "bf16"),
    )
    verdicts = Family(one.record for one in instances.values()).judge(request)
    ranked = [(instances[one.instance.name], one.estimate) for one in verdicts if one.estimate]
    ranked = [row for row in ranked if row[1].seconds < _HOPELESS * ranked[0][1].seconds]
    leaders, rest = ranked[: plenty * _LEADERS], ranked[plenty * _LEADERS :]
    chosen = leaders + random.Random(len(rest)).sample(rest, min(plenty * _OTHERS, len(rest)))
    return [
        (instance, count)
        for instance, (_, splits, *_) in chosen
        for count in ({splits, max(splits * 2 // 3, 2), splits * 3 // 2} if splits > 1 else {1})
    ]


def cut_anywhere(request: Request, sets: int) -> list[dict[str, Any]]:
    (sizes,) = request.groups
    cuts = torch.randint(sizes["m"] + 1, (sizes["batch"],), device="cuda", dtype=torch.int32).sort().values
    cuts[-1] = sizes["m"]
    return [{"offsets": cuts}] * sets


def time_all(
    request: Request, timed: list[tuple[Instance, int]], images: dict[str, Any], router: Router = cut_anywhere
) -> dict[str, float]:
    """Microseconds, by the end of an instance's name and its splits."""
    device, sets, (sizes,) = open_device("cuda:0"), operand_sets(request), request.groups
    if request.operation.groups.ragged:
        # With few rows, it takes several routings to read more weights than the L2 holds.
        read = request.operation.b.dtype.bytes(min(sizes["m"], sizes["batch"]) * sizes["n"] * sizes["k"])
        count = len(sets) if request.operation.groups.ragged == "k" else min(ROTATED_BYTES // max(read, 1) + 1, 48)
        routings = router(request, count)
        sets = [
            {"live": sets[at % len(sets)]["live"] | {name: one.data_ptr() for name, one in routing.items()}}
            for at, routing in enumerate(routings)
        ]
    estimate = Family([timed[0][0].record]).choose(request).estimate
    repeats, replays = max(round(_REPLAY_SECONDS / estimate.seconds / len(sets)), 1), {}
    for instance, count in timed:
        runner = Runner(device, instance.record, images[instance.name], request, count)

        def call(live: dict[str, int], runner: Runner = runner) -> None:
            runner([live], workspace().data_ptr(), torch.cuda.current_stream().cuda_stream)

        short = instance.name.partition(f"{request.operation.slug}_")[2]
        replays[f"{short} {runner.splits}"] = Replay(call, sets, repeats)
    return {label: round(time, 2) for label, time in interleaved(replays, 3).items()}


def main(out: Path, drawn: Sequence[tuple[str, dict[str, Any]]], router: Router = cut_anywhere) -> None:
    card, images, planned = open_device("cuda:0"), dict[str, Compiling](), []
    with ThreadPoolExecutor() as compilers, gzip.open(out, "wt", encoding="utf-8") as file:
        for kind, fields in drawn:
            fields |= {"target": card.target.name, "compute_units": card.compute_units, "device_model": card.model}
            timed = candidates(request := request_of(gemmery.Problem(**fields)))
            planned.append((kind, fields, request, timed))
            for instance in {one.name: one for one, _ in timed if one.name not in images}.values():
                images[instance.name] = Compiling(compilers.submit(compiled, instance))
        for kind, fields, request, timed in planned:
            times = time_all(request, timed, images, router)
            print(json.dumps({"kind": kind, "problem": fields, "microseconds": times}), file=file, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="where to write them, as timings.jsonl.gz")
    main(parser.parse_args().out, problems.fitted())
