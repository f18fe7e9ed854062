"""Batches, broadcasts and strides drawn at random, in combinations that nobody would think to write down."""

import numpy as np
import pytest

from support.reference import assert_close, normal, product, wide
from support.rigs import Rig, on_cdna


def some_strides(random: np.random.Generator, shape: tuple[int, ...]) -> list[int]:
    """Half are packed. The rest have their axes in any order, some reversed and some padded."""
    tidy, strides, reach = random.random() < 0.5, [0] * len(shape), 1
    for axis in reversed(range(len(shape))) if tidy else random.permutation(len(shape)):
        reach += 0 if tidy else random.choice([0, 0, 0, 1, 8])
        strides[axis] = reach if tidy or random.random() < 0.9 else -reach
        reach *= shape[axis]
    return strides


@on_cdna
@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(10))
def test_any_views_give_numpys_answer(rig: Rig, seed: int) -> None:
    random = np.random.default_rng(seed)

    def broadcastable(shape: tuple[int, ...]) -> list[int]:
        return [size if random.random() < 0.7 else 1 for size in shape[random.choice([0, 0, 0, 1, 2, 5]) :]]

    for _ in range(50):
        batch, (m, n, k) = tuple(random.integers(1, 4, random.integers(4))), random.choice([1, 3, 8, 16], 3)
        a, b = normal(0, *broadcastable(batch), m, k), normal(1, *broadcastable(batch), k, n)
        acc, error = product(a, b)
        d = normal(2, *broadcastable(acc.shape))
        x, w, operand = (rig.put(each, some_strides(random, each.shape)) for each in (a, b, d))
        out = rig.blank(acc.shape, strides=some_strides(random, acc.shape))
        rig.run(x, w, out, epilogue="add_relu", operands={"d": operand})
        assert_close(out, np.maximum(acc + wide(d), 0), error)
