"""An operation: what is computed, on which types and layouts, whatever the sizes."""

import functools
import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gemmery.codegen.formula import Formula, Input, bind, free_names, named_epilogues
from gemmery.codegen.spec.dtypes import DType
from gemmery.codegen.spec.errors import GemmeryError, unknown

GROUPINGS = ("none", "packed", "list")
PLAIN = "acc"


class Operand(NamedTuple):
    """The type of a tensor, and the axes along which it varies, the contiguous one last."""

    dtype: DType
    axes: str

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(self.axes)}]" if self.axes else str(self.dtype)

    @staticmethod
    def parse(name: str, declaration: object, usual: DType) -> "Operand":
        """Read `f16[m,n]`, `f32` or `[n]`. Any operand may vary by batch or group, so `g` changes nothing."""
        match = re.fullmatch(r"([\w.]*)(?:\[([\w,]*)\])?", re.sub(r"\s", "", str(declaration).lower()))
        axes = (match[2] or "").replace(",", "").removeprefix("g") if match else None
        if match is None or axes not in ("", "m", "n", "mn", "nm"):
            raise GemmeryError(
                f"operand {name!r} is declared as {declaration!r}; give a dtype and axes, "
                "as in f32, f16[n], f16[m], f16[m,n] or, for column-major, f16[n,m]"
            )
        return Operand(DType.parse(match[1]) if match[1] else usual, axes)


@dataclass(frozen=True)
class Operation:
    """Two operations are equal when one kernel can serve both. `epilogue` is canonical, over d0, d1, ..."""

    a: DType
    b: DType
    outs: tuple[DType, ...]
    layout: str
    epilogue: str
    operands: tuple[Operand, ...]
    grouping: str
    written: str = field(compare=False)  # the epilogue as its author gave it
    names: tuple[str, ...] = field(compare=False)  # and their names for the operands

    @property
    def accumulator(self) -> DType:
        return _accumulator(self.a, self.b)

    @property
    def formula(self) -> Formula:
        return _bind(self.epilogue, self.accumulator, tuple(self.inputs.items()))

    @functools.cached_property
    def inputs(self) -> dict[str, Operand]:
        """The epilogue's operands, by their names in kernels and records."""
        return {f"d{index}": operand for index, operand in enumerate(self.operands)}

    @functools.cached_property
    def outputs(self) -> dict[str, Operand]:
        axes = "mn" if self.layout[2] == "r" else "nm"
        return {f"out{index or ''}": Operand(dtype, axes) for index, dtype in enumerate(self.outs)}

    @functools.cached_property
    def tensors(self) -> dict[str, Operand]:
        """Everything that a kernel reads or writes."""
        a = Operand(self.a, "mk" if self.layout[0] == "r" else "km")
        b = Operand(self.b, "kn" if self.layout[1] == "r" else "nk")
        return {"a": a, "b": b, **self.outputs, **self.inputs}

    @functools.cached_property
    def slug(self) -> str:
        """The part of an instance's name that says what it computes. Equal operations have equal slugs."""
        types = str(self.a) if self.a == self.b else f"{self.a}x{self.b}"
        if set(self.outs) != {self.a}:
            types += "_to_" + "_".join(self.outs)
        grouping = "" if self.grouping == "none" else f"_{self.grouping}"
        return f"{types}_{self.layout}_{_label(self)}{grouping}"

    def __str__(self) -> str:
        text = f"{self.a} x {self.b} -> {', '.join(self.outs)}, {self.layout}"
        if self.epilogue != PLAIN:
            text += f", {' '.join(self.written.split())}"
        if self.operands:
            text += f" ({', '.join(f'{name}: {kind}' for name, kind in zip(self.names, self.operands, strict=True))})"
        return text if self.grouping == "none" else f"{text}, {self.grouping} groups"


def parse_layout(layout: object) -> str:
    letters = str(layout).strip().lower()
    if not re.fullmatch("[rc]{3}", letters):
        raise GemmeryError(
            f"layout {layout!r} is not three letters, r or c, for A, B and the output; a PyTorch Linear is 'rcr'"
        )
    return letters


def parse_dtypes(dtypes: object) -> tuple[DType, DType]:
    """A's and B's types from one dtype, `"f16 x i8"` or a pair."""
    parts = re.split(r"\s*[x*,]\s*", dtypes) if isinstance(dtypes, str) else dtypes
    if not isinstance(parts, list | tuple):
        parts = [parts]
    if len(parts) not in (1, 2):
        raise GemmeryError(f"dtypes {dtypes!r} is not one dtype, or A's and B's as in 'f16 x i8'")
    return DType.parse(parts[0]), DType.parse(parts[-1])


def formula_text(epilogue: str | None) -> str:
    """The formula that an epilogue names, or is."""
    if epilogue is not None and not isinstance(epilogue, str):
        raise GemmeryError(f"epilogue is a {type(epilogue).__name__}; give a name or a formula, as 'relu(acc + bias)'")
    text = (epilogue or "").strip()
    if text in named_epilogues():
        return named_epilogues()[text].formula
    if text in ("", "none", "plain"):
        return PLAIN
    if text != PLAIN and re.fullmatch(r"\w+", text):
        raise GemmeryError(f"{unknown('epilogue', text, named_epilogues())}, or write a formula such as 'relu(acc)'")
    return text


@functools.lru_cache(maxsize=1024)
def _free_names(text: str) -> tuple[str, ...]:
    return free_names(text)


def operand_names(epilogue: str | None) -> tuple[str, ...]:
    return tuple(name for name in _free_names(formula_text(epilogue)) if name != PLAIN)


def define(
    a: DType,
    b: DType,
    layout: str = "rcr",
    epilogue: str | None = None,
    operands: Mapping[str, object] | None = None,
    out_dtype: object = None,
    grouping: str = "none",
    strict: bool = False,
) -> Operation:
    """The operation with these parts. What is left out follows from the rest.

    An operand is an `Operand` or its declaration. Unless `strict`, a named epilogue's default to their usual kinds.
    """
    if DType.I32 in (a, b):
        raise GemmeryError("i32 matrices cannot be multiplied; convert them to i8 or f32")
    if grouping not in GROUPINGS:
        raise unknown("groups", grouping, GROUPINGS)
    text = formula_text(epilogue)
    written = (epilogue or "").strip() if text != PLAIN else PLAIN
    named = named_epilogues().get(written)
    declared = {**(named.operands if named and not strict else {}), **(operands or {})}
    if missing := [name for name in operand_names(text) if name not in declared]:
        raise GemmeryError(f"the epilogue reads {missing[0]!r}, which is not among its operands; add it to `operands`")

    asked = _parse_outs(out_dtype if out_dtype is not None else named.out if named else None)
    accumulator = _accumulator(a, b)

    def typed(usual: DType) -> tuple[Formula, dict[str, Operand], tuple[DType, ...]]:
        kinds = {
            name: kind if isinstance(kind, Operand) else Operand.parse(name, kind, usual)
            for name, kind in declared.items()
        }
        formula = _bind(text, accumulator, tuple(kinds.items()))
        return formula, kinds, _result_types(asked, a, b, formula.integer_results)

    # An operand with no dtype takes the output's, which for integers depends on whether the formula meets a float.
    formula, kinds, outs = typed(typed(accumulator)[2][0])
    ordered = tuple(kinds[name] for name in formula.names)
    return Operation(a, b, outs, parse_layout(layout), formula.text, ordered, grouping, written, formula.names)


def _accumulator(a: DType, b: DType) -> DType:
    return DType.I32 if a.is_integer and b.is_integer else DType.F32


@functools.lru_cache(maxsize=1024)
def _bind(text: str, accumulator: DType, operands: tuple[tuple[str, Operand], ...]) -> Formula:
    inputs = {name: Input(kind.dtype.is_integer, str(kind)) for name, kind in operands}
    return bind(text, {PLAIN: accumulator.is_integer}, inputs)


def _parse_outs(out_dtype: object) -> Sequence[DType | None]:
    several = out_dtype if isinstance(out_dtype, list | tuple) else [out_dtype]
    return [None if dtype is None else DType.parse(dtype) for dtype in several]


def _result_types(asked: Sequence[DType | None], a: DType, b: DType, integer: Sequence[bool]) -> tuple[DType, ...]:
    if len(asked) not in (1, len(integer)):
        raise GemmeryError(
            f"the epilogue has {len(integer)} result(s) but {len(asked)} output types; give one for each"
        )
    floats = {dtype for dtype in (a, b) if not dtype.is_integer}
    wide = {dtype for dtype in floats if dtype.size > 1}

    def usual(exact: bool) -> DType:
        if not floats:
            return DType.I32 if exact else DType.F32
        if not wide:
            return DType.BF16
        return next(iter(wide)) if len(wide) == 1 else DType.F32

    return tuple(asked[index % len(asked)] or usual(exact) for index, exact in enumerate(integer))


@functools.lru_cache(maxsize=1024)
def _label(operation: Operation) -> str:
    if operation.epilogue == PLAIN:
        return "plain"
    for name, named in named_epilogues().items():
        if len(named.operands) == len(operation.operands) and len(operation.outs) == 1:
            usual = define(operation.a, operation.b, epilogue=name, out_dtype=operation.outs)
            if (usual.epilogue, usual.operands) == (operation.epilogue, operation.operands):
                return name
    identity = ";".join([operation.epilogue, *map(str, operation.operands)])
    return "fused" + hashlib.sha256(identity.encode()).hexdigest()[:10]
