"""Compiling in one parallel step all that some layers need, whatever their number of tokens.

It changes only when kernels are built and families ranked. Each call gets the instance that it would with no cache.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

from gemmery._calls import ready, winners
from gemmery._settings import Settings
from gemmery.codegen.spec.bands import rows_like
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.record import Record
from gemmery.runtime.catalog import Catalog, family_for
from gemmery.runtime.devices.base import Device, Dispatch, Image
from gemmery.runtime.request import Request, Values, stored_sizes, tensor_values
from gemmery.runtime.resizing import Resizable

_MOST_CHANGES = 4  # sizes of one layer that may each wait for a compiler, before all of its kernels are built
_LAYERS_WATCHED = 1024
_TABLED = 4096  # the greatest size whose winner is kept. A larger GEMM hides the time that ranking takes.
_waited: dict[tuple[object, ...], set[int]] = {}


class Sweep(NamedTuple):
    """A request at every size along one axis: M, or for a weight's gradient, K."""

    request: Request
    axis: str

    def at(self, size: int) -> Request:
        (values,), operation = self.request.groups, self.request.operation
        values = {**values, self.axis: size}
        for name, tensor in operation.tensors.items() if size == 1 else ():
            strides = {axis: values[f"{name}_{axis}"] for axis in (*tensor.axes, "g")}
            values |= tensor_values(name, tensor.axes, stored_sizes(tensor, values), strides, values[name])
        return self.request._replace(groups=(values,))


class _Swept(NamedTuple):
    """A sweep's winners, as a note holds them."""

    key: str  # of its table
    family: str  # the note that has its instances
    values: Values
    axis: str
    runs: Sequence[winners.Run]


@cache
def _telling_sizes() -> tuple[int, ...]:
    """Every size of a table. Beyond, most winners begin or end where the number of tiles changes."""
    steps = (*range(_TABLED + 64, 2**15, 64), *(round(2 ** (9 + step / 32)) * 64 for step in range(32 * 5 + 1)))
    fitted = range(_TABLED, 2**14, 16)  # tiles have many heights
    return tuple(sorted({*range(1, _TABLED + 2), *fitted, *steps, *(step + 1 for step in steps)}))


def _sizes(wanted: Sequence[int] | None) -> Sequence[int]:
    if wanted is None:
        return _telling_sizes()
    if len(wanted) <= len(_telling_sizes()):
        return wanted
    return [wanted[0], *(size for size in _telling_sizes() if wanted[0] < size < wanted[-1]), wanted[-1]]


def prepare(
    device: Device,
    subject: str,
    sweeps: Callable[[], Sequence[Sweep]],
    sizes: Sequence[int] | None,
    title: str,
    listed: Sequence[Catalog] = (),
) -> None:
    """Build what the sweeps need beyond the `listed` catalogs, and load it. `subject` says all that they depend on."""
    settings = Settings.current()
    if not settings.may_compile:
        return
    card, version = (device.target.name, device.model, device.compute_units), ready.tuning_version(settings)
    noted = subject, card, tuple(_sizes(sizes)), version, settings.catalogs
    if not _load(device, ready.read_note(settings, noted), settings):
        own = [each for each in sweeps() if not any(family_for(catalog, each.request) for catalog in listed)]
        ready.write_note(settings, noted, note := _build(own, _sizes(sizes), settings, title))
        _load(device, note, settings)


def _load(device: Device, note: Any, settings: Settings) -> bool:
    """Takes up what `_build` gave, and says whether all of it was there.

    Each winner's launch is laid out now, since loading a kernel waits for the GPU and a record's first reading is slow.
    """
    try:
        [*names], tables = note
        swept = [_Swept._make([*head, list(map(winners.Run._make, runs))]) for *head, runs in tables]
    except (TypeError, ValueError):
        return False
    found = {name: files for name in names if (files := ready.noted_build(name, settings))}
    for files in found.values():
        device.launcher(files.build.sha256, files, Dispatch("gemm", 1, 1, 0, ()))
    families = {family: ready.noted_records(family, settings) for family in {each.family for each in swept}}
    for key, family, values, axis, runs in swept:
        records = families[family]
        table = winners.keep(key, runs, records, settings)
        for size, _, name, splits in runs:
            if table and name in records and name in found and (device, name) not in table.launches:
                record, files = ready.adopt(records[name], found[name], settings)
                request = Request(record.operation, device.target, device.compute_units, ({**values, axis: size},))
                with suppress(GemmeryError):  # a call that needs it will say why
                    table.launches[device, name] = Resizable(device, record, files, request, axis, splits)
    return len(found) == len(names) and all(families.values())


def _winners(sweep: Sweep, sizes: Sequence[int], settings: Settings) -> Iterator[tuple[int, Record, int]]:
    """With their sizes and splits. A size of 1 has strides of its own, and each band of M has its own family."""
    for _, own in groupby(sizes, lambda size: size > 1 and (sweep.axis != "m" or rows_like(size))):
        request = sweep.at((alike := list(own))[0])
        with suppress(GemmeryError):  # a call of such a size, if there ever is one, will say why
            if family := ready.ranked_family(request, None, settings):
                yield from family.sweep(request, sweep.axis, alike)


def _build(
    sweeps: Sequence[Sweep], sizes: Sequence[int], settings: Settings, title: str
) -> tuple[list[str], list[_Swept]]:
    """The names of the winners that are now built, and the tables of where they win."""
    from gemmery._calls.on_demand import compile_into_cache, family
    from gemmery._progress import progress

    needed: dict[str, tuple[Record, Request]] = {}
    tables = []
    with progress(f"gemmery: choosing kernels for {title}", len(sweeps)) as advance:
        for sweep in sweeps:
            ready.note_families(sweep.request, settings)
            request, key = sweep.at(2), winners.key_of(sweep.at(2), sweep.axis, ready.tuning_version(settings))
            choices = list(_winners(sweep, sizes, settings))
            distinct = {record.name: (record, size) for size, record, _ in choices}
            needed |= {name: (record, sweep.at(size)) for name, (record, size) in distinct.items()}
            if runs := winners.runs_of(each for each in choices if 1 < each[0] <= _TABLED):
                winners.keep(key, runs, {name: record for name, (record, _) in distinct.items()}, settings)
                tables.append(_Swept(key, ready.family_note(request), request.groups[0], sweep.axis, runs))
            advance()
    missing = [family(request)[one.name] for one, request in needed.values() if not ready.built(one, settings)]
    failures = {}
    if missing:
        with progress(f"gemmery: compiling kernels for {title}", len(missing)) as advance:
            failures = compile_into_cache(missing, settings, advance).failures  # a call that needs one will say so
    return sorted(needed.keys() - failures.keys()), tables


def obtain(request: Request, settings: Settings, simulated: bool, winner: Record) -> tuple[Record, Image]:
    """The winner, built. If a layer's M keeps bringing new winners, all of its kernels are built with this one."""
    if found := ready.built(winner, settings, noted=not simulated):  # the simulator needs the generator anyway
        return found
    from gemmery._calls.on_demand import compile_into_cache, family

    if not simulated and winner.name in family(request) and (sweep := _restless(request)):
        _build([sweep], _telling_sizes(), settings, "a layer whose size keeps changing")
    if not ready.built(winner, settings, noted=False):
        compile_into_cache([family(request, winner.name)[winner.name]], settings).raise_failures()
    if not simulated:
        ready.note_families(request, settings)
    found = ready.built(winner, settings)
    assert found
    return found


def _restless(request: Request) -> Sweep | None:
    if len(request.groups) > 1 or request.schedule or request.splits:
        return None
    if len(_waited) >= _LAYERS_WATCHED:
        _waited.clear()
    (values,) = request.groups
    for axis, other in ("mk", "km"):
        layer = request.operation, request.target, axis, values[other], values["n"], values["batch"]
        (sizes := _waited.setdefault(layer, set())).add(values[axis])
        if len(sizes) == _MOST_CHANGES:
            return Sweep(request, axis)
    return None
