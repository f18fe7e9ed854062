"""`Linear` and `SwiGLU`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from gemmery._calls.lookup import CatalogLike, open_catalog
from gemmery.codegen.spec.errors import GemmeryError, unknown
from gemmery.runtime.catalog import Catalog, family_for
from gemmery.runtime.problem import Problem, request_of
from gemmery.torch._call import FLOATS, Call
from gemmery.torch._dispatch import run
from gemmery.torch._functional import autocast

ACTIVATIONS: Mapping[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "fastgelu": lambda x: x * torch.sigmoid(1.702 * x),
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}


class Fusion(NamedTuple):
    """How a layer runs: `activation(x @ w.T + bias)`, which with a second weight is multiplied by its own sum."""

    activation: str | None
    catalog: str | None
    # The formulas that the catalog lacks and has the parts for, by dtype. They are known beforehand, since
    # torch.compile cannot read a catalog.
    lacking: tuple[tuple[torch.dtype, str], ...]

    @staticmethod
    def of(activation: str | None, catalog: CatalogLike | None) -> "Fusion":
        if activation is not None and activation not in list(ACTIVATIONS):
            raise unknown("activation", str(activation), ACTIVATIONS)
        if catalog is None:
            return Fusion(activation, None, ())
        opened = open_catalog(catalog)
        return Fusion(activation, str(opened.path), _lacking(opened, activation))


def formula(activation: str | None, products: int, biased: bool) -> tuple[str, str]:
    """A layer's epilogue, and the names of its operands."""
    suffixes = [""] if products == 1 else ["0", "1"]
    sums = [f"acc{each} + bias{each}" if biased else f"acc{each}" for each in suffixes]
    first = f"{activation or ''}({sums[0]})" if activation or products == 2 else sums[0]
    names = " ".join([f"bias{each}" for each in suffixes]) if biased else ""
    return first if products == 1 else f"{first} * ({sums[1]})" if biased else f"{first} * {sums[1]}", names


@functools.lru_cache(maxsize=64)
def _lacking(catalog: Catalog, activation: str | None) -> tuple[tuple[torch.dtype, str], ...]:
    def has(dtype: torch.dtype, epilogue: str, names: str) -> bool:
        given: dict[str, Any] = {"dtype": dtype, "epilogue": epilogue, "operands": dict.fromkeys(names.split(), "[n]")}
        return all(
            family_for(catalog, request_of(Problem(1, 1, 1, target=target, **given))) for target in catalog.targets
        )

    lacking = []
    for dtype in FLOATS:
        for biased in (False, True):
            parts = has(dtype, *formula(None, 1, False))
            for form in dict.fromkeys(((None, 1), (activation, 1), (activation, 2))):
                if has(dtype, *formula(*form, biased)):
                    parts = True
                elif parts:
                    lacking.append((dtype, formula(*form, biased)[0]))
    return tuple(lacking)


def project(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], fusion: Fusion) -> Tensor:
    """`biases` has one for each weight, or none."""
    if x.dim() == 1:
        return project(x[None], weights, biases, fusion)[0]
    tensors, count = autocast([x, *weights, *biases]), len(weights)
    epilogue, names = formula(fusion.activation, count, len(biases) > 0)
    if fusion.lacking and (tensors[0].dtype, epilogue) in fusion.lacking:
        return _in_parts(tensors[0], tensors[1 : 1 + count], tensors[1 + count :], fusion)
    for position in range(1, 1 + count):
        tensors[position] = tensors[position].t()
    return run(tensors, (), Call(count, False, names, epilogue, None, fusion.catalog))[0]


def _in_parts(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], fusion: Fusion) -> Tensor:
    """The epilogue's last step is left to PyTorch."""
    plain = Fusion(None, fusion.catalog, fusion.lacking)
    if len(weights) == 2:
        return project(x, weights[:1], biases[:1], fusion) * project(x, weights[1:], biases[1:], plain)
    if fusion.activation:
        return ACTIVATIONS[fusion.activation](project(x, weights, biases, plain))
    return project(x, weights, (), plain) + biases[0]


def unhooked(module: nn.Module) -> bool:
    """Whether calling the module does no more than its class's `forward`."""
    hooked = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return not hooked and "forward" not in module.__dict__


def fusable(layers: Sequence[nn.Module]) -> bool:
    """Whether one GEMM on these layers' weights may stand in for calling them.

    It is asked at every call, since a layer may be given a hook or an adapter at any time.
    """
    for layer in layers:
        if type(layer) is not Linear or layer.activation is not None or not unhooked(layer):
            return False
    first, last = layers[0], layers[-1]
    return first is last or ((first.bias is None) == (last.bias is None) and first.out_features == last.out_features)


def fused(x: Tensor, layers: Sequence[nn.Module], fusion: Fusion) -> Tensor:
    biases = [layer.bias for layer in layers]
    return project(x, [layer.weight for layer in layers], () if biases[0] is None else biases, fusion)


class Linear(nn.Linear):  # type: ignore[misc]
    """`nn.Linear`, and then an activation if one is named, in one kernel.

    With a `catalog` nothing is compiled. Where that lacks the fused operation, PyTorch applies the activation or bias.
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

    @classmethod
    def from_torch(
        cls, linear: nn.Linear, *, activation: str | None = None, catalog: CatalogLike | None = None
    ) -> Self:
        """A layer with the very parameters of `linear`."""
        if type(linear) not in (nn.Linear, Linear) or not unhooked(linear) or getattr(linear, "activation", None):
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
        return fused(input, (self,), self._fusion)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation}, catalog={self._fusion.catalog}"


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
        if fusable((gate, up)):
            return self.down_proj(fused(x, (gate, up), fusion))
        return self.down_proj(ACTIVATIONS[fusion.activation or ""](gate(x)) * up(x))

    def extra_repr(self) -> str:
        return f"activation={self._fusion.activation}"
