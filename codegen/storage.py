"""Writing to a catalog. Files appear by atomic rename, and the shared ones change only under a lock."""

import hashlib
import json
import re
import uuid
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock

from gemmery.codegen.spec import index, tunings
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.record import Build, Record
from gemmery.codegen.spec.tunings import Tuned

FOLDERS = ("sources", "objects", ".locks")
_BUILT = re.compile(r"sources/[0-9a-f]+\.(hip|cu|log)|objects/[0-9a-f]+\.(hsaco|cubin|json)")
_DRAFT = re.compile(r"\.[0-9a-f]{32}\.tmp")


def lock(folder: Path) -> FileLock:
    """Over the index and the tuning results, and over deleting any file."""
    return FileLock(folder / ".locks" / "index")


def publish(folder: Path, records: Iterable[Record]) -> None:
    """Add built instances to the index, in place of any that have their names."""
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


def store_results(folder: Path, results: Iterable[Tuned]) -> None:
    """Add tuning results, in place of any for the same card and problem."""
    with lock(folder):
        merged = {result.key: result for result in (*tunings.load(folder), *results)}
        write(folder / tunings.FILE, tunings.dump(merged.values()).encode())
        if (folder / index.INDEX).exists():
            (folder / index.INDEX).touch()  # a program that has the catalog open looks only at the index's date


def files_of(record: Record) -> tuple[str, str, str]:
    """Its source, object and receipt."""
    build = _build_of(record)
    return build.source, build.object, str(Path(build.object).with_suffix(".json"))


def check_contained(folder: Path, records: Iterable[Record] = ()) -> None:
    """Refuse a catalog whose own files, or whose records' files, lie elsewhere."""
    paths = [index.INDEX, tunings.FILE, *FOLDERS, ".locks/index"]
    for build in map(_build_of, records):
        for path in (build.source, build.object):
            if not _BUILT.fullmatch(str(path)):
                raise GemmeryError(f"the index of {folder} names {path}, outside the catalog; build it again")
            paths.append(path)
    root = folder.resolve()
    for path in paths:
        if not (root / path).resolve().is_relative_to(root):
            raise GemmeryError(f"{folder / path} is a link that leaves the catalog; use a copy made by `cp -rL`")


def read_build(folder: Path, record: Record) -> dict[str, bytes]:
    """What each of `files_of` must hold. The object is checked against its hash."""
    build = _build_of(record)
    try:
        source, binary = (folder / build.source).read_bytes(), (folder / build.object).read_bytes()
    except OSError as error:
        raise GemmeryError(f"cannot read {error.filename}: {error.strerror}; build that catalog again") from None
    if hashlib.sha256(binary).hexdigest() != build.sha256:
        raise GemmeryError(f"{folder / build.object} is truncated or altered; build that catalog again")
    return dict(zip(files_of(record), (source, binary, json.dumps(build._asdict()).encode()), strict=True))


def leftovers(folder: Path, records: Iterable[Record]) -> list[Path]:
    """The files that builders made and that none of the records needs. Anything else in the folder is the user's."""
    needed = {path for record in records for path in files_of(record)}
    found = []
    for path in (*folder.glob("*"), *folder.glob("sources/*"), *folder.glob("objects/*")):
        relative = path.relative_to(folder).as_posix()
        if relative not in needed and (_BUILT.fullmatch(relative) or _DRAFT.fullmatch(path.name)):
            found.append(path)
    return found


def _build_of(record: Record) -> Build:
    assert record.build
    return record.build


def write(path: Path, data: bytes) -> None:
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
