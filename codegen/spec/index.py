"""A catalog's `index.json`.

Many instances have the same operation, rules or arguments. Each such part is stored once under `parts`, and an
instance holds its position there.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, TypeVar

from gemmery.codegen.spec.dtypes import DType
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.operation import Operand, Operation, Transform
from gemmery.codegen.spec.record import Argument, Build, Launch, Map, Record, Rule, Step

T = TypeVar("T")
FamilyKey = tuple[str, str]  # a target, and an operation's slug
FORMAT = 1
INDEX = "index.json"
_PARTS = ("operation", "rules", "launch", "build")
_PLAIN = tuple(field.name for field in fields(Record) if field.name not in _PARTS)


def dump(records: Iterable[Record]) -> str:
    parts: dict[str, int] = {}

    def part(value: object) -> int:
        return parts.setdefault(json.dumps(value), len(parts))

    rows = []
    for record in sorted(records, key=lambda record: record.name):
        assert record.build
        launch = record.launch
        row = {name: getattr(record, name) for name in _PLAIN} | {
            "operation": part(asdict(record.operation)),
            "rules": part(record.rules),
            "launch": part(launch._asdict() | {"arguments": part(launch.arguments), "row": part(launch.row)}),
            "build": record.build._asdict(),
        }
        rows.append(json.dumps(row))
    lines = ",\n".join
    return f'{{"format": {FORMAT},\n"parts": [\n{lines(parts)}\n],\n"instances": [\n{lines(rows)}\n]}}\n'


def load(folder: Path) -> list[Record]:
    return Index(folder).records()


def not_a_catalog(folder: object) -> GemmeryError:
    return GemmeryError(f"{folder} is not a catalog: it has no {INDEX}; make one with `gemmery build -o`")


class Index:
    """An index as it was read. Records are made only for the families that are asked for."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / INDEX
        self._rows: dict[FamilyKey, list[dict[str, Any]]] = {}
        self._families: dict[FamilyKey, list[Record]] = {}
        self._made: dict[tuple[object, int], Any] = {}
        with self._reading():
            document = json.loads(self._path.read_bytes())
            if document["format"] != FORMAT:
                raise GemmeryError(
                    f"{self._path} has format {document['format']} and this gemmery reads {FORMAT}; upgrade gemmery"
                )
            self._parts: list[Any] = document["parts"]
            for row in document["instances"]:
                self._rows.setdefault((row["target"], self._parts[row["operation"]]["slug"]), []).append(row)

    @property
    def keys(self) -> Iterable[FamilyKey]:
        return self._rows.keys()

    def family(self, key: FamilyKey) -> list[Record]:
        if key not in self._families:
            with self._reading():
                self._families.setdefault(key, list(map(self._record, self._rows.get(key, ()))))
        return self._families[key]

    def records(self) -> list[Record]:
        return sorted((record for key in self.keys for record in self.family(key)), key=lambda record: record.name)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, NotADirectoryError):
            raise not_a_catalog(self._path.parent) from None
        except OSError as error:
            raise GemmeryError(f"cannot read {self._path}: {error.strerror}") from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise GemmeryError(f"{self._path} is damaged ({error}); delete it and build the catalog again") from None

    def _record(self, row: dict[str, Any]) -> Record:
        typed: dict[str, Any] = {
            "tile": tuple(row["tile"]),
            "waves": tuple(row["waves"]),
            "cluster": tuple(row["cluster"]),
            "operation": self._part(_operation, row["operation"]),
            "rules": self._part(_rules, row["rules"]),
            "launch": self._part(self._launch, row["launch"]),
            "build": Build(**row["build"]),
        }
        return Record(**row | typed)

    def _part(self, make: Callable[[Any], T], position: int) -> T:
        if (make, position) not in self._made:
            self._made[make, position] = make(self._parts[position])
        made: T = self._made[make, position]
        return made

    def _launch(self, stored: Any) -> Launch:
        typed = {
            "definitions": _tuples(stored["definitions"]),
            "arguments": self._part(_arguments, stored["arguments"]),
            "row": self._part(_arguments, stored["row"]),
            "steps": tuple(Step(*step) for step in stored["steps"]),
        }
        return Launch(**stored | typed)


def _operation(stored: Any) -> Operation:
    typed = {
        "a": DType(stored["a"]),
        "b": DType(stored["b"]),
        "outs": tuple(map(DType, stored["outs"])),
        "factors": tuple(map(DType, stored["factors"])),
        "scale_block": _tuples(stored["scale_block"]),
        **{side: stored[side] and Transform(**_with_operands(stored[side])) for side in ("a_op", "b_op")},
    }
    return Operation(**_with_operands(stored) | typed)


def _rules(stored: Any) -> tuple[Rule, ...]:
    return tuple(Rule(*rule) for rule in stored)


def _arguments(stored: Any) -> tuple[Argument, ...]:
    return tuple(Argument(name, kind, value, box and Map(*_tuples(box))) for name, kind, value, box in stored)


def _with_operands(stored: dict[str, Any]) -> dict[str, Any]:
    operands = tuple(Operand(DType(dtype), axes) for dtype, axes in stored["operands"])
    return stored | {"operands": operands, "names": tuple(stored["names"])}


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
