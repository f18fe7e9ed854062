"""Copying the matrices that TMA cannot read, for instances with `aligned = "copied"`, and gathering A's rows.

Whether a matrix is copied is decided when a call is planned. A copy has its rows padded to 128 bytes, and lies in the
workspace after whatever else is there.
"""

from collections.abc import Mapping

from gemmery.codegen.kernels.choices import Choices
from gemmery.codegen.kernels.geometry import UnworkableError
from gemmery.codegen.kernels.launch import WORKSPACE
from gemmery.codegen.spec.operation import Operation
from gemmery.codegen.spec.record import Argument, Launch, Step
from gemmery.codegen.spec.tensors import Role, Tensor

COPY_THREADS, COPY_CHUNKS = 256, 4  # a thread of the copying kernel writes this many 16-byte chunks
GATHER_THREADS = 128
GATHERED = "workspace + a_at", "a_pitch * 16", "m * a_pitch * 16"  # as `copy_of` gives them


def can_copy(operation: Operation) -> bool:
    return not operation.groups.listed and operation.groups.ragged != "k"


def copied_matrices(choices: Choices) -> dict[str, Tensor]:
    matrices = choices.operation.having(Role.MATRIX) if choices.aligned == "copied" else {}
    return {name: tensor for name, tensor in matrices.items() if not tensor.indexed_axis}


def check_gather(operation: Operation) -> None:
    if any(one.indexed_axis for one in operation.tensors.values()) and not operation.groups.gathers:
        raise UnworkableError("pipeline", "tma takes indexed rows only as the A of packed groups; use prefetch")
    if operation.groups.gathers and operation.a.order != "r":
        raise UnworkableError("layout", "indexed rows must run along K; transpose A")
    if operation.groups.gathers and operation.a.scales and not operation.groups.sorts:
        raise UnworkableError("pipeline", "tma has no scale for an index that names no row; use prefetch")


def with_gather(launch: Launch, a: Tensor) -> Launch:
    """TMA cannot pick rows, so a kernel ahead of it lays them out at `a_at` in the workspace."""
    own = {"a_pitch": f"ceil_div(k * {a.dtype.size}, 128) * 8", "a_at": launch.workspace}
    main = [step.kernel for step in launch.steps].index("gemm")
    return launch._replace(
        definitions=(*launch.definitions, *own.items()),
        workspace="a_at + m * a_pitch * 16",
        arguments=tuple(dict.fromkeys((*launch.arguments, WORKSPACE, *(Argument(name, "i64", name) for name in own)))),
        steps=(*launch.steps[:main], Step("gather", "m", GATHER_THREADS, 0, overlap=True), *launch.steps[main:]),
    )


def with_copies(launch: Launch, copied: Mapping[str, Tensor]) -> Launch:
    """Of each matrix `t`, `t_chunks` of 16 bytes go to `t_at` in the workspace. The last copy ends at `end`."""
    definitions, start = dict(launch.definitions), launch.workspace
    for name, tensor in copied.items():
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
    parts = (f"{name}_{part}" for name in copied for part in ("chunks", "pitch", "at"))
    arguments = (*launch.arguments, WORKSPACE, *(Argument(name, "i64", name) for name in parts))
    blocks = " + ".join(f"ceil_div({name}_chunks, {COPY_THREADS * COPY_CHUNKS})" for name in copied)
    main = [step.kernel for step in launch.steps].index("gemm")
    return launch._replace(
        definitions=(*definitions.items(), ("end", start)),
        workspace="end",
        arguments=tuple(dict.fromkeys(arguments)),
        steps=(*launch.steps[:main], Step("copy", blocks, COPY_THREADS, 0, overlap=True), *launch.steps[main:]),
    )


def copy_of(name: str, tensor: Tensor, own: tuple[str, str, str]) -> tuple[str, ...]:
    """The address, and the bytes of a row and of a matrix, that TMA is given: its `own` if they will do."""
    copy = f"workspace + {name}_at", f"{name}_pitch * 16", f"{tensor.axes[0]} * {name}_pitch * 16"
    return tuple(f"{name}_copied * ({new}) + (1 - {name}_copied) * {old}" for new, old in zip(copy, own, strict=True))
