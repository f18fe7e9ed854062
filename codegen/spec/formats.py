"""Low-bit formats, one row each. A format goes wherever a dtype does."""

from dataclasses import dataclass
from typing import NamedTuple

from gemmery.codegen.spec.dtypes import OFFERED, DType
from gemmery.codegen.spec.errors import GemmeryError, unknown

ALL = 0  # as a block's size: the whole axis


class Block(NamedTuple):
    """The elements that share a scale."""

    rows: int
    depth: int  # along K

    def __str__(self) -> str:
        if self.depth == ALL:
            return "tensor" if self.rows == ALL else "row"
        return str(self.depth) if self.rows == 1 else f"{self.rows}x{self.depth}"


ROW, TENSOR = Block(1, ALL), Block(ALL, ALL)


@dataclass(frozen=True)
class Format:
    """A value is (element - zero) x scale, times the tensor's scale if there is one."""

    name: str
    element: DType
    block: Block
    scales: DType | None = None  # a row fixes it, or leaves any float type open
    zero: int = 0  # where no zero points are stored
    tensor_scaled: bool = False
    # What else a matrix of this format may have. A row has neither.
    zeros: DType | None = None
    packing: str = ""  # the name and version of the layout that `prepare` gave it

    def __str__(self) -> str:
        """As `i4/128`, or at most `i4/128:f16+zeros+PACKING`."""
        scales = f":{self.scales}" if self.scales != self.row.scales else ""
        zeros = "+zeros" + f":{self.zeros}" * (self.zeros != self.usual_zeros) if self.zeros else ""
        return f"{self.name}{scales}{zeros}{self.packing and '+'}{self.packing}"

    @property
    def row(self) -> "Format":
        return FORMATS[self.name]

    @property
    def usual_zeros(self) -> DType:
        return DType.I8 if self.element == DType.I8 else DType.U8

    @property
    def largest(self) -> float:
        """The element, less its zero, to which quantising scales a block's largest magnitude."""
        return self.element.limits.high - self.zero

    def usual_scales(self, beside: DType) -> DType:
        """As checkpoints have them: for integers in the model's own type, and otherwise in f32."""
        return self.row.scales or (beside if self.element.is_integer and beside in WIDE_FLOATS else DType.F32)

    def beside(self, other: DType) -> "Format":
        """With a type for its scales, where it is multiplied with or made from `other`."""
        return self.variant(self.scales or self.usual_scales(other), self.zeros, self.packing)

    def variant(self, scales: DType | None, zeros: DType | None = None, packing: str = "") -> "Format":
        """Equal formats are one object, which a shortcut can compare by identity."""
        return _VARIANTS[self.name, scales, zeros, packing]


WIDE_FLOATS = (DType.F32, DType.F16, DType.BF16)
ZERO_TYPES = (DType.U8, DType.I8)
_LINES = (Block(1, 32), Block(1, 64), Block(1, 128), ROW)
_ROWS = (
    *(Format(f"i4/{block}", DType.U4, block, zero=8) for block in _LINES),
    *(Format(f"i8/{block}", DType.I8, block) for block in (*_LINES, TENSOR)),
    *(
        Format(f"{element}/{block}", element, block)
        for element in OFFERED
        if element.is_fp8
        for block in (Block(1, 128), Block(128, 128), ROW, TENSOR)
    ),
    Format("mxfp4", DType.E2M1, Block(1, 32), DType.E8M0),
    Format("mxfp8", DType.E4M3, Block(1, 32), DType.E8M0),
    Format("nvfp4", DType.E2M1, Block(1, 16), DType.E4M3, tensor_scaled=True),
)
FORMATS = {row.name: row for row in _ROWS}


class Packing(NamedTuple):
    """A matrix's bytes in tiles, which follow each other along K. A change to a row takes a new name."""

    rows: int
    run: int  # bytes of each row


PACKINGS = {"lanes1": Packing(16, 16)}
_VARIANTS = {
    (row.name, scales, zeros, packing): (
        Format(row.name, row.element, row.block, scales, row.zero, row.tensor_scaled, zeros, packing)
    )
    for row in _ROWS
    for scales in ([row.scales] if row.scales else [None, *WIDE_FLOATS])
    for zeros in ([None, *ZERO_TYPES] if row.element.is_integer else [None])
    for packing in ("", *PACKINGS)
}

Stored = DType | Format  # how a matrix is stored
_BARE = {"i4": "i4/128", "int4": "i4/128", "u4": "i4/128", "uint4": "i4/128", "fp4": "mxfp4", "e2m1": "mxfp4"}
_ELEMENTS = {"int4": "i4", "int8": "i8", "e4m3fn": "e4m3"}


def element_of(stored: Stored) -> DType:
    return stored.element if isinstance(stored, Format) else stored


def parse_stored(spelling: object) -> Stored:
    """The dtype or the format that is named."""
    if isinstance(spelling, DType | Format):
        return spelling
    text = spelling.strip().lower() if isinstance(spelling, str) else ""
    return parse_format(text) if names_a_format(text) else DType.parse(spelling)


def names_a_format(text: str) -> bool:
    """Or is meant to, and so gets a format's errors."""
    head = text.strip().lower().partition("+")[0].partition(":")[0]
    return head in FORMATS or head in _BARE or "/" in head or head.startswith(("mx", "nv"))


def parse_format(spelling: object) -> Format:
    if isinstance(spelling, Format):
        return spelling
    if not isinstance(spelling, str):
        raise GemmeryError(f"the format is a {type(spelling).__name__}; give its name, such as 'i4/128' or 'mxfp4'")
    return FORMATS.get(spelling) or _parsed("".join(spelling.lower().split()))


def _parsed(text: str) -> Format:
    head, *extras = text.split("+")
    name, _, given = head.partition(":")
    element, slash, block = name.partition("/")
    name = f"{_ELEMENTS.get(element, element)}{slash}{block.removeprefix('1x')}"
    if name not in FORMATS:
        meant = "e4m3" if element in ("fp8", "f8", "float8") else name.partition("/")[0]
        alike = [row for row in FORMATS if row.startswith(f"{meant}/")]
        if alike or name in _BARE:
            raise GemmeryError(f"{text} is not a format; use {' or '.join(alike or [_BARE[name]])}")
        raise unknown("format", name, FORMATS)
    row = FORMATS[name]
    scales, zeros, packing = row.scales, None, ""
    if given and given != scales and (row.scales or (scales := DType.parse(given)) not in WIDE_FLOATS):
        raise GemmeryError(f"{name} has scales of {row.scales or 'f32, f16 or bf16'}, not {given}; change them")
    for extra in extras:
        if extra in ("zeros", "zeros:u8", "zeros:i8") and row.element.is_integer:
            zeros = row.usual_zeros if extra == "zeros" else DType(extra.partition(":")[2])
        elif extra in PACKINGS:
            packing = extra
        else:
            known = " or ".join(f"+{one}" for one in ("zeros",) * row.element.is_integer + tuple(PACKINGS))
            remedy = "if another version of gemmery prepared it, prepare the original again"
            raise GemmeryError(f"{name} may have {known}, but not +{extra}; {remedy}")
    return row.variant(scales, zeros, packing)
