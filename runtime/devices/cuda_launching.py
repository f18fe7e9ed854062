"""The driver calls on the way of every launch, made through ctypes.

cuda-bindings makes an object of each argument and status. That doubles the time of a launch's Python, and makes a
launcher or a tensor map for a new size ten times as slow. The layouts and numbers here are those of `cuda.h`.
"""

import ctypes
import struct
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

from gemmery.runtime.devices.base import Dispatch, Launcher, TensorMap

_LIBRARY = "libcuda.so.1"
_TENSOR_MAP_BYTES = 128  # its alignment too
_LARGEST_ARGUMENT = 4096
_CONFIG = struct.Struct("@7IPPI4x")  # CUlaunchConfig: grid, block, shared bytes, stream, attributes and their count
_STREAM_AT = 32
_ATTRIBUTE = struct.Struct("@i4x3I52x")  # CUlaunchAttribute: its id and its value
_CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6
_UNSIGNED = {1: 0, 2: 1, 4: 2, 8: 4}  # by bytes. TMA only moves the bits, so these types serve every dtype.
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_NOT_INTERLEAVED, _L2_PROMOTION_256B, _FILL_WITH_ZEROS = 0, 3, 0
_EVERY_ELEMENT = struct.pack("5I", *[1] * 5)
_attribute_lists: dict[tuple[bool, int], tuple[object, int, int]] = {}


class Driver:
    """For one context. `current` makes it the thread's for a while, and `failure` is the error of a call's status."""

    def __init__(
        self,
        context: int,
        current: Callable[[], AbstractContextManager[None]],
        failure: Callable[[str, int], Exception],
    ) -> None:
        self.context, self.current, self.failure = context, current, failure
        self._map, self._address, self._mapping = aligned_buffer(_TENSOR_MAP_BYTES), ctypes.c_void_p(), threading.Lock()

    @cached_property
    def waiting(self) -> Any:
        """For calls that may wait for the GPU, while other threads run."""
        return ctypes.CDLL(_LIBRARY)

    @cached_property
    def prompt(self) -> Any:
        """For those that take less time than giving up the interpreter's lock does."""
        return ctypes.PyDLL(_LIBRARY)

    def encoder(self, tensor_map: TensorMap) -> Callable[[int], bytes]:
        """The map is encoded for its first address. Moving it to another is quicker."""
        first = b""

        def encode(address: int) -> bytes:
            nonlocal first
            with self._mapping:
                self._address.value = address
                if first:
                    self._map.raw = first
                    if not self.prompt.cuTensorMapReplaceAddress(self._map, self._address):
                        return self._map.raw
                if self._encode(tensor_map):  # both fail in a thread that has no context
                    with self.current():
                        if status := self._encode(tensor_map):
                            raise self.failure("cuTensorMapEncodeTiled", status)
                first = self._map.raw
                return first

        return encode

    def _encode(self, tensor_map: TensorMap) -> int:
        element_bytes, sizes, strides, box, swizzle_bytes = tensor_map
        rank = len(sizes)
        status: int = self.prompt.cuTensorMapEncodeTiled(
            self._map, _UNSIGNED[element_bytes], rank, self._address,
            struct.pack(f"{rank}Q", *sizes), struct.pack(f"{rank - 1}Q", *strides), struct.pack(f"{rank}I", *box),
            _EVERY_ELEMENT, _NOT_INTERLEAVED, _SWIZZLES[swizzle_bytes], _L2_PROMOTION_256B, _FILL_WITH_ZEROS,
        )  # fmt: skip
        return status


class Kernel:
    """What the launchers of one function share: a buffer for its arguments, which start at `offsets`, and a lock."""

    def __init__(self, driver: Driver, function: int, offsets: tuple[int, ...]) -> None:
        self._driver, self.function, self._in_use = driver, ctypes.c_void_p(function), threading.Lock()
        self._packed = aligned_buffer(max(offsets, default=0) + _LARGEST_ARGUMENT)
        self._pointers = (ctypes.c_void_p * len(offsets))(*[ctypes.addressof(self._packed) + at for at in offsets])
        self._config, self._context = ctypes.create_string_buffer(_CONFIG.size), (ctypes.c_size_t * 1)()
        self._stream = ctypes.c_void_p.from_buffer(self._config, _STREAM_AT)

    def launcher(self, dispatch: Dispatch) -> Launcher:
        driver, function, in_use, packed = self._driver, self.function, self._in_use, self._packed
        pointers, config, its_stream, context = self._pointers, self._config, self._stream, self._context
        launch_kernel, get_context = driver.waiting.cuLaunchKernelEx, driver.prompt.cuCtxGetCurrent
        own_config, own_context = config_of(dispatch), driver.context

        def launch(arguments: bytes, stream: int) -> None:
            with in_use:
                packed.raw, config.raw = arguments, own_config
                its_stream.value = stream
                # Stream 0 belongs to whichever context is current, so the driver cannot be relied on to object.
                if not get_context(context) and context[0] == own_context:
                    status = launch_kernel(config, function, pointers, None)
                else:
                    with driver.current():
                        status = launch_kernel(config, function, pointers, None)
            if status:
                raise driver.failure(f"cuLaunchKernelEx of {dispatch.kernel}", status)

        return launch


def config_of(dispatch: Dispatch) -> bytes:
    """On stream 0."""
    wanted = dispatch.overlap, dispatch.cluster
    _, address, count = _attribute_lists.get(wanted) or _attributes(*wanted)
    return _CONFIG.pack(dispatch.blocks, 1, 1, dispatch.threads, 1, 1, dispatch.dynamic_lds, 0, address, count)


def _attributes(overlap: bool, cluster: int) -> tuple[object, int, int]:
    """Their memory, which is never freed, its address and their number."""
    wanted = [_ATTRIBUTE.pack(_PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0)] * overlap
    wanted += [_ATTRIBUTE.pack(_CLUSTER_DIMENSION, cluster, 1, 1)] * bool(cluster)
    memory = aligned_buffer(2 * _ATTRIBUTE.size)
    memory.raw = b"".join(wanted)
    return _attribute_lists.setdefault(
        (overlap, cluster), (memory, ctypes.addressof(memory) if wanted else 0, len(wanted))
    )


def aligned_buffer(size: int) -> ctypes.Array[ctypes.c_char]:
    """Zeroed bytes, aligned as a tensor map must be."""
    backing = ctypes.create_string_buffer(size + _TENSOR_MAP_BYTES)
    return (ctypes.c_char * size).from_buffer(backing, -ctypes.addressof(backing) % _TENSOR_MAP_BYTES)
