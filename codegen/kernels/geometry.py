"""How an instance's tile is shared among waves, lanes, registers and LDS, as far as all kernels have that in common."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gemmery.codegen.kernels.choices import Choices
from gemmery.codegen.kernels.instructions import Fragment, Instruction
from gemmery.codegen.kernels.memory import SharedMemory
from gemmery.codegen.spec.axes import SCHEDULES, Schedule
from gemmery.codegen.spec.dtypes import DType
from gemmery.codegen.spec.operation import Operation
from gemmery.codegen.spec.tensors import Factor, Tensor

# Where a stored element becomes the value that is multiplied. An instruction that takes it as it is does that itself.
Decoding = Literal["before_lds", "registers", "instruction"]


class UnworkableError(ValueError):
    """A choice that cannot work with the others. The reason names the remedy."""

    def __init__(self, field: str, reason: str) -> None:
        super().__init__(f"{field}: {reason}")


class TooLargeError(UnworkableError):
    """A tile that is well formed, but needs more registers or LDS than there are."""


class Side(NamedTuple):
    """A or B as a kernel sees it: `extent` rows, each running along K."""

    name: Literal["left", "right"]  # the left gives the tile its rows, and the right its columns
    factor: Factor
    extent: int
    decoding: Decoding = "instruction"

    @property
    def tensor(self) -> str:
        return self.factor.data.owner

    @property
    def axis(self) -> str:
        return self.factor.data.frame.strip("k")

    @property
    def stored(self) -> DType:
        return self.factor.dtype

    @property
    def k_major(self) -> bool:
        return self.factor.runs_along_k

    @property
    def transformed(self) -> bool:
        return bool(self.factor.formula)

    @property
    def copies(self) -> int:
        return self.factor.copies

    def decoded(self, element: DType, place: Decoding) -> "Side":
        """For an instruction that multiplies `element`, in a kernel that would decode this side at `place`."""
        return self._replace(decoding=place) if self.transformed or self.stored != element else self


def sides_of(operation: Operation, tile: tuple[int, int, int], transposed: bool) -> tuple[Side, Side]:
    a, b = (operation.a, tile[0]), (operation.b, tile[1])
    return (Side("left", *b), Side("right", *a)) if transposed else (Side("left", *a), Side("right", *b))


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """All in the kernel's own terms: it works on rows and columns, which are N and M if it is transposed."""

    choices: Choices = field(compare=False)
    instruction: Instruction
    shape: str  # of the instruction as it is issued
    labels: tuple[str, str]  # of the instruction and the pipeline, in the instance's name
    left: Side
    right: Side
    depth: int  # the tile's K
    waves_down: int
    waves_across: int
    threads: int
    stages: int  # K tiles in LDS
    matrix_bytes: tuple[int, int]  # of one left and one right matrix in one of them
    memory: SharedMemory = field(compare=False)
    strip: tuple[int, int]  # what a wave stores at a time through LDS; (0, 0) for a direct store
    store_run: int  # neighbouring columns that a lane finishes together
    resident: int  # blocks on one unit
    occupancy: int  # what the compiler must leave room for: waves on a SIMD for AMD, blocks on an SM for NVIDIA
    rate: int  # multiply-adds in a clock on one unit, with LDS bandwidth allowed for
    lds_reads: int = 0  # bytes that one K step reads from LDS, if a copy engine's writes compete with them
    persistent: bool  # whether a block may take several pieces of work
    # The tensors that a copy engine moves, and how much of each at a time, innermost axis first.
    boxes: Mapping[str, tuple[int, int]] = field(default_factory=dict, compare=False)
    flipped: bool = False  # whether sums are transposed on their way to the epilogue, whose rows are then the columns
    holds_rows: bool = False  # whether the main kernel holds whole rows, and so can apply a norm itself
    defers_store: bool = False  # whether results wait in registers, and leave during the next tile's main loop
    elastic: bool = False  # whether a packed group's rows are dealt evenly among its tiles, which take no more

    @property
    def bounds_tiles(self) -> bool:
        """Whether plain packed groups number only the tiles that can be live. With a copy engine, they do not."""
        return not self.boxes

    @property
    def operation(self) -> Operation:
        return self.choices.operation

    @property
    def schedule(self) -> Schedule:
        return SCHEDULES[self.choices.schedule]

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.left, self.right

    @property
    def rows(self) -> int:
        return self.left.extent

    @property
    def cols(self) -> int:
        return self.right.extent

    @property
    def row_axis(self) -> str:
        """As the epilogue has it."""
        return self.sides[self.flipped].axis

    @property
    def col_axis(self) -> str:
        return self.sides[not self.flipped].axis

    @property
    def transposed(self) -> bool:
        return self.left.axis == "n"

    @property
    def waves(self) -> tuple[int, int]:
        """Along M and along N."""
        return (self.waves_across, self.waves_down) if self.transposed else (self.waves_down, self.waves_across)

    @property
    def cluster_size(self) -> int:
        return self.choices.cluster[0] * self.choices.cluster[1]

    @property
    def buffer_bytes(self) -> int:
        """Of one K tile in LDS."""
        return sum(size * side.copies for size, side in zip(self.matrix_bytes, self.sides, strict=True))

    @property
    def exchanged(self) -> bool:
        """Whether the instruction's A is the right operand, which turns its runs of sums along the rows."""
        return self.instruction.sums.runs_down

    @property
    def atom(self) -> tuple[int, int]:
        return atom_of(self.instruction)

    @property
    def atoms(self) -> tuple[int, int]:
        """How many results of the instruction a wave holds, down and across."""
        return self.rows // self.waves_down // self.atom[0], self.cols // self.waves_across // self.atom[1]

    @property
    def sum_row(self) -> str:
        return self.instruction.sums.col if self.exchanged else self.instruction.sums.row

    @property
    def sum_col(self) -> str:
        return self.instruction.sums.row if self.exchanged else self.instruction.sums.col

    def fragment(self, side: Side) -> Fragment:
        return self.instruction.a if (side.name == "left") != self.exchanged else self.instruction.b

    def side_of(self, tensor: Tensor) -> Side:
        """For a tensor that A or B owns."""
        return self.left if tensor.owner == self.left.tensor else self.right


def strip_planes(operation: Operation) -> int:
    """A strip holds each product's sums, and then in their place what each reduction takes."""
    return max(operation.products, len(reductions_of(operation)))


def reductions_of(operation: Operation) -> dict[str, Tensor]:
    return {name: out for name, out in operation.outputs.items() if len(out.axes) == 1}


def full_outputs_of(operation: Operation) -> dict[str, Tensor]:
    return {name: out for name, out in operation.outputs.items() if len(out.axes) == 2}


def widest_run(operation: Operation) -> int:
    """The elements that make a 16-byte store."""
    return next((out.dtype.within(16) for out in full_outputs_of(operation).values()), 8)


def atom_of(instruction: Instruction) -> tuple[int, int]:
    """The rows and columns of the tile that one instruction covers."""
    sums = instruction.sums
    return (sums.n, sums.m) if sums.runs_down else (sums.m, sums.n)
