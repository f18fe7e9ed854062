"""Writing to a catalog. Files appear by atomic rename, and the shared ones change only under a lock."""

import errno
import json
import os
import re
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path

from filelock import FileLock

from gemmery.codegen.spec import index, stored, tunings
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.record import Build, Record
from gemmery.codegen.spec.tunings import Tuned

FOLDERS = ("sources", "objects", ".locks")
_DRAFT = re.compile(r"\.[0-9a-f]{32}\.tmp")


def lock(folder: Path) -> FileLock:
    """Over the index and the tuning results, and over deleting any file."""
    return FileLock(folder / ".locks" / "index")


def publish(folder: Path, records: Sequence[Record]) -> None:
    """Add built instances to the index, in place of any that have their names."""
    if _lists(folder, records):  # asked without the lock, which a read-only folder cannot give
        return
    with lock(folder):
        exists = (folder / index.INDEX).exists()
        known = {record.name: record for record in index.load(folder)} if exists else {}
        changed = {record.name: record for record in records if known.get(record.name) != record}
        for record in changed.values():
            # Until the index names them, a builder's files look like leftovers.
            if not all((folder / path).exists() for path in files_of(record)[:2]):
                raise GemmeryError(f"{folder} was pruned while {record.name} was being built; build again")
        if changed or not exists:
            write(folder / index.INDEX, index.dump((known | changed).values()).encode())


def _lists(folder: Path, records: Iterable[Record]) -> bool:
    if not (folder / index.INDEX).exists():
        return False
    wanted, held = set(records), index.Index(folder)
    keys = {(record.target, record.operation.slug) for record in wanted}
    return wanted <= {record for key in keys for record in held.family(key)}


def store_results(folder: Path, results: Iterable[Tuned]) -> None:
    """Add tuning results, in place of any for the same card and problem."""
    check_contained(folder)
    try:
        with lock(folder):
            merged = {result.key: result for result in (*tunings.load(folder), *results)}
            write(folder / tunings.FILE, tunings.dump(merged.values()).encode())
            if (folder / index.INDEX).exists():
                (folder / index.INDEX).touch()  # a program that has the catalog open looks only at the index's date
    except OSError as error:
        raise GemmeryError(f"cannot write to {folder}: {cause_and_remedy(error, 'tune a writable copy')}") from None


def files_of(record: Record) -> tuple[str, str, str]:
    """Its source, object and receipt."""
    build = _build_of(record)
    return build.source, build.object, str(Path(build.object).with_suffix(".json"))


def check_contained(folder: Path, records: Iterable[Record] = ()) -> None:
    """Refuse a catalog whose own files, or whose records' files, lie elsewhere."""
    for path in (index.INDEX, tunings.FILE, *FOLDERS, ".locks/index"):
        stored.contained(folder, path)
    for build in map(_build_of, records):
        stored.located(folder, build.source)
        stored.located(folder, build.object)


def read_build(folder: Path, record: Record) -> dict[str, bytes]:
    """What each of `files_of` must hold. The source and the object are checked against their hashes."""
    build = _build_of(record)
    source, binary = stored.read_source(folder, build), stored.read_object(folder, build)
    return dict(zip(files_of(record), (source, binary, json.dumps(build._asdict()).encode()), strict=True))


def leftovers(folder: Path, records: Iterable[Record]) -> list[Path]:
    """The files that builders made and that none of the records needs. Anything else in the folder is the user's."""
    needed = {path for record in records for path in files_of(record)}
    found = []
    for path in (*folder.glob("*"), *folder.glob("sources/*"), *folder.glob("objects/*")):
        relative = path.relative_to(folder).as_posix()
        if relative not in needed and (stored.BUILT.fullmatch(relative) or _DRAFT.fullmatch(path.name)):
            found.append(path)
    return found


def _build_of(record: Record) -> Build:
    assert record.build
    return record.build


def cause_and_remedy(error: OSError, unless_full: str) -> str:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return f"{error.strerror}; {'free some space and try again' if full else unless_full}"


def write(path: Path, data: bytes) -> None:
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())  # or a power cut may keep the rename and lose the contents
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
