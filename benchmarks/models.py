"""`transformers` models after `gemmery.torch.swap`, over the unchanged ones in the same mode. Above 1, swap is faster.

Both share their weights and take turns, and a ratio is of their median times.
Lengths are drawn. Nothing is tuned, and the cache starts empty. Errors are against the same weights in
f32. Attention is PyTorch's own for both, not cuDNN's, which builds a plan for each new length.

Parts that need a process of their own start at once, get ready, and wait for their turn to measure. The last
rows sum up the models. `backend.py` has the rows for `torch.compile(backend="gemmery")`.
"""

import argparse
import copy
import gc
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from operator import truediv
from pathlib import Path
from typing import Any, NamedTuple

STARTED = time.monotonic()

import torch  # noqa: E402
import transformers  # noqa: E402
from architectures import SIZES, make, tokens, twin  # noqa: E402
from model_steps import Step, backward, decoding, generation, medians, prefill, ratio, seconds  # noqa: E402

import gemmery.torch  # noqa: E402
from gemmery.torch._adapters import is_lora  # noqa: E402
from gemmery.torch._sites import swappable  # noqa: E402
from gemmery.torch._workload import Workload  # noqa: E402

MOST_ERROR = 1.25  # times the unchanged model's
LARGEST = "Llama 8B"
OWN_KERNELS = re.compile(r"gemm|reduce|copy|clear")
VENDORS_GEMMS = re.compile(r"(?!.*(flash|fmha|attention)).*(nvjet|cublas|cutlass|xmma|gemm|gemv|Cijk)", re.IGNORECASE)
TRAINED = "Llama 1B", "Qwen3 0.6B", "Qwen2 1.5B", "GPT-2 0.8B", "Gemma 2B", "Phi-3 3.8B"
ADAPTED = ["q_proj", "v_proj", "qkv_proj", "c_attn"]  # peft's defaults, and for Phi-3, which has none, the like
MOST_TRAINED_IN_F32 = 2e9  # parameters, each of which then takes 16 bytes
_figures: dict[str, dict[str, list[float]]] = {}  # by work, then by model
_builds: list[int] = []


class Scale(NamedTuple):
    device: str
    rounds: int
    batches: tuple[int, ...]
    new_tokens: int
    prompts: int
    longest: int
    lengths: int  # that are tried for stalls
    layers: int  # of the compiled model
    any_m: bool  # whether models after the first are prepared for every length, or only for those that they will see


SCALES = {
    "full": Scale("cuda", 7, (1, 4, 16, 32), 64, 24, 2048, 100, 32, True),
    "quick": Scale("cuda", 3, (1, 32), 8, 6, 2048, 100, 4, False),
    "tiny": Scale("cpu", 1, (2,), 2, 2, 16, 2, 1, False),
}


def row(model: str, work: str, text: str) -> None:
    print(f"{time.monotonic() - STARTED:5.0f} s  {model:12}{work:40}{text}", flush=True)


def attempt(measure: Callable[[], object]) -> bool:
    """One failure does not lose the other rows."""
    try:
        return measure() is not False
    except Exception:
        traceback.print_exc()
        return False


def drawn(subject: str, count: int, least: int, most: int) -> list[int]:
    """Log-uniform, and never rounded."""
    chance = random.Random(f"{os.environ['MODELS_SEED']} {subject}")
    return [round(least * (most / least) ** chance.random()) for _ in range(count)]


def accurate(name: str, work: str, exact: Sequence[Any], theirs: Sequence[Any], ours: Sequence[Any]) -> bool:
    whole = torch.stack([each.norm() for each in exact]).norm()
    peer, own = (
        float(torch.stack([(one.float() - true).norm() for one, true in zip(found, exact, strict=True)]).norm() / whole)
        for found in (theirs, ours)
    )
    row(name, work, f"{own:.2e}, unchanged {peer:.2e}{'' if own <= MOST_ERROR * peer else '  WRONG'}")
    return own <= MOST_ERROR * peer


def figure(work: str, name: str, value: float) -> None:
    _figures.setdefault(work, {}).setdefault(name, []).append(value)


def summary() -> None:
    """A model's figure is the geometric mean of its cases."""
    for work, models in _figures.items():
        each = {name: statistics.geometric_mean(values) for name, values in models.items()}
        worst = min(each, key=each.__getitem__)
        mean = statistics.geometric_mean(each.values())
        row(f"{len(each)} models", work, f"{mean:6.3f}   the worst is {worst}, at {each[worst]:.3f}")


def kernels_built() -> int:
    """By this process."""
    return sum(_builds)


def counted(build: Callable[..., Any], instances: Sequence[Any], *others: Any, **named: Any) -> Any:
    _builds.append(len(instances))
    return build(instances, *others, **named)


class Lengths(NamedTuple):
    prompts: dict[int, int]  # for `generate`, by batch
    prefills: list[int]
    trained: int  # of each of 4 sequences
    rows: list[int]  # all that inference multiplies

    @staticmethod
    def of(name: str, scale: Scale) -> "Lengths":
        prompts = dict(zip(scale.batches, drawn(name, len(scale.batches), 4, scale.longest // 4), strict=True))
        prefills = sorted(set(drawn(f"{name} prefill", scale.prompts, scale.longest // 16, scale.longest - 1)))
        (trained,) = drawn(f"{name} training", 1, scale.longest // 4, scale.longest // 2)
        rows = [1, *prompts, *(batch * length for batch, length in prompts.items()), *prefills, scale.longest]
        return Lengths(prompts, prefills, trained, rows)


def cold(scale: Scale) -> bool:
    model = make(LARGEST, scale.device)
    taken = seconds(partial(gemmery.torch.swap, model))
    row(LARGEST, "swap with an empty cache", f"{taken:.1f} s, {kernels_built()} kernels compiled")
    return True


@torch.no_grad()
def eager(name: str, scale: Scale) -> bool:
    models = (theirs := make(name, scale.device)), (ours := twin(theirs))
    (prompts, lengths, _, seen), any_m = Lengths.of(name, scale), scale.any_m or name == LARGEST
    row(name, "swap", f"{gemmery.torch.swap(ours, m=None if any_m else seen).share:.0%} of the weights")

    def generate(batch: int, length: int) -> None:
        medians([generation(model, batch, length, 2) for model in models], 1, 0)
        times = medians([generation(model, batch, length, scale.new_tokens) for model in models], scale.rounds, 0)
        row(name, f"generate, batch {batch}, {length} + {scale.new_tokens} tokens", ratio(*times))
        figure("generate", name, times[0] / times[1])

    def prefills() -> None:
        medians([prefill(model, scale.longest) for model in models], 1, 0)  # so that the allocator has grown
        for label, rounds in (("each seen for the first time", 1), ("seen before", scale.rounds - 1)):
            steps = [[prefill(model, length) for model in models] for length in lengths]
            ratios = [truediv(*medians(own, max(rounds, 1), 0, at)) for at, own in enumerate(steps)]
            spread = " ".join(f"{length}: {each:.2f}" for length, each in zip(lengths, ratios, strict=True))
            row(name, f"prefill, {label}", f"{(mean := statistics.geometric_mean(ratios)):6.3f}   {spread}")
            figure(f"prefill, {label}", name, mean)

    def stalls() -> bool:
        before, new = kernels_built(), set(drawn(f"{name} stalls", 4 * scale.lengths, 1, scale.longest)) - set(seen)
        chosen = random.Random(0).sample(sorted(new), min(scale.lengths, len(new)))
        times = [seconds(prefill(ours, length)) for length in chosen]
        built = kernels_built() - before
        row(name, f"{len(times)} new lengths", f"{built} kernels compiled; the longest call {max(times) * 1e3:.0f} ms")
        return not built or scale.device == "cpu"  # nothing is compiled ahead for the simulator

    def error() -> bool:
        logits = [[model(tokens(model, 1, lengths[0]))[0]] for model in (in_f32(theirs), *models)]
        return accurate(name, "error of the logits", *logits)

    parts = [*(partial(generate, *each) for each in prompts.items()), prefills, *[stalls] * any_m, error]
    return sum(map(attempt, parts)) == len(parts)


def in_f32(model: Any) -> Any:
    wide = {id(one): torch.nn.Parameter(one.detach().float(), one.requires_grad) for one in model.parameters()}
    return copy.deepcopy(model, wide).float()


def trainees(model: Any) -> Iterator[tuple[Any, bool, bool]]:
    """The model, changed in place: with and without autocast, where the weights are f32, and LoRA."""
    import peft

    model = model.to(torch.bfloat16).train()
    yield model, False, False
    if sum(each.numel() for each in model.parameters()) <= MOST_TRAINED_IN_F32:
        yield model.float(), True, False
    model = peft.get_peft_model(
        model.to(torch.bfloat16), peft.LoraConfig(r=16, target_modules=ADAPTED, init_lora_weights=False)
    )
    yield model, False, True
    yield model.float(), True, True


def gradients(model: Any, batch: Any, autocast: bool) -> list[Any]:
    backward(model, batch, autocast)
    found = [each.grad for each in model.parameters() if each.grad is not None]
    model.zero_grad()
    return found


def training(name: str, scale: Scale) -> bool:
    """Forward, backward and AdamW, on 4 sequences."""
    length, exact = Lengths.of(name, scale).trained, list[Any]()

    def measure(theirs: Any, autocast: bool, lora: bool) -> bool:
        models, batch = (theirs, ours := twin(theirs)), tokens(theirs, 4, length)
        mode = ", autocast" * autocast + ", LoRA" * lora
        gemmery.torch.swap(ours, m=None if scale.any_m else 4 * length)
        if not autocast:  # the next weights have the same values
            exact.clear()
            (wide := in_f32(theirs)).gradient_checkpointing_enable()
            exact.extend(gradients(wide, batch, False))
            del wide
        right = accurate(name, "error of the gradients", exact, *(gradients(one, batch, autocast) for one in models))
        optimiser = torch.optim.AdamW([each for each in theirs.parameters() if each.requires_grad], 0.0, fused=True)

        def step(model: Any) -> None:
            backward(model, batch, autocast)
            optimiser.step()
            optimiser.zero_grad()

        step(ours)  # which makes the optimiser's state
        times = medians([partial(step, model) for model in models], scale.rounds, 0)
        row(name, f"training, 4 x {length}{mode}", ratio(*times))
        figure(f"training{mode}", name, times[0] / times[1])
        return right

    return all([attempt(partial(measure, *each)) for each in trainees(make(name, scale.device))])  # noqa: C419


def build(at: int, scale: Scale, wait: Step) -> bool:
    """Fills the cache with what later parts would wait for, while earlier ones are timed. It launches nothing."""

    def prepare(model: Any, rows: Sequence[int], trains: bool, autocast: bool) -> None:
        sites, gpu = list(swappable(model)), torch.device(scale.device, 0)
        workload, dtypes = (
            Workload(sites, rows, False, list(filter(is_lora, model.modules()))),
            {site.layers[0].weight.dtype for site in sites},
        )
        for dtype in dtypes:
            workload.prepare(gpu, dtype, "inference")
        with torch.autocast(scale.device, torch.bfloat16, autocast):
            for dtype, stage in product([torch.bfloat16] if autocast else dtypes, ("forward", "backward") * trains):
                workload.prepare(gpu, dtype, stage)

    names, cores = list(SIZES)[1 + at :: len(BUILDERS)], sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[1 + at :: 1 + len(BUILDERS)] or cores)  # one share is left for the timings
    models = {name: make(name, "meta") for name in names}
    wait()
    for name, model in models.items():
        prepare(model, Lengths.of(name, scale).rows, False, False)
    for name in filter(TRAINED.__contains__, names):
        for model, autocast, _ in trainees(models[name]):
            prepare(model, [4 * Lengths.of(name, scale).trained], True, autocast)
    return True


@torch.no_grad()
def compiled(mode: str, scale: Scale, wait: Step) -> bool:
    models = (theirs := make(LARGEST, scale.device, scale.layers).model), twin(theirs)
    gemmery.torch.swap(models[1], m=1)
    medians(steps := [decoding(model, mode, scale.longest // 4) for model in models], 1)
    wait()
    times = medians(steps, 3 * scale.rounds)
    row(LARGEST, f"compiled, {mode}, {scale.layers} layers", ratio(*times) + ", for 20 decode steps")
    return True


def profile(name: str, work: str, step: Step) -> bool:
    step()
    if not torch.cuda.is_initialized():  # the simulator has no kernels to show
        return True
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        seconds(step)
    times = Counter({event.key: event.device_time_total for event in profiler.key_averages()})
    ours = sum(each for kernel, each in times.items() if OWN_KERNELS.fullmatch(kernel))
    others = {key: each for key, each in times.items() if VENDORS_GEMMS.match(key) and not OWN_KERNELS.fullmatch(key)}
    share, names = ours / max(ours + sum(others.values()), 1), "; ".join(kernel[:40] for kernel in others) or "none"
    text = f"gemmery has {share:.1%} of the GEMMs' time and {ours / times.total():.0%} of all. Other GEMMs: {names}"
    row(name, f"profile of {work}", text)
    return share > 0.9


def warm(scale: Scale, wait: Step) -> bool:
    """In a new process, which also makes the profiles: a profiler slows every later launch."""
    model = make(LARGEST, scale.device)
    wait()
    taken = seconds(partial(gemmery.torch.swap, model))
    (length,) = drawn("warm", 1, 4, scale.longest // 4)
    step = generation(model, 1, length, 2)
    first, generator = seconds(step), "gemmery.codegen.kernels" in sys.modules
    row(LARGEST, "swap with a warm cache", f"{taken:.2f} s, then {first:.2f} s for 2 tokens; generator: {generator}")
    right = profile(LARGEST, "generate", step)
    for name in list(SIZES)[1:] if scale.any_m else ():
        gemmery.torch.swap(model := make(name, scale.device))
        right &= profile(name, "generate", generation(model, 1, length, 2))
    batch = tokens(model := make(TRAINED[0], scale.device).train(), 4, Lengths.of(TRAINED[0], scale).trained)
    gemmery.torch.swap(model, m=batch.numel())
    return profile(TRAINED[0], "training", partial(backward, model, batch, False)) and right


def slug(text: str) -> str:
    return text.lower().replace(" ", "-")


# Each of these waits in a process of its own until its turn, or if it builds, until the cold swap is over.
APART = {"warm": warm, **{f"compiled-{mode}": partial(compiled, mode) for mode in ("default", "reduce-overhead")}}
BUILDERS = {f"build-{at}": partial(build, at) for at in range(3)}
PARTS: dict[str, Any] = {
    "cold": cold,
    **{slug(name): partial(eager, name) for name in SIZES},
    **APART,
    **{f"train-{slug(name)}": partial(training, name) for name in TRAINED},
}


def start(label: str, arguments: argparse.Namespace) -> subprocess.Popen[bytes]:
    """The compiled parts have a cache of their own, so that they do not warm the one that is measured."""
    cache = Path(os.environ["GEMMERY_CACHE"], *["compiled"] * label.startswith("compiled"))
    command = [sys.executable, __file__, f"--{arguments.scale}", f"--seed={arguments.seed}", f"--cache={cache}"]
    return subprocess.Popen([*command, "--child", label], stdin=subprocess.PIPE)


def finish(child: subprocess.Popen[bytes], limit: float) -> bool:
    child.communicate(b"\n", timeout=limit)
    return not child.returncode


def main(arguments: argparse.Namespace) -> list[str]:
    """The parts that failed."""
    scale, labels = SCALES[arguments.scale], arguments.only or list(PARTS)
    torch.backends.cuda.enable_cudnn_sdp(False)
    if arguments.child:
        return [] if attempt(partial((APART | BUILDERS)[labels[0]], scale, sys.stdin.readline)) else labels
    builders = BUILDERS if "cold" in labels and not scale.any_m else {}
    children = {label: start(label, arguments) for label in (*labels, *builders) if label in APART or label in builders}
    from gemmery._calls import on_demand  # only here, since the warm part shows that it needs no generator

    on_demand.build_instances = partial(counted, on_demand.build_instances)
    machine = "the simulator" if scale.device == "cpu" else torch.cuda.get_device_name()
    print(f"{machine}, torch {torch.__version__}, transformers {transformers.__version__}, seed {arguments.seed}")
    failed, limit = [], arguments.seconds or (130 if arguments.scale == "quick" else 86400)
    gc.freeze()  # or a collection of all that was imported would land in some timing
    try:
        for label in labels:
            if (left := limit - (time.monotonic() - STARTED)) < 3:
                print(f"no time was left for {', '.join(labels[labels.index(label) :])}")
                break
            part = partial(finish, children[label], left) if label in children else partial(PARTS[label], scale)
            failed += [] if attempt(part) else [label]
            for builder in builders if label == "cold" else ():
                children[builder].stdin.close()
            gc.collect()
            torch.cuda.empty_cache()
    finally:
        for child in children.values():
            child.kill()
    summary()
    return failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help=f"of {', '.join(PARTS)}; all if none is named")
    for size, text in (
        ("full", "the default"),
        ("quick", "few rounds, and kernels built ahead for just the drawn lengths: about two minutes on 16 cores"),
        ("tiny", "small models in the simulator, whose times mean nothing"),
    ):
        parser.add_argument(f"--{size}", dest="scale", action="store_const", const=size, default="full", help=text)
    parser.add_argument("--seconds", type=float, help="start no part after this time")
    parser.add_argument("--seed", default="0", help="of the lengths")
    parser.add_argument("--cache", help="a cache to use and keep, in place of an empty one")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if unknown := set(given.only) - {*PARTS, *BUILDERS}:
        parser.error(f"no part is called {' or '.join(unknown)}")
    with tempfile.TemporaryDirectory() as empty:
        os.environ |= {"GEMMERY_CACHE": given.cache or empty, "MODELS_SEED": given.seed}
        if failures := main(given):
            raise SystemExit(f"failed: {', '.join(failures)}")
