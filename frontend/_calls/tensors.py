"""A call's arrays and numbers, and the keys by which the frontend knows them."""

from collections.abc import Mapping

from gemmery._calls.arrays import View

Value = View | int | float  # an operand: an array, or a number that goes by value
# By "a", "b", "b1", "sa", "sb", "offsets", "out", "out1", ... and by ":" and each operand's name.
Tensors = Mapping[str, Value]


def output_keys(count: int) -> list[str]:
    return [f"out{index or ''}" for index in range(count)]


def tensor_key(key: str) -> str:
    """Where in `Tensors` a binding's key leads."""
    return key[max(key.find(":"), 0) :]


def label(key: str) -> str:
    return f"operand {key.partition(':')[2]!r}" if ":" in key else "the second b" if key == "b1" else key
