"""CudaDevice, on a GPU."""

import ctypes
import struct
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any
from unittest.mock import MagicMock, Mock

import numpy as np
import pytest

from gemmery.codegen.spec.errors import GemmeryError
from gemmery.runtime.devices import cuda, cuda_launching
from gemmery.runtime.devices.base import Dispatch, TensorMap
from gemmery.runtime.devices.cuda_launching import Driver, config_of

SOURCE = r"""
// Goes through the far end of dynamic shared memory, which faults unless all of it was granted.
extern "C" __global__ void add(int amount, int* values, int shared_words) {
  extern __shared__ int shared[];
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  volatile int* slot = shared + shared_words - 1 - threadIdx.x;
  *slot = amount;
  atomicAdd(values + blockIdx.x * blockDim.x + threadIdx.x, *slot);
}

#if __CUDA_ARCH__ >= 900
struct alignas(64) TensorMap { unsigned long long opaque[16]; };

// One thread copies out the 128-byte box at the origin.
extern "C" __global__ void read_box(const __grid_constant__ TensorMap map, unsigned char* out, int rank) {
  __shared__ __align__(128) unsigned char box[128];
  __shared__ unsigned long long barrier;
  const unsigned to = __cvta_generic_to_shared(box), bar = __cvta_generic_to_shared(&barrier);
  asm volatile("mbarrier.init.shared::cta.b64 [%0],1; fence.proxy.async;" :: "r"(bar) : "memory");
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _,[%0],128;" :: "r"(bar) : "memory");
  if (rank == 2)
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0],[%1,{%3,%3}],[%2];" :: "r"(to), "l"(&map), "r"(bar), "r"(0) : "memory");
  else
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0],[%1,{%3,%3,%3}],[%2];" :: "r"(to), "l"(&map), "r"(bar), "r"(0) : "memory");
  asm volatile("{.reg .pred p; L: mbarrier.try_wait.parity.shared::cta.b64 p,[%0],0; @!p bra L;}"
               :: "r"(bar) : "memory");
  for (int i = 0; i < 128; ++i) out[i] = box[i];
}
#endif
"""
THREADS = 64
ADD = Dispatch("add", 1, THREADS, 4 * THREADS, (0, 8, 16))


def ok(result: tuple[Any, ...]) -> Any:
    assert not result[0], result[0]
    return result[-1]


class Kernels:
    """SOURCE, as an image for one target."""

    def __init__(self, target: str) -> None:
        from cuda.bindings import nvrtc

        program = ok(nvrtc.nvrtcCreateProgram(SOURCE.encode(), b"test.cu", 0, [], []))
        ok(nvrtc.nvrtcCompileProgram(program, 1, [f"--gpu-architecture={target}".encode()]))
        self._cubin = bytes(ok(nvrtc.nvrtcGetCUBINSize(program)))
        ok(nvrtc.nvrtcGetCUBIN(program, self._cubin))

    def binary(self) -> bytes:
        return self._cubin

    def source(self) -> str:
        return SOURCE


kernels = cache(Kernels)


@pytest.fixture
def device() -> cuda.CudaDevice:
    if reason := cuda.unavailable():
        pytest.skip(reason)
    return cuda.CudaDevice(0)


@pytest.fixture
def driver(device: cuda.CudaDevice) -> Any:
    """The bindings, with the primary context current as a framework would have it."""
    from cuda.bindings import driver

    ok(driver.cuCtxPushCurrent(ok(driver.cuDevicePrimaryCtxRetain(0))))
    yield driver
    ok(driver.cuCtxPopCurrent())


def add_arguments(amount: int, address: int, shared_bytes: int = ADD.dynamic_lds) -> bytes:
    return struct.pack("@iPi", amount, address, shared_bytes // 4)


def zeros(device: cuda.CudaDevice, count: int) -> Any:
    memory = device.allocate(4 * count, 0)
    device.fill(memory.address, 0, 4 * count, 0)
    device.synchronize(0)
    return memory


def read(device: cuda.CudaDevice, address: int, count: int, dtype: Any = np.int32, stream: int = 0) -> list[int]:
    host = np.empty(count, dtype)
    device.download(host.ctypes.data, address, host.nbytes, stream)
    return host.tolist()


def test_a_device_that_is_not_there_is_refused_with_the_reason() -> None:
    assert (cuda.count() == 0) == (cuda.unavailable() is not None)
    with pytest.raises(GemmeryError, match=f"cannot use cuda:{cuda.count()}: .+"):
        cuda.CudaDevice(cuda.count())


@pytest.mark.gpu
@pytest.mark.parametrize("count", [3, 1 << 20])
def test_an_upload_is_done_with_its_source_when_it_returns(device: cuda.CudaDevice, count: int) -> None:
    assert device.allocate(0, 0).address == 0
    memory, host = device.allocate(4 * count, 0), np.arange(count, dtype=np.int32)
    device.upload(memory.address, host.ctypes.data, host.nbytes, 0)
    host[:] = -1
    assert memory.address % 256 == 0
    assert read(device, memory.address, count) == list(range(count))


@pytest.mark.gpu
def test_a_smaller_launch_does_not_take_shared_memory_from_a_larger(device: cuda.CudaDevice) -> None:
    image, values, shared = kernels(device.target.name), zeros(device, 3 * THREADS), device.target.lds_per_block
    overlap = device.target.name == "sm_90a"
    large = device.launcher("key", image, Dispatch("add", 3, THREADS, shared, ADD.offsets, overlap))
    small = device.launcher("key", image, ADD)
    small(add_arguments(10, values.address), 0)
    large(add_arguments(1, values.address, shared), 0)
    assert read(device, values.address, 3 * THREADS) == [11] * THREADS + [1] * 2 * THREADS


@pytest.mark.gpu
def test_threads_share_a_launcher_and_are_left_without_a_context(device: cuda.CudaDevice, driver: Any) -> None:
    launch = device.launcher("key", kernels(device.target.name), ADD)

    def count_up(amount: int) -> tuple[list[int], int]:
        values = zeros(device, THREADS)
        for _ in range(200):
            launch(add_arguments(amount, values.address), 0)
        return read(device, values.address, 1), int(ok(driver.cuCtxGetCurrent()))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count_up, range(4))) == [([200 * amount], 0) for amount in range(4)]


@pytest.mark.gpu
def test_everything_from_opening_the_device_on_can_happen_in_a_capture(device: cuda.CudaDevice, driver: Any) -> None:
    image, values, stream = kernels(device.target.name), zeros(device, THREADS), int(ok(driver.cuStreamCreate(1)))
    from_before, from_another_stream = device.allocate(8, stream), device.allocate(8, 0)
    ok(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
    fresh = cuda.CudaDevice(0)
    assert fresh.is_capturing(stream)
    del from_before, from_another_stream
    launch, workspace = fresh.launcher("key", image, ADD), fresh.allocate(4 * THREADS, stream)
    fresh.fill(workspace.address, 0, 4 * THREADS, stream)
    launch(add_arguments(1, workspace.address), stream)
    host = np.array([100], np.int32)
    fresh.upload(values.address, host.ctypes.data, 4, stream)
    host[:] = -1
    launch(add_arguments(2, values.address), stream)
    del workspace
    graph = ok(driver.cuGraphInstantiate(ok(driver.cuStreamEndCapture(stream)), 0))
    for _ in range(3):
        ok(driver.cuGraphLaunch(graph, stream))
    assert not fresh.is_capturing(stream)
    assert read(fresh, values.address, 2, stream=stream) == [102, 6]


@pytest.mark.gpu
def test_time_replays_every_call_once_more_than_it_reports(device: cuda.CudaDevice) -> None:
    launch, values = device.launcher("key", kernels(device.target.name), ADD), zeros(device, THREADS)

    def call(stream: int) -> object:
        launch(add_arguments(1, values.address), stream)
        return device.allocate(1024, stream)

    with pytest.raises(ZeroDivisionError):
        device.time([call, lambda stream: stream / 0], 1)
    seconds = device.time([call] * 10, 4)
    assert len(seconds) == 4
    assert all(1e-7 < each < 1e-1 for each in seconds)
    assert read(device, values.address, 1) == [50]


def test_a_tensor_map_is_encoded_once_and_then_moved_unless_the_thread_has_no_context() -> None:
    driver, encoded = Driver(0, MagicMock(), Mock()), []

    def move(tensor_map: Any, address: Any) -> int:
        if address.value == 48 and not driver.current.called:
            return 201
        tensor_map[:8] = struct.pack("Q", address.value)
        return 0

    def whole(tensor_map: Any, dtype: int, rank: int, address: Any, sizes: bytes, *_: object) -> int:
        encoded.append(address.value)
        tensor_map[8:24] = sizes
        return move(tensor_map, address)

    driver.prompt = Mock(cuTensorMapReplaceAddress=move, cuTensorMapEncodeTiled=whole)
    encoders = {rows: driver.encoder(TensorMap(2, (8, rows), (16,), (8, 8), 0)) for rows in (5, 7)}
    for address in (16, 32, 48, 64):
        for rows, encode in encoders.items():
            assert encode(address) == struct.pack("3Q104x", address, 8, rows)
    assert encoded == [16, 16, 48, 48]


def test_a_launchs_configuration_is_laid_out_as_the_bindings_read_it() -> None:
    bindings = pytest.importorskip("cuda.bindings.driver")
    memory = ctypes.create_string_buffer(config_of(Dispatch("add", 6, 384, 1024, (), True, 3)))
    config = bindings.CUlaunchConfig(_ptr=ctypes.addressof(memory))
    assert [getattr(config, f"{part}Dim{axis}") for part in ("grid", "block") for axis in "XYZ"] == [6, 1, 1, 384, 1, 1]
    assert (config.sharedMemBytes, int(config.hStream), config.numAttrs) == (1024, 0, 2)
    assert config.hStream.getPtr() - config.getPtr() == cuda_launching._STREAM_AT
    (first,) = struct.unpack_from("P", memory, cuda_launching._STREAM_AT + 8)
    overlap, cluster = (bindings.CUlaunchAttribute(_ptr=first + at * cuda_launching._ATTRIBUTE.size) for at in (0, 1))
    assert overlap.id.name.endswith("PROGRAMMATIC_STREAM_SERIALIZATION")
    assert overlap.value.programmaticStreamSerializationAllowed == 1
    assert cluster.id.name.endswith("CLUSTER_DIMENSION")
    assert [getattr(cluster.value.clusterDim, axis) for axis in "xyz"] == [3, 1, 1]


@pytest.mark.gpu
@pytest.mark.parametrize("element_bytes", [1, 2, 4])
@pytest.mark.parametrize("rank", [2, 3])
def test_a_tensor_map_follows_its_address_and_pads_with_zeros(
    device: cuda.CudaDevice, element_bytes: int, rank: int
) -> None:
    if device.target.name != "sm_90a":
        pytest.skip("needs a TMA unit")
    host, row = np.arange(1, 257).astype(np.uint8), 16 // element_bytes
    source, out = device.allocate(host.size, 0), zeros(device, 32)
    device.upload(source.address, host.ctypes.data, host.size, 0)
    launch = device.launcher("key", kernels("sm_90a"), Dispatch("read_box", 1, 1, 0, (0, 128, 136)))
    three_rows = TensorMap(element_bytes, (row, 3, 1)[:rank], (32, 96)[: rank - 1], (2 * row, 4, 1)[:rank], 0)
    encode = device.encoder(three_rows)
    for start in (0, 16, 144, 0):
        launch(encode(source.address + start) + struct.pack("@Pi", out.address, rank), 0)
        expected = np.zeros((4, 32), np.uint8)
        expected[:3, :16] = host[start : start + 96].reshape(3, 32)[:, :16]
        assert read(device, out.address, 128, np.uint8) == expected.ravel().tolist()


@pytest.mark.gpu
def test_each_failure_names_its_call(device: cuda.CudaDevice) -> None:
    image = kernels(device.target.name)
    with pytest.raises(GemmeryError, match="cuModuleGetFunction failed on cuda:0 with CUDA_ERROR_NOT_FOUND"):
        device.launcher("key", image, Dispatch("absent", 1, 1, 0, ()))
    with pytest.raises(GemmeryError, match="cuLaunchKernelEx of add failed"):
        device.launcher("key", image, Dispatch("add", 1, 2048, 0, ADD.offsets))(add_arguments(0, 0), 0)
    with pytest.raises(GemmeryError, match="cuMemAllocAsync failed"):
        device.allocate(1 << 50, 0)
