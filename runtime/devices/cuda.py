"""NVIDIA GPUs, through the driver API of cuda-bindings, in the primary context that the frameworks use too."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from gemmery.codegen.spec.errors import GemmeryError
from gemmery.runtime.devices.base import Dispatch, Image, Launcher, TensorMap
from gemmery.runtime.devices.cuda_launching import Driver, Kernel, config_of
from gemmery.runtime.devices.gpu import Calls, Gpu

_CALLS = Calls(
    load_module="cuModuleLoadData",
    get_function="cuModuleGetFunction",
    allocate="cuMemAlloc",
    free="cuMemFree",
    allocate_async="cuMemAllocAsync",
    free_async="cuMemFreeAsync",
    fill="cuMemsetD8Async",
    drain="cuCtxSynchronize",
    create_stream="cuStreamCreate",
    synchronize="cuStreamSynchronize",
    is_capturing="cuStreamIsCapturing",
    begin_capture="cuStreamBeginCapture",
    end_capture="cuStreamEndCapture",
    destroy_graph="cuGraphDestroy",
    instantiate="cuGraphInstantiate",
    replay="cuGraphLaunch",
    destroy_executable="cuGraphExecDestroy",
    create_event="cuEventCreate",
    record_event="cuEventRecord",
    elapsed="cuEventElapsedTime",
    destroy_event="cuEventDestroy",
)
_POOL_KEEPS_BYTES = 512 << 20  # freed memory that the driver holds on to, rather than return it at each synchronisation


def count() -> int:
    """How many NVIDIA GPUs can be used."""
    return _survey()[0]


def unavailable() -> str | None:
    """Why no NVIDIA GPU can be used, and the remedy; None if one can."""
    return _survey()[1]


@cache
def _survey() -> tuple[int, str | None]:
    try:
        from cuda.bindings import driver
    except ImportError:
        return 0, "cuda-bindings is not installed; run `pip install '.[cuda]'` in gemmery's clone"
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError:
        return 0, "libcuda.so.1 did not load; install the NVIDIA driver"
    status, found = (status, 0) if status else driver.cuDeviceGetCount()
    if status or not found:
        return 0, f"CUDA finds no GPU ({status.name}); check nvidia-smi and CUDA_VISIBLE_DEVICES"
    return found, None


class CudaDevice(Gpu):
    """One NVIDIA GPU, numbered as CUDA numbers it."""

    def __init__(self, index: int) -> None:
        if not 0 <= index < count():
            reason = unavailable() or f"the last GPU is cuda:{count() - 1}"
            raise GemmeryError(f"cannot use cuda:{index}: {reason}")
        from cuda.bindings import driver

        super().__init__(f"cuda:{index}", driver, _CALLS, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        self._device = self._call("cuDeviceGet", index)
        self.model: str = self._call("cuDeviceGetName", 256, self._device).partition(b"\0")[0].decode()
        major, minor = self._attribute("COMPUTE_CAPABILITY_MAJOR"), self._attribute("COMPUTE_CAPABILITY_MINOR")
        self.target = self._find_target(f"sm_{major}{minor}")
        self.compute_units = self._attribute("MULTIPROCESSOR_COUNT")
        self._context = self._call("cuDevicePrimaryCtxRetain", self._device)
        self._driver = Driver(int(self._context), self._current, self._failed)
        self._kernels: dict[tuple[object, ...], Kernel] = {}
        self._shared_limits: dict[tuple[str, str], int] = {}
        self._resident: dict[tuple[str, Dispatch], int] = {}
        self._pooled = bool(self._attribute("MEMORY_POOLS_SUPPORTED"))
        if self._pooled:
            self._keep_freed_memory()

    def _attribute(self, name: str) -> int:
        attribute = getattr(self._bindings.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self._call("cuDeviceGetAttribute", attribute, self._device))

    def _keep_freed_memory(self) -> None:
        """The pool belongs to the whole process, so its threshold is only ever raised."""
        attribute = self._bindings.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        with self._current():
            pool = self._call("cuDeviceGetDefaultMemPool", self._device)
            threshold = max(int(self._call("cuMemPoolGetAttribute", pool, attribute)), _POOL_KEEPS_BYTES)
            self._call("cuMemPoolSetAttribute", pool, attribute, self._bindings.cuuint64_t(threshold))

    def _pools(self, captured: bool) -> bool:
        return self._pooled

    def _failed(self, call: str, status: int) -> GemmeryError:
        return self._failure(call, self._bindings.CUresult(status))

    @contextmanager
    def _current(self) -> Iterator[None]:
        self._call("cuCtxPushCurrent", self._context)
        try:
            # In any stricter mode, loading a module or allocating would abort a capture that is under way.
            mode = self._call("cuThreadExchangeStreamCaptureMode", self._relaxed_capture)
            try:
                yield
            finally:
                self._call("cuThreadExchangeStreamCaptureMode", mode)
        finally:
            self._call("cuCtxPopCurrent")

    def check_atomics(self, address: int) -> None:
        """Within one GPU, they work on any memory that it can reach."""

    def _copy_to_device(self, address: int, host_address: int, size: int, stream: int) -> None:
        self._call("cuMemcpyHtoDAsync", address, host_address, size, stream)

    def _copy_to_host(self, host_address: int, address: int, size: int, stream: int) -> None:
        self._call("cuMemcpyDtoHAsync", host_address, address, size, stream)

    def launcher(self, key: str, image: Image, dispatch: Dispatch) -> Launcher:
        return self._kernel(key, image, dispatch).launcher(dispatch)

    def _kernel(self, key: str, image: Image, dispatch: Dispatch) -> Kernel:
        known = key, dispatch.kernel, dispatch.dynamic_lds, dispatch.offsets
        if (kernel := self._kernels.get(known)) is None:
            function = self._function(key, image, dispatch.kernel)
            self._allow_shared_memory(key, function, dispatch)
            kernel = self._kernels[known] = Kernel(self._driver, int(function), dispatch.offsets)
        return kernel

    def resident_clusters(self, key: str, image: Image, dispatch: Dispatch) -> int:
        if (key, dispatch) not in self._resident:
            function, clusters = self._kernel(key, image, dispatch).function, (ctypes.c_int * 1)()
            with self._current():
                if status := self._driver.waiting.cuOccupancyMaxActiveClusters(clusters, function, config_of(dispatch)):
                    raise self._failed("cuOccupancyMaxActiveClusters", status)
            self._resident[key, dispatch] = clusters[0]
        return self._resident[key, dispatch]

    def _allow_shared_memory(self, key: str, function: object, dispatch: Dispatch) -> None:
        """The limit belongs to the kernel, which other launchers share, so it is only ever raised."""
        limit = self._bindings.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with self._loading:
            if dispatch.dynamic_lds > self._shared_limits.get((key, dispatch.kernel), 0):
                with self._current():
                    self._call("cuFuncSetAttribute", function, limit, dispatch.dynamic_lds)
                self._shared_limits[key, dispatch.kernel] = dispatch.dynamic_lds

    def encoder(self, tensor_map: TensorMap) -> Callable[[int], bytes]:
        return self._driver.encoder(tensor_map)
