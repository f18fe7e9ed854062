"""What HIP and CUDA devices share. The two drivers differ mostly in what they name their calls."""

import ctypes
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.targets import TARGETS, Target, find_target
from gemmery.runtime.devices.base import Image

_STAGED_UPLOAD_BYTES = 64 << 10
_NON_BLOCKING = 1  # a stream flag
_FREE_ON_LAUNCH = 1  # a graph flag: what one replay left allocated is freed before the next
# By status, which the two drivers number alike.
_REMEDIES = {
    status: remedy
    for statuses, remedy in {
        (2,): "free some of its memory, which a framework's allocator may be holding",
        (200, 209): "update the driver, or build with a compiler that is no newer than it",
        (400, 709): "give a stream of this GPU that has not been destroyed",
        (700, 719): "a kernel has faulted, perhaps an earlier one, and the process must start again",
        (900, 901, 906): "a graph is being captured; call on the capturing stream, with `out` and `workspace`",
    }.items()
    for status in statuses
}


@dataclass(frozen=True)
class Calls:
    """One driver's names for the calls that take the same arguments in both."""

    load_module: str
    get_function: str
    allocate: str
    free: str
    allocate_async: str
    free_async: str
    fill: str
    drain: str
    create_stream: str
    synchronize: str
    is_capturing: str
    begin_capture: str
    end_capture: str
    destroy_graph: str
    instantiate: str
    replay: str
    destroy_executable: str
    create_event: str
    record_event: str
    elapsed: str
    destroy_event: str


@dataclass(frozen=True, eq=False)
class Allocation:
    """Device memory that lives as long as this object."""

    address: int


class Gpu(ABC):
    """The part of the Device protocol that is the same on both drivers."""

    simulated = False

    def __init__(self, name: str, bindings: Any, calls: Calls, relaxed_capture: object) -> None:
        self.name = name
        self._bindings = bindings
        self._calls = calls
        self._relaxed_capture = relaxed_capture
        self._loading = threading.Lock()
        self._timing = threading.Lock()
        self._modules: dict[str, tuple[object, bytes]] = {}
        self._late_frees: list[tuple[int, int]] = []
        self._captured_uploads: dict[int, list[object]] = {}  # by stream

    @abstractmethod
    def _current(self) -> AbstractContextManager[None]:
        """Make this the calling thread's device, and afterwards put back the one that was."""

    @abstractmethod
    def _pools(self, captured: bool) -> bool:
        """Whether memory comes from the stream-ordered allocator, inside a capture or else outside one."""

    @abstractmethod
    def _copy_to_device(self, address: int, host_address: int, size: int, stream: int) -> None: ...

    @abstractmethod
    def _copy_to_host(self, host_address: int, address: int, size: int, stream: int) -> None: ...

    def _failure(self, call: str, status: Any) -> GemmeryError:
        failure = f"{call} failed on {self.name} with {status.name} ({int(status)})"
        return GemmeryError("; ".join(filter(None, (failure, _REMEDIES.get(int(status))))))

    def _find_target(self, architecture: str) -> Target:
        try:
            return find_target(architecture)
        except GemmeryError:
            raise GemmeryError(
                f"{self.name} is a {architecture}, for which gemmery has no kernels; "
                f"pass device='sim:gfx942', or use one of {', '.join(sorted(TARGETS))}"
            ) from None

    def _call(self, call: str, *arguments: object) -> Any:
        """The value that a driver call gives, if any, once its status has been checked."""
        try:
            status, *values = getattr(self._bindings, call)(*arguments)
        except RuntimeError as error:  # the bindings look each symbol up when it is first called
            raise GemmeryError(f"the driver of {self.name} lacks {call}; update it ({error})") from error
        except ValueError as error:  # they make an enum of each result, even one that a failed call never wrote
            raise GemmeryError(f"{call} failed on {self.name} ({error}); check the stream that was given") from error
        if status:
            raise self._failure(call, status)
        return values[0] if values else None

    def _function(self, key: str, image: Image, kernel: str) -> Any:
        with self._loading, self._current():
            if key not in self._modules:
                binary = image.binary()  # kept, for a driver may read it again when a kernel is first used
                self._modules[key] = self._call(self._calls.load_module, binary), binary
            return self._call(self._calls.get_function, self._modules[key][0], kernel.encode())

    def allocate(self, size: int, stream: int) -> Allocation:
        if size == 0:
            return Allocation(0)
        self._retry_frees()
        with self._current():
            captured = self._capturing(stream)
            if self._pools(captured):
                address = int(self._call(self._calls.allocate_async, size, stream))
            else:
                address = int(self._call(self._calls.allocate, size))
        allocation = Allocation(address)
        weakref.finalize(allocation, self._free, address, stream, captured).atexit = False
        return allocation

    def _free(self, address: int, stream: int, captured: bool) -> None:
        # A finalizer has no caller to tell. What fails a free is a faulted device, which fails the next call too.
        with suppress(GemmeryError), self._current():
            if self._capturing(stream) != captured:
                # A graph can free only its own memory, and keeps whatever outlives its capture.
                if not captured:
                    self._late_frees.append((address, stream))
            elif self._pools(captured):
                self._call(self._calls.free_async, address, stream)
            elif not captured:
                self._call(self._calls.synchronize, stream)  # a plain free may wait, but CUDA does not promise it
                self._call(self._calls.free, address)

    def _retry_frees(self) -> None:
        with suppress(IndexError):  # another thread took the last
            for _ in range(len(self._late_frees)):
                self._free(*self._late_frees.pop(0), captured=False)

    def upload(self, address: int, host_address: int, size: int, stream: int) -> None:
        if size == 0:
            return
        with self._current():
            captured = self._capturing(stream)
            if size > _STAGED_UPLOAD_BYTES and not captured:
                # The source may be pinned, and the device would then read it at leisure.
                self._copy_to_device(address, host_address, size, stream)
                self._call(self._calls.synchronize, stream)
                return
            # The driver has finished with pageable memory when it returns, but a graph reads it at every replay.
            pageable = ctypes.create_string_buffer(size)
            ctypes.memmove(pageable, host_address, size)
            self._copy_to_device(address, ctypes.addressof(pageable), size, stream)
            if captured:
                self._captured_uploads.setdefault(stream, []).append(pageable)

    def download(self, host_address: int, address: int, size: int, stream: int) -> None:
        if self.is_capturing(stream):
            raise GemmeryError(f"a graph is being captured, so nothing can be read back; keep arrays on {self.name}")
        with self._current():
            if size:
                self._copy_to_host(host_address, address, size, stream)
            self._call(self._calls.synchronize, stream)

    def fill(self, address: int, byte: int, size: int, stream: int) -> None:
        if size:
            with self._current():
                self._call(self._calls.fill, address, byte, size, stream)

    def synchronize(self, stream: int) -> None:
        with self._current():
            self._call(self._calls.synchronize, stream)

    def is_capturing(self, stream: int) -> bool:
        with self._current():
            return self._capturing(stream)

    def _capturing(self, stream: int) -> bool:
        # The default stream cannot be captured.
        return stream != 0 and bool(self._call(self._calls.is_capturing, stream))

    def time(self, calls: Sequence[Callable[[int], object]], repeats: int) -> list[float]:
        driver = self._calls
        with self._timing, self._current(), ExitStack() as cleanup:
            self._call(driver.drain)
            stream = self._timing_stream
            cleanup.callback(self._captured_uploads.pop, stream, None)
            graph = self._capture(calls, stream)
            cleanup.callback(self._call, driver.destroy_graph, graph)
            executable = self._call(driver.instantiate, graph, _FREE_ON_LAUNCH)
            cleanup.callback(self._call, driver.destroy_executable, executable)
            events = [self._call(driver.create_event, 0) for _ in range(repeats + 1)]
            for event in events:
                cleanup.callback(self._call, driver.destroy_event, event)
            # The first replay warms up. All are queued before any is awaited, so the device does not wait for the host.
            for event in events:
                self._call(driver.replay, executable, stream)
                self._call(driver.record_event, event, stream)
            self._call(driver.synchronize, stream)
            return [self._call(driver.elapsed, *pair) * 1e-3 / len(calls) for pair in pairwise(events)]

    @cached_property
    def _timing_stream(self) -> int:
        """Never destroyed, for memory that a timed call allocated on it may be dropped at any later time."""
        return int(self._call(self._calls.create_stream, _NON_BLOCKING))

    def _capture(self, calls: Sequence[Callable[[int], object]], stream: int) -> object:
        self._call(self._calls.begin_capture, stream, self._relaxed_capture)
        try:
            for call in calls:
                call(stream)
        except BaseException:
            with suppress(GemmeryError):  # the stream must leave capture, and the first error is the one to report
                self._call(self._calls.destroy_graph, self._call(self._calls.end_capture, stream))
            raise
        return self._call(self._calls.end_capture, stream)
