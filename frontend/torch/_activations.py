"""Telling which activation a function or a module is, and that it is still the same."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from gemmery.torch._decision import unhooked
from gemmery.torch._fusion import ACTIVATIONS
from gemmery.torch._watchers import unpatched

# These are element-wise and hold no state, so their values tell which function each one is.
_FUNCTIONS = (functional.relu, functional.silu, functional.gelu, torch.relu, torch.tanh, torch.sigmoid)
_CLASSES = (nn.ReLU, nn.SiLU, nn.GELU, nn.Tanh, nn.Sigmoid)
_TRANSFORMERS_CLASSES = frozenset(
    f"transformers.activations.{name}"
    for name in (
        *("SiLUActivation", "GELUActivation", "GELUTanh", "PytorchGELUTanh", "NewGELUActivation"),
        *("FastGELUActivation", "AccurateGELUActivation", "QuickGELUActivation"),
    )
)


class Activation(NamedTuple):
    """One that was recognised, and how to tell that it is still the same."""

    name: str
    kind: Any  # the function, or the module's class
    settings: tuple[tuple[str, Any], ...]  # the module's attributes, such as GELU's `approximate`

    @staticmethod
    def of(function: Any) -> "Activation | None":
        kind, settings = type(function), {}
        if kind in _CLASSES or f"{kind.__module__}.{kind.__name__}" in _TRANSFORMERS_CLASSES:
            if not unpatched(kind) or "forward" in vars(function):
                return None
            settings = {name: value for name, value in vars(function).items() if name[0] != "_" and name != "training"}
            function = function.forward
        elif any(function is known for known in _FUNCTIONS):
            kind = function
        else:
            return None
        probe = torch.linspace(-10, 10, 81, dtype=torch.float64, device="cpu").sinh()
        values = function(probe.clone())
        for name, own in ACTIVATIONS.items():
            if torch.allclose(values, own(probe), 1e-7, 1e-7):
                return Activation(name, kind, tuple(settings.items()))
        return None

    def matches(self, function: Any) -> bool:
        if not isinstance(function, nn.Module):
            return function is self.kind
        if type(function) is not self.kind or not unhooked(function) or not unpatched(self.kind):
            return False
        for name, value in self.settings:  # noqa: SIM110  (`all` takes twice as long)
            if not _same(getattr(function, name, None), value):
                return False
        return True


def _same(now: Any, before: Any) -> bool:
    if isinstance(now, partial) and isinstance(before, partial):  # torch.compile does not keep their identity
        return now.func is before.func and now.args == before.args and now.keywords == before.keywords
    return bool(now == before) if isinstance(before, (str, bool, int, float)) else now is before
