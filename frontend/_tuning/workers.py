"""Tuning workers: a process for each GPU, here or on a Ray cluster.

A kernel that faults takes its process's GPU context with it, and one that hangs can only be killed. So after any error
a worker's process is replaced.
"""

import multiprocessing
import subprocess
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

from gemmery._devices import gpu_names
from gemmery._tuning.bench import Bench, Card
from gemmery.codegen.cluster import connected, last_line
from gemmery.codegen.spec.errors import GemmeryError

_START_SECONDS = 120


class GoneError(Exception):
    """A worker cannot be started, so its work is for the others."""


class Worker(ABC):
    """A `Bench` in another process. One thread calls it, and any may close it."""

    def __init__(self, device: str | None) -> None:
        self._device, self._lock = device, threading.Lock()
        self._running = self._closed = False
        self._card: Card | None = None

    @abstractmethod
    def _spawn(self) -> None: ...

    @abstractmethod
    def _kill(self) -> None: ...

    @abstractmethod
    def _ask(self, method: str, arguments: tuple[object, ...], patience: float) -> Any:
        """The bench's answer, or a `GemmeryError` if it died. Raises `TimeoutError`."""

    @property
    def card(self) -> Card:
        assert self._card
        return self._card

    def start(self) -> None:
        with self._lock:
            if self._closed:
                raise GoneError("tuning was stopped")
            self._spawn()
            self._running = True
        try:
            card = self.call("open", self._device, patience=_START_SECONDS)
        except GemmeryError as error:
            raise GoneError(str(error)) from None
        if self._card not in (None, card):  # Ray may place it anywhere
            self._stop()
            raise GoneError(f"its {self.card.model} was replaced by a {card.model}")
        self._card = card

    def call(self, method: str, *arguments: object, patience: float) -> Any:
        """A method of the bench, which has `patience` seconds to return."""
        if not self._running:
            self.start()
        try:
            answer = self._ask(method, arguments, patience)
        except TimeoutError:
            answer = GemmeryError(f"its worker gave no answer in {patience:.0f} s")
        if isinstance(answer, GemmeryError):
            self._stop()
            raise answer
        return answer

    def close(self) -> None:
        self._closed = True
        self._stop()

    def _stop(self) -> None:
        with self._lock:
            if self._running:
                self._kill()
            self._running = False


class _Process(Worker):
    def _spawn(self) -> None:
        # A GPU driver does not survive a fork, and multiprocessing's spawn would run the user's script again.
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", "from gemmery._tuning.bench import serve; serve()", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=2,  # whatever a driver prints is no result
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is the parent's
            )

    def _kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def _ask(self, method: str, arguments: tuple[object, ...], patience: float) -> Any:
        try:
            self._pipe.send((method, arguments))
            if not self._pipe.poll(patience):
                raise TimeoutError
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            return GemmeryError(f"its worker died with status {self._process.wait()}")


class _Actor(Worker):
    def __init__(self, ray: Any) -> None:
        super().__init__(None)
        self._ray = ray

    def _spawn(self) -> None:
        self._actor = self._ray.remote(num_gpus=1, num_cpus=0)(Bench).remote()

    def _kill(self) -> None:
        self._ray.kill(self._actor)

    def _ask(self, method: str, arguments: tuple[object, ...], patience: float) -> Any:
        errors = self._ray.exceptions
        try:
            return self._ray.get(self._actor.answer.remote(method, arguments), timeout=patience)
        except errors.GetTimeoutError:
            raise TimeoutError from None
        except errors.RayError as error:
            return GemmeryError(f"its worker died: {last_line(error)}")


@contextmanager
def open_workers(devices: Sequence[str], ray: str | None, warn: Callable[[str], None]) -> Iterator[list[Worker]]:
    """Running workers for these GPUs, or for all of this machine's, or for a Ray cluster's free ones."""
    if devices and ray is not None:
        raise GemmeryError("Ray chooses the GPUs of its cluster; leave the device or the Ray address out")
    with ExitStack() as stack:
        workers = _local(devices) if ray is None else _on_cluster(stack.enter_context(connected(ray)))
        pool = stack.enter_context(ThreadPoolExecutor(len(workers)))
        for worker in workers:
            stack.callback(worker.close)
        reasons = list(pool.map(_refusal, workers))
        if all(reasons):
            raise GemmeryError(f"no GPU can be used: {reasons[0]}")
        for reason in filter(None, reasons):
            warn(f"a GPU is left out: {reason}")
        yield [worker for worker, reason in zip(workers, reasons, strict=True) if not reason]


def _refusal(worker: Worker) -> str | None:
    try:
        worker.start()
    except GoneError as error:
        return str(error)
    return None


def _local(devices: Sequence[str]) -> list[Worker]:
    # Two workers on one GPU would spoil each other's timings, so each GPU gets one spelling.
    parts = (str(name).strip().lower().partition(":") for name in devices)
    names = list(dict.fromkeys(f"{kind}:{detail or 0}" for kind, _, detail in parts)) or gpu_names()
    if any(name.startswith("sim:") for name in names):
        raise GemmeryError("the simulator gives no timings; tune on a GPU, such as hip:0, or on a Ray cluster")
    if not names:
        raise GemmeryError(
            "there is no GPU here, and the simulator gives no timings; tune on a GPU or on a Ray cluster, "
            "or run `gemmery doctor`"
        )
    return [_Process(name) for name in names]


def _on_cluster(ray: Any) -> list[Worker]:
    if not ray.cluster_resources().get("GPU"):
        raise GemmeryError("the Ray cluster has no GPU; add a node that has one, or declare it with --num-gpus")
    # If none is free, one worker waits for the first that is.
    return [_Actor(ray) for _ in range(max(int(ray.available_resources().get("GPU", 0)), 1))]
