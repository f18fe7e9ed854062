"""The usual call of a swapped module: eager, unwatched, and like an earlier one.

A small model waits for this Python, which runs at half its speed amid a model's other work. So it does no more than
find the route that `_layers` has kept, and its loops are written out as source. It decides nothing: None or False sends
the call the long way. It reads modules' `__dict__`s, since their attributes are slow to find.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.nn import Parameter

from gemmery._calls.cache import routes
from gemmery.torch._classes import original_of
from gemmery.torch._fusion import Fusion

State = dict[str, Any]  # a module's `__dict__`
_EXTRAS = "_modules", "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


def again(layer: State, x: Any) -> Sequence[Tensor] | None:
    """For a layer on its own."""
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


def _function(parameter: str, lines: Sequence[str], **constants: object) -> Any:
    exec("\n ".join([f"def function({parameter}):", *lines]), constants)
    return constants["function"]


def gatherer(names: Sequence[str], other: str | None = None) -> Callable[[State], Sequence[Any]]:
    """From a block's `_modules`: the weights of these layers, their biases, and then the `other` layer's parameters."""
    every, count = [*names, *filter(None, [other])], len(names)
    lines = ["try:"]
    for at, name in enumerate(every):
        lines.append(f" own = children[{name!r}].__dict__['_parameters']; w{at} = own['weight']; b{at} = own['bias']")
    weights, biases = ([f"{kind}{at}" for at in range(len(every))] for kind in "wb")
    ordered = [*weights[:count], *biases[:count], *weights[count:], *biases[count:]]
    lines += [
        "except KeyError: return None,",  # a weight that is not a parameter, as under FSDP
        f"if {' is '.join(biases)} is None: return {', '.join(weights)},",
        f"return [each for each in ({', '.join(ordered)}) if each is not None] or [None]",
    ]
    gathered: Callable[[State], Sequence[Any]] = _function("children", lines)
    return gathered


def fused_again(fusion: Fusion, count: int, x: Any, parameters: Sequence[Any]) -> Sequence[Tensor] | None:
    """What `attempt` would give."""
    if type(x) is Tensor and type(weight := parameters[0]) is Parameter:
        key = fusion, count, 1 + len(parameters), weight.numel(), is_grad_enabled(), x.numel()
        for route in routes.get(key, ()):
            if (results := route(x, *parameters)) is not None:
                return results
    return None


def trained_again(partner: object, fusion: Fusion, x: Any, parameters: Sequence[Any]) -> Sequence[Tensor] | None:
    """What `attempt_with_next` would give if `partner` is the next layer's Fusion, or `attempt_joined` if `Joined`."""
    if type(x) is Tensor and type(weight := parameters[0]) is Parameter:
        for route in routes.get((partner, fusion, 1 + len(parameters), weight.numel(), x.numel()), ()):
            if (results := route(x, *parameters)) is not None:
                return results
    return None


def bareness_test(names: Sequence[str], suits: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """Tells whether a block's children of these names have no children, hooks or `forward` of their own, and suit it.

    `suits` is given the block. It is asked again only when those children's classes, the `forward`s of these, or the
    way in which the weights are stored have changed, so it may depend on nothing else.
    """

    known: list[tuple[object, ...]] = [(None,) * (1 + 3 * len(names))]

    def renew(block: Any) -> bool:
        if not suits(block):
            return False
        kinds = [type(block._modules[name]) for name in names]
        originals = list(map(original_of, kinds))
        known[0] = block._fusion[0][0].transposed, *kinds, *originals, *(each.forward for each in originals)
        return True

    places = range(len(names))
    lines = ["own = block.__dict__", "try:", " children, fusion = own['_modules'], own['_fusion'][0][0]"]
    for at, name in enumerate(names):
        extras = " or ".join(f"state[{each!r}]" for each in _EXTRAS)
        lines.append(f" state = (child{at} := children[{name!r}]).__dict__")
        lines.append(f" if {extras} or 'forward' in state or {name!r} in own: return False")
    same = (f"type(child{at}) is kind{at} and original{at}.forward is forward{at}" for at in places)
    before = (f"{each}{at}" for each in ("kind", "original", "forward") for at in places)
    lines += [
        "except (AttributeError, KeyError, TypeError): return False",
        f"transposed, {', '.join(before)} = known[0]",
        f"return fusion.transposed is transposed and {' and '.join(same)} or renew(block)",
    ]
    test: Callable[[Any], bool] = _function("block", lines, known=known, renew=renew)
    return test
