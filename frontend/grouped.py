"""`grouped_gemm`: many problems in one launch."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from gemmery import arrays
from gemmery.aliasing import check_across_groups, check_outputs
from gemmery.block_scales import find_block
from gemmery.calls import (
    Options,
    bind_tensors,
    check_operands,
    common_home,
    make_outputs,
    prepare,
    read_options,
    read_stream,
    read_tensors,
)
from gemmery.codegen.spec.dtypes import DType
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.lookup import CatalogLike
from gemmery.plans import prepared_for


def grouped_gemm(
    a: Any,
    b: Any,
    *,
    offsets: Any = None,
    epilogue: str | None = None,
    a_op: str | None = None,
    b_op: str | None = None,
    operands: Mapping[str, Any] | None = None,
    scales: Any = None,
    scale_block: Sequence[int] | None = None,
    out: Any = None,
    out_dtype: Any = None,
    schedule: str | None = None,
    splits: int | None = None,
    instance: str | None = None,
    catalog: CatalogLike | None = None,
    device: str | None = None,
    stream: Any = None,
    workspace: Any = None,
) -> Any:
    """Several GEMMs in one launch. The other keywords are those of `gemm`.

    As lists: `a` and `b` hold a matrix for each group, of any sizes and strides, and the result is a list. An operand
    is one value for all or a list, and `out` is a list. For two weights, `b` is a list of pairs. `scales` is a list of
    pairs, or `(sa, sb)` where each is one array for all or a list.

    Packed: `a` is [T, K], `b` is [G, K, N], and `offsets` is i32[G], on the same device. Group g's rows end at
    `offsets[g]`. The result is [T, N]; rows after the last group are not written. An operand of shape [G, 1, N] has a
    row for each group, as has a column reduction. The blocks of `sa` run over all T rows, and `sb` is [G, ...].
    """
    options = read_options(epilogue, a_op, b_op, scale_block, out_dtype, schedule, splits, instance, catalog, device)
    if offsets is None:
        named = {} if operands is None else check_operands(operands)
        return _lists(a, b, named, scales, out, options, stream, workspace)
    on = read_stream(stream, a)
    tensors = read_tensors(a, b, out, operands, scales, on[0])
    ends = tensors["offsets"] = arrays.view(offsets, "offsets", on[0])
    weights = tensors["b"]
    assert isinstance(weights, arrays.View)
    if len(weights.shape) == 3 and (ends.dtype != DType.I32 or ends.shape != weights.shape[:1]):
        raise GemmeryError(
            f"offsets is {ends.dtype} {ends.shape} and b has {weights.shape[0]} groups; "
            "give i32 with each group's end row"
        )
    return prepared_for(tensors, options, "packed").run(tensors, a, b, out, on, workspace)


def _lists(
    a: Any, b: Any, operands: Mapping[str, Any], scales: Any, out: Any, options: Options, stream: Any, workspace: Any
) -> list[Any]:
    if not isinstance(a, list | tuple) or not isinstance(b, list | tuple):
        raise GemmeryError("give a and b as lists with a matrix for each group, or as packed arrays with `offsets`")
    count = len(a)
    rights, outs = _each("b", b, count), _each("out", out, count)
    if out is not None and not isinstance(out, list | tuple):
        raise GemmeryError("out is one array; give a list with one for each group")
    per_group = {name: _each(f"operand {name!r}", value, count) for name, value in operands.items()}
    pairs = _scales_of_each(scales, count)
    if not count:
        return []

    on = read_stream(stream, a[0])
    read = []
    for index in range(count):
        with _naming_group(index):
            own = {name: values[index] for name, values in per_group.items()}
            read.append(read_tensors(a[index], rights[index], outs[index], own, pairs[index], on[0]))
    common_home(read)
    options = options._replace(scale_block=find_block(read, options.scale_block))

    groups, bindings, results = [], [], []
    for index, tensors in enumerate(read):
        with _naming_group(index):
            binding = bind_tensors(tensors, options, "list")
            check_outputs(tensors, binding.in_place)
        given = outs[index] if isinstance(outs[index], tuple) else (outs[index],)
        results.append(make_outputs(tensors, binding, a[index], on[0]) if outs[index] is None else given)
        if not binding.empty:
            groups.append(tensors)
            bindings.append(binding)

    execution = None
    if groups:
        if out is not None:
            check_across_groups(groups)
        execution = prepare(groups, bindings, options)
        execution.run(groups, a[0], *on, workspace)
    device = execution.device if execution else None
    finished = [tuple(arrays.finish(result, on[0], device, (a[0], b[0])) for result in group) for group in results]
    return [group if len(group) > 1 else group[0] for group in finished]


@contextmanager
def _naming_group(index: int) -> Iterator[None]:
    try:
        yield
    except GemmeryError as error:
        raise GemmeryError(f"group {index}: {error}") from None


def _scales_of_each(scales: Any, count: int) -> Sequence[Any]:
    if isinstance(scales, tuple) and len(scales) == 2 and not isinstance(scales[0], tuple):
        return list(zip(_each("sa", scales[0], count), _each("sb", scales[1], count), strict=True))
    return _each("scales", scales, count)


def _each(name: str, value: Any, count: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise GemmeryError(f"{name} has {len(value)} entries and a has {count}; give one for each group")
    return value
