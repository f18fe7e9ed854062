"""`gemmery build`."""

import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, echo

from gemmery.cli import options
from gemmery.cli.output import counted, progress, warn
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.targets import find_target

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
    from gemmery.building import expand_all

    expansions = expand_all(sources or (), targets or ())
    if dry_run:
        for target, expansion in expansions.items():
            echo(f"{target}: {counted(len(expansion.instances), 'instance')}, {_describe(expansion.dropped)}")
        return
    if out is None:
        raise GemmeryError("no folder is given for the catalog; name one, as in -o build/catalog")
    _warn_of_dropped(sources or (), expansions)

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


def _warn_of_dropped(sources: Iterable[str], targets: Iterable[str]) -> None:
    """Shipped families drop combinations by design, but the user asked for those in a file."""
    from gemmery.codegen.spec.expansion import expand
    from gemmery.codegen.spec.family import read_specs, shipped_families

    for source in sources:
        if source not in ("all", *shipped_families()):
            specs = read_specs(Path(source).expanduser())
            for target in targets:
                if dropped := expand(specs, find_target(target)).dropped:
                    warn(f"{source} on {target}: {_describe(dropped)}")


def _describe(dropped: Counter[str]) -> str:
    reasons = "".join(f"\n{count:5}  {reason}" for reason, count in dropped.most_common())
    return f"{counted(dropped.total(), 'combination')} dropped{reasons}"
