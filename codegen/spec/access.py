"""How an instance accesses each tensor. The rules ask for just this, and the kernel relies on no more."""

from itertools import accumulate
from typing import Literal, NamedTuple

from gemmery.codegen.spec.axes import SCHEDULES
from gemmery.codegen.spec.choices import Choices
from gemmery.codegen.spec.geometry import Geometry, Side, reductions_of

Access = Literal["SAME_VALUE", "STRIDED", "WIDE"]
MATRICES = ("a", "b", "b1")
REDUCE_RUN = 4  # sums that a thread of a second kernel takes together


class Pieces(NamedTuple):
    """A reduction's part of a tile's slot in the workspace."""

    name: str
    along_cols: bool
    lines: int
    pieces: int
    offset: int


def has_whole_runs(choices: Choices, geometry: Geometry) -> bool:
    """Whether the rules ensure that no run of output columns is cut by an edge, or starts unaligned."""
    operation, axis = choices.operation, geometry.col_axis
    ragged = operation.grouping == "packed" and axis == "m"
    return choices.aligned == "all" and axis == ("n" if operation.layout[2] == "r" else "m") and not ragged


def has_lines(choices: Choices, geometry: Geometry) -> bool:
    """Whether a second kernel finishes rows or columns that span tiles."""
    return choices.operation.reduces or bool(choices.operation.formula.norm and not geometry.holds_rows)


def epilogue_run(choices: Choices, geometry: Geometry) -> int:
    """The longest run that passes through the epilogue, in either kernel."""
    schedule = SCHEDULES[choices.schedule]
    if not schedule.has_whole_tiles or (choices.operation.formula.norm and not geometry.holds_rows):
        return REDUCE_RUN
    return max(geometry.store_run, REDUCE_RUN if schedule.has_partials else 1)


def side_of(geometry: Geometry, name: str) -> Side:
    """The side to which a matrix, its scales or an operand of its formula belongs."""
    is_a = name in ("a", "sa") or name.startswith("x")
    return geometry.left if is_a != geometry.transposed else geometry.right


def access_of(choices: Choices, geometry: Geometry, name: str) -> Access:
    """For an output, or an operand of any formula."""
    operation = choices.operation
    axes = operation.tensors[name].axes
    if name in reductions_of(operation):
        return "STRIDED"
    if name in operation.outputs or name in operation.inputs:
        along, aligned = geometry.col_axis, has_whole_runs(choices, geometry)
    else:
        side = side_of(geometry, name)
        along = "k" if side.k_major or choices.pipeline == "tma" else side.axis
        aligned = choices.aligned != "none" and "k" in axes  # any other is loaded only once
    return "SAME_VALUE" if along not in axes else "WIDE" if aligned and axes[-1] == along else "STRIDED"


def has_map(choices: Choices, geometry: Geometry, name: str) -> bool:
    """Whether TMA reads or writes the tensor."""
    if name in MATRICES:
        return choices.pipeline == "tma"
    return name in geometry.staged or (choices.store == "tma" and name in choices.operation.outputs)


def unit_axis(choices: Choices, geometry: Geometry, name: str) -> str | None:
    """The axis along which the rules fix a tensor's stride at 1."""
    if name in ("sa", "sb"):
        return None
    if name in MATRICES:
        fixed = choices.aligned in ("all", "inputs")
    else:
        fixed = has_map(choices, geometry, name) or access_of(choices, geometry, name) == "WIDE"
    return choices.operation.tensors[name].axes[-1] if fixed else None


def pieces_of(choices: Choices, geometry: Geometry) -> list[Pieces]:
    shapes = {
        name: (True, geometry.rows, geometry.cols // geometry.strip[1])
        if out.axes == geometry.row_axis
        else (False, geometry.cols, geometry.rows // geometry.strip[0])
        for name, out in reductions_of(choices.operation).items()
    }
    offsets = accumulate((lines * pieces for _, lines, pieces in shapes.values()), initial=0)
    return [Pieces(name, *shape, offset) for (name, shape), offset in zip(shapes.items(), offsets, strict=False)]


def slot_words(choices: Choices, geometry: Geometry) -> int:
    """What one block's tile takes of the workspace, in 32-bit words."""
    reduced = sum(part.lines * part.pieces for part in pieces_of(choices, geometry))
    return reduced or geometry.rows * geometry.cols * choices.operation.products
