"""The usual call of a swapped module: eager, unwatched, and like an earlier one.

A small model waits for this Python, so it does no more than find the route that `_layers` has kept. It decides
nothing: None sends the call the long way. It reads modules' `__dict__`s, since their attributes are slow to find.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.nn import Parameter

from gemmery._calls.cache import routes

State = dict[str, Any]  # a module's `__dict__`


def again(layer: State, x: Any) -> Sequence[Tensor] | None:
    """For a layer that has been called."""
    own = layer["_parameters"]
    weight = own.get("weight")
    if type(x) is not Tensor or type(weight) is not Parameter or layer["_modules"]:
        return None
    bias = own.get("bias", own)
    key = layer.get("_fusion"), 1, 2 if bias is None else 3, weight.numel(), is_grad_enabled(), x.numel()
    for route in routes.get(key, ()):
        if (results := route(x, weight) if bias is None else route(x, weight, bias)) is not None:
            return results
    return None
