"""The quickest way, for a caller that repeats one GEMM on views of its own arrays and always wants new results.

A layer multiplies by its weight's transpose, and making that view takes longer than all the checks of a shortcut. So a
route takes the arrays themselves, and knows where in each its views begin. It reads no options and no settings.

Where it can, a route takes any number of rows. A new number costs it some arithmetic, and nothing is bound again.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gemmery._calls import arrays, winners
from gemmery._calls.arguments import Arguments, Call, read
from gemmery._calls.cache import Route, prepared_for
from gemmery._calls.choosing import Options
from gemmery._calls.execution import Execution, check_simulated_size
from gemmery._calls.lookup import choose, is_on_demand
from gemmery._calls.shortcuts import _launch, _Name, _Source
from gemmery._calls.tensors import A, B, views_in
from gemmery._calls.views import WIDEST_ACCESS, View, row_major
from gemmery._settings import Settings
from gemmery.codegen.spec.dtypes import DType
from gemmery.runtime.request import Request
from gemmery.runtime.resizing import Resizable, SizedLaunch, variables_of

_MOST_SIZES = 512  # for which a route keeps its launch


class _Input(NamedTuple):
    """Where one of a call's arrays begins."""

    variable: str  # what the record calls its address
    base: int | None  # the array that it is a view of; None if it is empty, or a number
    offset: Any  # in bytes, from that one's address or else from 0; or the number
    remainder: int  # of that one's address


class _Output(NamedTuple):
    variable: str
    dtype: DType
    shape: tuple[int, ...]


def run_and_route(
    arguments: Arguments, options: Options, bases: Sequence[Any], owners: Sequence[int], axis: str
) -> tuple[Sequence[Any], Route | None, bool]:
    """A call's results, and a function that repeats it on other `bases`, or gives None if they are unlike these.

    `owners` says which of them each array of the call is a view of: A, each B, then the operands. Numbers stay as they
    are. The rows of the first base lie along `axis`, which is "m", or "k" for a weight's gradient. Last comes whether
    the route takes other numbers of rows.
    """
    call = read(arguments, False)
    prepared = prepared_for(call.groups, options)
    result = prepared.run(call, shortcut=False)
    results = result if type(result) is tuple else (result,)
    execution, views = prepared.execution, dict(views_in(call.groups[0]))
    # Arrays that were copied, to the GPU or to undo a negation, are not where the kernel read them.
    in_place = all(view.owner is call.given[0][key] for key, view in views.items())
    if not (execution and in_place and (execution.device.simulated or views[A].device != "cpu")):
        return results, None, False
    inputs, outputs = _wiring(call, execution, bases, owners)
    if len(set(map(id, bases))) < len(bases) or not (alike := arrays.kind_of(bases[0]).form_test(bases)):
        return results, None, False
    if varying := _varying(call, options, execution, bases, owners, axis):
        sizes = _Sizes(axis, prepared.readings(options), options, execution, outputs)
        return results, _route_for_any_rows(sizes, bases, varying, inputs), True
    return results, _route(execution, alike, bases, inputs, outputs), False


def _wiring(
    call: Call, execution: Execution, bases: Sequence[Any], owners: Sequence[int]
) -> tuple[list[_Input], list[_Output]]:
    views, address = dict(views_in(call.groups[0])), arrays.kind_of(bases[0]).address
    starts = {key: (owner, address(bases[owner])) for key, owner in zip(views, owners, strict=False)}
    inputs, variables = [], execution.variables(call.groups[0])
    for variable, key in variables.items():
        if key not in views:
            inputs.append(_Input(variable, None, execution.live(call.groups[0])[variable], 0))
        elif not key.written:
            owner, start = (None, 0) if 0 in views[key].shape else starts[key]
            inputs.append(_Input(variable, owner, views[key].address - start, start % WIDEST_ACCESS))
    written = {key: variable for variable, key in variables.items() if key.written}
    return inputs, [_Output(written[key], view.dtype, view.shape) for key, view in views.items() if key.written]


def _addresses(source: _Source, like: Any, names: Sequence[_Name], inputs: Sequence[_Input]) -> dict[str, _Name]:
    live, address_of = {}, source.constant(arrays.kind_of(like).address)
    for variable, base, offset, remainder in inputs:
        if base is None:
            live[variable] = source.constant(offset)
            continue
        now = source.assign(f"{address_of}({names[base]})")
        # A tensor whose storage has been freed keeps its form, at address 0.
        source.require(f"{now} and {now} % {WIDEST_ACCESS} == {remainder}")
        live[variable] = source.assign(f"{now} + {source.constant(offset)}") if offset else now
    return live


def _route(
    execution: Execution,
    alike: Callable[..., bool],
    bases: Sequence[Any],
    inputs: Sequence[_Input],
    outputs: Sequence[_Output],
) -> Route:
    source, kind, runner = _Source(), arrays.kind_of(like := bases[0]), execution.runner
    names, address_of = [_Name(f"base{at}") for at in range(len(bases))], source.constant(kind.address)
    source.require(source.call(alike, *names))
    live = _addresses(source, like, names, inputs)

    def made(dtype: DType, shape: tuple[int, ...]) -> _Name:
        view = View(0, dtype, shape, row_major(shape), "", True, None)
        return source.assign(kind.making(view, like, names[0], source.constant))

    results = tuple([made(dtype, shape) for _, dtype, shape in outputs])
    for output, result in zip(outputs, results, strict=True):
        live[output.variable] = source.assign(f"{address_of}({result})")
    source.lines.append(f"stream = {source.call(kind.stream_getter(like))}")
    scratch = "0"
    if runner.workspace_bytes:  # the variable keeps the memory until the launch is queued
        scratch = source.assign(f"{address_of}({made(DType.I8, (runner.workspace_bytes,))})")
    _launch(source, execution, runner, [live], scratch)
    source.lines.append(f"return {results}")
    return source.function(names)


def _varying(
    call: Call, options: Options, execution: Execution, bases: Sequence[Any], owners: Sequence[int], axis: str
) -> list[int]:
    """The bases that have the rows, if their number bears on nothing but one size, and the results' shapes.

    So it is one matrix of contiguous rows, with no axis of one element, since that has strides of its own.
    """
    views, (values,) = dict(views_in(call.groups[0])), execution.choice.request.groups
    if options.a_op or options.b_op or execution.outer or values["batch"] > 1 or len(views[B].shape) != 2:
        return []
    if min(values["m"], values["n"], values["k"]) <= 1 or math.prod(leading := bases[0].shape[:-1]) != values[axis]:
        return []
    shapes = {view.shape for key, view in views.items() if key.written}
    if len(shapes) > 1 or (axis == "m" and shapes != {(*leading, values["n"])}):
        return []
    weights = {owner for key, owner in zip(views, owners, strict=False) if key.keyword == "b" and axis == "m"}
    varying = [at for at, base in enumerate(bases) if base.ndim > 1 and at not in weights]
    fit = all(bases[at].is_contiguous() and bases[at].shape[:-1] == leading for at in varying)
    return varying if fit and 0 in varying else []


def _route_for_any_rows(
    sizes: "_Sizes", bases: Sequence[Any], varying: Sequence[int], inputs: Sequence[_Input]
) -> Route:
    source, kind, outputs = _Source(), arrays.kind_of(like := bases[0]), sizes.outputs
    names, address_of = [_Name(f"base{at}") for at in range(len(bases))], source.constant(kind.address)
    source.require(source.call(kind.rows_test(bases, varying), *names))
    source.require(" and ".join(f"{names[at]}.is_contiguous()" for at in varying))
    sized = source.assign(f"{source.constant(sizes)}[{', '.join(f'{names[at]}.shape' for at in varying)},]")
    source.require(sized)
    source.lines.append(f"launch, needed, shape, strides = {sized}")
    live = _addresses(source, like, names, inputs)

    def made(dtype: DType, shape: str, strides: str) -> str:
        return kind.making_any(shape, strides, dtype, like, names[0], source.constant)

    results = tuple([source.assign(made(output.dtype, "shape", "strides")) for output in outputs])
    live |= {one.variable: _Name(f"{address_of}({result})") for one, result in zip(outputs, results, strict=True)}
    # The variable keeps the memory until the launch is queued.
    scratch = source.assign(f"({made(DType.I8, '(needed,)', '(1,)')}) if needed else None")
    variables = variables_of(sizes.execution.choice.request.operation)
    addresses = [*(live.get(name, "0") for name in variables), f"{address_of}({scratch}) if needed else 0"]
    source.lines.append(f"launch({', '.join(addresses)}, {source.call(kind.stream_getter(like))})")
    source.lines.append(f"return {results}")
    return source.function(names)


_Shape = tuple[int, ...]
_Sized = tuple[SizedLaunch, int, _Shape, _Shape]  # with the workspace's bytes, and the results' shape and strides


class _Sizes(dict[tuple[_Shape, ...], _Sized | None]):
    """By the shapes of the bases that have the rows. None for those that need a route of their own."""

    def __init__(
        self, axis: str, readings: Sequence[Request], options: Options, execution: Execution, outputs: Sequence[_Output]
    ) -> None:
        self._axis, self._readings, self._options = axis, readings, options
        self.execution, self.outputs = execution, outputs
        on_demand = is_on_demand(options.catalog, options.instance, options.settings, execution.device.simulated)
        on_demand &= readings[0].operation == execution.choice.request.operation
        self._table = winners.table_of(readings[0], axis, options.settings) if on_demand else None
        self._launches = self._table.launches if self._table else {}

    def __missing__(self, shapes: tuple[_Shape, ...]) -> _Sized | None:
        *leading, _ = shapes[0]
        if (rows := math.prod(leading)) <= 1 or Settings.current() != self._options.settings:
            return None
        for other in shapes[1:]:
            if [*other][:-1] != leading:
                return None
        winner = self._table.at(rows) if self._table else None
        if winner and (launch := self._launches.get((self.execution.device, winner[0].name))):
            sized = launch.at(rows, winner[1])
        elif (found := self._chosen(rows)) is None:
            return None
        else:
            sized = found
        if len(self) >= _MOST_SIZES:
            self.clear()
        shape = (*leading, self.outputs[0].shape[-1]) if self._axis == "m" else self.outputs[0].shape
        made = self[shapes] = (*sized, shape, row_major(shape))
        return made

    def _chosen(self, rows: int) -> tuple[SizedLaunch, int] | None:
        axis, options, device = self._axis, self._options, self.execution.device
        readings = [each._replace(groups=({**each.groups[0], axis: rows},)) for each in self._readings]
        catalog = None if options.catalog is None else options.catalog.path  # it may have been built again
        request, record, files, splits = choose(readings, catalog, options.instance, options.settings, device.simulated)
        if request.operation != self.execution.choice.request.operation:  # its tensors may have other names
            return None
        if device.simulated:
            check_simulated_size(request, record)
        if (key := (device, record.name)) not in self._launches:
            self._launches[key] = Resizable(device, record, files, request, axis, splits)
        return self._launches[key].at(rows, splits)
