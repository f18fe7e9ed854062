"""`gemm` and `plan`."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from gemmery import arrays
from gemmery.aliasing import OutputGuard, check_outputs
from gemmery.arrays import View
from gemmery.calls import (
    Options,
    bind_tensors,
    check_operands,
    make_outputs,
    prepare,
    read_options,
    read_stream,
    read_tensors,
)
from gemmery.codegen.spec.record import Record
from gemmery.forms import check_forms, forms_of
from gemmery.lookup import CatalogLike
from gemmery.replays import Outline, Replay, add_replay, remember, replay_of, split_call
from gemmery.tensors import Tensors, Value


class Prepared:
    """All that follows from a call's shapes, strides, alignment and options. It keeps none of the arrays alive."""

    def __init__(self, tensors: Tensors, options: Options, grouping: str) -> None:
        self.binding = bind_tensors(tensors, options, grouping)
        check_outputs(tensors, self.binding.in_place)
        self.execution = None if self.binding.empty else prepare([tensors], [self.binding], options)
        self.tensors = {
            key: value._replace(owner=None) if isinstance(value, View) else value
            for key, value in self.with_outputs(tensors).items()
        }
        self._guard = OutputGuard(self.tensors, self.binding.in_place)

    def with_outputs(self, tensors: Tensors) -> Tensors:
        a = tensors["a"]
        assert isinstance(a, View)
        return tensors if "out" in tensors else {**tensors, **self.binding.new_outputs(a.device)}

    def run(
        self, tensors: dict[str, Value], a: object, b: object, out: object, stream: tuple[int, bool], workspace: object
    ) -> Any:
        if out is None:
            results = make_outputs(tensors, self.binding, a, stream[0])
            out = results if len(results) > 1 else results[0]
        else:
            self._guard.check(tensors)
        device = None
        if execution := self.execution:
            execution.run((tensors,), a, *stream, workspace)
            device = execution.device
        inputs = (a, *b) if type(b) is tuple else (a, b)
        if isinstance(out, tuple):
            return tuple(arrays.finish(result, stream[0], device, inputs) for result in out)
        return arrays.finish(out, stream[0], device, inputs)

    def replay(self, tensors: Tensors, outline: Outline, given: tuple[Any, ...]) -> Replay | None:
        """For a call on which `run` has just succeeded."""
        return replay_of(self.execution, self._guard, tensors, outline, given) if self.execution else None


_prepared: dict[Hashable, Prepared] = {}
_replays: dict[Hashable, tuple[Replay, ...]] = {}


def forget_calls() -> None:
    """Calls choose their instances afresh. A `Plan` keeps the one that it has."""
    _prepared.clear()
    _replays.clear()


def prepared_for(tensors: Tensors, options: Options, grouping: str = "none") -> Prepared:
    """The same work is not done twice for calls that are alike."""
    try:
        found = _prepared.get(signature := (*forms_of(tensors), options))
    except TypeError:
        return Prepared(tensors, options, grouping)  # an option cannot be hashed; it is wrong, or a list of dtypes
    if found is None:
        found = Prepared(tensors, options, grouping)
        remember(_prepared, signature, found)
    return found


def gemm(
    a: Any,
    b: Any,
    *,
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
    """`epilogue(a @ b)`, for `a` of shape [..., M, K] and `b` of shape [K, N] or [..., K, N].

    `b` may be a pair of such matrices, whose products the epilogue reads as `acc0` and `acc1`.

    Args:
        epilogue: A named epilogue, or a formula over `acc` and the operands. A tuple gives several results.
        a_op: A formula over `a` and the operands, applied to each element of A on its way to the multiply.
        b_op: Likewise over `b`.
        operands: Numbers, or arrays that broadcast as in numpy: to the result, or in `a_op` and `b_op` to A and B.
        scales: A pair of f32 arrays, with a scale for each block of A and for each block of B.
        scale_block: The M, N and K of a block. (1, 128, 128) and (128, 128, 128) are told from the scales' shapes.
        out: Where the result goes, or a tuple of such arrays. It may be one of the epilogue's operands.
        out_dtype: The result's type, or a tuple of them.
        schedule: One of "tiles", "split_k", "stream_k", "split_k_atomic" and "stream_k_atomic".
        splits: Into how many parts a split-K schedule cuts K.
        instance: The name of the instance to run.
        catalog: The only catalog to look in. Nothing is compiled.
        device: "hip:0", "cuda:0" or "sim:gfx942", for arrays on the host.
        stream: A stream or its handle, in place of the current one. A framework still allocates a new result for
            its current stream, so give `out` too, or order the two streams.
        workspace: An array of at least `plan(...).workspace_bytes`, in place of one allocated for the call.
    """
    options = read_options(epilogue, a_op, b_op, scale_block, out_dtype, schedule, splits, instance, catalog, device)
    outline, given, numbers = split_call(a, b, out, None if operands is None else check_operands(operands), workspace)
    try:
        key = (outline, a.shape, given[1].shape, options) if scales is None else None
        replays = _replays.get(key, ())
    except (AttributeError, RuntimeError, TypeError):  # a or b has no shape, or an option cannot be hashed
        key, replays = None, ()
    for earlier in replays:
        if (result := earlier.run(given, numbers, out, stream)) is not None:
            return result
    on = read_stream(stream, a)
    tensors = read_tensors(a, b, out, operands, scales, on[0])
    prepared = prepared_for(tensors, options)
    result = prepared.run(tensors, a, b, out, on, workspace)
    if key and (replay := prepared.replay(tensors, outline, given)):
        add_replay(_replays, key, replay)
    return result


class Plan:
    """A GEMM, chosen and loaded. Shapes, strides and alignment are fixed; addresses and numbers are not."""

    def __init__(
        self, prepared: Prepared, operands: Mapping[str, Any], scales: Any, stream: Any, workspace: Any
    ) -> None:
        self._prepared, self._operands, self._scales = prepared, dict(operands), scales
        self._stream, self._workspace = stream, workspace
        self._accepted: list[object] = []  # the forms of the last call
        self._replays: dict[Hashable, tuple[Replay, ...]] = {}

    @property
    def instance(self) -> Record | None:
        """None if the result is empty, when nothing is launched."""
        return self._prepared.execution.record if self._prepared.execution else None

    @property
    def splits(self) -> int:
        return self._prepared.execution.runner.splits if self._prepared.execution else 1

    @property
    def workspace_bytes(self) -> int:
        return self._prepared.execution.runner.workspace_bytes if self._prepared.execution else 0

    def __repr__(self) -> str:
        shapes = ", ".join(map(str, self._prepared.binding.shapes.values()))
        return f"<plan for {shapes} by {self.instance.name if self.instance else 'no launch'}>"

    def __call__(
        self,
        a: Any,
        b: Any,
        *,
        out: Any = None,
        operands: Mapping[str, Any] | None = None,
        scales: Any = None,
        stream: Any = None,
        workspace: Any = None,
    ) -> Any:
        """Run on these arrays. Operands, scales, stream and workspace that are left out are those given to `plan`."""
        stream = self._stream if stream is None else stream
        workspace = self._workspace if workspace is None else workspace
        operands = self._operands if operands is None else {**self._operands, **check_operands(operands)}
        scales = self._scales if scales is None else scales
        outline, given, numbers = split_call(a, b, out, operands, workspace)
        for earlier in self._replays.get(outline, ()) if scales is None else ():
            if (result := earlier.run(given, numbers, out, stream)) is not None:
                return result
        on = read_stream(stream, a)
        tensors = read_tensors(a, b, out, operands, scales, on[0])
        if (forms := forms_of(tensors)) != self._accepted:
            check_forms(self._prepared.tensors, self._prepared.with_outputs(tensors))
            self._accepted = forms
        result = self._prepared.run(tensors, a, b, out, on, workspace)
        if scales is None and (replay := self._prepared.replay(tensors, outline, given)):
            add_replay(self._replays, outline, replay)
        return result


def plan(
    a: Any,
    b: Any,
    *,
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
) -> Plan:
    """Choose, compile and load what `gemm` would run with these arguments, without running it."""
    tensors = read_tensors(a, b, out, operands, scales, read_stream(stream, a)[0])
    options = read_options(epilogue, a_op, b_op, scale_block, out_dtype, schedule, splits, instance, catalog, device)
    return Plan(prepared_for(tensors, options), operands or {}, scales, stream, workspace)
