"""Copying the matrices that TMA cannot read, for instances with `aligned = "copied"`.

Whether a matrix is copied is decided when a call is planned. A copy has its rows padded to 128 bytes, and lies in the
workspace after whatever else is there.
"""

from typing import NamedTuple

from gemmery.codegen.spec.access import MATRICES
from gemmery.codegen.spec.choices import Choices

COPY_THREADS, COPY_CHUNKS = 256, 4  # a thread of the copying kernel writes this many 16-byte chunks


class Copy(NamedTuple):
    """Expressions for what TMA is given: the matrix itself if it will do, or else its copy."""

    address: str
    row_bytes: str
    matrix_bytes: str


def copied_matrices(choices: Choices) -> list[str]:
    return [name for name in MATRICES if name in choices.operation.tensors] if choices.aligned == "copied" else []


def copy_definitions(choices: Choices, start: str) -> dict[str, str]:
    """Of each matrix `t`, `t_chunks` of 16 bytes go to `t_at` in the workspace. The last copy ends at `end`."""
    definitions: dict[str, str] = {}
    for name in copied_matrices(choices):
        tensor = choices.operation.tensors[name]
        outer, inner, size = tensor.axes[0], tensor.axes[1], tensor.dtype.size
        stride, step, limit = f"{name}_{outer}", f"{name}_g", 2**40 // size
        unfit = [f"{name}_{inner} != 1", f"{name} % 16 != 0", f"{stride} <= 0", f"{step} < 0"]
        unfit += [f"{stride} * {size} % 16 != 0", f"{step} * {size} % 16 != 0", f"max({stride}, {step}) >= {limit}"]
        definitions |= {
            f"{name}_copied": " or ".join(unfit),
            f"{name}_pitch": f"ceil_div({inner} * {size}, 128) * 8",
            f"{name}_chunks": f"{name}_copied * (1 + (batch - 1) * ({step} != 0)) * {outer} * {name}_pitch",
            f"{name}_at": start,
        }
        start = f"{name}_at + {name}_chunks * 16"
    return definitions | {"end": start}


def copy_of(choices: Choices, name: str) -> Copy:
    tensor = choices.operation.tensors[name]
    outer, size = tensor.axes[0], tensor.dtype.size

    def either(copy: str, original: str) -> str:
        return f"{name}_copied * ({copy}) + (1 - {name}_copied) * {original}"

    return Copy(
        either(f"workspace + {name}_at", name),
        either(f"{name}_pitch * 16", f"{name}_{outer} * {size}"),
        either(f"{outer} * {name}_pitch * 16", f"max({name}_g * {size}, 16)"),
    )
