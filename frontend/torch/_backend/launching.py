"""What a generated wrapper calls. Each site finds its plan by the values of the graph's symbolic sizes."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from gemmery._calls import ahead, arrays
from gemmery._calls.binding import Formulas, bind
from gemmery._calls.cache import prepared_for
from gemmery._calls.choosing import Options, common_home, find_device, read_options, readings_of
from gemmery._calls.lookup import listed_catalogs
from gemmery._calls.on_demand import compile_into_cache
from gemmery._calls.ready import built
from gemmery._calls.shortcuts import bare_launch
from gemmery._calls.tensors import OUT, A, B, Key, Tensors, views_in
from gemmery._calls.views import WIDEST_ACCESS, View
from gemmery._progress import progress
from gemmery._settings import Settings
from gemmery.codegen.kernels.instance import Instance
from gemmery.codegen.spec.dtypes import DType
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.runtime.catalog import family_for
from gemmery.runtime.devices.base import Device
from gemmery.runtime.request import Request
from gemmery.runtime.selection import Family
from gemmery.torch._backend.repertoire import drawn_sizes, repertoire

Launch = Callable[..., None]  # takes a buffer for each form
Sizes = tuple[int, ...]
_MOST_SIZES = 4096  # for which a site keeps its launch
_TITLE = "a graph with dynamic shapes"
_APART = 1 << 48  # bytes between the made-up addresses with which a launch is planned


class Form(NamedTuple):
    """Where a tensor lies in its buffer, in elements."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class Call(NamedTuple):
    formula: str
    products: int
    results: int
    home: str  # PyTorch's device
    simulator: str | None
    symbols: tuple[str, ...]
    forms: Callable[..., Sequence[Any]]  # from the symbols' values: those of A, each B, the operands and the results

    def _tensors(self, sizes: Sizes, remainders: Sequence[int] | None = None) -> tuple[Tensors, list[int]]:
        """With how many bytes into its buffer each starts."""
        forms = list(map(Form._make, self.forms(*sizes)))
        keys = [A, *(B._replace(at=at) for at in range(self.products))]
        keys += [Key("operands", f"x{at}") for at in range(len(forms) - len(keys) - self.results)]
        keys += [OUT._replace(at=at) for at in range(self.results)]
        home, tensors, offsets = arrays.view(torch.empty(0, device=self.home), "a").device, {}, []
        for at, (key, form) in enumerate(zip(keys, forms, strict=True)):
            dtype = DType.parse(form.dtype)
            offsets.append(form.offset * dtype.size)
            address = (at + 1) * _APART + offsets[-1] + (remainders[at] if remainders else 0)
            tensors[key] = View(address, dtype, form.shape, form.strides, home, True, None)
        return tensors, offsets

    def _options(self, instance: str | None = None) -> Options:
        return read_options("none", self.formula, None, None, None, None, None, None, instance, None, self.simulator)

    def request(self, sizes: Sizes, remainders: Sequence[int] | None = None) -> tuple[Device, Request] | None:
        """What an instance would be chosen for. None if nothing would be launched."""
        (tensors, _), options = self._tensors(sizes, remainders), self._options()
        if any(size < 0 for _, view in views_in(tensors) for size in view.shape):
            return None
        binding = bind(tensors, Formulas(self.formula, None, None, None, "none"), None)
        device = find_device(common_home([tensors]), options)
        return None if binding.empty else (device, readings_of(device, [binding], options)[0])

    def plan(self, sizes: Sizes, among: Family | None = None, remainders: Sequence[int] | None = None) -> Launch:
        """For buffers that are aligned, or else whose addresses leave these remainders."""
        (tensors, offsets), instance = self._tensors(sizes, remainders), None
        if among and (found := self.request(sizes, remainders)) and found[1].operation == among.records[0].operation:
            instance = among.choose(found[1]).instance.name
        if (execution := prepared_for([tensors], self._options(instance)).execution) is None:
            return _nothing
        others: dict[Sizes, Launch] = {}

        def misaligned(*buffers: Any) -> None:
            found = tuple([buffer.data_ptr() % WIDEST_ACCESS for buffer in buffers])
            (others.get(found) or others.setdefault(found, self.plan(sizes, among, found)))(*buffers)

        like = torch.empty(0, device=self.home)
        return bare_launch(execution, tensors, offsets, like, None if remainders else misaligned)

    def swept_axis(self, sizes: Sizes) -> str | None:
        """If this is a layer of which only M changes, or only K, as in a weight's gradient."""
        forms, others = (list(map(Form._make, self.forms(*own))) for own in (sizes, [2 * size + 64 for size in sizes]))
        (a, b, *_), (other_a, other_b, *_) = ([form.shape for form in own] for own in (forms, others))
        if len(a) > 2 or b[1] != other_b[1] or (a[0] == other_a[0]) == (a[1] == other_a[1]):
            return None
        steady = all(form.strides == other.strides for form, other in zip(forms, others, strict=True))
        return ("k" if a[0] == other_a[0] else "m") if steady else None


def _nothing(*buffers: object) -> None:
    """The results have no elements."""


class Site(dict[Sizes, Launch]):
    def __init__(self, graph: "Graph", call: Call) -> None:
        self.graph, self.call = graph, call
        self.foreseen = not call.symbols  # whether the kernels for all its sizes have been built
        self.among: Family | None = None  # the instances that it keeps to

    def __missing__(self, sizes: Sizes) -> Launch:
        return self.graph.prepare(self, sizes)

    def add(self, sizes: Sizes) -> Launch:
        if len(self) >= _MOST_SIZES:
            self.clear()
        launch = self[sizes] = self.call.plan(sizes, self.among)
        return launch


class Graph:
    """The sites of one wrapper."""

    def __init__(self) -> None:
        self._sites: list[Site] = []

    def site(self, *fields: Any) -> Site:
        self._sites.append(Site(self, Call(*fields)))
        return self._sites[-1]

    def prepare(self, asking: Site, sizes: Sizes) -> Launch:
        """Plan every site whose sizes follow from these, so that their kernels are compiled side by side.

        A site that fails raises its error if it is reached.
        """
        known = dict(zip(asking.call.symbols, sizes, strict=True))
        ready = [site for site in self._sites if known.keys() >= set(site.call.symbols)]
        wanted = [(site, tuple(known[symbol] for symbol in site.call.symbols)) for site in ready]
        _build_for_all_sizes([(site, own) for site, own in wanted if not site.foreseen])
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            launch = pool.submit(asking.add, sizes)
            for site, own in wanted:
                if site is not asking and own not in site:
                    pool.submit(site.add, own)
        return launch.result()


def _build_for_all_sizes(sites: Sequence[tuple[Site, Sizes]]) -> None:
    """A size is symbolic because it changes, so all that these sites may need is built now, side by side."""
    sweeps, settings = defaultdict[Device, list[ahead.Sweep]](list), Settings.current()
    listed, few = listed_catalogs(settings), dict[str, Instance]()
    for site, sizes in sites:
        with suppress(GemmeryError):  # its plan will say why
            if (found := site.call.request(sizes)) is None:
                continue
            (device, request), site.foreseen = found, True
            if device.simulated or not settings.may_compile or any(family_for(each, request) for each in listed):
                continue
            if axis := site.call.swept_axis(sizes):
                sweeps[device].append(ahead.Sweep(request, axis))
                continue
            others = [each[1] for each in map(site.call.request, drawn_sizes(sizes)) if each]
            instances = repertoire([request, *(each for each in others if each.operation == request.operation)])
            site.among = Family(one.record for one in instances)
            few |= {one.name: one for one in instances if not built(one.record, settings)}
    if few:
        with progress(f"gemmery: compiling kernels for {_TITLE}", len(few)) as advance:
            compile_into_cache(list(few.values()), settings, advance)  # a plan that needs one that failed will say so
    for device, own in sweeps.items():
        layers = [(request.operation.slug, axis, {**request.groups[0], axis: None}) for request, axis in own]
        ahead.prepare(device, repr(layers), own.copy, None, _TITLE)
