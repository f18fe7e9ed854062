"""`build`: specs in, a catalog out."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

from gemmery.codegen.builder import build_instances
from gemmery.codegen.spec.errors import GemmeryError, unknown
from gemmery.codegen.spec.expansion import Expansion, expand, given_axes
from gemmery.codegen.spec.family import Spec, read_specs, shipped_families
from gemmery.codegen.spec.targets import find_target
from gemmery.devices import gpu_names, open_device
from gemmery.runtime.catalog import Catalog, folder_path

Source = Spec | str | os.PathLike[str]


def build(
    specs: Source | Iterable[Source] = (),
    targets: str | Iterable[str] = (),
    *,
    out: str | os.PathLike[str],
    compiler: str | None = None,
    jobs: int | None = None,
) -> Catalog:
    """Compile families of instances into the catalog at `out`, which keeps what it has.

    Combinations in your own specs that cannot work are dropped, with a warning that gives the reasons.

    Args:
        specs: Specs, TOML files and names of shipped families, or "all". Left out, the family "default".
        targets: Left out, those of this machine's GPUs.
        compiler: "hipcc", "clang", "nvcc" or "nvrtc", in place of the one that gemmery would pick.
        jobs: Compilers that run at once. Left out, one for each core.
    """
    if jobs is not None and (not isinstance(jobs, Integral) or jobs < 1):
        raise GemmeryError(f"jobs is {jobs!r}; give 1 or more")
    folder, sources = folder_path(out, "out"), _listed(specs)
    expansions = expand_all(sources, targets)
    for message in dropped_requests(sources, expansions):
        warnings.warn(message, stacklevel=2)
    instances = [one for family in expansions.values() for one in family.instances.values()]
    build_instances(instances, folder, compiler, jobs).raise_failures()
    return Catalog(out)


def expand_all(sources: Source | Iterable[Source], targets: str | Iterable[str]) -> dict[str, Expansion]:
    """Each target's instances."""
    specs = [spec for source in _listed(sources) or ["default"] for spec in _specs(source)]
    names = _listed(() if targets is None else targets) or [open_device(name).target.name for name in gpu_names()]
    if not names:
        raise GemmeryError("no target is given and there is no GPU to take one from; name one, such as gfx942")
    expansions = {}
    for target in (find_target(part) for name in names for part in str(name).replace(";", ",").split(",")):
        expansions[target.name] = expand(specs, target)
        if not expansions[target.name].instances:
            raise GemmeryError(f"no spec applies to {target.name}; add it to a spec's `targets`, or build for another")
    return expansions


def dropped_requests(sources: Sequence[Source], targets: Iterable[str]) -> Iterator[str]:
    """What cannot be built of what the user chose. Shipped families and default spaces drop combinations by design."""
    shipped = ("all", *shipped_families())
    for target in targets:
        for number, source in enumerate(sources, 1):
            chosen = [] if source in shipped else [spec for spec in _specs(source) if given_axes(spec)]
            if (expansion := expand(chosen, find_target(target))).dropped:
                label = f"spec {number}" if isinstance(source, Spec) else source
                yield f"{label} on {target}: {expansion.describe_dropped()}"


def _listed(value: object) -> list[Any]:
    return [value] if isinstance(value, Spec | str | Mapping) or not isinstance(value, Iterable) else list(value)


def _specs(source: object) -> list[Spec]:
    if isinstance(source, Spec):
        return [source]
    if not isinstance(source, str | os.PathLike):
        raise GemmeryError(f"{source!r} is no spec; give a gemmery.Spec, a TOML file or a family's name")
    families = shipped_families()
    if source == "all":
        return [spec for path in families.values() for spec in read_specs(path)]
    if isinstance(source, str) and source in families:
        return read_specs(families[source])
    path = Path(source).expanduser()
    if not path.suffix and not path.exists():
        raise GemmeryError(f"{unknown('family', str(source), ['all', *families])}, or give a TOML file")
    return read_specs(path)
