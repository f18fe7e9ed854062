"""Keeps a process to one copy of the HIP runtime.

PyTorch's ROCm wheels bring a libamdhip64 of their own. A second copy knows none of the first one's streams, and even
its default stream is another queue, so a kernel launched through it would not wait for the one that writes its input.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_MAPS = Path("/proc/self/maps")


def loaded() -> list[Path]:
    """The copies that this process has loaded."""
    mappings = (line.split(maxsplit=5) for line in _MAPS.read_bytes().splitlines() if b"/libamdhip64" in line)
    return sorted({Path(os.fsdecode(fields[5])) for fields in mappings})


def conflict() -> str | None:
    """What is wrong, and the remedy, if there are several."""
    if len(copies := loaded()) < 2:
        return None
    return (
        f"this process has loaded {' and '.join(map(str, copies))}, which do not share their streams; "
        "import torch, CuPy or JAX before gemmery's first call, or put the framework's copy in LD_PRELOAD"
    )


@contextmanager
def joining_the_loaded_copy() -> Iterator[None]:
    """For hip-python's first call, in which it opens $ROCM_PATH/lib/libamdhip64.so whatever is loaded already."""
    copies, given = loaded(), os.environ.get("ROCM_PATH")
    if copies:
        os.environ["ROCM_PATH"] = str(copies[0].parent.parent)
    try:
        yield
    finally:
        if given is None:
            os.environ.pop("ROCM_PATH", None)
        else:
            os.environ["ROCM_PATH"] = given
