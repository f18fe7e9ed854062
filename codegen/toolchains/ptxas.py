"""Reading what `ptxas -v` prints."""

import re

from gemmery.codegen.toolchains.protocol import Compiled, Resources

REGISTER_BYTES = 4

# ptxas reports these as mere information, though either one undoes a Hopper kernel's pipelining.
_SLOWDOWN = re.compile(r"^ptxas.*?: *(.*(?:wgmma.*serialized|setmaxnreg.*ignored).*)$", re.MULTILINE)


def read_report(cubin: bytes, ptx: str, log: str) -> Compiled:
    """A cubin, with the resources and warnings that ptxas reported in `log` while making it."""
    _, *parts = re.split(r"Compiling entry function '([^']+)'", log)
    kernels = {name: _resources(name, report) for name, report in zip(parts[::2], parts[1::2], strict=True)}
    return Compiled(cubin, ptx, kernels, tuple(dict.fromkeys(_SLOWDOWN.findall(log))))


def _resources(name: str, report: str) -> Resources:
    # A device function that was not inlined has properties of its own in the same report.
    properties = report.partition(f"Function properties for {name}\n")[2]
    return Resources(
        registers=_number(r"Used (\d+) registers", properties),
        spills=_number(r"(\d+) bytes spill stores", properties) // REGISTER_BYTES,
        scratch_bytes=_number(r"(\d+) bytes stack frame", properties),
        lds_bytes=_number(r"(\d+) bytes smem", properties),
    )


def _number(pattern: str, text: str) -> int:
    """ptxas leaves out a figure that is zero."""
    found = re.search(pattern, text)
    return int(found[1]) if found else 0
