"""Reading AMD assembly: the barrier check, and what a kernel's loops hold."""

from gemmery.codegen.machine_code.barriers import check_barriers
from gemmery.codegen.machine_code.inner_loops import Loop, loops, main_loop
from gemmery.codegen.machine_code.listing import Instruction, instructions
from gemmery.codegen.machine_code.mnemonics import KINDS, Kind

__all__ = ["KINDS", "Instruction", "Kind", "Loop", "check_barriers", "instructions", "loops", "main_loop"]
