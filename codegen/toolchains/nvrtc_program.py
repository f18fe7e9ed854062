"""NVRTC as a program, so that when it crashes or hangs it takes only itself along. It imports nothing of gemmery.

With no arguments it prints its version. Otherwise they are the source, the cubin and the PTX, and then the flags.
"""

import sys
from pathlib import Path
from typing import Any


def _fetch(program: Any, get_size: Any, get_bytes: Any) -> bytes:
    _, size = get_size(program)
    buffer = bytearray(size)
    get_bytes(program, buffer)
    return bytes(buffer)


def main(arguments: list[str]) -> str | None:
    """What went wrong, if anything."""
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except ImportError:
        return "the cuda-bindings package is not installed"
    except RuntimeError:
        return "the NVRTC library cannot be loaded"
    if not arguments:
        print(f"nvrtc {major}.{minor}")
        return None

    source, cubin, ptx, *flags = arguments
    _, program = nvrtc.nvrtcCreateProgram(Path(source).read_bytes(), source.encode(), 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
    sys.stdout.buffer.write(_fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0"))
    sys.stdout.flush()
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        return f"\n{status.name}"
    Path(cubin).write_bytes(_fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN))
    Path(ptx).write_bytes(_fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).rstrip(b"\0"))
    return None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
