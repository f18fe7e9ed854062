"""Matrices and operands in the terms that an operator's schema allows. torch.compile traces `flatten`."""

import functools
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from gemmery._quantized.matrix import Quantized
from gemmery.codegen.spec.definition import define
from gemmery.codegen.spec.dtypes import DType
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.formats import Format
from gemmery.codegen.spec.operation import Operation
from gemmery.codegen.spec.tensors import Operand
from gemmery.torch._call import Call
from gemmery.torch._frozen import flattened, unflattened
from gemmery.torch._functional import split_operands

Matrix: TypeAlias = Tensor | Quantized
FLAT = "Tensor[] tensors, float[]? numbers, str matrices, str names"


class Flat(NamedTuple):
    """Each matrix's tensors and numbers, and then the operands'."""

    tensors: list[Tensor]
    numbers: list[float] | None
    matrices: str  # their forms, as `flattened` gives them
    names: str  # of the operands: first the tensors, then the numbers

    def whole(self) -> tuple[list[Any], dict[str, Any]]:
        """The matrices, and the operands by name."""
        matrices = unflattened(self.tensors, self.numbers, self.matrices)
        own = flattened(matrices)
        values = *self.tensors[len(own.tensors) :], *(self.numbers or ())[len(own.numbers) :]
        names = unicodedata.normalize("NFKC", self.names).split()  # as a formula reads them
        return matrices, dict(zip(names, values, strict=True))

    @property
    def positions(self) -> list[int | None]:
        """Of each matrix among the tensors, unless it is quantised."""
        counts = [len(flattened([each]).tensors) for each in self.whole()[0]]
        return [sum(counts[:at]) if count == 1 else None for at, count in enumerate(counts)]


def flatten(matrices: Sequence[Any], operands: Mapping[str, Any] | None) -> Flat:
    for matrix in matrices:
        if not isinstance(matrix, (Tensor, Quantized)):
            raise GemmeryError(f"a matrix is a {type(matrix).__name__}; give a tensor or a Quantized of tensors")
    tensors, scales, forms = flattened(matrices)
    names, arrays, numbers = ("", [], []) if operands is None else split_operands(operands)
    return Flat(tensors + arrays, scales + [number * 1.0 for number in numbers] or None, forms, names)


def one_or_pair(matrices: Sequence[Any]) -> Any:
    return matrices[0] if len(matrices) == 1 else tuple(matrices)


def products_of(ups: Sequence[Any], down: Any, epilogue: str | None) -> list[Any]:
    """The matrices that x is multiplied by. A pair may come joined, as the halves of one tensor's columns."""
    up, *others = ups
    if others or not isinstance(up, Tensor) or "acc1" not in (epilogue or "") or (up.dim(), len(down.shape)) != (3, 3):
        return list(ups)
    return list(up.chunk(2, -1)) if up.shape[2] == 2 * down.shape[1] > 0 else [up]


def dtypes_of(text: str | None) -> object:
    """From what `dtypes_text` gives."""
    return tuple(part or None for part in text.split(",")[:-1]) if text and "," in text else text


def stored_of(matrix: Any) -> DType | Format:
    return matrix._format if isinstance(matrix, Quantized) else DType.parse(matrix.dtype)


def outline(
    a: DType | Format, bs: Sequence[Any], epilogue: str | None, operands: Mapping[str, Any], out_dtype: object
) -> Operation:
    """An operation that has the call's types of results."""
    kinds = {
        name: Operand(DType.parse(value.dtype) if isinstance(value, Tensor) else DType.F32, "")
        for name, value in operands.items()
    }
    return _defined(a, stored_of(bs[0]), epilogue, tuple(kinds.items()), out_dtype, len(bs))


@functools.lru_cache(maxsize=256)
def _defined(
    a: DType | Format, b: DType | Format, epilogue: str | None, kinds: tuple[tuple[str, Operand], ...],
    out_dtype: object, products: int,
) -> Operation:  # fmt: skip
    return define(a, b, "rcr", epilogue, dict(kinds), out_dtype, strict=True, products=products)


def torch_dtype(stored: DType | Format) -> torch.dtype:
    if isinstance(stored, Format):
        raise GemmeryError(f"an operator's result cannot be {stored.name}; give out_dtype a dtype")
    dtype: torch.dtype = getattr(torch, stored.numpy.name)
    return dtype


class Place(NamedTuple):
    """Where a call's instances come from and run, which holds for its backward pass too."""

    catalog: str | None
    device: str | None

    @property
    def call(self) -> Call:
        return Call(catalog=self.catalog, device=self.device)
