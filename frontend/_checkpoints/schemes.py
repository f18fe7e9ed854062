"""How a quantised layer's matrices are stored, in the same terms for every dialect."""

from dataclasses import replace
from typing import NamedTuple

from gemmery.codegen.spec.dtypes import DType
from gemmery.codegen.spec.formats import ALL, FORMATS, Block, Format


class Encoding(NamedTuple):
    """What a checkpoint states of one matrix. That may be more than gemmery has a format for."""

    element: str  # a dtype's name, or one such as "i4" or "mxfp4"
    block: Block
    zero_point: bool = False
    scales: DType | None = None  # their type, where the method fixes it
    dynamic: bool = False  # of activations: whether their scales follow from their values alone

    @classmethod
    def of(cls, format: Format) -> "Encoding":
        return cls(format.name.partition("/")[0], format.block, bool(format.zeros), format.scales, dynamic=True)

    @property
    def name(self) -> str:
        return self.element if self.element in FORMATS else f"{self.element}/{self.block}"

    def format(self, own: DType) -> Format | None:
        """In a model of the type `own`."""
        if (row := FORMATS.get(self.name)) is None or (self.zero_point and not row.element.is_integer):
            return None
        zeros = row.usual_zeros if self.zero_point else None
        return replace(row, scales=row.scales or self.scales, zeros=zeros).beside(own)

    def holder(self, own: DType) -> Format | None:
        """For weights: the format whose blocks are the largest that tile these, and so can repeat their scales."""
        rows = (row for row in reversed(FORMATS.values()) if row.name.partition("/")[0] == self.element)
        return next((self._replace(block=row.block).format(own) for row in rows if _tiles(row.block, self.block)), None)

    def __str__(self) -> str:
        return self.name + " with a zero point" * self.zero_point


def _tiles(small: Block, large: Block) -> bool:
    return all(whole == ALL or (part != ALL and whole % part == 0) for part, whole in zip(small, large, strict=True))


MXFP4, MXFP8, NVFP4 = (Encoding(name, FORMATS[name].block) for name in ("mxfp4", "mxfp8", "nvfp4"))


class Scheme(NamedTuple):
    weights: Encoding
    activations: Encoding | None = None  # None if they keep the model's own type

    def __str__(self) -> str:
        return f"weights in {self.weights}" + (f" and activations in {self.activations}" if self.activations else "")
