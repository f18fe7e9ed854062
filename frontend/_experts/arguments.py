"""A layer's arguments, read and checked."""

from typing import Any, NamedTuple

from gemmery._calls import arrays
from gemmery._calls.arguments import Arguments, Given, arrange, read_group
from gemmery._calls.choosing import Options
from gemmery._calls.quantized import in_elements, keyed_parts
from gemmery._calls.tensors import DOWN, IDS, OUT, SECOND_B, WEIGHTS, A, B, Key, Tensors, Value, views_in
from gemmery._quantized.matrix import Quantized
from gemmery.codegen.spec.dtypes import DType
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.factors import can_be_result
from gemmery.codegen.spec.formats import Format, Stored
from gemmery.codegen.spec.routing import ID_TYPES, WEIGHT_TYPES

GATED = "silu(acc0) * acc1"


class LayerArguments(NamedTuple):
    """All that may differ between calls of one plan."""

    x: Any
    up: Any
    down: Any
    ids: Any
    weights: Any
    out: Any
    operands: Any
    workspace: Any
    stream: Any


class LayerOptions(NamedTuple):
    first: Options  # those of the first GEMM, whose result is the hidden values
    down_epilogue: str | None
    out_dtype: object

    @property
    def second(self) -> Options:
        return self.first._replace(grouping="combine", epilogue=self.down_epilogue, out_dtype=self.out_dtype)


class LayerCall(NamedTuple):
    """A call whose arrays have been read. `x` has A's key, and `up` B's."""

    arguments: LayerArguments
    given: Given
    tensors: dict[Key, Value]
    stream: int
    own_stream: bool


def _in_layer(error: GemmeryError) -> GemmeryError:
    return GemmeryError(f"{error} (a is the layer's x, and b its up)")


def keyed(arguments: LayerArguments) -> Given:
    x, up, down, ids, weights, out, operands, *_ = arguments
    if isinstance(down, tuple | list) or isinstance(out, tuple | list | Quantized):
        raise GemmeryError("down is one weight, and out one array; only up may be a pair")
    up = tuple(up) if isinstance(up, list) else up
    try:
        (given,) = arrange(Arguments(x, up, out, operands, None, None, None, None), False)
    except GemmeryError as error:
        raise _in_layer(error) from None
    given |= dict(keyed_parts(DOWN, down)) if isinstance(down, Quantized) else {DOWN: down}
    return given | {IDS: ids, WEIGHTS: weights}


def read_layer(arguments: LayerArguments) -> LayerCall:
    given = keyed(arguments)
    stream, own_stream = arrays.read_stream(arguments.stream, given[A])
    try:
        tensors = read_group(given, stream)
    except GemmeryError as error:
        raise _in_layer(error) from None
    return LayerCall(arguments, given, tensors, stream, own_stream)


def hidden_type(x: Stored, out_dtype: object) -> Stored:
    """That of what passes between the GEMMs: x's, or a 16-bit float if no GEMM can write x's format."""
    if not isinstance(x, Format) or can_be_result(x):
        return x
    return DType.F16 if out_dtype is not None and DType.parse(out_dtype) == DType.F16 else DType.BF16


class Sizes(NamedTuple):
    tokens: int
    top: int
    experts: int
    width: int  # of the result


def sizes_of(tensors: Tensors) -> Sizes:
    """Raises, unless the shapes and types make a layer."""
    views = {key: in_elements(B if key == DOWN else key, view) for key, view in views_in(tensors) if not key.part}
    x, up, down, ids, weights = (views[key].shape for key in (A, B, DOWN, IDS, WEIGHTS))
    if (len(up), len(down)) == (3, 3) and SECOND_B not in views and x[1:] == up[1:2] and up[2] == 2 * down[1] > 0:
        raise GemmeryError(
            f"up has shape {up}, twice as wide as down {down} takes; give its gate and up halves as a pair, "
            f"as (up[..., :{down[1]}], up[..., {down[1]}:])"
        )
    if (len(x), len(up), len(down)) != (2, 3, 3) or x[1] != up[1] or (up[0], up[2]) != down[:2]:
        raise GemmeryError(
            f"x has shape {x}, up {up} and down {down}; give [T, H], [G, H, I] and [G, I, H], "
            "which for weights that are stored as a Linear's are their transposes, as up.mT"
        )
    if SECOND_B in views and views[SECOND_B].shape != up:
        raise GemmeryError(f"up is a pair of shapes {up} and {views[SECOND_B].shape}; give two of one shape")
    if not up[2]:
        raise GemmeryError(f"up has shape {up}, so the experts have no hidden values; make I at least 1")
    if len(ids) != 2 or ids[0] != x[0] or weights != ids:
        raise GemmeryError(f"ids has shape {ids} and weights {weights}; give both as [T, top], where T is {x[0]}")
    for key, types in ((IDS, ID_TYPES), (WEIGHTS, WEIGHT_TYPES)):
        if views[key].dtype.numpy.name not in types:
            raise GemmeryError(f"{key} is {views[key].dtype}; convert it to one of {', '.join(types)}")
    if OUT in views and views[OUT].shape != (x[0], down[2]):
        raise GemmeryError(f"out has shape {views[OUT].shape} and the result {(x[0], down[2])}; make them the same")
    for key, view in views.items():
        if key.keyword == "operands" and view.shape[-2:-1] not in ((), (1,)):
            raise GemmeryError(
                f"{key} has shape {view.shape}, and a layer's operands do not vary by token; "
                f"give [N] for all experts, or [G, 1, N] for each, as {key.at}[:, None] is"
            )
    return Sizes(*ids, up[0], down[2])
