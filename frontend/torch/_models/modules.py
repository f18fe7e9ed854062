"""The modules that hold low-bit weights. torch.compile traces their `forward`s."""

from collections.abc import Callable, Iterator, Sequence
from operator import is_, itemgetter
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from gemmery._calls.gemm import gemm as bare_gemm
from gemmery._checkpoints.files import experts_per_token
from gemmery._experts.arguments import hidden_type
from gemmery._quantized.matrix import Quantized, assemble
from gemmery._quantized.parts import Parts
from gemmery._shapes.serving import epilogue_of
from gemmery.codegen.spec.dtypes import DType
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.formats import Format, parse_format
from gemmery.runtime.problem import Problem
from gemmery.torch._decision import autocast
from gemmery.torch._experts import moe
from gemmery.torch._functional import gemm
from gemmery.torch._fusion import formula
from gemmery.torch._low_bit import quantize
from gemmery.torch._watchers import calm

_EXACT = (*Parts._fields, "input_scale")  # buffers that a change of the model's type must not round
_PARTS = itemgetter(*Parts._fields)
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class Activations(NamedTuple):
    """How a layer quantises its input."""

    format: str
    scale: Tensor | None = None  # a calibrated one for the whole tensor


class QuantizedWeight(nn.Module):  # type: ignore[misc]
    """The arrays of a `Quantized` as buffers, and a bias.

    `weight` is empty. It tells the layer's type and device to code that asks for them, and stops a loader that does
    not know these modules from giving them random weights.
    """

    format: str
    activations: str | None
    catalog: str | None = None
    _checked: Quantized | None = None
    _fusion = None  # as a layer that `swap` has not taken

    def hold(self, matrix: Quantized, bias: Tensor | None, dtype: torch.dtype, activations: Activations | None) -> Self:
        self.register_buffer("weight", matrix.data.new_empty(0, dtype=dtype))
        for name, array in zip(_EXACT, (*matrix._parts, activations and activations.scale), strict=True):
            self.register_buffer(name, array)
        self.bias = bias if bias is None or isinstance(bias, nn.Parameter) else nn.Parameter(bias)
        self.format, self.activations = matrix.format, activations.format if activations else None
        self.out_features, self.in_features = matrix.shape[-2:]
        self._held = matrix._format, matrix.shape
        return self

    @property
    def matrix(self) -> Quantized:
        if is_dynamo_compiling():  # the operator checks the arrays, which would take a third of the time of tracing
            return assemble(*self._held, Parts(self.data, self.scales, self.zeros, self.tensor_scale))
        # Checking the arrays takes longer than a launch, so it is done only when one has been replaced.
        parts, known = _PARTS(self._buffers), self._checked
        if known is None or not all(map(is_, parts, known._parts)):
            known = self._checked = Quantized(self.format, *parts)
        return known

    @property
    def dtype(self) -> torch.dtype:
        """That of the model round it."""
        return self._buffers["weight"].dtype

    @property
    def stored(self) -> Format:
        return self.matrix._format

    def taken(self, x: Tensor) -> Any:
        """An input as the layer multiplies it."""
        if self.activations is None:
            return x
        if self.input_scale is None:
            return quantize(x.float() if self.activations.startswith("i") else x, self.activations)
        dtype, steps = self.data.dtype, x.float() / self.input_scale
        limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        steps = steps if dtype.is_floating_point else steps.round()
        return Quantized(self.activations, steps.clamp(limits.min, limits.max).to(dtype), self.input_scale)

    def types(self, dtype: DType) -> tuple[DType | Format, Format]:
        return parse_format(self.activations).beside(DType.F32) if self.activations else dtype, self.stored

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`to(dtype)` and `half()` leave integers alone."""
        self._checked = None  # or it would keep the old arrays alive
        exact = {name: array for name in _EXACT if (array := self._buffers[name]) is not None}
        dtypes = {name: array.dtype for name, array in exact.items()}
        self._buffers.update({name: array.view(_BITS[array.element_size()]) for name, array in exact.items()})
        try:
            return super()._apply(fn, recurse)
        finally:
            self._buffers.update({name: self._buffers[name].view(dtype) for name, dtype in dtypes.items()})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """Formats may agree in their shapes, and PyTorch would convert one's codes to the other's type."""
        for name in _EXACT:
            given, own = state.get(prefix + name), self._buffers[name]
            if isinstance(given, Tensor) and own is not None and given.dtype is not own.dtype:
                raise GemmeryError(
                    f"{prefix}{name} is {given.dtype}, and this {self.format} layer has {own.dtype}; quantise the "
                    "model in the format and from the type that it was saved with"
                )
        super()._load_from_state_dict(state, prefix, *others)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        return f"{sizes}, format={self.stored}" + (f", activations={self.activations}" if self.activations else "")


class QuantizedLinear(QuantizedWeight):
    """`x @ matrix.mT + bias`. Gradients reach `x` and the bias. With several matrices, each has its own part of `x`."""

    fuses = True  # unless its catalog lacks the operation
    shows_values = False  # for a parent whose code multiplies by `weight` itself

    @property
    def weight(self) -> Tensor:
        if "weight" not in self._buffers:
            raise AttributeError("weight")
        return self.matrix.dequantize(self.dtype) if self.shows_values else self._buffers["weight"]

    def forward(self, input: Tensor) -> Tensor:
        if (matrix := self.matrix).ndim == 2:
            return self._product(input, [matrix], [self.bias], None)[0]
        x = input.reshape(-1, *input.shape[-2:]).transpose(0, 1)
        y = gemm(self.taken(x), matrix.mT, out_dtype=x.dtype, catalog=self.catalog).transpose(0, 1)
        return y.reshape(*input.shape[:-1], -1)

    def _product(
        self, x: Tensor, matrices: Sequence[Quantized], biases: Sequence[Any], activation: str | None
    ) -> Sequence[Tensor]:
        epilogue, names = formula(activation, len(matrices), biases[0] is not None)
        b = matrices[0].mT if len(matrices) == 1 else (matrices[0].mT, matrices[1].mT)
        if self.activations is None and _is_usual(x):
            operands = dict(zip(names.split(), biases, strict=True)) if names else None
            y = bare_gemm(x, b, epilogue=epilogue, operands=operands, out_dtype=x.dtype, catalog=self.catalog)
            return y if type(y) is tuple else (y,)
        rows, *biases = autocast([x.reshape(-1, x.shape[-1]).contiguous(), *biases[: len(names.split())]])
        y = gemm(
            self.taken(rows),
            b,
            epilogue=epilogue,
            operands=dict(zip(names.split(), biases, strict=True)) or None,
            out_dtype=rows.dtype,
            recompute=True,
            catalog=self.catalog,
        )
        return [each.view(*x.shape[:-1], each.shape[-1]) for each in (y if isinstance(y, tuple) else (y,))]

    def joins(self, other: Any, halved: bool) -> bool:
        """Whether one GEMM can take both, or both halves of this one."""
        if type(other) is not QuantizedLinear or (matrix := self.matrix).ndim != 2:
            return False
        if halved and self.out_features % (256 if "x128" in self.format else 2):
            return False
        if other is self:
            return True
        calibrated = self._buffers["input_scale"] is not None or other._buffers["input_scale"] is not None
        return not calibrated and self._form(matrix) == other._form(other.matrix)

    def _form(self, matrix: Quantized) -> tuple[object, ...]:
        _, scales, zeros, _ = matrix._parts
        return self.format, self.activations, matrix.shape, scales.dtype, zeros is None, self.bias is None

    def activated(
        self, x: Any, layers: Sequence[Any], activation: str | None, gate_half: int | None
    ) -> Sequence[Tensor] | None:
        """What `fused` gives for layers of which this is the first."""
        if not self.fuses or not self.joins(layers[-1], gate_half is not None):
            return None
        matrices, biases = [each.matrix for each in layers], [each.bias for each in layers]
        if gate_half is not None:
            half = self.out_features // 2
            cuts = [slice(None, half), slice(half, None)][:: -1 if gate_half else 1]
            matrices = [self._rows(cut) for cut in cuts]
            biases = [None if self.bias is None else self.bias[cut] for cut in cuts]
        return self._product(x, matrices, biases, activation)

    def _rows(self, cut: slice) -> Quantized:
        def own(array: Any) -> Any:
            whole = array is None or array.shape[0] == 1
            return array if whole else array.chunk(2)[cut.start is not None]

        return Quantized(self.format, own(self.data), own(self.scales), own(self.zeros), self.tensor_scale)

    def problem(self, m: int, dtype: DType, activation: str | None, products: int, n: int, **place: Any) -> Problem:
        epilogue, names = formula(activation, products, self.bias is not None)
        return Problem(
            m, n, self.in_features, dtype=self.types(dtype), epilogue=epilogue, out_dtype=dtype,
            operands=dict.fromkeys(names.split(), f"{dtype}[n]"), batch=self.data.shape[:-2].numel(), **place,
        )  # fmt: skip


def _is_usual(x: Any) -> bool:
    """Whether PyTorch has nothing to record, convert or see, and the input is a matrix of rows as it stands."""
    if not calm() or torch.is_grad_enabled() or type(x) is not Tensor or not (x.is_cuda or x.is_cpu):
        return False
    return x.dim() > 1 and x.is_contiguous() and not torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")


class QuantizedExperts(nn.Module):  # type: ignore[misc]
    """A block's experts, called as transformers calls its own. `gate`, `up` and `down` are [G, N, K]."""

    def hold(self, formula: str, gate: QuantizedWeight | None, up: QuantizedWeight, down: QuantizedWeight) -> Self:
        self.routed = hasattr(self, "has_gate")  # as transformers marks those that are given each token's experts
        self.gate, self.up, self.down = gate, up, down
        self.epilogue, self._biases = epilogue_of(formula, up.bias is not None)
        return self

    def forward(self, hidden_states: Tensor, top_k_index: Any = None, top_k_weights: Any = None) -> Tensor:
        first, down = [self.up] if self.gate is None else [self.gate, self.up], self.down
        up = first[0].matrix.mT if len(first) == 1 else (first[0].matrix.mT, first[1].matrix.mT)
        (x,) = autocast([hidden_states.reshape(-1, hidden_states.shape[-1])])
        if not self.routed:  # Llama 4 gives every expert a scaled copy of every token
            batch = down.taken(x.view(down.data.shape[0], -1, x.shape[-1]))
            hidden = gemm(batch, up, epilogue=self.epilogue, out_dtype=x.dtype, catalog=down.catalog)
            return gemm(down.taken(hidden), down.matrix.mT, out_dtype=x.dtype, catalog=down.catalog).view(x.shape)
        named: Any = zip([*self._biases, "down_bias"], [*first, down], strict=True) if self._biases else ()
        y = moe(
            down.taken(x), up, down.matrix.mT, top_k_index, top_k_weights, epilogue=self.epilogue,
            down_epilogue="acc + down_bias" if self._biases else None,
            operands={name: each.bias[:, None].to(x.dtype) for name, each in named} or None,
            out_dtype=x.dtype, catalog=down.catalog,
        )  # fmt: skip
        return y.view(hidden_states.shape)

    def problems(self, tokens: int, dtype: DType, **place: Any) -> Iterator[Problem]:
        experts, biased, routed = self.down.data.shape[0], bool(self._biases), self.routed
        top = experts_per_token(self.config) if routed else 1
        for weight, grouping in (self.up, "dispatch"), (self.down, "combine"):
            epilogue, names = (self.epilogue, self._biases) if weight is self.up else epilogue_of(None, biased)
            a, b = weight.types(dtype)
            hidden = hidden_type(a, dtype) if routed else dtype
            groups = {"groups": experts, "grouping": grouping, "top": top} if routed else {"batch": experts}
            yield Problem(
                tokens * top, weight.out_features, weight.in_features,
                dtype=(hidden if routed and weight is self.down else a, b),
                epilogue=epilogue, operands=dict.fromkeys(names, f"{dtype}[n]"),
                out_dtype=hidden if weight is self.up else dtype, **groups, **place,
            )  # fmt: skip


def become(module: nn.Module, kind: type[nn.Module]) -> Any:
    """It stays the same object, so hooks and references to it hold. Its parameters and children are dropped."""
    for name in [*module._parameters, *module._modules]:
        delattr(module, name)
    vars(module).pop("_fusion", None)
    module.__class__ = kind
    return module
