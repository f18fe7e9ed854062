"""`gemmery build`."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, echo

from gemmery.cli import options
from gemmery.cli.output import counted, progress, warn
from gemmery.codegen.spec.errors import GemmeryError

if TYPE_CHECKING:
    from gemmery.codegen.builder import Outcome
    from gemmery.codegen.spec.instance import Instance


def build(
    sources: Annotated[
        list[str] | None,
        Argument(metavar="[FAMILY | SPEC.toml]...", help="Shipped families, `all`, or TOML files. Default: `default`."),
    ] = None,
    targets: Annotated[
        list[str] | None, Option("--target", help="As gfx942. May be repeated. Default: this machine's GPUs.")
    ] = None,
    out: Annotated[Path | None, Option("--out", "-o", help="The catalog's folder. It keeps what it has.")] = None,
    jobs: options.Jobs = None,
    compiler: Annotated[str | None, Option(help="hipcc, clang, nvcc or nvrtc. Default: the first that works.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Count the instances, and say what is dropped and why.")] = False,
) -> None:
    """Compile families of instances into a catalog."""
    from gemmery.building import dropped_requests, expand_all

    expansions = expand_all(sources or (), targets or ())
    if dry_run:
        for target, expansion in expansions.items():
            echo(f"{target}: {counted(len(expansion.instances), 'instance')}, {expansion.describe_dropped()}")
        return
    if out is None:
        raise GemmeryError("no folder is given for the catalog; name one, as in -o build/catalog")
    for message in dropped_requests(sources or (), expansions):
        warn(message)

    started = time.monotonic()
    instances = [instance for expansion in expansions.values() for instance in expansion.instances.values()]
    outcome = compile_with_progress(instances, out.expanduser(), compiler, jobs)
    for record in sorted(outcome.records, key=lambda record: record.name):
        if record.build and record.build.spills:
            warn(f"{record.name} spills {counted(record.build.spills, 'register')}; a smaller tile may be faster")
    echo(
        f"{counted(len(outcome.records), 'instance')} for {', '.join(expansions)} in {out}: {outcome.compiled} "
        f"compiled, {len(outcome.records) - outcome.compiled} reused, in {time.monotonic() - started:.1f} s"
    )
    outcome.raise_failures()


def compile_with_progress(
    instances: "list[Instance]", folder: Path, compiler: str | None, jobs: int | None
) -> "Outcome":
    from gemmery.codegen.builder import build_instances

    with progress("compiling", len(instances)) as advance:
        return build_instances(instances, folder, compiler, jobs, advance)
