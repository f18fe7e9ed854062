"""Writing to a catalog. Files appear by atomic rename, and the shared ones change only under a lock."""

import uuid
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock

from gemmery.codegen.spec import index, tunings
from gemmery.codegen.spec.record import Record
from gemmery.codegen.spec.tunings import Tuned


def lock(folder: Path) -> FileLock:
    """Over the index and the tuning results."""
    return FileLock(folder / ".locks" / "index")


def publish(folder: Path, records: Iterable[Record]) -> None:
    """Add built instances to the index, in place of any that have their names."""
    with lock(folder):
        exists = (folder / index.INDEX).exists()
        known = {record.name: record for record in index.load(folder)} if exists else {}
        merged = known | {record.name: record for record in records}
        if merged != known or not exists:
            write(folder / index.INDEX, index.dump(merged.values()).encode())


def store_results(folder: Path, results: Iterable[Tuned]) -> None:
    """Add tuning results, in place of any for the same card and problem."""
    with lock(folder):
        merged = {result.key: result for result in (*tunings.load(folder), *results)}
        write(folder / tunings.FILE, tunings.dump(merged.values()).encode())
        (folder / index.INDEX).touch()  # a program that has the catalog open looks only at the index's date


def write(path: Path, data: bytes) -> None:
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
