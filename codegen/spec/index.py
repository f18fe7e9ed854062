"""A catalog's `index.json`.

Many instances have the same operation, rules or arguments. Each such part is stored once under `parts`, and an
instance holds its position there.
"""

import functools
import json
from collections.abc import Iterable
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from gemmery.codegen.spec.dtypes import DType
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.operation import Operand, Operation, Transform
from gemmery.codegen.spec.record import Argument, Build, Launch, Map, Record, Rule, Step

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
    path = folder / INDEX
    try:
        document = json.loads(path.read_bytes())
        if document["format"] != FORMAT:
            raise GemmeryError(
                f"{path} has format {document['format']} and this gemmery reads {FORMAT}; upgrade gemmery"
            )
        return _records(document["parts"], document["instances"])
    except (FileNotFoundError, NotADirectoryError):
        raise not_a_catalog(folder) from None
    except OSError as error:
        raise GemmeryError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise GemmeryError(f"{path} is damaged ({error}); delete it and build the catalog again") from None


def not_a_catalog(folder: object) -> GemmeryError:
    return GemmeryError(f"{folder} is not a catalog: it has no {INDEX}; make one with `gemmery build -o`")


def _records(parts: list[Any], rows: list[dict[str, Any]]) -> list[Record]:
    @functools.cache
    def operation(position: int) -> Operation:
        stored = parts[position]
        typed = {
            "a": DType(stored["a"]),
            "b": DType(stored["b"]),
            "outs": tuple(map(DType, stored["outs"])),
            "factors": tuple(map(DType, stored["factors"])),
            "scale_block": _tuples(stored["scale_block"]),
            **{side: stored[side] and Transform(**_with_operands(stored[side])) for side in ("a_op", "b_op")},
        }
        return Operation(**_with_operands(stored) | typed)

    @functools.cache
    def rules(position: int) -> tuple[Rule, ...]:
        return tuple(Rule(*rule) for rule in parts[position])

    @functools.cache
    def arguments(position: int) -> tuple[Argument, ...]:
        return tuple(
            Argument(name, kind, value, box and Map(*_tuples(box))) for name, kind, value, box in parts[position]
        )

    @functools.cache
    def launch(position: int) -> Launch:
        stored = parts[position]
        typed = {
            "definitions": _tuples(stored["definitions"]),
            "arguments": arguments(stored["arguments"]),
            "row": arguments(stored["row"]),
            "steps": tuple(Step(*step) for step in stored["steps"]),
        }
        return Launch(**stored | typed)

    records = []
    for row in rows:
        row |= {name: tuple(row[name]) for name in ("tile", "waves", "cluster")}
        row |= {"operation": operation(row["operation"]), "rules": rules(row["rules"]), "launch": launch(row["launch"])}
        row["build"] = Build(**row["build"])
        records.append(Record(**row))
    return records


def _with_operands(stored: dict[str, Any]) -> dict[str, Any]:
    operands = tuple(Operand(DType(dtype), axes) for dtype, axes in stored["operands"])
    return stored | {"operands": operands, "names": tuple(stored["names"])}


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
