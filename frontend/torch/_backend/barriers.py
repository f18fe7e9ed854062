"""A barrier that Inductor's kernels lack.

A reduction kernel may store a row in one loop and load it again in the next. Triton deals each loop's elements out to
the threads afresh, so a thread can load what another has yet to store. Whether that happens depends on the block sizes,
and it does in the layer norm that follows a fused f32 residual sum.
"""

from typing import Any

import torch
from torch._inductor.codegen.cuda_combined_scheduling import CUDACombinedScheduling
from torch._inductor.codegen.triton import TritonKernel


class _Kernel(TritonKernel):  # type: ignore[misc]
    def load(self, name: str, index: Any) -> Any:
        if name in self.cse.invalidated_stores:  # by the end of their loop
            self.body.writeline("tl.debug_barrier()")  # which goes ahead of the loop in hand
        return super().load(name, index)


def add_barriers(graph: Any, device: torch.device) -> None:
    """To the kernels of one `GraphLowering`, whose scheduler is yet to be made."""

    def update_scheduler() -> None:
        type(graph)._update_scheduler(graph)
        if isinstance(backend := graph.scheduler.get_backend(device), CUDACombinedScheduling):
            backend._triton_scheduling.kernel_type = _Kernel

    graph._update_scheduler = update_scheduler
