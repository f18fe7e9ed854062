"""The one place that reads users' arrays, and makes new ones in kind.

No framework is imported here: one whose array has been passed in is loaded already.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from operator import attrgetter, methodcaller
from typing import Any

import numpy as np

from gemmery._calls import dlpack
from gemmery._calls.views import View
from gemmery.codegen.spec.dtypes import OFFERED, DType
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.runtime.devices import hip_library
from gemmery.runtime.devices.base import Device

_BY_NUMPY = {dtype.numpy: dtype for dtype in OFFERED}
_BY_NAME = {dtype.numpy.name: dtype for dtype in OFFERED}
_ROUTING = {"ids": "int32", "offsets": "int32", "rows": "int32", "weights": "float32"}  # a dtype that each takes

Also = tuple[tuple[str, DType], ...]  # further dtypes, by numpy's or torch's name
BYTES: Also = (("uint8", DType.U8),)
PARTS: Also = (*BYTES, ("float4_e2m1fn_x2", DType.U8), ("float8_e8m0fnu", DType.E8M0))  # of a `Quantized`
SLOTS: Also = (("int64", DType.I64), ("float64", DType.F64))  # of an expert layer's ids and weights


def view(array: object, name: str, stream: int = 0, also: Also = ()) -> View:
    """Read `array`, which errors call `name`.

    A DLPack producer is told to have its data ready for `stream`. It may have an offered dtype, or one of `also`.
    """
    return kind_of(array).view(array, name, stream, also)


def describe(array: Any, name: str) -> tuple[str, tuple[int, ...]]:
    """The name of an array's dtype, and its shape. It need have no memory, and may be of any type."""
    if type(kind_of(array)) is Kind:
        read = view(array, name, also=PARTS)
        return read.dtype.numpy.name, read.shape
    array = array.array if isinstance(array, _Unfinished) else array
    return str(array.dtype).removeprefix("torch."), tuple(array.shape)


def read_stream(stream: Any, like: object) -> tuple[int, bool]:
    """The stream's handle, and whether it is the current one of the framework that `like` belongs to."""
    current = kind_of(like).stream_getter(like)()
    if stream is None:
        return current, True
    try:
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream)).__int__()
    except AttributeError:
        raise GemmeryError(f"stream is a {type(stream).__name__}; give a torch or CuPy stream, or its handle") from None
    return handle, handle == current


def zero(result: Any) -> None:
    """For a new result. JAX's is zero already."""
    if not isinstance(result, _Unfinished):
        result[...] = 0


def finish(result: object, stream: int, device: Device | None, inputs: Iterable[object] = ()) -> object:
    """What the caller gets, once the work that writes `result` has been queued on `stream`.

    JAX reads and recycles its arrays on streams of its own, so if one took part, this waits for that work.
    There is no device if there was no work.
    """
    unfinished = isinstance(result, _Unfinished)
    if device and "jax" in sys.modules and (unfinished or any(isinstance(kind_of(array), _Jax) for array in inputs)):
        device.synchronize(stream)
    return result.array if isinstance(result, _Unfinished) else result


def _dtype(spelling: str, name: str, also: Also) -> DType:
    if own := dict(also).get(spelling):
        return own
    if spelling not in _BY_NAME:
        nearest = _ROUTING.get(name) or {"float64": "float32", "int64": "int32"}.get(spelling)
        remedy = nearest or f"one of {', '.join(_BY_NAME)}"
        packed = ". Packed 4-bit data goes in a gemmery.Quantized" * (name in ("a", "b") and spelling in dict(PARTS))
        raise GemmeryError(f"{name} has dtype {spelling}, which is not offered; convert it to {remedy}{packed}")
    return _BY_NAME[spelling]


def _misaligned(name: str, what: str, dtype: DType) -> GemmeryError:
    return GemmeryError(f"{name} has {what} that is not a multiple of its {dtype.size}-byte elements; pass a copy")


def _numpy_style_view(array: Any, name: str, also: Also, address: int, device: str, writable: bool) -> View:
    """The view of an array that has a numpy dtype, and strides in bytes."""
    if not array.dtype.isnative:
        raise GemmeryError(f"{name} is big-endian; convert it with {name}.astype({name}.dtype.newbyteorder('='))")
    dtype = _BY_NUMPY.get(array.dtype) or _dtype(array.dtype.name, name, also)
    size = dtype.size
    if array.size:
        if address % size:
            raise _misaligned(name, "an address", dtype)
        if any(stride % size and extent > 1 for extent, stride in zip(array.shape, array.strides, strict=True)):
            raise _misaligned(name, "a stride", dtype)
    return View(address, dtype, array.shape, tuple(stride // size for stride in array.strides), device, writable, array)


@cache
def _reachable(kind: "Kind", device: str) -> str:
    """Checked once for each framework, since any of them may have brought a HIP runtime with it."""
    if device.startswith("hip") and (conflict := hip_library.conflict()):
        raise GemmeryError(f"cannot use arrays on {device}: {conflict}")
    return device


class Kind:
    """How to handle the arrays of one framework. This, the base, knows only DLPack."""

    # For arrays whose form and address can be read in far less time than a view takes.
    form: Callable[[Any], object] | None = None
    address: Callable[[Any], int]

    def view(self, array: Any, name: str, stream: int, also: Also) -> View:
        if not hasattr(array, "__dlpack__"):
            several = name in ("a", "b") and isinstance(array, list)
            raise GemmeryError(
                f"{name} is of type {type(array).__name__}, not an array; pass a numpy, torch or DLPack array"
                + several * ". Lists of matrices are for grouped_gemm and plan, without `offsets`"
            )
        export = dlpack.read(array, name, stream, lambda spelling: _dtype(spelling, name, also))
        if export.address % export.dtype.size and 0 not in export.shape:
            raise _misaligned(name, "an address", export.dtype)
        _reachable(self, export.device)
        return export

    def form_test(self, arrays: Sequence[Any]) -> Callable[..., bool] | None:
        """Tells whether other arrays have the types, dtypes, shapes, strides and devices of these distinct ones."""
        if (form := self.form) is None:
            return None
        types, forms = list(map(type, arrays)), list(map(form, arrays))
        return lambda *others: list(map(type, others)) == types and list(map(form, others)) == forms

    def rows_test(self, arrays: Sequence[Any], varying: Sequence[int]) -> Callable[..., bool]:
        """For routes. As `form_test`, but of the `varying` arrays' sizes and strides it tests only the last size."""
        raise NotImplementedError

    def stream_getter(self, array: Any) -> Callable[[], int]:
        """Gives the stream on which the framework is then queueing work for the array's device."""
        return int

    def maker(self, shape: tuple[int, ...], dtype: DType) -> Callable[[Any], object]:
        """Makes a row-major array on the device of the one that it is given, to be written and then `finish`ed."""
        return partial(self._empty, shape, dtype)

    def making(self, view: View, like: Any, name: str, constant: Callable[[object], str]) -> str:
        """As source: a new row-major array like `view`, on the device of the variable `name`, which holds `like`."""
        return f"{constant(self.maker(view.shape, view.dtype))}({name})"

    def making_any(
        self, shape: str, strides: str, dtype: DType, like: Any, name: str, constant: Callable[[object], str]
    ) -> str:
        """For routes. The same, where the shape and its strides are source too."""
        raise NotImplementedError

    def _empty(self, shape: tuple[int, ...], dtype: DType, like: Any) -> object:
        raise GemmeryError(f"cannot make a new {type(like).__name__}; pass `out`, of shape {shape} and dtype {dtype}")

    def scratch(self, like: Any, size: int) -> object | None:
        """`size` bytes on the array's GPU from the framework's caching allocator, if it has one.

        They are safe to drop after a launch on the framework's current stream, and on no other.
        """
        return None


class _Numpy(Kind):
    form = attrgetter("shape", "strides", "dtype", "flags.writeable")
    address = attrgetter("ctypes.data")

    def view(self, array: Any, name: str, stream: int, also: Also) -> View:
        if isinstance(array, np.generic):  # it has no memory to point at, so a copy stands in
            return self.view(np.asarray(array), name, stream, also)._replace(writable=False)
        if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
            raise GemmeryError(f"{name} is a masked array, and its mask would be ignored; pass {name}.filled(0)")
        return _numpy_style_view(array, name, also, self.address(array), "cpu", array.flags.writeable)

    def _empty(self, shape: tuple[int, ...], dtype: DType, like: Any) -> object:
        return np.empty(shape, dtype.numpy)


class _Torch(Kind):
    def __init__(self, torch: Any) -> None:
        self._torch, self.address = torch, torch.Tensor.data_ptr
        self._platform = "hip" if torch.version.hip else "cuda"
        self._dtypes = {dtype: getattr(torch, spelling) for spelling, dtype in (*_BY_NAME.items(), *BYTES)}

    def view(self, array: Any, name: str, stream: int, also: Also) -> View:
        if array.is_neg():  # its memory holds the values with their signs flipped
            return self.view(array.resolve_neg(), name, stream, also)._replace(writable=False)
        if not (array.is_cpu or array.is_cuda):
            raise GemmeryError(f"{name} is on torch's {array.device.type} device; pass a tensor on the CPU or a GPU")
        device = _reachable(self, f"{self._platform}:{array.get_device()}") if array.is_cuda else "cpu"
        dtype = _dtype(str(array.dtype).removeprefix("torch."), name, also)
        try:
            address, shape, strides = array.data_ptr(), tuple(array.shape), array.stride()
        except RuntimeError as error:
            raise self._not_dense(name) from error
        if not address and 0 not in shape:
            raise self._not_dense(name)
        if address % array.itemsize:
            raise _misaligned(name, "an address", dtype)
        return View(address, dtype, shape, strides, device, True, array)

    @staticmethod
    def _not_dense(name: str) -> GemmeryError:
        return GemmeryError(
            f"{name} has no strided memory of its own, as with sparse, nested, traced and distributed tensors; "
            f"pass a plain dense tensor, such as {name}.to_dense()"
        )

    def form_test(self, arrays: Sequence[Any]) -> Callable[..., bool] | None:
        """torch.compile's own guard, which also compares `requires_grad` and tells sparse and negated tensors apart.

        It takes a fifth of the time that reading a tensor's attributes does.
        """
        if any(type(array).data_ptr is not self.address for array in arrays):
            return None
        return self.rows_test(arrays, ())

    def rows_test(self, arrays: Sequence[Any], varying: Sequence[int]) -> Callable[..., bool]:
        # None stands for any number. A sequence's last token, cut out, has strides that change but mean nothing.
        sizes = [list(array.shape) for array in arrays]
        strides = [
            [None if size == 1 else step for size, step in zip(one.shape, one.stride(), strict=True)] for one in arrays
        ]
        for at in varying:
            sizes[at], strides[at] = [*[None] * (len(sizes[at]) - 1), sizes[at][-1]], [None] * len(sizes[at])
        guards = self._torch._C._dynamo.guards.TensorGuards
        test: Callable[..., bool] = guards(*arrays, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
        return test

    def stream_getter(self, array: Any) -> Callable[[], int]:
        # torch.cuda.current_stream builds a Stream object, which takes longer than a launch.
        return partial(self._torch._C._cuda_getCurrentRawStream, array.get_device()) if array.is_cuda else int

    def maker(self, shape: tuple[int, ...], dtype: DType) -> Callable[[Any], object]:
        return methodcaller("new_empty", *(shape or [()]), dtype=self._dtypes[dtype])

    def making(self, view: View, like: Any, name: str, constant: Callable[[object], str]) -> str:
        return self.making_any(constant(view.shape), constant(view.strides), view.dtype, like, name, constant)

    def making_any(
        self, shape: str, strides: str, dtype: DType, like: Any, name: str, constant: Callable[[object], str]
    ) -> str:
        """By the allocator that Inductor's code calls, which takes half the time but knows only the current GPU."""
        native, own = self._torch._C, constant(self._dtypes[dtype])
        empty = getattr(native._dynamo.guards, f"_empty_strided_{like.device.type}")
        quick = f"{constant(empty)}({shape}, {strides}, {own})"
        if not like.is_cuda:
            return quick
        current = f"{constant(native._cuda_getDevice)}() == {like.get_device()}"
        return f"{quick} if {current} else {name}.new_empty({shape}, dtype={own})"

    def scratch(self, like: Any, size: int) -> object | None:
        return like.new_empty(size, dtype=self._torch.int8) if like.is_cuda else None


class _Cupy(Kind):
    form = attrgetter("shape", "strides", "dtype", "device.id")
    address = attrgetter("data.ptr")

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        self._platform = "hip" if cupy.cuda.runtime.is_hip else "cuda"

    def view(self, array: Any, name: str, stream: int, also: Also) -> View:
        device = _reachable(self, f"{self._platform}:{array.device.id}")
        return _numpy_style_view(array, name, also, self.address(array), device, True)

    def stream_getter(self, array: Any) -> Callable[[], int]:
        index = array.device.id
        return lambda: int(self._cupy.cuda.get_current_stream(index).ptr)

    def _empty(self, shape: tuple[int, ...], dtype: DType, like: Any) -> object:
        try:
            with like.device:
                return self._cupy.empty(shape, dtype.numpy)
        except (TypeError, ValueError) as error:
            raise GemmeryError(f"this CuPy has no {dtype.numpy.name}; pass another `out_dtype`, or `out`") from error

    def scratch(self, like: Any, size: int) -> object | None:
        return self._empty((size,), DType.I8, like)


@dataclass(frozen=True)
class _Unfinished:
    """A JAX array that nothing else has seen yet, and which may therefore still be written."""

    array: object


class _Jax(Kind):
    def __init__(self, jax: Any) -> None:
        self._jax = jax

    def view(self, array: Any, name: str, stream: int, also: Also) -> View:
        if isinstance(array, _Unfinished):
            return self.view(array.array, name, stream, also)._replace(writable=True)
        if isinstance(array, self._jax.core.Tracer):
            raise GemmeryError(f"{name} is being traced by JAX, so it has no memory; call this outside jit and grad")
        exported = super().view(array, name, stream, also)
        array.block_until_ready()  # so that it is ready for any stream, not only the one named
        return exported._replace(writable=False)

    def _empty(self, shape: tuple[int, ...], dtype: DType, like: Any) -> object:
        (device,) = like.devices()
        # Nothing promises that two arrays of zeros have different buffers, but a copy has its own.
        return _Unfinished(self._jax.numpy.zeros(shape, dtype.numpy, device=device).copy())


_KINDS: dict[type, Kind] = {}
_FRAMEWORKS = (("torch", "Tensor", _Torch), ("cupy", "ndarray", _Cupy), ("jax", "Array", _Jax))


def kind_of(array: object) -> Kind:
    return _KINDS.get(type(array)) or _KINDS.setdefault(type(array), _recognise(array))


def _recognise(array: object) -> Kind:
    if isinstance(array, _Unfinished):
        return kind_of(array.array)
    if isinstance(array, np.ndarray | np.generic):
        return _Numpy()
    for module_name, class_name, kind in _FRAMEWORKS:
        module = sys.modules.get(module_name)
        if module is not None and isinstance(array, getattr(module, class_name)):
            return kind(module)
    return Kind()
