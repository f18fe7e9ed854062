"""The epilogues that have a name, read from instances/epilogues.toml."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from types import MappingProxyType


@dataclass(frozen=True)
class NamedEpilogue:
    """A formula, and the types that it is usually given."""

    formula: str
    operands: Mapping[str, str]  # in order of first use; "[n]" and "[m,n]" have the output's dtype, "f32" is a scalar
    out: str | None = None  # the output's dtype, where the epilogue sets its own


@cache
def named_epilogues() -> Mapping[str, NamedEpilogue]:
    rows = tomllib.loads(files("gemmery.instances").joinpath("epilogues.toml").read_text(encoding="utf-8"))
    return MappingProxyType(
        {
            name: NamedEpilogue(row["formula"], MappingProxyType(row.get("operands", {})), row.get("out"))
            for name, row in rows.items()
        }
    )
