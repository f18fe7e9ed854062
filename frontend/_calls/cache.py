"""The calls that have been prepared lately, by their options and the shapes of their first A and B."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from gemmery._calls.choosing import Options
from gemmery._calls.forms import forms_of
from gemmery._calls.prepared import Prepared
from gemmery._calls.quantized import in_elements
from gemmery._calls.tensors import A, B, Tensors, views_in

_MOST_GROUPS = 4096  # in all; a call that is not on lists counts as one
_MOST_ALIKE = 16  # under one key, which differ in such things as strides, dtypes or devices

_prepared: dict[Hashable, tuple[Prepared, ...]] = {}
_groups_held = 0

Made = TypeVar("Made")
Route = Callable[..., Sequence[Any] | None]  # see `routes.py`
routes: dict[Hashable, tuple[Route, ...]] = {}  # under keys that their callers choose
layers: dict[Hashable, tuple[Any, ...]] = {}  # likewise, the expert layers that have been prepared
_made: dict[Hashable, Any] = {}  # by `kept`


def candidates(options: Options, a: Any, b: Any) -> tuple[Prepared, ...]:
    """Those that may suit a call whose arrays have not been read."""
    try:
        if options.grouping == "list":
            a, b = a[0], b[0]
        return _prepared.get((options, a.shape, (b[0] if type(b) is tuple else b).shape), ())
    except (AttributeError, LookupError, RuntimeError, TypeError):  # reading the arguments will say what is wrong
        return ()


def prepared_for(groups: Sequence[Tensors], options: Options) -> Prepared:
    global _groups_held
    first, forms = dict(views_in(groups[0])) if groups else {}, list(map(forms_of, groups))
    key = (options, *(in_elements(side, first[side]).shape for side in (A, B) if first))
    try:
        alike = _prepared.get(key, ())
    except TypeError:  # an option cannot be hashed, and preparing will say what is wrong with it
        return Prepared(groups, options)
    for prepared in alike:
        if prepared.forms == forms:
            return prepared
    prepared = Prepared(groups, options)
    if _groups_held >= _MOST_GROUPS:  # starting afresh bounds the memory, and needs no lock
        forget_calls()
    _groups_held += max(len(groups), 1)
    _prepared[key] = (prepared, *_prepared.get(key, ()))[:_MOST_ALIKE]
    return prepared


def remember(key: Hashable, route: Route | None) -> None:
    if len(routes) >= _MOST_GROUPS:
        routes.clear()
    if route:
        routes[key] = (route, *routes.get(key, ()))[:_MOST_ALIKE]


def remember_layer(key: Hashable, layer: object) -> None:
    if len(layers) >= _MOST_GROUPS:
        layers.clear()
    layers[key] = (layer, *layers.get(key, ()))[:_MOST_ALIKE]


def kept(make: Callable[..., Made], *arguments: Hashable) -> Made:
    """`make(*arguments)`, made once until calls are forgotten. It is for things that hold routes."""
    if (made := _made.get(key := (make, arguments))) is None:
        if len(_made) >= _MOST_GROUPS:
            _made.clear()
        made = _made[key] = make(*arguments)
    return made


def forget_calls() -> None:
    """Calls choose their instances afresh. A `Plan` keeps the one that it has."""
    global _groups_held
    _prepared.clear()
    routes.clear()
    layers.clear()
    _made.clear()
    _groups_held = 0
