"""How an instance's tile is shared among waves, lanes, registers and LDS."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from gemmery.codegen.spec.dtypes import DType
from gemmery.codegen.spec.instructions import Instruction
from gemmery.codegen.spec.operation import Operand, Operation


class UnworkableError(ValueError):
    """A choice that cannot work with the others. The reason names the remedy."""

    def __init__(self, field: str, reason: str) -> None:
        super().__init__(f"{field}: {reason}")


class Side(NamedTuple):
    """A or B as a kernel sees it: `extent` rows, each running along K."""

    name: Literal["left", "right"]  # the left gives the tile its rows, and the right its columns
    tensor: str
    axis: str
    stored: DType
    k_major: bool
    extent: int
    factor: DType  # what it is after its formula, if it has one
    transformed: bool
    copies: int  # matrices: two for a pair of weights


def sides_of(operation: Operation, tile: tuple[int, int, int], transposed: bool) -> tuple[Side, Side]:
    layout, factors = operation.layout, operation.factors
    a = ("a", "m", operation.a, layout[0] == "r", tile[0], factors[0], bool(operation.a_op), 1)
    b = ("b", "n", operation.b, layout[1] == "c", tile[1], factors[1], bool(operation.b_op), operation.products)
    return (Side("left", *b), Side("right", *a)) if transposed else (Side("left", *a), Side("right", *b))


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """All in the kernel's own terms: it works on rows and columns, which are N and M if it is transposed."""

    instruction: Instruction
    left: Side
    right: Side
    depth: int  # the tile's K
    waves_down: int
    waves_across: int
    threads: int
    stages: int  # K tiles in LDS
    buffer_bytes: int  # of one of them
    matrix_bytes: tuple[int, int]  # of one left and one right matrix within it
    strip: tuple[int, int]  # what a wave stores at a time through LDS; (0, 0) for a direct store
    store_run: int  # neighbouring columns that a lane finishes together
    store_offset: int  # in LDS
    lds_bytes: int
    resident: int  # blocks on one unit
    occupancy: int  # what the compiler must leave room for: waves on a SIMD for AMD, blocks on an SM for NVIDIA
    rate: int  # multiply-adds in a clock on one unit, with LDS bandwidth allowed for
    loaders: int = 0  # threads that load through registers
    slices_ahead: int = 1  # whose fragments the registers can hold
    cluster_size: int = 1
    consumers: int = 0  # warpgroups that multiply, for wgmma
    loads_early: bool = False  # whether the epilogue's operands wait in registers through the main loop
    staged: tuple[str, ...] = ()  # the epilogue's operands that TMA brings through the stages
    staged_boxes: int = 0  # of each in one stage
    holds_rows: bool = False  # whether a cluster holds whole rows, and so can apply a norm itself
    defers_store: bool = False  # whether results wait in registers, and leave during the next tile's main loop
    register_split: tuple[int, int] | None = None  # the producer's and a consumer's registers

    @property
    def rows(self) -> int:
        return self.left.extent

    @property
    def cols(self) -> int:
        return self.right.extent

    @property
    def row_axis(self) -> str:
        return self.left.axis

    @property
    def col_axis(self) -> str:
        return self.right.axis

    @property
    def transposed(self) -> bool:
        return self.left.tensor == "b"

    @property
    def waves(self) -> tuple[int, int]:
        """Along M and along N."""
        return (self.waves_across, self.waves_down) if self.transposed else (self.waves_down, self.waves_across)

    @property
    def exchanged(self) -> bool:
        """Whether the instruction's A is the right operand, which turns its runs of sums along the rows."""
        return self.instruction.lanes.runs_down

    @property
    def atom(self) -> tuple[int, int]:
        return atom_of(self.instruction)

    @property
    def atoms(self) -> tuple[int, int]:
        """How many results of the instruction a wave holds, down and across."""
        return self.rows // self.waves_down // self.atom[0], self.cols // self.waves_across // self.atom[1]

    @property
    def sum_row(self) -> str:
        return self.instruction.lanes.d_col if self.exchanged else self.instruction.lanes.d_row

    @property
    def sum_col(self) -> str:
        return self.instruction.lanes.d_row if self.exchanged else self.instruction.lanes.d_col

    @property
    def converts(self) -> bool:
        """Whether the left operand is not multiplied as it is stored."""
        return self.left.transformed or self.left.stored.size < self.instruction.a.size

    @property
    def row_bytes(self) -> int:
        return self.depth * self.instruction.a.size

    def element(self, side: Side) -> DType:
        """The type in which a side is multiplied."""
        return self.instruction.a if self._is_a(side) else self.instruction.b

    def lane_row(self, side: Side) -> str:
        return self.instruction.lanes.a_row if self._is_a(side) else self.instruction.lanes.b_col

    def lane_rows(self, side: Side) -> int:
        return self.instruction.lanes.a_rows if self._is_a(side) else 1

    def _is_a(self, side: Side) -> bool:
        return (side.name == "left") != self.exchanged


def strip_planes(operation: Operation) -> int:
    """A strip holds each product's sums, and then in their place what each reduction takes."""
    return max(operation.products, len(reductions_of(operation)))


def reductions_of(operation: Operation) -> dict[str, Operand]:
    return {name: out for name, out in operation.outputs.items() if len(out.axes) == 1}


def full_outputs_of(operation: Operation) -> dict[str, Operand]:
    return {name: out for name, out in operation.outputs.items() if len(out.axes) == 2}


def widest_run(operation: Operation) -> int:
    """The elements that make a 16-byte store."""
    return 16 // next((out.dtype.size for out in full_outputs_of(operation).values()), 2)


def atom_of(instruction: Instruction) -> tuple[int, int]:
    """The rows and columns of the tile that one instruction covers."""
    lanes = instruction.lanes
    return (lanes.n, lanes.m) if lanes.runs_down else (lanes.m, lanes.n)
