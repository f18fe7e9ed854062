"""Element-wise formulas: one typed graph gives the catalog key, the device code and a numpy reference."""

from gemmery.codegen.formula.binding import Formula, Input, bind, free_names
from gemmery.codegen.formula.emission import Code, emit
from gemmery.codegen.formula.named import NamedEpilogue, named_epilogues
from gemmery.codegen.formula.reference import convert, evaluate

__all__ = [
    "Code",
    "Formula",
    "Input",
    "NamedEpilogue",
    "bind",
    "convert",
    "emit",
    "evaluate",
    "free_names",
    "named_epilogues",
]
