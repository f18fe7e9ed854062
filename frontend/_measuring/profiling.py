"""Checking and timing instances on one problem. The data is made for the purpose, and stays on the device."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gemmery._calls.execution import check_simulated_size
from gemmery._calls.lookup import Choice
from gemmery._measuring.trial import Trial
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.record import Record
from gemmery.runtime.devices.base import Device


class Measurement(NamedTuple):
    instance: Record
    splits: int
    fault: str | None  # what is wrong with its result, if anything
    seconds: float | None  # None in the simulator, and for a wrong result
    flops: int
    bytes: int  # that the problem reads and writes, each counted once

    @property
    def tflops(self) -> float | None:
        return self.flops / self.seconds / 1e12 if self.seconds else None

    @property
    def gb_per_s(self) -> float | None:
        return self.bytes / self.seconds / 1e9 if self.seconds else None

    def __str__(self) -> str:
        name = self.instance.name + (f" ({self.splits} splits)" if self.splits > 1 else "")
        if self.fault:
            return f"FAILED  {name}: {self.fault}"
        if not self.seconds:
            return f"verified  {name}"
        return f"{self.seconds * 1e6:10.1f} us {self.tflops:7.1f} TFLOP/s {self.gb_per_s:7.1f} GB/s  {name}"


def measure(device: Device, choices: Sequence[Choice]) -> Iterator[Measurement]:
    """Each of the choices, which are for one request. Only an instance whose result is right is timed."""
    if device.simulated:
        for choice in choices:
            check_simulated_size(choice.request, choice.record)
    trial = Trial(device, choices[0].request)
    for _, record, files, splits in choices:
        try:
            fault = trial.check(record, files, splits)
        except GemmeryError as error:
            fault = str(error)
        seconds = None if fault or device.simulated else trial.time(record, files, splits)
        yield Measurement(record, splits, fault, seconds, trial.flops, trial.bytes)
