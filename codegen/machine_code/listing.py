"""Parsing assembly text into functions, basic blocks and instructions."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from gemmery.codegen.machine_code.mnemonics import Kind, classify
from gemmery.codegen.spec.errors import GemmeryError, unknown

_FUNCTION = re.compile(r"\.type\s+([^\s,]+)\s*,\s*@function")
_LABEL = re.compile(r"([\w.$]+):\s*(.*)")
_FAR_LABEL = re.compile(r"\(([\w.$]+)-\.Lpost_getpc")


class Instruction(NamedTuple):
    """One line of machine code."""

    mnemonic: str
    operands: str
    kind: Kind
    line: int  # in the assembly text, from 1

    def __str__(self) -> str:
        return f"{self.mnemonic} {self.operands}".rstrip()


@dataclass
class Block:
    """Instructions that always run together. A function is a list of blocks in text order, its entry first."""

    label: str = ""
    instructions: list[Instruction] = field(default_factory=list)
    successors: list[int] = field(default_factory=list)  # indices into the function's list


def instructions(assembly: str, kernel: str = "gemm") -> tuple[Instruction, ...]:
    """Every instruction of `kernel`, in text order."""
    return tuple(instruction for block in kernel_blocks(assembly, kernel) for instruction in block.instructions)


def kernel_blocks(assembly: str, kernel: str) -> list[Block]:
    """The control-flow graph of `kernel`."""
    found = functions(assembly)
    if kernel not in found:
        raise unknown("kernel", kernel, found)
    return found[kernel]


def functions(assembly: str) -> dict[str, list[Block]]:
    """The control-flow graph of each function, by name."""
    names = set(_FUNCTION.findall(assembly))
    if not names:
        raise GemmeryError("this is not AMD assembly: it declares no function")

    found: dict[str, list[Block]] = {}
    blocks: list[Block] = []  # of the function being read; empty between functions
    for number, line in enumerate(assembly.split("\n"), start=1):
        text = line.partition(";")[0].partition("//")[0].strip()
        if ":" in text and (labelled := _LABEL.match(text)):
            label, text = labelled.groups()
            if label in names:
                blocks = found[label] = [Block(label)]
            elif label.startswith(".Lfunc_end"):
                blocks = []
            elif blocks:
                blocks.append(Block(label))
        if blocks and text and not text.startswith("."):
            mnemonic = text.split(maxsplit=1)[0]
            operands = text[len(mnemonic) :].lstrip()
            kind = classify(mnemonic, operands)
            blocks[-1].instructions.append(Instruction(mnemonic, operands, kind, number))
            if kind == "branch":
                blocks.append(Block())

    for blocks in found.values():
        _link(blocks)
    return found


def _link(blocks: list[Block]) -> None:
    index_of = {block.label: index for index, block in enumerate(blocks)}
    far_label = None
    for index, block in enumerate(blocks):
        # A jump beyond 128 KiB adds its label's distance to the program counter, and ends in s_setpc.
        for instruction in block.instructions[-4:]:
            if far := _FAR_LABEL.search(instruction.operands):
                far_label = far[1]

        last = block.instructions[-1] if block.instructions else Instruction("", "", "nop", 0)
        label = None
        if last.mnemonic.startswith(("s_branch", "s_cbranch")):
            label = last.operands
        elif last.mnemonic.startswith("s_setpc"):  # with no far label it is a return
            label, far_label = far_label, None

        if label is not None:
            if label not in index_of:
                raise GemmeryError(f"line {last.line}: `{last}` jumps to no label of {blocks[0].label}")
            block.successors.append(index_of[label])
        if index + 1 < len(blocks) and not last.mnemonic.startswith(("s_branch", "s_setpc", "s_endpgm")):
            block.successors.append(index + 1)
