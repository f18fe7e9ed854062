"""What the backward passes of a grouped GEMM and of a layer are both made of. None reads the offsets on the host."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmery._quantized.matrix import Quantized
from gemmery.codegen.formula.gradient import Gradient, derive
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.torch._backward import no_gradient
from gemmery.torch._call import FLOATS, Call, dtypes_text
from gemmery.torch._experts.arguments import Flat, Place, flatten
from gemmery.torch._experts.operators import GROUPED, JOINED
from gemmery.torch._frozen import dequantized
from gemmery.torch._ranges import Ranges, _target, unflushed


class Steps(NamedTuple):
    offsets: Tensor
    place: Place
    ranges: Ranges

    def run(
        self, a: Any, bs: Sequence[Any], epilogue: str | None, operands: Mapping[str, Any],
        dtypes: Sequence[torch.dtype], rows: Tensor | None = None, joins: bool = False,
    ) -> list[Tensor]:  # fmt: skip
        """If it `joins`, the first two results come side by side, as one."""
        flat, operator = flatten([a, *bs], operands), JOINED if joins else GROUPED
        results: list[Tensor] = operator(*flat, self.offsets, rows, epilogue, dtypes_text(list(dtypes)), *self.place)
        return results

    def factors(self, left: Tensor, right: Tensor) -> list[Tensor]:
        return unflushed(left, right, self.place.call)

    def multiply(self, left: Tensor, right: Tensor, dtype: torch.dtype, addend: Tensor | None = None) -> Tensor:
        left, right = self.factors(left, right)
        formula, operands = (None, {}) if addend is None else ("acc + d", {"d": addend})
        return self.run(left, [right], formula, operands, [dtype])[0]

    def sums_rows_later(self, like: Tensor) -> bool:
        """Whether terms should be stored for PyTorch to add. A reduction would cost Hopper's kernel its TMA store."""
        return self.ranges.factors is torch.bfloat16 and _target(like.device, self.place.call).platform == "nvidia"

    def of_weight(self, weight: Tensor, inputs: Tensor, gradient: Tensor) -> Tensor:
        """In the weight's own layout, so that it is stored as it comes."""
        if weight.stride(-2) == 1:
            return self.multiply(gradient.mT, inputs, weight.dtype).mT
        return self.multiply(inputs.mT, gradient, weight.dtype)

    def of_operand(self, operand: Tensor, full: Tensor | None) -> Tensor:
        """From its gradient at each element of packed rows."""
        if full is None:
            return torch.zeros_like(operand)
        if operand.shape[-2:-1] in ((), (1,)):
            total = self.multiply(full.new_ones(full.shape[0], 8).mT, full, torch.float32)[:, :1]
        else:
            after = torch.arange(full.shape[0], device=full.device)[:, None] >= self.offsets[:, None, None]
            if operand.dim() == 3 and operand.shape[0] > 1:
                total = torch.where(torch.cat([torch.ones_like(after[:1]), after[:-1]]) & ~after, full, 0)
            else:
                total = torch.where(after.all(0), 0, full)[None]
        return summed(total, operand)

    def values(self, matrix: Any) -> Tensor:
        """A matrix whose blocks run along K cannot be multiplied as its transpose."""
        return dequantized(matrix, self.ranges.factors, self.place.device) if isinstance(matrix, Quantized) else matrix


def summed(full: Tensor, like: Tensor) -> Tensor:
    """Over the axes along which the tensor was broadcast."""
    return full.to(torch.promote_types(full.dtype, like.dtype)).sum_to_size(like.shape).to(like.device, like.dtype)


def ranges_of(matrices: Sequence[Any], operands: Mapping[str, Any], result: Tensor) -> Ranges:
    """A quantised matrix counts as of the result's type."""
    tensors = [each if isinstance(each, Tensor) else result for each in matrices]
    tensors += [each for each in operands.values() if isinstance(each, Tensor)]
    numbers = [each for each in operands.values() if not isinstance(each, Tensor)]
    return Ranges.of(tensors, numbers, Call(), [result])


def wanted_in(flat: Flat, needs: Sequence[bool], epilogue: str | None) -> tuple[list[bool], list[str]]:
    """Whether each matrix needs a gradient, and the operands that do. `needs` says it of each tensor."""
    _, operands = flat.whole()
    places, at = flat.positions, len(needs) - sum(isinstance(each, Tensor) for each in operands.values())
    for position, (tensor, need) in enumerate(zip(flat.tensors, needs, strict=True)):
        if need and (tensor.dtype not in FLOATS or (position < at and position not in places)):
            raise no_gradient(Call(epilogue=epilogue), "an 8-bit tensor, or a format's scales, requires one")
    return [each is not None and needs[each] for each in places], [
        n for n, need in zip(operands, needs[at:], strict=False) if need
    ]


def in_order(flat: Flat, matrices: Sequence[Tensor | None], operands: Mapping[str, Tensor]) -> list[Tensor | None]:
    """A gradient for each of the tensors."""
    names = [name for name, value in flat.whole()[1].items() if isinstance(value, Tensor)]
    found = dict(zip(flat.positions, matrices, strict=True))
    return [found.get(at) for at in range(len(flat.tensors) - len(names))] + [operands.get(name) for name in names]


def derivative(text: str, wanted: Sequence[str], flowing: Sequence[int], epilogue: str | None) -> Gradient:
    try:
        return derive(text, tuple(wanted), tuple(flowing))
    except GemmeryError as error:
        raise no_gradient(Call(epilogue=epilogue), str(error)) from None


def elementwise(
    steps: Steps, gradient: Gradient, a: Any, bs: Mapping[str, Any], operands: Mapping[str, Any],
    flowing: Mapping[int, Tensor], rows: Tensor | None = None,
) -> dict[str, Tensor]:  # fmt: skip
    """The gradient of each product and operand, in the result's shape. One that is missing is zero."""
    full = {name: flowing[position] for name, position in gradient.passed.items()}
    if not gradient.formula:
        return full
    given = {name: operands[own] for name, own in gradient.operands.items()}
    given |= {name: flowing[position] for name, position in gradient.upstream.items()}
    read = [bs[name] for name in gradient.products]
    if not read:  # with K = 0, the kernel is just its epilogue
        like, groups = next(iter(flowing.values())).detach(), steps.offsets.shape[0]
        a, rows = like.new_empty(like.shape[-2], 0), None
        read = [like.new_empty(0, like.shape[-1]) if like.dim() == 3 else like.new_empty(groups, 0, like.shape[-1])]
        steps = steps._replace(offsets=torch.zeros_like(steps.offsets)) if like.dim() == 3 else steps
    dtypes = dict.fromkeys(bs, steps.ranges.factors) | {
        n: v.dtype for n, v in operands.items() if isinstance(v, Tensor)
    }
    outs = [  # names that share a result get it in the widest of their types
        steps.ranges.stored(*[dtypes[name] for name, own in gradient.computed.items() if own == position])
        for position in sorted(set(gradient.computed.values()))
    ]
    results = steps.run(a, read, gradient.formula, given, outs, rows)
    return full | {name: results[position] for name, position in gradient.computed.items()}
