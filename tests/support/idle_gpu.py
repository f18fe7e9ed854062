"""An H100 that runs nothing, and a model for it. They show which kernels are chosen, built and loaded."""

import hashlib
from types import SimpleNamespace
from typing import Any

from gemmery.codegen.spec.targets import find_target


class Compiler:
    version = "none"

    def identity(self, target: object) -> str:
        return self.version

    def compile(self, source: str, target: object) -> Any:
        from gemmery.codegen.toolchains.protocol import Compiled, Resources  # which a warm cache must not need

        kernels = dict.fromkeys(("gemm", "reduce", "copy", "clear", "fixup"), Resources(1, 0, 0, 0))
        return Compiled(hashlib.sha256(source.encode()).digest(), "", kernels)


class IdleGpu:
    name, model, target, compute_units, simulated = "cuda:0", "idle", find_target("sm_90a"), 132, False

    def __init__(self) -> None:
        self.loaded: set[str] = set()

    def launcher(self, key: str, *_: object) -> Any:
        self.loaded.add(key)
        return self._nothing

    def resident_clusters(self, *_: object) -> int:
        return 30

    def encoder(self, _: object) -> Any:
        return lambda address: b""

    def allocate(self, *_: object) -> Any:
        return SimpleNamespace(address=1 << 20)

    def _nothing(self, *_: object) -> None:
        pass

    upload = download = fill = synchronize = _nothing


def gated_mlp(width: int) -> Any:
    """Its weights are not initialised."""
    import torch

    class Mlp(torch.nn.Module):
        def forward(self, x: Any) -> Any:
            return self.down(self.act(self.gate(x)) * self.up(x))

    made, shapes = Mlp(), {"gate": (width, 2 * width), "up": (width, 2 * width), "down": (2 * width, width)}
    for name, shape in shapes.items():
        setattr(made, name, torch.nn.utils.skip_init(torch.nn.Linear, *shape, bias=False, dtype=torch.bfloat16))
    made.act = torch.nn.SiLU()
    return made


def attention(width: int) -> Any:
    """Only its first three layers, whose weights are not initialised."""
    import torch

    class Attention(torch.nn.Module):
        def forward(self, x: Any) -> Any:
            q, k, v = self.q(x), self.k(x), self.v(x)
            return q + torch.cat([k, v], -1)

    made = Attention()
    for name, size in {"q": width, "k": width // 2, "v": width // 2}.items():
        setattr(made, name, torch.nn.utils.skip_init(torch.nn.Linear, width, size, bias=False, dtype=torch.bfloat16))
    return made
