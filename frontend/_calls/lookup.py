"""Where a call's instance comes from: the caller's catalog, those in the environment, or compile on demand."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gemmery._cache import current, mending
from gemmery._calls import winners
from gemmery._calls.ahead import obtain
from gemmery._calls.ready import ranked_family
from gemmery._settings import Settings
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.index import INDEX, not_a_catalog
from gemmery.codegen.spec.record import Record
from gemmery.codegen.spec.scaled_names import renamed
from gemmery.runtime.catalog import Catalog, Files, family_for, lacks
from gemmery.runtime.devices.base import Image
from gemmery.runtime.request import Request, check_schedule
from gemmery.runtime.selection import Family

CatalogLike = Catalog | str | os.PathLike[str]


class Choice(NamedTuple):
    request: Request
    record: Record
    files: Image
    splits: int


class _Offer(NamedTuple):
    """What one source has for one reading of a call."""

    request: Request
    family: Family | None
    build: Callable[[Record], tuple[Record, Image]]  # the record, if need be


def open_catalog(catalog: CatalogLike) -> Catalog:
    """A path gives the same object until its index is written again."""
    if isinstance(catalog, Catalog):
        return catalog
    if not isinstance(catalog, str | os.PathLike):
        raise GemmeryError(f"catalog is a {type(catalog).__name__}; give a gemmery.Catalog or a folder's path")
    # This is on the way of every call that names a catalog, and pathlib takes several times as long.
    path = os.path.abspath(os.path.expanduser(catalog))  # noqa: PTH100, PTH111
    try:
        status = os.stat(f"{path}/{INDEX}")  # noqa: PTH116
    except OSError:
        raise not_a_catalog(catalog) from None
    return _opened(path, status.st_ino, status.st_mtime_ns, status.st_size)


@functools.lru_cache(maxsize=32)
def _opened(path: str, *version: int) -> Catalog:
    return Catalog(path)


def listed_catalogs(settings: Settings) -> tuple[Catalog, ...]:
    try:
        return tuple(map(open_catalog, settings.catalog_paths)) if settings.catalogs else ()
    except GemmeryError as error:
        raise GemmeryError(f"{error}, or take it out of GEMMERY_CATALOG") from None


def choose(
    readings: Sequence[Request], catalog: CatalogLike | None, name: str | None, settings: Settings, simulated: bool
) -> Choice:
    """The best instance of the first source that can run a call, which each of `readings` describes."""
    request, record, splits, build = select(readings, catalog, name, settings, simulated)
    return Choice(request, *build(record), splits)


def select(
    readings: Sequence[Request], catalog: CatalogLike | None, name: str | None, settings: Settings, simulated: bool
) -> tuple[Request, Record, int, Callable[[Record], tuple[Record, Image]]]:
    """That choice with its splits, and what builds it."""
    if is_on_demand(catalog, name, settings, simulated) and (known := winners.known(readings[0], settings)):
        return readings[0], *known, functools.partial(obtain, readings[0], settings, simulated)
    refused, name = None, name and renamed(name)
    for request, family, build in _offers(readings, catalog, name, settings, simulated):
        if not family or (name and name not in family.positions):
            continue
        if name:  # naming an atomic instance is asking for its schedule
            named = family.records[family.positions[name]]
            request = request._replace(schedule=check_schedule(request.schedule or named.schedule, request.splits))
            family = Family([named])
        try:
            verdict = family.choose(request)
        except GemmeryError as error:
            refused = refused or error
            continue
        assert verdict.estimate
        return request, verdict.instance, verdict.estimate.splits, build
    raise refused or _absent(readings[0], catalog, name, settings)


def is_on_demand(catalog: object, name: str | None, settings: Settings, simulated: bool) -> bool:
    """Whether the choice is that of the default family, which a table of winners may hold."""
    return catalog is None and not name and not settings.catalogs and settings.may_compile and not simulated


def _offers(
    readings: Sequence[Request], catalog: CatalogLike | None, name: str | None, settings: Settings, simulated: bool
) -> Iterator[_Offer]:
    if catalog is not None:
        yield from _built(open_catalog(catalog), readings)
        return
    for listed in listed_catalogs(settings):
        yield from _built(listed, readings)
    if settings.may_compile:
        yield from _unbuilt(readings, name, settings, simulated)
    # What the cache holds must not bear on the choice, so it answers only for what cannot be compiled now.
    if (name or not settings.may_compile) and (settings.cache_path / INDEX).exists():
        held = mending(settings.cache_path, lambda: list(_built(open_catalog(settings.cache_path), readings)))
        yield from (offer._replace(family=current(offer.family)) for offer in held)


def _built(catalog: Catalog, readings: Sequence[Request]) -> Iterator[_Offer]:
    for request in readings:
        yield _Offer(request, family_for(catalog, request), lambda record: (record, Files.of(catalog, record)))


def _unbuilt(readings: Sequence[Request], name: str | None, settings: Settings, simulated: bool) -> Iterator[_Offer]:
    for request in [each for each in readings if each.operation.slug in name] if name else readings[:1]:
        build = functools.partial(obtain, request, settings, simulated)
        if simulated and settings.compiles_only_what_runs:
            from gemmery._calls.on_demand import render_winner

            build = functools.partial(render_winner, request)
        yield _Offer(request, ranked_family(request, name, settings), build)


def _absent(request: Request, catalog: CatalogLike | None, name: str | None, settings: Settings) -> GemmeryError:
    wanted = f"{request.operation} on {request.target.name}"
    if name is not None:
        return GemmeryError(
            f"no instance named {name!r} computes {wanted}; check the name, and give the catalog that has it"
        )
    if catalog is not None:
        return lacks(open_catalog(catalog), request)
    if settings.may_compile:
        return GemmeryError(f"no {request.schedule} instance can compute {wanted}; leave the schedule out")
    return GemmeryError(
        f"no catalog has {wanted}, and GEMMERY_COMPILE=0 forbids compiling; the cache serves only what this version "
        "of gemmery put there, so build it with `gemmery build` and list the catalog in GEMMERY_CATALOG"
    )
