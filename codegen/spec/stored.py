"""Reading an instance's source and object. Each must lie inside its catalog, and match its hash."""

import hashlib
import os
import re
from pathlib import Path

from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.record import Build

BUILT = re.compile(r"sources/[0-9a-f]+\.(hip|cu|log)|objects/[0-9a-f]+\.(hsaco|cubin|json)")


def name_for(data: bytes) -> str:
    """A source is named by its own hash, so the index need not hold another."""
    return hashlib.sha256(data).hexdigest()[:24]


def read_object(folder: Path, build: Build) -> bytes:
    data = read(folder, build.object)
    if hashlib.sha256(data).hexdigest() != build.sha256:
        raise _altered(folder / build.object)
    return data


def read_source(folder: Path, build: Build) -> bytes:
    data = read(folder, build.source)
    if name_for(data) != Path(build.source).stem:
        raise _altered(folder / build.source)
    return data


def read(folder: Path, relative: str) -> bytes:
    path = located(folder, relative)
    try:
        if path.exists() and not path.is_file():  # a pipe would never answer
            raise _altered(path)
        return path.read_bytes()
    except OSError as error:
        raise GemmeryError(f"cannot read {path}: {error.strerror}; build the catalog again") from None


def located(folder: Path, relative: str) -> Path:
    """The file that an index names."""
    if not BUILT.fullmatch(relative):
        raise GemmeryError(f"the index of {folder} names {relative!r}, outside the catalog; build it again")
    return contained(folder, relative)


def contained(folder: Path, relative: str) -> Path:
    # `Path.resolve` raises on a loop of links. This leaves it to whoever opens the file.
    if not Path(os.path.realpath(folder / relative)).is_relative_to(os.path.realpath(folder)):
        raise GemmeryError(f"{folder / relative} is a link that leaves the catalog; use a copy made by `cp -rL`")
    return folder / relative


def _altered(path: Path) -> GemmeryError:
    return GemmeryError(f"{path} is truncated or altered; build the catalog again")
