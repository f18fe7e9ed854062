"""Reading the metadata note of an AMD code object."""

import io
from typing import Any

from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.toolchains.protocol import Resources


def read_resources(binary: bytes) -> dict[str, Resources]:
    """What each kernel of an AMD code object uses, by kernel name."""
    return {
        kernel[".name"]: Resources(
            registers=kernel[".vgpr_count"],
            spills=kernel.get(".vgpr_spill_count", 0),
            scratch_bytes=kernel[".private_segment_fixed_size"],
            lds_bytes=kernel[".group_segment_fixed_size"],
            argument_offsets=tuple(
                argument[".offset"]
                for argument in kernel.get(".args", ())
                if not argument[".value_kind"].startswith("hidden_")
            ),
        )
        for kernel in _metadata(binary)["amdhsa.kernels"]
    }


def _metadata(binary: bytes) -> Any:
    import msgpack
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile
    from elftools.elf.sections import NoteSection

    try:
        sections = [s for s in ELFFile(io.BytesIO(binary)).iter_sections() if isinstance(s, NoteSection)]
        notes = [note for section in sections for note in section.iter_notes() if note["n_name"] == "AMDGPU"]
    except ELFError as error:
        raise GemmeryError(f"not an AMD code object: {error}") from error
    if not notes:
        raise GemmeryError("not an AMD code object: it has no AMDGPU metadata note")
    return msgpack.unpackb(notes[0]["n_descdata"])
