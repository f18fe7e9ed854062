"""What the examples share: options, random matrices, the comparison with numpy, and timing."""

import argparse
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

import gemmery

Array = np.ndarray[Any, Any]
random = np.random.default_rng(0)


def make_parser(description: str | None, switches: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", help="as hip:0 or sim:gfx942 (default: the first GPU, or else the simulator)")
    if switches:
        parser.add_argument("--verify", type=int, choices=(0, 1), default=1, help="compare with numpy (default: 1)")
        parser.add_argument("--time", type=int, choices=(0, 1), default=0, help="time the kernel (default: 0)")
    return parser


def print_choice(plan: gemmery.Plan, device: str | None) -> None:
    assert plan.instance
    print(f"instance: {plan.instance.name} on {gemmery.device_info(device).name}")


def add_sizes(parser: argparse.ArgumentParser) -> None:
    for axis, default in (("M", 192), ("N", 256), ("K", 128)):
        parser.add_argument(f"-{axis}", f"-{axis.lower()}", type=size, default=default, help="default: %(default)s")


def size(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is no size; give 1 or more")
    return int(text)


def uniform(*shape: int) -> Array:
    return (2 * random.random(shape, np.float32) - 1).astype(np.float16)


def check(result: Array, expected: Array) -> None:
    """Exits unless an f16 result is the f32 one, to within its rounding and the order of the sums."""
    tolerance = 1e-3 * (np.abs(expected) + np.abs(expected).mean())
    if wrong := np.count_nonzero(~(np.abs(result - expected) <= tolerance)):
        sys.exit(f"FAILED: {wrong} of {expected.size} elements differ from numpy's")
    print(f"verified: {'x'.join(map(str, result.shape))} result matches numpy")


def print_time(plan: gemmery.Plan) -> None:
    """The kernel alone, on arrays that stay on the GPU and are not in its L2."""
    result = plan.measure()
    if result.fault:
        sys.exit(str(result))
    if not result.seconds:
        print("no timing: the simulator gives none")
        return
    print(f"time: {result.seconds * 1e3:.4f} ms, {result.tflops:.1f} TFLOP/s, {result.gb_per_s:.1f} GB/s")


def run(main: Callable[[], None]) -> None:
    try:
        main()
    except gemmery.GemmeryError as error:
        sys.exit(f"error: {error}")
