"""Running a chosen instance on a call's arrays, with the workspace that it needs."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np

from gemmery._calls import arrays
from gemmery._calls.binding import Binding
from gemmery._calls.lookup import Choice
from gemmery._calls.tensors import Key, Tensors, Value
from gemmery._calls.views import View, span
from gemmery.codegen.spec.dtypes import DType
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.expressions import evaluate
from gemmery.codegen.spec.record import Record
from gemmery.runtime.devices.base import Device
from gemmery.runtime.launch import Live, Runner
from gemmery.runtime.request import Request

_SIMULATED_WORK = 2**37  # multiply-adds, padding included: about a minute with matrix instructions
F32_MAX = float(np.finfo(np.float32).max)


def check_simulated_size(request: Request, record: Record) -> None:
    (*face, depth), products = record.tile, request.operation.products
    steps = sum(evaluate(record.launch.tiles, group) * max(group["k"], depth) for group in request.groups)
    work = steps * math.prod(face) * products
    if request.operation.groups.ragged == "k":  # the groups share K out
        work //= request.groups[0]["batch"]
    if work > _SIMULATED_WORK:
        raise GemmeryError(
            f"this problem takes {work:.1e} multiply-adds and the simulator's limit is {_SIMULATED_WORK:.1e}; "
            "use a smaller one, or a GPU"
        )


class Execution:
    """A choice, loaded on a device. It holds no arrays."""

    def __init__(self, device: Device, choice: Choice, binding: Binding) -> None:
        """`binding` is that of any one of the groups."""
        request, record, files, splits = choice
        if device.simulated:
            check_simulated_size(request, record)
        self.device, self.choice, self._tensors = device, choice, request.operation.tensors
        # Rows of no group are zeroed in new results, and left alone in the caller's.
        self.runner = self.runner_for_new = Runner(device, record, files, request, splits)
        if request.operation.groups.ragged == "m":
            self.runner_for_new = Runner(device, record, files, request, splits, clears=True)
        uses = binding.uses(request.operation)
        self.ragged = binding.ragged
        self._keys = {name: use.key for name, use in uses.items()}
        # The size of each batch axis that no single stride describes, and by how many bytes it moves each array.
        self.outer = [
            (size, {name: self._tensors[name].dtype.bytes(strides.get(use, 0)) for name, use in uses.items()})
            for size, strides in binding.outer
        ]

    def variables(self, tensors: Tensors) -> dict[str, Key]:
        """What the record calls each address and each number."""
        return {name if isinstance(tensors[key], View) else f"{name}_value": key for name, key in self._keys.items()}

    def live(self, tensors: Tensors) -> Live:
        names = zip(self.variables(tensors), self._keys.items(), strict=True)
        return {variable: self._passed(name, key, tensors[key]) for variable, (name, key) in names}

    def _passed(self, name: str, key: Key, value: Value) -> float:
        if isinstance(value, View):
            return value.address
        if not (dtype := self._tensors[name].dtype).is_integer:
            return value if abs(value) <= F32_MAX else math.inf * ((value > 0) - (value < 0))
        limits = np.iinfo(dtype.numpy)
        if not isinstance(value, int) or not limits.min <= value <= limits.max:
            takes = "an 8-bit integer; plan again" if limits.bits == 8 else "a 32-bit integer; plan it as a float"
            raise GemmeryError(f"{key} is {value}, and this kernel takes {takes}")
        return value

    def launch(self, runner: Runner, groups: Sequence[Live], workspace: int, stream: int) -> None:
        for indices in product(*(range(size) for size, _ in self.outer)):
            moved = groups
            for index, (_, steps) in zip(indices, self.outer, strict=True):
                moved = [{name: at + index * steps[name] if name in steps else at for name, at in moved[0].items()}]
            runner(moved, workspace, stream)

    def allocate_workspace(self, like: object, stream: int, own_stream: bool, size: int = 0) -> tuple[int, object]:
        """Its address, and what must be kept until the launch is queued. `like` is one of the caller's arrays."""
        size, kind = size or self.runner.workspace_bytes, arrays.kind_of(like)
        if own_stream and (scratch := kind.scratch(like, size)) is not None:
            return kind.address(scratch), scratch
        memory = self.device.allocate(size, stream)
        return memory.address, memory

    def read_workspace(self, workspace: object, stream: int, size: int = 0) -> View:
        """The bytes of the caller's, if it will do."""
        view, size = arrays.view(workspace, "workspace", stream, arrays.BYTES), size or self.runner.workspace_bytes
        wanted = "cpu" if self.device.simulated else self.device.name
        if view.device != wanted:
            raise GemmeryError(f"the workspace is on {view.device}; put it on {wanted}, or leave it out")
        low, high = span(view)
        if high - low != math.prod(view.shape) * view.dtype.size or not view.writable:
            raise GemmeryError("the workspace has gaps or is read-only; pass a contiguous, writable array")
        if high - low < size:
            raise GemmeryError(f"the workspace has {high - low} bytes; give it plan.workspace_bytes, which is {size}")
        return view._replace(address=low, shape=(high - low,), strides=(1,), dtype=DType.I8)
