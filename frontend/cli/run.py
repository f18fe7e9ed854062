"""`gemmery verify` and `profile`: the commands that run instances."""

import multiprocessing
import os
import random
import signal
from collections.abc import Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from gemmery import verification
from gemmery.cli import options
from gemmery.cli.build import compile_with_progress
from gemmery.cli.output import counted, print_json, progress
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.record import Record
from gemmery.codegen.spec.targets import find_target
from gemmery.devices import DEFAULT_SIMULATED, device_for, gpu_names, open_device
from gemmery.execution import check_simulated_size
from gemmery.lookup import Choice
from gemmery.profiling import Measurement, measure
from gemmery.runtime.catalog import Catalog, Files
from gemmery.runtime.devices.base import Device
from gemmery.runtime.problem import Problem
from gemmery.runtime.request import Request
from gemmery.runtime.selection import Family, Verdict, best
from gemmery.settings import Settings

Task = tuple[str, Record, Files]  # the first is a device's name


def verify(
    path: options.CatalogPath,
    patterns: options.Patterns = None,
    target: options.OnlyTarget = None,
    device: options.DeviceName = None,
    sample: Annotated[int | None, Option(min=1, help="Only this many instances, the same ones each time.")] = None,
    jobs: Annotated[
        int | None, Option("--jobs", "-j", min=1, help="Processes. Default: one for each core, or one for a GPU.")
    ] = None,
) -> None:
    """Run a catalog's instances on ragged problems, and compare with a reference."""
    catalog = Catalog(path)
    target = target or (open_device(device).target.name if device else None)
    records = options.matching(catalog, patterns, target)
    if not records:
        asked = f"{target + ' ' if target else ''}instance{' named like ' + ' '.join(patterns) if patterns else ''}"
        raise GemmeryError(f"{catalog.path} has no {asked}; `gemmery list` shows what it has")
    if sample and sample < len(records):
        records = random.Random(0).sample(records, sample)
    devices = {name: _device(name, device) for name in sorted({record.target for record in records})}
    jobs = jobs or (len(os.sched_getaffinity(0)) if all(each.simulated for each in devices.values()) else 1)

    tasks = [(devices[record.target].name, record, Files.of(catalog, record)) for record in records]
    failed = 0
    with progress("verifying", len(tasks)) as advance:
        for record, fault in zip(records, _verify_all(tasks, min(jobs, len(tasks))), strict=True):
            if fault:
                failed += 1
                echo(f"FAILED  {record.name}: {fault}")
            advance()
    if failed:
        raise GemmeryError(f"{failed} of {counted(len(records), 'instance')} failed")
    echo(f"{counted(len(records), 'instance')} verified on {', '.join(each.name for each in devices.values())}")


def _verify_all(tasks: Sequence[Task], jobs: int) -> Iterator[str | None]:
    if jobs == 1:
        yield from map(_verify_one, tasks)
        return
    # One process simulates one kernel at a time, and a GPU driver does not survive a fork. Ctrl-C is the parent's.
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(jobs, context, signal.signal, (signal.SIGINT, signal.SIG_IGN))
    try:
        yield from pool.map(_verify_one, tasks)
    except BrokenProcessPool:
        raise GemmeryError("a verifying process was killed or crashed; try again with -j 1") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _verify_one(task: Task) -> str | None:
    device, record, files = task
    try:
        files.binary()  # the simulator runs the source, so it would not notice a damaged object
    except GemmeryError as error:
        return str(error)
    return verification.verify(open_device(device), record, files)


def profile(
    m: options.M,
    n: options.N,
    k: options.K,
    path: Annotated[
        Path | None, Argument(metavar="[CATALOG]", help="Default: compile the operation's family into the cache.")
    ] = None,
    dtype: options.Dtype = "f16",
    layout: options.Layout = "rcr",
    target: Annotated[str | None, Option(help="As gfx942. Default: the device's, or the catalog's.")] = None,
    epilogue: options.Epilogue = None,
    a_op: options.AOp = None,
    b_op: options.BOp = None,
    operands: options.Operands = None,
    scale_block: options.ScaleBlock = None,
    out_dtype: options.OutDtype = None,
    lda: options.Leading = None,
    ldb: options.Leading = None,
    ldc: options.Leading = None,
    alignment: options.Alignment = 16,
    batch: options.Batch = 1,
    groups: options.Groups = None,
    packed: options.Packed = True,
    schedule: options.Schedule = None,
    splits: options.Splits = None,
    device: options.DeviceName = None,
    as_json: options.Json = False,
) -> None:
    """Verify and time every instance that supports a problem. The best comes last."""
    catalog = None if path is None else Catalog(path)
    on = _device(target, device) if target or device else _usual_device(catalog)
    problem = Problem(
        m, n, k, target=on.target.name, dtype=dtype, layout=layout, epilogue=epilogue,
        a_op=a_op, b_op=b_op, scale_block=options.parse_scale_block(scale_block),
        operands=options.parse_operands(operands), out_dtype=options.parse_out_dtypes(out_dtype),
        lda=lda, ldb=ldb, ldc=ldc, alignment=alignment, batch=batch, groups=groups, packed=packed,
        schedule=schedule, splits=splits, compute_units=on.compute_units, device_model=on.model,
    )  # fmt: skip
    if 0 in (m, n, batch):
        raise GemmeryError("the result is empty, so nothing is launched; make M, N and the batch at least 1")
    if catalog is None:
        choices = _compiled_choices(on, problem.request)
    else:
        supported = _supported(catalog.explain(problem), problem.request)
        choices = [Choice(problem.request, one, Files.of(catalog, one), parts) for one, parts in supported]

    results = []
    with progress("profiling", len(choices)) as advance:
        for result in measure(on, choices[::-1]):
            results.append(result)
            advance()
    # The sort is stable, so without timings the model's order stands.
    results.sort(key=lambda result: (not result.fault, -(result.seconds or 0)))
    if as_json:
        print_json([_summary(result) for result in results])
    else:
        echo(f"{m}x{n}x{k}, {problem.request.operation}, on {on.name} ({on.model})")
        if on.simulated:
            echo("The simulator gives no timings: the order is the cost model's, best last.")
        echo("\n".join(map(str, results)))
    if failed := sum(bool(result.fault) for result in results):
        raise GemmeryError(f"{failed} of {counted(len(results), 'instance')} failed")


def _device(target: str | None, name: str | None) -> Device:
    device = open_device(name) if name else device_for(find_target(str(target)).name)
    if target and device.target != find_target(target):
        raise GemmeryError(f"{device.name} is a {device.target.name}, not a {target}; leave --target or --device out")
    return device


def _usual_device(catalog: Catalog | None) -> Device:
    for device in map(open_device, gpu_names()):
        if catalog is None or any(record.target == device.target.name for record in catalog):
            return device
    return device_for(DEFAULT_SIMULATED if catalog is None else options.sole_target(catalog))


def _supported(verdicts: list[Verdict], request: Request) -> list[tuple[Record, int]]:
    """Instances and their splits, best first. If there is none, the error gives the refusals."""
    best(verdicts, request)
    return [(verdict.instance, verdict.estimate.splits) for verdict in verdicts if verdict.estimate]


def _compiled_choices(device: Device, request: Request) -> list[Choice]:
    from gemmery.on_demand import family

    settings, instances = Settings.current(), family(request)
    if not settings.may_compile:
        raise GemmeryError("GEMMERY_COMPILE=0 forbids compiling; name a catalog to profile")
    supported = _supported(Family(instance.record for instance in instances.values()).judge(request), request)
    if device.simulated:
        for record, _ in supported:
            check_simulated_size(request, record)
    cache = settings.cache_path.absolute()
    compile_with_progress([instances[record.name] for record, _ in supported], cache, None, None).raise_failures()
    built = Catalog(cache)
    return [Choice(request, built[one.name], Files.of(built, built[one.name]), parts) for one, parts in supported]


def _summary(result: Measurement) -> dict[str, object]:
    keys = ("splits", "fault", "seconds", "tflops", "gb_per_s")
    return {"name": result.instance.name, **{key: getattr(result, key) for key in keys}}
