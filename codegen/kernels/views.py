"""The members of a kernel's `Tile`: a view of each tensor, in the kernel's terms, from the tile's corner on.

A view is a template with three macros: the `definition` of its C++ struct, and a member's `type` and `value`.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from gemmery.codegen.kernels.access import access_of, unit_axis
from gemmery.codegen.kernels.geometry import Geometry
from gemmery.codegen.spec.tensors import Role, Tensor


class Member(NamedTuple):
    view: str
    name: str
    of: str  # the tensor's name
    tensor: Tensor
    unit: str | None  # the axis whose stride is known to be 1
    details: Mapping[str, object]  # whatever else this view's macros read


def member(geometry: Geometry, view: str, of: str, name: str | None = None, **details: object) -> Member:
    details |= {"rows": geometry.row_axis, "cols": geometry.col_axis, "ragged": geometry.operation.groups.ragged}
    return Member(f"{view}.j2", name or of, of, geometry.operation.tensors[of], unit_axis(geometry, of), details)


def matrix_member(geometry: Geometry, name: str) -> str:
    side = geometry.side_of(geometry.operation.tensors[name])
    return side.name if name == side.tensor else "twin"


def picking(geometry: Geometry, tensor: Tensor) -> dict[str, Any]:
    """The details that views/picks.j2 reads. Indices that the launch has made itself all name a row."""
    (indices,) = geometry.operation.having(Role.INDICES, tensor.picker)
    return {"indices": indices, "gaps": not geometry.operation.groups.sorts}


def _gathered(geometry: Geometry, name: str) -> Member:
    tensor = geometry.operation.tensors[name]
    side, details = geometry.side_of(tensor), picking(geometry, tensor) | {"axis": tensor.indexed_axis}
    if tensor.role == Role.MATRIX:
        return member(geometry, "views/gathered", name, matrix_member(geometry, name), **details)
    if tensor.role == Role.SCALES:
        block = tensor.block_along(side.axis)
        return member(geometry, "views/gathered_scales", name, f"{side.name}_scales", block=block, **details)
    return member(geometry, "views/gathered_input", name, **details)


def views_of(geometry: Geometry, name: str) -> Iterator[Member]:
    """For a tensor that lanes address themselves."""
    operation, tensor = geometry.operation, geometry.operation.tensors[name]
    side = geometry.side_of(tensor)
    if tensor.indexed_axis:
        yield _gathered(geometry, name)
        return
    match tensor.role:
        case Role.OPERAND if tensor.is_scalar:
            yield member(geometry, "views/scalar", name)
        case Role.OUTPUT if name in operation.quantised:
            yield member(geometry, "views/codes", name, access=access_of(geometry, tensor))
        case Role.OUTPUT_SCALES:
            yield member(geometry, "views/result_scales", name)
        case Role.OPERAND | Role.OUTPUT if tensor.owner == "out":
            view = "views/output" if tensor.role == Role.OUTPUT else "views/input"
            yield member(geometry, view, name, access=access_of(geometry, tensor))
        case Role.MATRIX if tensor.packing:
            yield member(geometry, f"views/{tensor.packing}", name, matrix_member(geometry, name), axis=side.axis)
        case Role.MATRIX:
            yield member(geometry, "views/panel", name, matrix_member(geometry, name), axis=side.axis)
        case Role.OPERAND:
            yield member(geometry, "views/panel", name, axis=side.axis)
        case Role.SCALES:
            own = f"{matrix_member(geometry, name.removeprefix('s'))}_scales"
            yield member(geometry, "views/scales", name, own, axis=side.axis, block=tensor.block_along(side.axis))
