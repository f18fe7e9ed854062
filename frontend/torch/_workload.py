"""The GEMMs that a swapped model runs, found by running its layers on tensors that have no memory."""

import math
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from gemmery._calls.ahead import Sweep, prepare
from gemmery._calls.lookup import listed_catalogs
from gemmery._devices import first_gpu, open_device
from gemmery._settings import Settings
from gemmery._shapes.models import USUAL_MS
from gemmery._shapes.shape import ladder
from gemmery._shapes.values import parse_ms
from gemmery.codegen.spec.dtypes import DType
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.runtime.devices.base import Device
from gemmery.runtime.problem import Problem, key_of, request_of
from gemmery.torch._adapters import Adapter
from gemmery.torch._call import FLOATS, empty_results, operands_of, unpacked
from gemmery.torch._decision import unhooked
from gemmery.torch._dispatch import OPERATOR
from gemmery.torch._experts.swapping import expert_problems, experts_in
from gemmery.torch._fusion import Fusion, project
from gemmery.torch._joining import Joined
from gemmery.torch._layers import node_of, parameters_of, trained
from gemmery.torch._models.modules import QuantizedWeight
from gemmery.torch._models.workload import low_bit_problems
from gemmery.torch._sites import Site, is_transposed, swappable

_TOKENS = 1_000_003  # for a rehearsal that stands for any number of them. No layer has this size.


class _Layer(NamedTuple):
    """A site, without its modules."""

    shapes: tuple[tuple[int, ...], ...]  # of a weight, and of its bias if there is one
    dtype: torch.dtype
    learns: bool
    transposed: bool
    weights: int = 1
    activation: str | None = None
    gate_half: int | None = None
    last: "_Layer | None" = None

    @staticmethod
    def of(layer: nn.Module) -> "_Layer":
        shapes, weight = tuple(tuple(each.shape) for each in parameters_of(layer)), layer.weight
        return _Layer(shapes, weight.dtype, weight.requires_grad, is_transposed(layer))

    def blanks(self, dtype: torch.dtype, learns: bool) -> list[Tensor]:
        shapes = [shape for shape in self.shapes for _ in range(self.weights)]
        return [torch.empty(shape, dtype=dtype, device="meta", requires_grad=learns) for shape in shapes]


def _layers(sites: Sequence[Site], joined: bool) -> list[_Layer]:
    """The distinct ones that run. Layers that can be `joined` also run apart, as when a catalog trains them."""
    blocks = [site for site in sites if site.layers[0] is not site.module and all(map(unhooked, site.layers))]
    blocks = [site for site in blocks if joined or site.activation]
    absorbed = {layer for site in blocks for layer in site.layers}
    alone = [site for site in sites if site.layers[0] is site.module and site.module not in absorbed]
    found = (
        _Layer.of(site.layers[0])._replace(
            weights=len(site.layers),
            activation=site.activation,
            gate_half=site.gate_half,
            last=None if site.last is None else _Layer.of(site.last),
        )
        for site in (*blocks, *alone)
    )
    return list(dict.fromkeys(found))


class _Adapted(NamedTuple):
    """A LoRA adapter, without its modules."""

    shapes: tuple[tuple[int, ...], ...]  # of A and B
    dtype: torch.dtype
    base: torch.dtype  # the type of the layer that it adapts
    drops: bool  # whether its input passes through a dropout, in training

    def rehearse(self, dtype: torch.dtype, autocast: bool, target: str, forward: Any, backward: Any) -> None:
        base, learns = dtype if autocast else self.base, backward is not None
        given, (a, b) = self.dtype if self.drops and learns else base, self.shapes
        forms = ((_TOKENS, a[1]), given), ((_TOKENS, b[0]), base), (a, self.dtype), (b, self.dtype)
        node = Adapter(Fusion(None, device=f"sim:{target}"), 2.0, Adapter.types(given, base, self.dtype, dtype))
        with torch.inference_mode(False), torch.set_grad_enabled(learns):
            tensors = [torch.empty(shape, dtype=own, device="meta", requires_grad=learns) for shape, own in forms]
            with forward:
                (result,) = node(*tensors)
            if learns:
                with backward:
                    torch.autograd.grad(result, tensors, torch.empty_like(result))


def _result_type(base: nn.Module) -> torch.dtype | None:
    """Of a layer that is adapted, if its weight tells. Another library's may have integers there, or no weight."""
    dtype = getattr(getattr(base, "weight", None), "dtype", None)
    return dtype if dtype in FLOATS else None


def gpu_of(home: torch.device) -> Device | None:
    return open_device(f"{'hip' if torch.version.hip else 'cuda'}:{home.index}") if home.type == "cuda" else None


class Workload:
    """What a swapped model may run. Its kernels are built together, when the first of a stage is needed."""

    def __init__(
        self, sites: Sequence[Site], m: int | str | Iterable[int] | None, recompute: bool, adapted: Sequence[Any] = ()
    ) -> None:
        """`adapted` are peft's LoRA layers."""
        parts = [(one.lora_A[name], one.lora_B[name], one, name) for one in adapted for name in one.lora_A]
        linear = {site.module for site in sites}
        parts = [(a, b, one, name) for a, b, one, name in parts if {a, b} <= linear and name not in one.lora_variant]
        parts = [(a, b, one, name) for a, b, one, name in parts if b.bias is None]
        absorbed = {layer for a, b, *_ in parts for layer in (a, b)}
        sites = [site for site in sites if site.module not in absorbed]
        found = (
            _Adapted(
                (tuple(a.weight.shape), tuple(b.weight.shape)),
                a.weight.dtype,
                _result_type(one.get_base_layer()) or a.weight.dtype,
                type(one.lora_dropout[name]) is not nn.Identity,
            )
            for a, b, one, name in parts
        )
        self._adapted = list(dict.fromkeys(found))
        self._joined, self._apart, self._recompute = _layers(sites, True), _layers(sites, False), recompute
        self._ms = None if m is None else parse_ms(m)
        self._prepared: set[tuple[object, ...]] = set()
        self._autocast: set[torch.dtype] = set()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_prepared": set()}  # another process has loaded nothing

    def prepare(self, device: torch.device, dtype: torch.dtype, stage: str) -> None:
        if torch.is_autocast_enabled("cuda" if device.type == "cuda" else "cpu"):
            self._autocast.add(dtype)  # a backward pass cannot tell
        if (key := (device, dtype, stage, dtype in self._autocast)) in self._prepared:
            return
        if gpu := gpu_of(device):
            every = self._joined if stage == "inference" else list(dict.fromkeys([*self._apart, *self._joined]))
            layers = [each for each in every if each.dtype is dtype or dtype in self._autocast]
            adapted = [each for each in self._adapted if each.dtype is dtype or dtype in self._autocast]
            if not layers and not adapted:  # all have been converted since the swap
                layers, adapted = every, [each._replace(dtype=dtype, base=dtype) for each in self._adapted]

            def sweeps() -> list[Sweep]:
                with ThreadPoolExecutor(1) as clean:  # of the caller's modes, autocast and checkpoint
                    return clean.submit(self._sweeps, layers, adapted, gpu, dtype, stage).result()

            subject = repr((layers, adapted, adapted and dtype in self._autocast, dtype, stage, self._recompute))
            prepare(gpu, subject, sweeps, self._ms, _TITLES[stage], listed_catalogs(Settings.current()))
        self._prepared.add(key)

    def _sweeps(
        self, layers: Sequence[_Layer], adapted: Sequence[_Adapted], gpu: Device, dtype: torch.dtype, stage: str
    ) -> list[Sweep]:
        place = {"target": gpu.target.name, "compute_units": gpu.compute_units, "device_model": gpu.model}
        forward, backward = _Recorder(place), _Recorder(place)
        for layer in layers:
            stored = torch.float32 if layer.dtype is torch.float32 else dtype
            rehearsal = _Rehearsal(layer, dtype, stored, layer.learns, self._recompute, gpu.target.name)
            rehearsal.run(_TOKENS, forward, None if stage == "inference" else backward, eager=True)
        for each in adapted:
            passes = forward, None if stage == "inference" else backward
            each.rehearse(dtype, dtype in self._autocast, gpu.target.name, *passes)
        found = (backward if stage == "backward" else forward).found.values()
        return [Sweep(request_of(each), "k" if each.k == _TOKENS else "m") for each in found]


_TITLES = {"inference": "the model", "forward": "the forward pass", "backward": "the backward pass"}


def problems(
    model: nn.Module,
    m: int | str | Iterable[int] | None = None,
    *,
    target: str | None = None,
    dtype: object = None,
    training: bool = False,
    recompute: bool = False,
) -> list[Problem]:
    """What the model runs once it is swapped, for `gemmery.build(shapes=...)` and `gemmery.tune`.

    The model is not changed, and may be on the meta device.

    Args:
        m: The numbers of tokens in a batch, or text such as "1..8192", which is the default. A range gives its powers
            of two and its ends.
        target: Left out, that of this machine's first GPU.
        dtype: The type that the layers run in, if not that of their weights: autocast's, for instance.
        training: Add the backward pass's GEMMs.
        recompute: As it will be given to `swap`.
    """
    sites, rows = list(swappable(model)), ladder(USUAL_MS if m is None else parse_ms(m))
    if not sites and not experts_in(model) and not any(isinstance(one, QuantizedWeight) for one in model.modules()):
        raise GemmeryError("the model has no layer that gemmery can run; it takes nn.Linear in f32, f16 or bf16")
    forced = None if dtype is None else getattr(torch, DType.parse(dtype).numpy.name)
    if forced not in (None, *FLOATS):
        raise GemmeryError(f"dtype is {dtype}; give f32, f16 or bf16")
    device = None if target else first_gpu()
    if target is None and device is None:
        raise GemmeryError("no target is given and there is no GPU to take one from; name one, such as gfx942")
    place: dict[str, Any] = (
        {"target": device.target.name, "compute_units": device.compute_units} if device else {"target": target}
    )
    recorder = _Recorder(place)
    low_bit, sites = [site for site in sites if site.is_low_bit], [site for site in sites if not site.is_low_bit]
    recorder.found |= {key_of(each): each for each in low_bit_problems(model, low_bit, rows, forced, training, place)}
    # With a catalog, a model runs its joined layers apart whenever gradients are on.
    for layer in dict.fromkeys([*([] if training else _layers(sites, True)), *_layers(sites, False)]):
        rehearsal = _Rehearsal(layer, forced or layer.dtype, forced or layer.dtype, True, recompute, place["target"])
        for count in rows:
            for eager in (True, False) if training else (True,):
                rehearsal.run(count, recorder, recorder if training else None, eager)
    for problem in expert_problems(model, rows, forced, place, training, recompute):
        recorder.found.setdefault(key_of(problem), problem)
    return list(recorder.found.values())


class _Rehearsal(NamedTuple):
    layer: _Layer
    dtype: torch.dtype
    stored: torch.dtype  # the parameters' type
    learns: bool  # whether they get gradients
    recompute: bool
    target: str

    def _fusion(self, layer: _Layer) -> Fusion:
        return Fusion(
            layer.activation, device=f"sim:{self.target}", transposed=layer.transposed, gate_half=layer.gate_half,
            recompute=self.recompute,
        )  # fmt: skip

    def run(self, m: int, forward: "_Recorder", backward: "_Recorder | None", eager: bool) -> None:
        """With a `backward` pass, which is another one under torch.compile than if it is `eager`."""
        layer, dtype, fusion, learns = self.layer, self.dtype, self._fusion(self.layer), backward is not None
        with torch.inference_mode(False), torch.set_grad_enabled(learns):
            x = torch.empty(m, layer.shapes[0][not layer.transposed], dtype=dtype, device="meta", requires_grad=learns)
            tensors = [x, *layer.blanks(self.stored, learns and self.learns)]
            first, last = trained(tensors, layer.weights, fusion, dtype) if learns and eager else None, None
            pair = (
                learns
                and layer.weights == 2
                and not layer.activation
                and trained([x, *tensors[1::2]], 1, fusion, dtype)
            )
            if first and layer.last:
                following = layer.last.blanks(self.stored, self.learns)
                last = trained([x, *following], 1, self._fusion(layer.last), dtype)
                tensors += following if last else []
            with forward:
                if first:
                    results = node_of(first, last)(*tensors)
                elif pair:
                    results = Joined(pair, None)(*tensors)
                else:
                    results = project([each.to(dtype) for each in tensors], layer.weights, fusion)
            if backward is not None:
                with backward:
                    wanted = [each for each in tensors if each.requires_grad]
                    torch.autograd.grad(results, wanted, list(map(torch.empty_like, results)))


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, place: dict[str, Any]) -> None:
        super().__init__()
        self._place, self.found = place, dict[str, Problem]()

    def __torch_dispatch__(self, function: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if function is not OPERATOR:
            return function(*args, **(kwargs or {}))
        tensors, numbers, call = unpacked(*args)
        (a, b), results = tensors[:2], empty_results(tensors, numbers, call)
        problem = Problem(
            math.prod(a.shape[:-1]),
            b.shape[-1],
            a.shape[-1],
            dtype=(DType.parse(a.dtype), DType.parse(b.dtype)),
            layout="".join("r" if matrix.stride(-1) == 1 else "c" for matrix in (a, b)) + "r",
            lda=None if a.shape[-1] else a.stride(-2) or None,  # with K = 0, it is a view of a wider matrix
            epilogue=call.epilogue,
            operands={
                name: f"{DType.parse(operand.dtype)}[{'n' if operand.dim() == 1 else 'm,n'}]"
                if isinstance(operand, Tensor)
                else "f32[]"
                for name, operand in operands_of(tensors, numbers, call).items()
            },
            out_dtype=tuple(DType.parse(result.dtype) for result in results),
            **self._place,
        )
        self.found.setdefault(key_of(problem), problem)
        return results
