"""Compilers: device source in, a code object and what it uses out."""

from gemmery.codegen.toolchains.code_object import read_resources
from gemmery.codegen.toolchains.discovery import find_toolchain, survey
from gemmery.codegen.toolchains.protocol import Compiled, CompileError, Resources, Toolchain

__all__ = ["CompileError", "Compiled", "Resources", "Toolchain", "find_toolchain", "read_resources", "survey"]
