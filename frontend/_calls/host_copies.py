"""Host arrays, lent to a GPU for one launch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from gemmery._calls import arrays
from gemmery._calls.arrays import View
from gemmery._calls.tensors import Tensors, Value
from gemmery.runtime.devices.base import Device, Memory


@contextmanager
def on_device(groups: Sequence[Tensors], device: Device, stream: int) -> Iterator[list[Tensors]]:
    """The same tensors, at copies in the device's memory. The outputs are copied back afterwards."""
    copies: dict[tuple[int, int, bool], Memory] = {}
    results: list[tuple[View, int]] = []

    def copied(key: str, value: Value) -> Value:
        if not isinstance(value, View):
            return value
        # The copy keeps the original's alignment, for which the instance was chosen.
        (low, high), is_output = arrays.span(value), key.startswith("out")
        if (low, high, is_output) not in copies:
            memory = copies[low, high, is_output] = device.allocate(high - low + 16, stream)
            # Rows past the last packed group are not written, and must come back as they were.
            if high > low and (not is_output or "offsets" in groups[0]):
                device.upload(memory.address + low % 16, low, high - low, stream)
        start = copies[low, high, is_output].address + low % 16
        if is_output and high > low:
            results.append((value, start))
        return value._replace(address=start + value.address - low)

    yield [{key: copied(key, value) for key, value in group.items()} for group in groups]
    for out, start in results:
        low, high = arrays.span(out)
        buffer = np.empty(high - low, np.uint8)
        device.download(buffer.ctypes.data, start, high - low, stream)
        landed = out._replace(address=buffer.ctypes.data + out.address - low, owner=buffer)
        arrays.host_array(out)[...] = arrays.host_array(landed)
