"""A checkpoint's tensors, in one safetensors file or several."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from gemmery.codegen.spec.errors import GemmeryError

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


class Shards(Mapping[str, Tensor]):
    """The files are mapped, so a tensor takes no memory until it is read."""

    def __init__(self, folder: Path) -> None:
        self._files: dict[str, Any] = {}
        for file, listed in _files(folder).items():
            try:
                opened = safe_open(file, "pt")
            except (SafetensorError, OSError) as error:
                remedy = "download it again, or in a Git clone run `git lfs pull`"
                raise GemmeryError(f"cannot read {file} ({error}); {remedy}") from None
            held = opened.keys()
            if lacking := sorted(set(listed) - set(held)):
                raise GemmeryError(f"{file} lacks {lacking[0]}, which {_INDEX} puts there; download both again")
            self._files |= dict.fromkeys(listed or held, opened)

    def __getitem__(self, key: str) -> Tensor:
        return self._files[key].get_tensor(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def _files(folder: Path) -> dict[Path, list[str]]:
    """Each, with the tensors that the index puts in it."""
    single, index = folder / _SINGLE, folder / _INDEX
    files = _indexed(index) if index.exists() else {}
    if not single.exists():
        if not files and len(found := list(folder.glob("*.safetensors"))) != 1:
            raise GemmeryError(
                f"it has neither {_SINGLE} nor {_INDEX}; download them, or save the model as safetensors"
            )
        return files or {found[0]: []}
    # Saving in shards leaves an earlier single file. Saving in one file leaves the index, but removes its shards.
    if not files or not all(file.exists() for file in files):
        return {single: []}
    if single not in files:
        raise GemmeryError(f"it has both {_SINGLE} and the shards in {_INDEX}; remove the one that is out of date")
    return files


def _indexed(index: Path) -> dict[Path, list[str]]:
    files: dict[Path, list[str]] = {}
    try:
        for key, name in json.loads(index.read_text(encoding="utf-8-sig"))["weight_map"].items():
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise ValueError(f"{name} is outside its folder")
            files.setdefault(index.parent / name, []).append(key)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise GemmeryError(f"cannot read {index} ({error}); download it again") from None
    return files
