"""Where a call's instance comes from: the caller's catalog, those in the environment, or compile on demand."""

import functools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.index import INDEX
from gemmery.codegen.spec.record import Record
from gemmery.runtime.catalog import Catalog, Files
from gemmery.runtime.request import Request
from gemmery.runtime.selection import Verdict, best, judge
from gemmery.settings import Settings

CatalogLike = Catalog | str | os.PathLike[str]


class Choice(NamedTuple):
    request: Request
    record: Record
    files: Files
    splits: int


def open_catalog(catalog: CatalogLike) -> Catalog:
    if isinstance(catalog, Catalog):
        return catalog
    if not isinstance(catalog, str | os.PathLike):
        raise GemmeryError(f"catalog is a {type(catalog).__name__}; give a gemmery.Catalog or a folder's path")
    path = Catalog(catalog).path
    status = (path / INDEX).stat()
    return _opened(path, status.st_ino, status.st_mtime_ns)


@functools.lru_cache(maxsize=32)
def _opened(path: Path, *version: int) -> Catalog:
    return Catalog(path)


def choose(readings: Sequence[Request], catalog: CatalogLike | None, name: str | None, settings: Settings) -> Choice:
    """The instance for a call, which each of `readings` describes."""
    listed = [open_catalog(each) for each in ([catalog] if catalog is not None else settings.catalog_paths)]
    compiling = catalog is None and settings.may_compile
    if catalog is None and (name or not compiling) and (settings.cache_path / INDEX).exists():
        # A name is looked for in the family first, so that the cache never serves a stale object.
        cache = [open_catalog(settings.cache_path)]
    else:
        cache = []

    refusal = None
    for source in (*listed, *([None] if compiling else []), *cache):
        for request in readings if source is not None or name else readings[:1]:
            verdicts = _verdicts(source, request, name)
            if verdicts and verdicts[0].estimate:
                return _choice(source, verdicts[0], request, settings)
            refusal = refusal or (verdicts and (verdicts, request))
    if refusal:
        best(*refusal)
    first = readings[0]
    if name:
        raise GemmeryError(
            f"no instance named {name!r} computes {first.operation} on {first.target.name}; check the name"
        )
    if catalog is not None:
        raise listed[0]._lacks(first)
    if compiling:
        raise GemmeryError(f"no {first.schedule} instance can compute {first.operation}; leave the schedule out")
    raise GemmeryError(
        f"no catalog has {first.operation} for {first.target.name}, and GEMMERY_COMPILE=0 forbids compiling; "
        "build it with `gemmery build` and list the catalog in GEMMERY_CATALOG"
    )


def _verdicts(source: Catalog | None, request: Request, name: str | None) -> list[Verdict]:
    records: Iterable[Record]
    if source is None:
        from gemmery.on_demand import family

        records = (instance.record for instance in family(request, name).values())
    else:
        records = source._serving(request)
    if name is None:
        return judge(records, request)
    # Naming an atomic instance is asking for its schedule.
    named = [record for record in records if record.name == name]
    return judge(named, request._replace(schedule=request.schedule or named[0].schedule)) if named else []


def _choice(source: Catalog | None, verdict: Verdict, request: Request, settings: Settings) -> Choice:
    assert verdict.estimate
    if source is not None:
        return Choice(request, verdict.instance, source._files(verdict.instance), verdict.estimate.splits)
    from gemmery.on_demand import compile_winner

    return Choice(request, *compile_winner(request, verdict.instance.name, settings), verdict.estimate.splits)
