"""A call in the terms that an operator's schema allows, and what it gives: on real tensors, or on fake ones."""

import unicodedata
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmery._calls.arguments import Arguments
from gemmery._calls.cache import Route, remember, routes
from gemmery._calls.choosing import read_options
from gemmery._calls.gemm import gemm
from gemmery._calls.routes import run_and_route
from gemmery._quantized.matrix import Quantized
from gemmery.codegen.spec.definition import define
from gemmery.codegen.spec.dtypes import DType
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.formats import Stored, element_of
from gemmery.codegen.spec.tensors import Operand

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
# Up to this K a GEMM waits for memory, so multiplying again in the backward pass is quicker than storing its product.
DEEPEST_RECOMPUTED = 128
SCHEMA = (
    "gemm(Tensor[] tensors, float[]? floats, int products, bool scaled, str names, str? epilogue, str? out_dtype, "
    "str? catalog, str? device, str? a_op, str? b_op, int[]? scale_block, str? schedule, int? splits, str? instance, "
    "SymInt[]? integers=None) -> Tensor[]"
)

View = tuple[int, Callable[[Tensor], Tensor]]  # a position among some tensors, and a view of that one, never a copy


def whole(tensor: Tensor) -> Tensor:
    return tensor


class Call(NamedTuple):
    """All but a call's tensors and numbers. The tensors are A, each B, the scales of each if any, and the operands."""

    products: int = 1
    scaled: bool = False
    names: str = ""  # of the operands, between spaces: first the tensors, then the numbers
    epilogue: str | None = None
    out_dtype: str | None = None  # as `dtypes_text` writes it
    catalog: str | None = None
    device: str | None = None
    a_op: str | None = None
    b_op: str | None = None
    scale_block: Sequence[int] | None = None
    schedule: str | None = None
    splits: int | None = None
    instance: str | None = None


def packed(tensors: Sequence[Tensor], numbers: Sequence[float], call: Call) -> tuple[Any, ...]:
    """The operator's arguments. Floats and integers go apart, since tracers cannot save a list of mixed types."""
    if not numbers:
        return list(tensors), None, *call
    names = call.names.split()
    floats: dict[str, float] = {}
    integers: dict[str, float] = {}
    for name, value in zip(names[-len(numbers) :], numbers, strict=True):
        (integers if isinstance(value, (int, torch.SymInt)) else floats)[name] = value
    call = call._replace(names=" ".join([*names[: -len(numbers)], *floats, *integers]))
    return list(tensors), list(floats.values()) or None, *call, list(integers.values()) or None


def unpacked(tensors: Sequence[Tensor], floats: Any, *options: Any) -> tuple[Sequence[Tensor], list[float], Call]:
    *own, integers = (*options, None)[: len(Call._fields) + 1]  # PyTorch leaves out a last argument that is its default
    return tensors, [*(floats or ()), *(integers or ())], Call._make(own)


def dtypes_text(out_dtype: object) -> str | None:
    """One dtype, or a tuple with a comma after each of its entries."""
    if isinstance(out_dtype, (tuple, list)):
        return "".join([f"{dtypes_text(dtype) or ''}," for dtype in out_dtype])
    return None if out_dtype is None else out_dtype.__name__ if isinstance(out_dtype, type) else str(out_dtype)


def _dtypes(text: str | None) -> object:
    return tuple(part or None for part in text.split(",")[:-1]) if text and "," in text else text


def normalised(call: Call) -> Call:
    """With its operands' names as a formula reads them, in which the micro sign is a Greek mu."""
    return call if call.names.isascii() else call._replace(names=unicodedata.normalize("NFKC", call.names))


def operands_of(tensors: Sequence[Any], numbers: Sequence[float], call: Call) -> dict[str, Any]:
    values = (*tensors[(1 + call.products) * (1 + call.scaled) :], *numbers)
    return dict(zip(call.names.split(), values, strict=True))


def launch(tensors: Sequence[Tensor], numbers: Sequence[float], call: Call) -> Sequence[Tensor]:
    products, scaled, names, epilogue, out_dtype, catalog, device, a_op, b_op, block, schedule, splits, instance = call
    result = gemm(
        tensors[0],
        tensors[1] if products == 1 else (tensors[1], tensors[2]),
        epilogue=epilogue,
        a_op=a_op,
        b_op=b_op,
        operands=operands_of(tensors, numbers, call) if names else None,
        scales=tensors[1 + products : 2 + 2 * products] if scaled else None,
        scale_block=block,
        out_dtype=out_dtype and _dtypes(out_dtype),
        schedule=schedule,
        splits=splits,
        instance=instance,
        catalog=catalog,
        device=device,
    )
    return result if type(result) is tuple else (result,)


def launch_and_route(
    tensors: Sequence[Tensor],
    numbers: Sequence[float],
    call: Call,
    bases: Sequence[Tensor],
    owners: Sequence[int],
    axis: str,
) -> tuple[Sequence[Tensor], Route | None, bool]:
    """`launch` for a call with no scales, whose tensors are views of `bases`. Autograd is not told."""
    dtypes = call.out_dtype and _dtypes(call.out_dtype)
    options = read_options(
        "none", call.epilogue, call.a_op, call.b_op, None, dtypes, call.schedule, call.splits, call.instance,
        call.catalog, call.device,
    )  # fmt: skip
    b = tensors[1] if call.products == 1 else (tensors[1], tensors[2])
    arguments = Arguments(tensors[0], b, None, operands_of(tensors, numbers, call), None, None, None, None)
    return run_and_route(arguments, options, bases, owners, axis)


def first_call(
    caller: Hashable,
    call: Call,
    bases: Sequence[Tensor],
    views: Sequence[View],
    axis: str = "m",
    numbers: Sequence[float] = (),
) -> tuple[Sequence[Tensor], Route | None]:
    """The results for tensors that have no route yet, and one for them if there can be one.

    A caller's `numbers` must never change.
    """
    key = caller, bases[0].shape[-1:], bases[1].shape if axis == "m" else bases[1].shape[-1:]
    for known in routes.get(key, ()):  # those for any number of rows
        if (found := known(*bases)) is not None:
            return found, known
    tensors = [view(bases[at]) for at, view in views]
    results, route, resizes = launch_and_route(tensors, numbers, call, bases, [at for at, _ in views], axis)
    remember(key, route if resizes else None)
    return results, route


def empty_results(tensors: Sequence[Tensor], numbers: Sequence[float], call: Call) -> list[Tensor]:
    """What `launch` would return, less the values. Sizes may be symbolic, and must stay so."""
    forms = result_forms(tensors, numbers, call)
    return [tensors[0].new_empty(shape, dtype=getattr(torch, element_of(own).numpy.name)) for shape, own in forms]


def result_forms(tensors: Sequence[Any], numbers: Sequence[float], call: Call) -> list[tuple[tuple[int, ...], Stored]]:
    """Each result's shape, and its dtype or format. A or B may be a `Quantized`."""
    a, b = tensors[:2]
    if min(a.ndim, b.ndim) < 1 or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise GemmeryError(
            f"a has shape {tuple(a.shape)} and b {tuple(b.shape)}; give [..., M, K] and [..., K, N], or [K] for either"
        )
    left, right = (each._format if isinstance(each, Quantized) else DType.parse(each.dtype) for each in (a, b))

    def kind(value: Any) -> Operand:
        if isinstance(value, Tensor):
            return Operand(DType.parse(value.dtype), "")
        exact = isinstance(value, int | torch.SymInt) and all(
            isinstance(one, DType) and one.is_integer for one in (left, right)
        )
        return Operand(DType.I32 if exact else DType.F32, "")

    kinds = {name: kind(value) for name, value in operands_of(tensors, numbers, normalised(call)).items()}
    operation = define(
        left, right, "rcr", call.epilogue, kinds, _dtypes(call.out_dtype), strict=True,
        a_op=call.a_op, b_op=call.b_op, products=call.products,
    )  # fmt: skip
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    m, n = a.shape[-2:-1], b.shape[-1:] if b.ndim > 1 else ()  # the results lack the axis that a vector lacks
    sizes = {"mn": (*m, *n), "m": (*m, *[1] * len(n)), "n": (*[1] * len(m), *n)}
    return [
        ((*batch, *sizes[axes]), stored)
        for axes, stored in zip(operation.formula.result_axes, operation.results, strict=True)
    ]
