"""What the runtime needs from a device. Addresses and streams are plain integers; stream 0 is the default."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from gemmery.codegen.spec.targets import Target


class Image(Protocol):
    """One built instance. A GPU loads its code object; the simulator compiles its source."""

    def binary(self) -> bytes: ...

    def source(self) -> str: ...


class Memory(Protocol):
    """Device memory, 256-byte aligned. It is freed, after the work queued on its stream, when this is dropped."""

    @property
    def address(self) -> int: ...


class Dispatch(NamedTuple):
    """All of a kernel launch but the values of its arguments. Grids and blocks have one dimension."""

    kernel: str
    blocks: int
    threads: int
    dynamic_lds: int
    offsets: tuple[int, ...]  # where each argument starts in the packed bytes
    overlap: bool = False  # may start before the kernel ahead of it ends, for it waits by itself (sm_90a)
    cluster: int = 0  # blocks in a cluster, unless the kernel has that compiled in (sm_90a)


class TensorMap(NamedTuple):
    """A tensor as the TMA unit sees it, innermost axis first."""

    element_bytes: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, for each axis after the first
    box: tuple[int, ...]
    swizzle_bytes: int  # 0, 32, 64 or 128


Launcher = Callable[[bytes, int], None]
"""Queues one dispatch, given its packed arguments and a stream. Any thread may call it."""


class Device(Protocol):
    """A GPU, or the simulator."""

    name: str  # "hip:0", "cuda:0", "sim:gfx942"
    model: str  # the card's marketing name
    target: Target
    compute_units: int
    simulated: bool  # if so, it works on host memory in place, and gives no timings

    def launcher(self, key: str, image: Image, dispatch: Dispatch) -> Launcher:
        """Prepare a launch. The image is loaded the first time that its `key` is seen."""

    def resident_clusters(self, key: str, image: Image, dispatch: Dispatch) -> int:
        """How many of the kernel's clusters run at once. `dispatch` is that of one cluster."""

    def encoder(self, tensor_map: TensorMap) -> Callable[[int], bytes]:
        """Gives the 128 bytes that describe the tensor at an address to the TMA unit. Any thread may call it."""

    def allocate(self, size: int, stream: int) -> Memory: ...

    def upload(self, address: int, host_address: int, size: int, stream: int) -> None:
        """Queue a copy to the device. The host memory may be reused as soon as this returns."""

    def download(self, host_address: int, address: int, size: int, stream: int) -> None:
        """Copy to the host after the work queued on `stream`, and wait for it."""

    def fill(self, address: int, byte: int, size: int, stream: int) -> None: ...

    def check_atomics(self, address: int) -> None:
        """Raises if atomic additions to this workspace could be lost."""

    def synchronize(self, stream: int) -> None: ...

    def is_capturing(self, stream: int) -> bool:
        """Whether `stream` is being recorded into a graph."""

    def time(self, calls: Sequence[Callable[[int], object]], repeats: int) -> list[float]:
        """Seconds that one call takes, once for each of `repeats` replays of a graph that holds all of `calls`.

        Each call is given the stream to queue its work on.
        """
