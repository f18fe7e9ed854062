"""`Linear` and `SwiGLU`."""

from abc import ABCMeta
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from gemmery._calls.lookup import CatalogLike
from gemmery.codegen.spec.errors import GemmeryError, unknown
from gemmery.torch._classes import stand_in
from gemmery.torch._decision import undisturbed, unhooked
from gemmery.torch._fusion import ACTIVATIONS, Fusion
from gemmery.torch._layers import attempt, attempt_joined, attempt_with_next, parameters_of
from gemmery.torch._models.modules import QuantizedLinear
from gemmery.torch._repeating import again
from gemmery.torch._watchers import calm, unpatched


def may_be_skipped(layer: Any, transposed: bool) -> bool:
    """Whether it is such a linear layer of gemmery's, and nothing would notice if its weights were used without it."""
    kind = type(layer)
    if kind is SwappedLinear or kind is Linear:
        return not transposed and not layer._modules and unhooked(layer)
    if kind is QuantizedLinear:
        return unhooked(layer)
    # Of other classes, only a swapped Conv1D will do. One that derives from it may compute something else.
    own = getattr(kind, "_is_linear", False) and kind.__base__ is kind._original is not nn.Linear
    return bool(own and transposed and unpatched(kind._original) and not layer._modules and unhooked(layer))


def _tensors(x: Any, layers: Sequence[Any]) -> tuple[Any, ...] | None:
    if type(layers[0]) is QuantizedLinear or type(layers[-1]) is QuantizedLinear:
        return None
    first = parameters_of(layers[0])
    if len(layers) == 1:
        return x, *first
    second = parameters_of(layers[1])
    if len(first) != len(second):
        return None
    return (x, first[0], second[0]) if len(first) == 1 else (x, first[0], second[0], first[1], second[1])


def fused(x: Any, layers: Sequence[Any], fusion: Fusion) -> Sequence[Tensor] | None:
    """One GEMM on the weights of layers that may be skipped, or None if PyTorch has to do it."""
    if type(layers[0]) is QuantizedLinear:
        return layers[0].activated(x, layers, fusion.activation, fusion.gate_half)
    tensors = _tensors(x, layers) if undisturbed(skipped=True) else None
    return None if tensors is None else attempt(tensors, len(layers), fusion)


def fused_with_next(x: Any, layers: Sequence[Any], fusion: Fusion, following: Any) -> Sequence[Tensor] | None:
    """That GEMM and then the `following` layer's, where their backward pass gains by it. Else None."""
    if not torch.is_grad_enabled() or is_dynamo_compiling() or not may_be_skipped(following, fusion.transposed):
        return None
    if following._fusion is None or not undisturbed(skipped=True) or (tensors := _tensors(x, layers)) is None:
        return None
    return attempt_with_next(tensors, len(layers), fusion, parameters_of(following), following._fusion)


def joined(x: Any, pair: Sequence[Any], ahead: Any, fusion: Fusion) -> Sequence[Tensor] | None:
    """In training, the results of two layers that may be skipped, after that of one `ahead` of them if it is given."""
    if ahead is not None and (type(ahead) is QuantizedLinear or not may_be_skipped(ahead, fusion.transposed)):
        return None
    if (ahead is not None and ahead._fusion is not fusion) or not undisturbed(skipped=True):
        return None
    tensors = _tensors(x, pair)
    return None if tensors is None else attempt_joined(tensors, () if ahead is None else parameters_of(ahead), fusion)


def _alone(layer: Any, x: Any) -> Sequence[Tensor] | None:
    # One with children may have a parametrization, which would run at each reading of the weight.
    if layer._modules or not undisturbed(skipped=False):
        return None
    return attempt((x, *parameters_of(layer)), 1, layer._fusion)


def layer_members(original: Any, details: None) -> dict[str, Any]:
    """For `stand_in`, of nn.Linear or of a class that is as good as one."""
    alone, intact, parameter = _alone, unpatched, ("input" if original is nn.Linear else "x",)
    checked, is_calm, repeated = original is nn.Linear, calm, again  # `undisturbed` checks that class

    def forward(self: Any, *given: Any, **named: Any) -> Any:
        if is_calm() and not named and len(given) == 1 and (checked or intact(original)):  # noqa: SIM102
            if (results := repeated(self.__dict__, given[0])) is not None:
                return results[0]
        alike = len(given) + len(named) == 1 and (given or (*named,) == parameter)
        if alike and self._fusion is not None and (checked or intact(original)):
            results = alone(self, given[0] if given else named[parameter[0]])
            if results is not None:
                return results[0]
        return original.forward(self, *given, **named)

    return {"forward": forward, "_is_linear": True}


SwappedLinear = stand_in(nn.Linear, layer_members)


class Linear(nn.Linear, metaclass=ABCMeta):  # type: ignore[misc]
    """`nn.Linear`, and then an activation if one is named, in one kernel.

    With a `catalog` nothing is compiled. Where that lacks the fused operation, PyTorch applies the activation or bias.
    With an activation it is no instance of `nn.Linear`, since adapters and quantisers take those to be linear.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        activation: str | None = None,
        catalog: CatalogLike | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self._fusion = Fusion.of(activation, catalog)
        if activation is not None:
            if type(self) is not Linear:
                raise GemmeryError(
                    f"{type(self).__name__} derives from nn.Linear, so adapters and quantisers would miss its "
                    "activation; derive it from nn.Module, and let it hold a gemmery.torch.Linear"
                )
            self.__class__ = ActivatedLinear

    @classmethod
    def from_torch(
        cls, linear: nn.Linear, *, activation: str | None = None, catalog: CatalogLike | None = None
    ) -> Self:
        """A layer with the very parameters of `linear`."""
        if type(linear) not in (nn.Linear, Linear) or not unhooked(linear):
            raise GemmeryError(
                f"this {type(linear).__name__} is not a plain nn.Linear without hooks, so it may compute something "
                "else; make a Linear, and assign its weight and bias"
            )
        made = cls(linear.in_features, linear.out_features, False, "meta", activation=activation, catalog=catalog)
        made.weight, made.bias, made.training = linear.weight, linear.bias, linear.training
        return made

    @property
    def activation(self) -> str | None:
        return self._fusion.activation

    def forward(self, input: Tensor) -> Tensor:
        if (results := _alone(self, input)) is not None:
            return results[0]
        result = functional.linear(input, self.weight, self.bias)
        return ACTIVATIONS[self.activation](result) if self.activation else result

    def extra_repr(self) -> str:
        return f"{nn.Linear.extra_repr(self)}, activation={self.activation}, catalog={self._fusion.catalog}"


@Linear.register
class ActivatedLinear(nn.Module):  # type: ignore[misc]
    """What a `Linear` with an activation becomes."""

    activation, forward, extra_repr = Linear.activation, Linear.forward, Linear.extra_repr
    from_torch, reset_parameters = Linear.from_torch, Linear.reset_parameters


class SwiGLU(nn.Module):  # type: ignore[misc]
    """`down_proj(activation(gate_proj(x)) * up_proj(x))` in two kernels. Its parameters have Llama's names."""

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        activation: str = "silu",
        catalog: CatalogLike | None = None,
    ) -> None:
        super().__init__()
        if activation is None:
            raise unknown("activation", "None", ACTIVATIONS)
        self._fusion = Fusion.of(activation, catalog)
        self.gate_proj = Linear(hidden_size, intermediate_size, bias, device, dtype, catalog=catalog)
        self.up_proj = Linear(hidden_size, intermediate_size, bias, device, dtype, catalog=catalog)
        self.down_proj = Linear(intermediate_size, hidden_size, bias, device, dtype, catalog=catalog)

    @classmethod
    def from_torch(
        cls,
        gate: nn.Linear,
        up: nn.Linear,
        down: nn.Linear,
        *,
        activation: str = "silu",
        catalog: CatalogLike | None = None,
    ) -> Self:
        """An MLP with the very parameters of these layers."""
        layers = [Linear.from_torch(layer, catalog=catalog) for layer in (gate, up, down)]
        if gate.weight.shape != up.weight.shape or down.in_features != up.out_features:
            shapes = ", ".join(str(tuple(layer.weight.shape)) for layer in layers)
            raise GemmeryError(f"the weights have shapes {shapes}; give the gate, up and down layers, in that order")
        made = cls(up.in_features, up.out_features, device="meta", activation=activation, catalog=catalog)
        made.gate_proj, made.up_proj, made.down_proj = layers
        made.training = gate.training
        return made

    def forward(self, x: Tensor) -> Tensor:
        gate, up, fusion = self.gate_proj, self.up_proj, self._fusion
        if may_be_skipped(gate, False) and may_be_skipped(up, False):
            if (results := fused_with_next(x, (gate, up), fusion, self.down_proj)) is not None:
                return results[0]
            if (results := fused(x, (gate, up), fusion)) is not None:
                return self.down_proj(results[0])
        return self.down_proj(ACTIVATIONS[fusion.activation or ""](gate(x)) * up(x))

    def extra_repr(self) -> str:
        return f"activation={self._fusion.activation}"
