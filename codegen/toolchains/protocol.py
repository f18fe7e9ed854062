"""What every compiler offers, returns and raises."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.targets import Target

_ERROR_LINE = re.compile(r"^.*\b(?:error(?: #[\w-]+)?|fatal) *:.*$", re.IGNORECASE | re.MULTILINE)


@dataclass(frozen=True)
class Resources:
    """What one kernel takes from the hardware."""

    registers: int  # for one lane; on CDNA, VGPRs and AGPRs together
    spills: int  # vector registers spilled to scratch
    scratch_bytes: int  # for one lane
    lds_bytes: int  # static LDS only; the launch may add more
    argument_offsets: tuple[int, ...] = ()  # of the explicit arguments; AMD only


@dataclass(frozen=True)
class Compiled:
    """One source file, built for one target."""

    binary: bytes  # a plain ELF: an AMD code object or a cubin
    assembly: str  # what the binary was assembled from: AMD assembly or PTX
    kernels: Mapping[str, Resources]
    warnings: tuple[str, ...] = ()  # the code is right, but slower than its source suggests


class CompileError(GemmeryError):
    """A compiler failed, crashed or hung. The message is one line, and `log` is all that the compiler printed."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log


class Toolchain(Protocol):
    """A compiler for header-free C++17 device source. One object may be used from many threads at once."""

    @property
    def name(self) -> str:
        """The name that `GEMMERY_COMPILER` takes: hipcc, clang, nvcc or nvrtc."""

    @property
    def version(self) -> str:
        """A short description for people, such as `hipcc 5.2 (clang 22.1.8)`."""

    def identity(self, target: Target) -> str:
        """Everything beside the source that decides the binary: the exact version and the flags, with no paths."""

    def compile(self, source: str, target: Target) -> Compiled:
        """Build `source`, always to the same bytes, or raise `CompileError`."""


def first_error(log: str, otherwise: str) -> str:
    """The line of a compiler's log that names the first error."""
    found = _ERROR_LINE.search(log)
    return " ".join(found[0].split()) if found else otherwise
