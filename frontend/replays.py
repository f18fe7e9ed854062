"""The quick way for a call that repeats an earlier one exactly, addresses included.

A model's layers are called again and again on the same weights, and a caching allocator hands out the same few
buffers. All that was checked for such a call still holds, so only its launch is repeated.
"""

from collections.abc import Hashable
from typing import Any

from gemmery import arrays
from gemmery.codegen.spec.dtypes import DType
from gemmery.runtime.launch import Live, Runner

_REMEMBERED = 4096
_OUTPUTS_REMEMBERED = 16


def key_of(a: object, b: object, out: object, operands: object) -> Hashable:
    """Equal only for the very same arrays and numbers. None if some array's kind has no quick fingerprint."""
    parts: list[Hashable] = [arrays.fingerprint(a), arrays.fingerprint(b), out is None or arrays.fingerprint(out)]
    if type(operands) is dict:
        for name, value in operands.items():
            parts += name, _operand_key(value)
    elif operands is not None:
        return None
    return None if None in parts else tuple(parts)


def _operand_key(value: Any) -> Hashable:
    if type(value) in (float, int):
        return repr(value)  # as text, because 0.0 equals -0.0 and 1 equals 1.0
    mark = arrays.fingerprint(value)
    # A single number on the host goes by value, which its address does not tell.
    return None if mark is None or (not value.ndim and value.is_cpu) else mark


class Replay:
    """One launch that needs no workspace. It holds no arrays."""

    def __init__(self, runner: Runner, live: Live, shape: tuple[int, ...], dtype: DType) -> None:
        self._runner, self._live, self._result = runner, live, (shape, dtype)
        self._by_output: dict[float, bytes] = {}  # packed arguments, by the output's address

    def __call__(self, a: object, out: Any, stream: int) -> Any:
        address = self._live["out"]
        if out is None:
            out = arrays.empty_like_kind(a, *self._result)
            address = (arrays.fingerprint(out) or arrays.view(out, "out"))[0]
        if not (arguments := self._by_output.get(address)):
            arguments = self._runner.pack({**self._live, "out": address})
            remember(self._by_output, address, arguments, _OUTPUTS_REMEMBERED)
        self._runner.launch(arguments, stream)
        return out


def remember(memory: dict[Any, Any], key: Hashable, value: object, most: int = _REMEMBERED) -> None:
    """Starting afresh when full bounds the memory, and needs no lock."""
    if len(memory) >= most:
        memory.clear()
    memory[key] = value
