"""The arguments that several commands share."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.record import Record
from gemmery.codegen.spec.targets import find_target
from gemmery.runtime.catalog import Catalog

CatalogPath = Annotated[Path, Argument(metavar="CATALOG", help="A folder that `gemmery build` made.")]
Patterns = Annotated[
    list[str] | None, Argument(metavar="[TEXT]...", help="Only the instances whose names hold each of these.")
]
Json = Annotated[bool, Option("--json", help="Print JSON, and nothing else.")]
Jobs = Annotated[int | None, Option("--jobs", "-j", min=1, help="How many at once. Default: one for each core.")]
DeviceName = Annotated[
    str | None,
    Option("--device", help="hip:0, cuda:0 or sim:gfx942. Default: a GPU of the target, or else its simulator."),
]
OnlyTarget = Annotated[str | None, Option("--target", help="Only this target's instances.")]

# Those that describe a problem.
M = Annotated[int, Option("-m", "-M", help="Rows of A and of the output.")]
N = Annotated[int, Option("-n", "-N", help="Columns of B and of the output.")]
K = Annotated[int, Option("-k", "-K", help="Columns of A and rows of B.")]
TargetName = Annotated[str | None, Option("--target", help="As gfx942. Default: the catalog's, if it has only one.")]
Dtype = Annotated[str, Option("--dtype", help="A's and B's type, or each one's as in 'f16 x i8'.")]
Layout = Annotated[str, Option("--layout", help="r or c for A, B and the output.")]
Epilogue = Annotated[str | None, Option("--epilogue", help="A named epilogue, or a formula as 'relu(acc + bias)'.")]
AOp = Annotated[str | None, Option("--a-op", help="A formula for each element of A, as 'a * scale'.")]
BOp = Annotated[str | None, Option("--b-op", help="A formula for each element of B, as '(b - zero) * scale'.")]
ScaleBlock = Annotated[str | None, Option("--scale-block", metavar="MxNxK", help="Block scales, as 1x128x128.")]
Operands = Annotated[
    list[str] | None, Option("--operand", metavar="NAME=DECL", help="An operand, as 'bias=f16[n]'. May be repeated.")
]
OutDtype = Annotated[str | None, Option("--out-dtype", help="The output's type; for several results, as f16,f32.")]
Leading = Annotated[int | None, Option(help="A leading dimension, in elements. Default: packed.")]
Alignment = Annotated[int, Option("--alignment", help="Of every array's first element, in bytes.")]
Batch = Annotated[int, Option("--batch", help="Problems in a batch.")]
Groups = Annotated[int | None, Option("--groups", help="Groups, whose rows add up to M.")]
Packed = Annotated[bool, Option("--packed/--list", help="Whether groups are packed rows with offsets, or a list.")]
Schedule = Annotated[str | None, Option("--schedule", help="Only this schedule. Atomic ones must be asked for.")]
Splits = Annotated[int | None, Option("--splits", help="Into how many parts split-K cuts K.")]


def parse_operands(declarations: Iterable[str] | None) -> dict[str, str]:
    operands = {}
    for text in declarations or ():
        name, _, kind = (part.strip() for part in text.partition("="))
        if not name or not kind:
            raise GemmeryError(f"--operand {text!r} is not NAME=DECL; write it as 'bias=f16[n]'")
        operands[name] = kind
    return operands


def parse_out_dtypes(text: str | None) -> list[str] | None:
    return text.split(",") if text else None


def parse_scale_block(text: str | None) -> list[int] | None:
    if text is not None and not re.fullmatch(r"\d+[x,]\d+[x,]\d+", text):
        raise GemmeryError(f"--scale-block {text!r} is not MxNxK; write it as 1x128x128")
    return [int(size) for size in re.split("[x,]", text)] if text else None


def sole_target(catalog: Catalog) -> str:
    targets = sorted({record.target for record in catalog})
    if len(targets) != 1:
        raise GemmeryError(f"{catalog.path} is built for {', '.join(targets) or 'no target'}; name one with --target")
    return targets[0]


def matching(catalog: Catalog, patterns: Iterable[str] | None, target: str | None) -> list[Record]:
    wanted = target and find_target(target).name
    return [
        record
        for record in catalog
        if wanted in (None, record.target) and all(text in record.name for text in patterns or ())
    ]
