"""`torch.compile(model, backend="gemmery")`: Inductor, with a pass that gives the matrix products to gemmery.

The pass (`rewriting`) puts the operator `gemmery::fused` in place of each product and its element-wise work
(`regions`, `results`). Inductor turns that into one line of its wrapper (`lowering`), which runs a plan (`launching`).
Two earlier passes prepare the products for that (`padding`, `narrowing`).
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._inductor import config
from torch._inductor.cudagraph_trees import reset_cudagraph_trees
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

from gemmery._devices import gpu_names, open_device
from gemmery.codegen.spec.errors import GemmeryError, unknown
from gemmery.codegen.spec.fingerprint import fingerprint
from gemmery.torch._backend import lowering  # noqa: F401  (it registers itself with Inductor)
from gemmery.torch._backend.narrowing import narrow
from gemmery.torch._backend.padding import hide_aligned, reveal
from gemmery.torch._backend.products import Scope
from gemmery.torch._backend.report import Report
from gemmery.torch._backend.rewriting import rewrite

_OPTIONS = ("gemmery.report", "gemmery.device")
# By Inductor's hooks. The first two are on the joint graph, on either side of Inductor's patterns for it. The last is
# before its patterns for the parted graphs, which differ between devices, and may hide a product in another operator.
_STEPS: dict[str, Callable[[fx.Graph, Scope], Report | None]] = {
    "joint_custom_pre_pass": hide_aligned,
    "joint_custom_post_pass": narrow,
    "post_grad_custom_pre_pass": rewrite,
}


class _Pass(CustomGraphPass):  # type: ignore[misc]
    def __init__(self, hook: str, users: Any, report: Callable[[Report], object] | None, simulator: str | None) -> None:
        """`users` is what the user has put on the same hook. It sees the products as they were."""
        self._users = list(users) if isinstance(users, list | tuple) else [users] if users else []
        self._hook, self._report, self._simulator = hook, report, simulator

    def __call__(self, graph: fx.Graph) -> None:
        reveal(graph)
        for each in self._users:
            each(graph)
        report = _STEPS[self._hook](graph, self._scope())
        if self._report and report and report.products:
            self._report(report)

    def _scope(self) -> Scope:
        return Scope(
            host=self._simulator is not None or not gpu_names(),
            simulator=self._simulator,
            tf32=torch.backends.cuda.matmul.fp32_precision == "tf32",
            rounds=config.emulate_precision_casts,
        )

    def uuid(self) -> object:
        """What Inductor's caches know the pass by. With None they are not used, so the pass runs and can report."""
        users = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self._users]
        if self._report or not all(users):
            return None
        sources = get_hash_for_files(tuple(sorted(map(str, Path(__file__).parent.glob("*.py")))))
        return sources, fingerprint(), tuple(self._scope()), *users


def backend(
    module: fx.GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: dict[str, Any] | None = None
) -> Any:
    """The entry point. `mode`, and all options but gemmery's own, mean what they do to Inductor."""
    own = {name: value for name, value in (options or {}).items() if name.startswith("gemmery")}
    for name in own.keys() - _OPTIONS:
        raise unknown("option", name, _OPTIONS)
    report, device = map(own.get, _OPTIONS)
    if report is not None and not callable(report):
        raise GemmeryError(f"gemmery.report is {report!r}; give a function that takes a report, such as print")
    if device is not None and not open_device(device).simulated:
        raise GemmeryError(f"gemmery.device is {device}; name a simulator, as in sim:gfx942, or move the model there")
    others = {name: value for name, value in (options or {}).items() if name not in own}
    inductor = torch._TorchCompileInductorWrapper(mode, others, None)
    for hook in _STEPS:
        users = inductor.config.get(hook, getattr(config, hook))
        inductor.config[hook] = _Pass(hook, users, report, device and str(device))
    return inductor(module, inputs)


backend.reset = reset_cudagraph_trees  # type: ignore[attr-defined]  # `torch.compiler.reset` calls it
