"""What an index of format 2 says of an instance: each kind of stored object, with its keys and their types.

A key that is left out has its default, and a key that has its default is left out. So a release can add a key with a
default, or a value to an axis, and stay at this format: older files still read, and older releases refuse only the
instances that use what is new. To rename or remove a key, or to change its meaning, takes a new format.
"""

import inspect
from collections import namedtuple
from collections.abc import Callable
from dataclasses import MISSING, fields
from typing import Any, NamedTuple

from gemmery.codegen.spec.axes import PIPELINES, SCHEDULES
from gemmery.codegen.spec.dtypes import DType
from gemmery.codegen.spec.formats import parse_format
from gemmery.codegen.spec.operation import Operation
from gemmery.codegen.spec.record import ARGUMENT_BYTES, Argument, Build, Launch, Map, Record, Rule, Step
from gemmery.codegen.spec.tensors import Factor, Groups, Role, Tensor, Transform


class Object:
    """A JSON object. A key's type is `str`, `bool`, an enum, a range, a set, an object, or a list or tuple of types."""

    def __init__(self, make: Callable[..., Any], holds: Callable[[Any], object] = bool, /, **keys: Any) -> None:
        self.make, self._holds, self.keys = make, holds, keys
        self.defaults = {name: one.default for name, one in inspect.signature(make).parameters.items()}

    def checked(self, made: Any) -> Any:
        if not self._holds(made):
            raise ValueError(f"a {self.make.__name__.lower()} is impossible")
        return made


class Formula(NamedTuple):
    owner: str
    text: str  # canonical
    written: str


class Named(NamedTuple):
    name: str  # in kernels and records
    tensor: Tensor
    given: str = ""  # by the formula's author


class Computation(NamedTuple):
    """An operation as it is stored: all its tensors in one list, whatever their roles and owners."""

    slug: str
    tensors: tuple[Named, ...]
    formulas: tuple[Formula, ...]
    multiplied: tuple[DType, ...]
    out_order: str
    groups: Groups
    zero: tuple[int, ...] = (0, 0)  # of A and of B
    formats: tuple[str, ...] = ("", "")  # likewise, as they were written

    @staticmethod
    def of(operation: Operation) -> "Computation":
        tensors = (Named(name, one, operation.given_names.get(name, "")) for name, one in operation.tensors.items())
        transforms = {side: factor.formula for side, factor in operation.factors.items()}
        formulas = [Formula(side, one.text, one.written) for side, one in transforms.items() if one]
        formulas.append(Formula("out", operation.epilogue, operation.written))
        rest = operation.multiplied, operation.out_order, operation.groups
        zero, formats = zip(*((one.zero, str(one.format or "")) for one in operation.factors.values()), strict=True)
        return Computation(operation.slug, tuple(tensors), tuple(formulas), *rest, zero, formats)

    def operation(self) -> Operation:
        def having(role: Role, owner: str) -> list[Named]:
            return [one for one in self.tensors if (one.tensor.role, one.tensor.owner) == (role, owner)]

        def formula(owner: str) -> Transform | None:
            operands = having(Role.OPERAND, owner)
            kinds, names = tuple(one.tensor.kind for one in operands), tuple(one.given for one in operands)
            return next(
                (Transform(one.text, kinds, one.written, names) for one in self.formulas if one[0] == owner), None
            )

        def factor(side: str, multiplied: DType, zero: int, format: str) -> Factor:
            matrices = having(Role.MATRIX, side)
            if any(len(one.tensor.axes) != 2 for one in matrices):
                raise ValueError(f"{side.upper()} of {self.slug} is not a matrix")
            scales, zeros = (
                next((one.tensor for one in having(role, side)), None) for role in (Role.SCALES, Role.ZEROS)
            )
            written = parse_format(format) if format else None
            return Factor(matrices[0].tensor, multiplied, scales, zeros, formula(side), len(matrices), zero, written)

        a, b = map(factor, "ab", self.multiplied, self.zero, self.formats)
        results, scaled = (
            having(Role.OUTPUT, "out"),
            {one.name: one.tensor for one in having(Role.OUTPUT_SCALES, "out")},
        )
        outs, scales = tuple(one.tensor.dtype for one in results), tuple(scaled.get(f"s{one.name}") for one in results)
        if epilogue := formula("out"):
            parts = epilogue.text, epilogue.operands, self.groups, epilogue.written, epilogue.names, self.slug
            picked = tuple(at for at, one in enumerate(having(Role.OPERAND, "out")) if one.tensor.indexed_axis)
            made = Operation(a, b, outs, self.out_order, *parts, scales if scaled else (), picked)
            if made.results and set(Computation.of(made).tensors) == set(self.tensors):
                return made
        raise ValueError(f"the tensors of {self.slug} make no operation")


NUMBER, SIZE, OWNER = range(2**31), range(1, 2**31), {"a", "b", "out"}
AXES = {"", "m", "n", "k", "mk", "km", "kn", "nk", "mn", "nm"}

TENSOR = Object(
    Tensor,
    role=Role,
    dtype=DType,
    axes=AXES,
    owner=OWNER,
    block=[SIZE],
    storage={"strided", "prepacked"},
    rows={"affine", "indexed"},
    packing=str,
)
OPERATION = Object(
    Computation,
    slug=str,
    tensors=[Object(Named, name=str, tensor=TENSOR, given=str)],
    formulas=[Object(Formula, owner=OWNER, text=str, written=str)],
    multiplied=[DType],
    out_order={"r", "c"},
    groups=Object(Groups, name=str, ragged={"m", "k"}, listed=bool, gathers=bool, sorts=bool, combines=bool),
    zero=(NUMBER, NUMBER),
    formats=(str, str),
)
RULE = Object(
    Rule,
    condition=str,
    reason=str,
    kind={"multiple", "above", "at_most", "layout", "capacity"},
    subject=str,
    bound=range(2**63),
)
MAP = Object(
    Map,
    lambda one: len(one.sizes) == len(one.box) == len(one.strides) + 1,
    element_bytes={1, 2, 4}, sizes=[str], strides=[str], box=[str], swizzle_bytes={0, 32, 64, 128},
)  # fmt: skip
ARGUMENT = Object(
    Argument,
    lambda one: (one.type == "map") == bool(one.map),
    name=str, type=set(ARGUMENT_BYTES), value=str, map=MAP, scalar=bool,
)  # fmt: skip
LAUNCH = Object(
    Launch,
    lambda one: one.arguments and any(step.kernel == "gemm" for step in one.steps),
    tiles=str,
    definitions=[(str, str)],
    workspace=str,
    zeroed=bool,
    arguments=[ARGUMENT],
    row=[ARGUMENT],
    steps=[Object(Step, kernel=str, blocks=str, threads=SIZE, dynamic_lds=NUMBER, overlap=bool, cluster=str)],
)
BUILD = Object(Build, source=str, object=str, sha256=str, compiler=str, registers=NUMBER, spills=NUMBER)

# The fields of a record that instances of many operations have in common.
_DESIGN: dict[str, Any] = {
    "instruction": str, "instruction_shape": str, "pipeline": set(PIPELINES), "schedule": set(SCHEDULES), "store": str,
    "tile": (SIZE, SIZE, SIZE), "waves": (SIZE, SIZE), "cluster": (SIZE, SIZE), "stages": NUMBER, "pingpong": bool,
    "defers_store": bool, "aligned": str, "threads": SIZE, "lds_bytes": NUMBER, "resident": SIZE, "rate": SIZE,
    "lds_reads": NUMBER,
}  # fmt: skip
_DEFAULTS = [field.default for field in fields(Record) if field.name in _DESIGN and field.default is not MISSING]
Design: Any = namedtuple("Design", _DESIGN, defaults=_DEFAULTS)  # type: ignore[misc]


class Instance(NamedTuple):
    """A record as it is stored. Its family gives its target."""

    name: str
    operation: Computation
    design: Any
    rules: tuple[Rule, ...]
    launch: Launch
    build: Build
    generator: str = ""

    @staticmethod
    def of(record: Record) -> "Instance":
        assert record.build
        parts = Computation.of(record.operation), Design(*(getattr(record, name) for name in _DESIGN))
        return Instance(record.name, *parts, record.rules, record.launch, record.build, record.generator)

    def record(self, target: str, operation: Operation) -> Record:
        own = {"rules": self.rules, "launch": self.launch, "build": self.build, "generator": self.generator}
        return Record(self.name, target, operation, **self.design._asdict() | own)


INSTANCE = Object(
    Instance,
    name=str,
    operation=OPERATION,
    design=Object(Design, **_DESIGN),
    rules=[RULE],
    launch=LAUNCH,
    build=BUILD,
    generator=str,
)
