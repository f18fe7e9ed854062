"""`gemm` and `plan`."""

import threading
from collections.abc import Hashable, Mapping
from typing import Any

from gemmery import arrays
from gemmery.arrays import View
from gemmery.binding import Value
from gemmery.calls import Options, bind_tensors, make_outputs, prepare, read_stream, read_tensors
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.record import Record
from gemmery.execution import Tensors, check_outputs, label
from gemmery.lookup import CatalogLike
from gemmery.runtime.request import check_schedule
from gemmery.settings import Settings

_REMEMBERED = 4096


class Prepared:
    """All that follows from a call's shapes, strides, alignment and options."""

    def __init__(self, tensors: Tensors, options: Options, grouping: str) -> None:
        self.binding = bind_tensors(tensors, options, grouping)
        check_outputs(tensors)
        check_schedule(options.schedule, options.splits)
        self.execution = None if self.binding.empty else prepare([tensors], [self.binding], options)
        self._harmless: object = None  # the last addresses at which the outputs were found to overlap nothing

    def run(
        self, tensors: dict[str, Value], a: object, b: object, out: object, stream: tuple[int, bool], workspace: object
    ) -> Any:
        if out is None:
            results = make_outputs(tensors, self.binding, a, stream[0])
        else:
            results = out if isinstance(out, tuple) else (out,)
            self._check_overlap(tensors)
        if self.execution:
            self.execution.run((tensors,), a, *stream, workspace)
        device = self.execution.device if self.execution else None
        finished = [arrays.finish(result, stream[0], device, (a, b)) for result in results]
        return tuple(finished) if len(finished) > 1 or isinstance(out, tuple) else finished[0]

    def _check_overlap(self, tensors: Tensors) -> None:
        places = [(value.address, value.writable) for value in tensors.values() if isinstance(value, View)]
        if places != self._harmless:
            check_outputs(tensors)
            self._harmless = places


_prepared: dict[Hashable, Prepared] = {}
_lock = threading.Lock()


def prepared_for(tensors: Tensors, options: Options, grouping: str = "none") -> Prepared:
    """The same work is not done twice for calls that are alike."""
    key = [
        (key, value[1:5], value.address % 16) if isinstance(value, View) else (key, type(value))
        for key, value in tensors.items()
    ]
    try:
        found = _prepared.get(signature := (*key, options))
    except TypeError:
        return Prepared(tensors, options, grouping)  # an option cannot be hashed; it is wrong, or a list of dtypes
    if found is None:
        found = Prepared(tensors, options, grouping)
        with _lock:
            if len(_prepared) >= _REMEMBERED:
                del _prepared[next(iter(_prepared))]
            _prepared[signature] = found
    return found


def gemm(
    a: Any,
    b: Any,
    *,
    epilogue: str | None = None,
    operands: Mapping[str, Any] | None = None,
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

    Args:
        epilogue: A named epilogue, or a formula over `acc` and the operands. A tuple gives several results.
        operands: Numbers, or arrays that broadcast to the result as in numpy.
        out: Where the result goes, or a tuple of such arrays. It may be one of the operands.
        out_dtype: The result's type, or a tuple of them.
        schedule: One of "tiles", "split_k", "stream_k", "split_k_atomic" and "stream_k_atomic".
        splits: Into how many parts a split-K schedule cuts K.
        instance: The name of the instance to run.
        catalog: The only catalog to look in. Nothing is compiled.
        device: "hip:0", "cuda:0" or "sim:gfx942", for arrays on the host.
        stream: A stream or its handle, in place of the current one.
        workspace: An array of at least `plan(...).workspace_bytes`, in place of one allocated for the call.
    """
    on = read_stream(stream, a)
    tensors = read_tensors(a, b, out, operands, on[0])
    options = Options(epilogue, out_dtype, schedule, splits, instance, catalog, device, Settings.current())
    return prepared_for(tensors, options).run(tensors, a, b, out, on, workspace)


class Plan:
    """A GEMM whose instance is chosen and loaded. Shapes, strides and alignment are fixed; addresses and numbers are not."""

    def __init__(
        self, prepared: Prepared, tensors: Tensors, operands: Mapping[str, Any], stream: Any, workspace: Any
    ) -> None:
        self._prepared, self._operands, self._stream, self._workspace = prepared, dict(operands), stream, workspace
        binding = prepared.binding
        home = next(value.device for value in tensors.values() if isinstance(value, View))
        planned = binding.new_outputs(home) | dict(tensors)
        self._forms = {
            key: (value[1:5], _alignment(value)) if isinstance(value, View) else None for key, value in planned.items()
        }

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
        return f"<plan for {self._prepared.binding.shape} by {self.instance.name if self.instance else 'no launch'}>"

    def __call__(
        self,
        a: Any,
        b: Any,
        *,
        out: Any = None,
        operands: Mapping[str, Any] | None = None,
        stream: Any = None,
        workspace: Any = None,
    ) -> Any:
        """Run on these arrays. Operands, stream and workspace that are left out are those given to `plan`."""
        on = read_stream(self._stream if stream is None else stream, a)
        tensors = read_tensors(a, b, out, {**self._operands, **operands} if operands else self._operands, on[0])
        binding = self._prepared.binding
        given = tensors if out is not None else binding.new_outputs(self._forms["a"][0][3]) | tensors  # type: ignore[index]
        if given.keys() != self._forms.keys():
            odd = next(iter(given.keys() ^ self._forms.keys()))
            raise GemmeryError(f"{label(odd)} is in only one of the plan and this call; pass what was planned")
        for key, value in given.items():
            form = self._forms[key]
            if not (
                form and value[1:5] == form[0] and not value.address % form[1] if isinstance(value, View) else not form
            ):
                _check_form(key, value, form)
        return self._prepared.run(tensors, a, b, out, on, self._workspace if workspace is None else workspace)


def _alignment(view: View) -> int:
    return (view.address | 16) & -(view.address | 16)


def _check_form(key: str, value: Value, form: tuple[tuple[Any, ...], int] | None) -> None:
    """Raises, unless the array differs from the planned one only in the stride of an axis that has no second element."""
    if form is None or not isinstance(value, View):
        raise GemmeryError(f"{label(key)} was planned as {'an array' if form else 'a number'}; pass one, or plan again")
    (dtype, shape, strides, device), alignment = form
    moves = [(given, planned) for size, given, planned in zip(shape, value.strides, strides, strict=False) if size > 1]
    if (value.dtype, value.shape, value.device) != (dtype, shape, device) or (
        0 not in shape and any(x != y for x, y in moves)
    ):
        raise GemmeryError(
            f"{label(key)} is {value.dtype} {value.shape} with strides {value.strides} on {value.device}, and the plan "
            f"is for {dtype} {shape} with strides {strides} on {device}; pass such an array, or plan again"
        )
    if value.address % alignment:
        raise GemmeryError(
            f"{label(key)} is not aligned to {alignment} bytes as the planned one was; plan with this one"
        )


def plan(
    a: Any,
    b: Any,
    *,
    epilogue: str | None = None,
    operands: Mapping[str, Any] | None = None,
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
    tensors = read_tensors(a, b, out, operands, read_stream(stream, a)[0])
    options = Options(epilogue, out_dtype, schedule, splits, instance, catalog, device, Settings.current())
    return Plan(prepared_for(tensors, options), tensors, operands or {}, stream, workspace)
