"""Compiles instances into a catalog.

Files are named by the hash of source, flags and compiler, and appear by atomic rename. A receipt is written last, so
a build that is killed resumes where it was, and one that is repeated compiles nothing.
"""

import hashlib
import json
import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field, replace
from pathlib import Path

from filelock import FileLock

from gemmery.codegen.cluster import cluster_toolchain, connected
from gemmery.codegen.machine_code import check_barriers
from gemmery.codegen.render import render
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.instance import Instance
from gemmery.codegen.spec.record import Build, Record, argument_offsets
from gemmery.codegen.spec.targets import Target
from gemmery.codegen.storage import publish, write
from gemmery.codegen.toolchains import Compiled, CompileError, Toolchain, find_toolchain

_PUBLISH_SECONDS = 10


@dataclass
class Outcome:
    records: list[Record] = field(default_factory=list)
    compiled: int = 0  # the others were there already
    failures: dict[str, str] = field(default_factory=dict)  # by instance name

    def raise_failures(self) -> None:
        if self.failures:
            name, reason = min(self.failures.items())
            total = len(self.failures) + len(self.records)
            raise GemmeryError(f"{len(self.failures)} of {total} instances did not build. {name}: {reason}")


def build_instances(
    instances: Sequence[Instance],
    folder: Path,
    compiler: str | None = None,
    jobs: int | None = None,
    on_done: Callable[[], object] = lambda: None,
    *,
    ray: str | None = None,
) -> Outcome:
    """Add instances to the catalog in `folder`. One that does not compile fails alone.

    With `ray`, a cluster's address, its nodes run the compilers, and this process still writes every file.
    """
    targets = {instance.target for instance in instances}
    if ray is None:
        local = {target: find_toolchain(target, compiler) for target in targets}
        return _build_all(instances, local, folder, jobs or len(os.sched_getaffinity(0)), on_done)
    with connected(ray) as cluster:
        remote = {target: cluster_toolchain(cluster, target, compiler) for target in targets}
        cores = max((toolchain.cores for toolchain in remote.values()), default=1)
        return _build_all(instances, remote, folder, jobs or cores, on_done)


def _build_all(
    instances: Sequence[Instance],
    toolchains: Mapping[Target, Toolchain],
    folder: Path,
    jobs: int,
    on_done: Callable[[], object],
) -> Outcome:
    outcome, published = Outcome(), time.monotonic()
    pool = ThreadPoolExecutor(jobs)
    try:
        for name in ("sources", "objects", ".locks"):
            (folder / name).mkdir(parents=True, exist_ok=True)
        names = {pool.submit(_build, one, toolchains[one.target], folder): one.name for one in instances}
        for future in as_completed(names):
            try:
                record, compiled = future.result()
                outcome.records.append(record)
                outcome.compiled += compiled
            except GemmeryError as error:
                outcome.failures[names[future]] = str(error)
            on_done()
            if time.monotonic() - published > _PUBLISH_SECONDS:
                publish(folder, outcome.records)
                published = time.monotonic()
        publish(folder, outcome.records)
    except OSError as error:
        raise GemmeryError(f"cannot write the catalog {folder}: {error.strerror}; choose a writable folder") from None
    finally:
        pool.shutdown(cancel_futures=True)
    return outcome


def _build(instance: Instance, toolchain: Toolchain, folder: Path) -> tuple[Record, bool]:
    source, target = render(instance), instance.target
    key = hashlib.sha256(f"{toolchain.identity(target)}\n{source}".encode()).hexdigest()[:24]
    receipt = folder / "objects" / f"{key}.json"
    # Builders that want the same object meet at this lock, and all but the first find it made.
    with FileLock(folder / ".locks" / key[:2]):
        if build := _intact(folder, receipt, source):
            return replace(instance.record, build=build), False
        suffixes = ("hip", "hsaco") if target.platform == "amd" else ("cu", "cubin")
        paths = (f"sources/{key}.{suffixes[0]}", f"objects/{key}.{suffixes[1]}")
        write(folder / paths[0], source.encode())
        try:
            compiled = toolchain.compile(source, target)
        except CompileError as error:
            log = folder / "sources" / f"{key}.log"
            write(log, error.log.encode())
            raise GemmeryError(f"{error} (the compiler's log is {log})") from None
        _check(instance, compiled)
        kernels = compiled.kernels.values()
        build = Build(
            *paths,
            sha256=hashlib.sha256(compiled.binary).hexdigest(),
            compiler=toolchain.version,
            registers=compiled.kernels["gemm"].registers,
            spills=sum(kernel.spills or kernel.scratch_bytes // 4 for kernel in kernels),
        )
        write(folder / build.object, compiled.binary)
        write(receipt, json.dumps(build._asdict()).encode())
    return replace(instance.record, build=build), True


def _check(instance: Instance, compiled: Compiled) -> None:
    """Faults that no source-level simulator can see."""
    if instance.target.platform != "amd":
        return
    check_barriers(compiled.assembly)
    expected = argument_offsets(instance.record.launch.arguments)[0]
    for name, kernel in compiled.kernels.items():
        if kernel.argument_offsets != expected:
            raise GemmeryError(
                f"{name} takes arguments at {kernel.argument_offsets}, not {expected}; use another compiler"
            )


def _intact(folder: Path, receipt: Path, source: str) -> Build | None:
    try:
        build = Build(**json.loads(receipt.read_bytes()))
        same_object = hashlib.sha256((folder / build.object).read_bytes()).hexdigest() == build.sha256
        same_source = (folder / build.source).read_bytes() == source.encode()
    except (FileNotFoundError, ValueError, TypeError):
        return None
    return build if same_object and same_source else None
