"""What a kernel's folder provides. No code outside that folder asks which kernel it has."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from gemmery.codegen.kernels.choices import Choices
from gemmery.codegen.kernels.constants import Constants
from gemmery.codegen.kernels.geometry import Geometry
from gemmery.codegen.spec.dtypes import DType
from gemmery.codegen.spec.operation import Operation
from gemmery.codegen.spec.record import Launch, Rule
from gemmery.codegen.spec.targets import Target
from gemmery.codegen.spec.tensors import BASIC_FORMS, Form

G = TypeVar("G", bound=Geometry)
Point = Mapping[str, Any]  # one value on each axis


def beyond_block_scales(operation: Operation) -> str | None:
    """For a kernel whose only decoding is that of `scale_block`."""
    if operation.scale_block:
        return None
    return next((f"{side.upper()} as {one}" for side, one in operation.factors.items() if one.decodes), None)


@dataclass(frozen=True, kw_only=True)
class Kernel(Generic[G]):
    name: str  # of its folder, here and among the templates
    instructions: tuple[str, ...]  # the kinds that it can multiply with
    forms: frozenset[Form] = BASIC_FORMS  # an operation with any other tensor is refused before `fit`
    least_bits: int = 8  # likewise, in an element of A or B
    ragged: tuple[str, ...] = ("m",)  # likewise, the axes along which groups may be packed
    undecoded: Callable[[Operation], str | None] = beyond_block_scales  # likewise, the scales and zeros that it lacks
    fit: Callable[[Choices], G]  # raises UnworkableError
    rules: Callable[[G], Iterable[Rule]]
    launch: Callable[[G], Launch]
    context: Callable[[G], dict[str, object]]  # for its templates, beside what every kernel's have
    constants: Callable[[G], Iterable[Constants]]  # likewise
    # The `types` of the default spaces that serve an operation, from the name of the instruction's type.
    space_types: Callable[[Operation, str], str] = lambda _, name: name
    # The `decoding` of those spaces, if the kernel tells them apart by that, and the type in which they measure K.
    low_bit_space: Callable[[str, Target, Operation], tuple[str, DType] | None] = lambda *_: None
    # Those spaces are written for a plain GEMM. This gives the nearest point that suits what else an operation does.
    adapt: Callable[[Point, Target, Operation], Point] = lambda point, *_: point
    # For each matrix that lanes read from LDS: the extra cycles of "read" and "write", for each cycle that is needed.
    bank_conflicts: Callable[[G], dict[str, dict[str, float]]] = lambda _: {}
