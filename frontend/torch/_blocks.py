"""Running a module's own code with its patterns fused.

The code is the module's, with a few names changed. That of a pattern's first layer now means a method that computes
the whole pattern, and those of its other parts mean things that hand the result on. So the rest of `forward` may do
anything, and torch.compile traces it all as it would any Python.

A second copy of the code serves the usual call. It is run once every layer has been found bare, and its methods only
look for an earlier call's route.
"""

from collections.abc import Callable, Sequence
from threading import get_ident
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from gemmery.torch._decision import undisturbed, unhooked
from gemmery.torch._joining import Joined
from gemmery.torch._models.modules import QuantizedLinear
from gemmery.torch._modules import fused, fused_with_next, joined, may_be_skipped
from gemmery.torch._recognition import Pattern, patterns_in
from gemmery.torch._repeating import again, bareness_test, fused_again, gatherer, trained_again
from gemmery.torch._watchers import calm

Method = Callable[[Any, Any], Any]  # of a block, in place of a layer
# By thread: the input of joined layers, and the later ones' results by name, until the code asks for them.
_waiting: dict[int, tuple[Any, dict[str, Tensor]]] = {}
_waiting_in_a_trace: dict[
    int, tuple[Any, dict[str, Tensor]]
] = {}  # apart, or compiled code would be guarded on threads


def _gemmery_passed(value: Any) -> Any:
    return value


# So that a dotted name of any length leads to it.
_gemmery_passed._gemmery_passed = _gemmery_passed  # type: ignore[attr-defined]


class _Factor:
    """Stands for one side of a gate, or for both before they are parted. One side holds the finished product."""

    def __init__(self, product: Any) -> None:
        self.product = product

    def __mul__(self, other: "_Factor") -> Any:
        return other.product if self.product is None else self.product

    def chunk(self, chunks: int, dim: int) -> tuple["_Factor", "_Factor"]:
        return self, self


_NOTHING = _Factor(None)


def _gemmery_factor(x: Any) -> _Factor:
    return _NOTHING


def activation_finder(forward: Any, pattern: Pattern) -> Callable[[Any], Any]:
    """Finds it as `forward` does, from the module or from its globals."""
    own, (root, *rest) = forward.__code__.co_varnames[0], pattern.activation or ("",)
    source = ".".join([root or own, *rest])
    if not root and len(rest) == 1:  # `Module.__getattr__` is slow
        source = f"{own}._modules[{rest[0]!r}] if {rest[0]!r} in {own}._modules else {source}"
    finder: Callable[[Any], Any] = eval(f"lambda {own}: {source}", forward.__globals__)
    return finder


def block_members(original: Any, patterns: Sequence[Pattern]) -> dict[str, Any]:
    """For `stand_in`. Such a module's `_fusion` has a Fusion and an Activation for each pattern."""
    own = original.forward
    code = getattr(own, "__code__", None)
    if code is None or not {*patterns} <= {*patterns_in(code)}:  # the class has changed since a module was pickled
        return {"forward": lambda self, *given, **named: original.forward(self, *given, **named)}
    finders = [activation_finder(own, pattern) for pattern in patterns]
    members, renamed = (
        {"_gemmery_passed": staticmethod(_gemmery_passed), "_gemmery_factor": staticmethod(_gemmery_factor)},
        {},
    )
    methods: dict[str, Any] = {}
    quicker: dict[str, Any] = {}  # for the usual call, by the name of the method that each falls back on
    for at, (pattern, find) in enumerate(zip(patterns, finders, strict=True)):
        first, *second = pattern.layers
        renamed[first] = f"_gemmery_fused_{first}"
        if pattern.activation is None:
            for name, method in (joining := _joining(at, pattern)).items():
                renamed[name] = f"_gemmery_fused_{name}"
                methods[renamed[name]] = method
            quicker |= {renamed[name]: method for name, method in _joining_again(at, pattern, joining).items()}
        else:
            methods[renamed[first]] = _activating(at, pattern, find)
            quicker[renamed[first]] = _activating_again(at, pattern, methods[renamed[first]])
            renamed |= dict.fromkeys(second, "_gemmery_factor")
            renamed |= dict.fromkeys(filter(None, (*pattern.activation, pattern.last)), "_gemmery_passed")
    # Code whose activation is a global reads no other, so it can do with this file's.
    scope = globals() if any(each.activation and each.activation[0] for each in patterns) else own.__globals__
    names = [renamed.get(name, name) for name in code.co_names]
    rewritten = _with_names(own, names, scope)
    quick = _with_names(own, [f"{name}_again" if name in quicker else name for name in names], scope)
    methods |= {f"{name}_again": method for name, method in quicker.items()}
    parts = tuple((at, pattern.layers, finders[at]) for at, pattern in enumerate(patterns))

    def is_intact(module: Any) -> bool:
        fusions, children = module._fusion, module._modules
        if fusions is None or original.forward is not own or own.__code__ is not code:
            return False
        for at, layers, find in parts:
            fusion, activation = fusions[at]
            for name in layers:
                if name not in children or not may_be_skipped(children[name], fusion.transposed):
                    return False
            if activation is not None and not activation.matches(find(module)):
                return False
        return undisturbed(skipped=True)

    def suits(module: Any) -> bool:
        for pattern, (fusion, _) in zip(patterns, module._fusion, strict=True):
            for name in filter(None, (*pattern.layers, pattern.last, pattern.ahead)):
                layer = module._modules[name]
                if type(layer) is QuantizedLinear or not may_be_skipped(layer, fusion.transposed):
                    return False
        return all(leave_the_input(module, pattern.between) for pattern in patterns)

    called = [name for one in patterns for name in (*one.layers, one.last, one.ahead, *one.between) if name]
    is_calm, is_bare = calm, bareness_test(called, suits)
    activated = [(at, find) for at, find in enumerate(finders) if patterns[at].activation]

    def forward(self: Any, *given: Any, **named: Any) -> Any:
        if is_calm() and original.forward is own and own.__code__ is code and is_bare(self):
            for at, find in activated:
                if not self._fusion[at][1].matches(find(self)):
                    break
            else:
                return quick(self, *given, **named)
        if is_intact(self):
            return rewritten(self, *given, **named)
        return original.forward(self, *given, **named)

    return {"forward": forward, **members, **methods}


def _with_names(own: Any, names: Sequence[str], scope: dict[str, Any]) -> Callable[..., Any]:
    made = FunctionType(own.__code__.replace(co_names=tuple(names)), scope, None, own.__defaults__, own.__closure__)
    made.__kwdefaults__ = own.__kwdefaults__
    return made


def _activating(at: int, pattern: Pattern, find_activation: Callable[[Any], Any]) -> Method:
    names, gate_half, last = pattern.layers, pattern.gate_half, pattern.last
    gated = len(names) == 2 or gate_half is not None

    def in_pytorch(module: Any, layers: Sequence[Any], x: Any) -> Any:
        activation = find_activation(module)
        if gate_half is not None:
            halves = layers[0](x).chunk(2, dim=-1)
            return activation(halves[gate_half]) * halves[1 - gate_half]
        hidden = activation(layers[0](x))
        return hidden * layers[1](x) if gated else hidden

    def method(module: Any, x: Any) -> Any:
        children, fusion = module._modules, module._fusion[at][0]
        layers = (children[names[0]], children[names[1]]) if len(names) == 2 else (children[names[0]],)
        following: Any = None if last is None else children[last] if last in children else getattr(module, last)
        if last is not None and (results := fused_with_next(x, layers, fusion, following)) is not None:
            result = results[0]
        else:
            results = fused(x, layers, fusion)
            hidden = in_pytorch(module, layers, x) if results is None else results[0]
            result = hidden if last is None else following(hidden)
        return _Factor(result) if gated else result

    return method


def _activating_again(at: int, pattern: Pattern, otherwise: Method) -> Method:
    """For a block whose layers, the last among them, are known to be bare."""
    count, last, gated = len(pattern.layers), pattern.last, len(pattern.layers) == 2 or pattern.gate_half is not None
    own, with_last = gatherer(pattern.layers), gatherer(pattern.layers, last)

    def method(module: Any, x: Any) -> Any:
        children, fusion, results = module._modules, module._fusion[at][0], None
        if not calm():
            pass
        elif last is None:
            results = fused_again(fusion, count, x, own(children))
        elif is_grad_enabled():
            results = trained_again(children[last]._fusion, fusion, x, with_last(children))
        elif hidden := fused_again(fusion, count, x, own(children)):
            results = again(children[last].__dict__, hidden[0]) or (children[last](hidden[0]),)
        if results is None:
            return otherwise(module, x)
        return _Factor(results[0]) if gated else results[0]

    return method


def leave_the_input(module: Any, between: Sequence[str]) -> bool:
    """Whether the calls between two layers are known to touch only their own argument, as a library's norm does.

    A method, a hook or a module of the user's may reach the layers' input in another way, and change it in place.
    """
    for name in between:
        child = module._modules[name] if name in module._modules else None  # noqa: SIM401
        if child is None or name in module.__dict__ or child._modules or not unhooked(child):
            return False
        if not type(child).__module__.startswith(("torch.nn.", "transformers.", "gemmery.")):
            return False
    return True


def _joining(at: int, pattern: Pattern) -> dict[str, Method]:
    """The method for each layer's name."""
    (first, second), ahead, between = pattern.layers, pattern.ahead, pattern.between

    def all_three(module: Any, x: Any) -> Any:
        children, place = module._modules, _place()
        if place is not None:
            place[0].pop(place[1], None)
            if torch.is_grad_enabled() and ahead in children and leave_the_input(module, between):
                results = joined(x, (children[first], children[second]), children[ahead], module._fusion[at][0])
                if results is not None:
                    place[0][place[1]] = x, {first: results[1], second: results[2]}
                    return results[0]
        return (children[ahead] if ahead in children else getattr(module, ahead or ""))(x)

    def both(module: Any, x: Any) -> Any:
        layers, place = (module._modules[first], module._modules[second]), _place()
        if place is None:
            return layers[0](x)
        held = place[0].pop(place[1], None)
        if ahead is not None and held is not None and held[0] is x and first in held[1]:
            place[0][place[1]] = held
            return held[1].pop(first)
        if not leave_the_input(module, between):
            return layers[0](x)
        fusion = module._fusion[at][0]
        if (
            results := joined(x, layers, None, fusion) if torch.is_grad_enabled() else fused(x, layers, fusion)
        ) is None:
            return layers[0](x)
        place[0][place[1]] = x, {second: results[1]}
        return results[0]

    def waiting(module: Any, x: Any) -> Any:
        place = _place()
        held = None if place is None else place[0].pop(place[1], None)
        if held is not None and held[0] is x and second in held[1]:
            return held[1][second]
        return module._modules[second](x)

    return {first: both, second: waiting} | ({} if ahead is None else {ahead: all_three})


def _joining_again(at: int, pattern: Pattern, otherwise: dict[str, Method]) -> dict[str, Method]:
    """For a block whose layers, and the children that it calls between them, are known to be bare."""
    (first, second), ahead = pattern.layers, pattern.ahead or ""
    pair, three = gatherer(pattern.layers), gatherer(pattern.layers, ahead)

    def all_three(module: Any, x: Any) -> Any:
        layer, fusion = module._modules[ahead].__dict__, module._fusion[at][0]
        if not calm():
            pass
        elif not is_grad_enabled():
            _waiting.pop(get_ident(), None)
            if results := again(layer, x):
                return results[0]
        elif layer.get("_fusion") is fusion and (results := trained_again(Joined, fusion, x, three(module._modules))):
            _waiting[get_ident()] = x, {first: results[1], second: results[2]}
            return results[0]
        return otherwise[ahead](module, x)

    def both(module: Any, x: Any) -> Any:
        if is_grad_enabled():
            if ahead and (held := _waiting.get(get_ident())) and held[0] is x and first in held[1]:
                return held[1].pop(first)
        elif calm() and (results := fused_again(module._fusion[at][0], 2, x, pair(module._modules))):
            _waiting[get_ident()] = x, {second: results[1]}
            return results[0]
        return otherwise[first](module, x)

    return {first: both} | ({ahead: all_three} if ahead else {})


def _place() -> tuple[dict[int, Any], int] | None:
    """Where later results wait, if layers may be joined. In compiled training, each needs a history of its own."""
    if not is_dynamo_compiling():
        return _waiting, get_ident()
    return None if torch.is_grad_enabled() or _in_a_subgraph() else (_waiting_in_a_trace, 0)


def _in_a_subgraph() -> bool:
    """Such as a checkpoint's, in which torch.compile lets nothing outside be changed."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output.current_tracer.parent is not None


_in_a_subgraph._dynamo_marked_constant = True  # type: ignore[attr-defined]  # so it is run, not traced
