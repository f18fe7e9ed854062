"""`torch.compile(backend="gemmery")` beside plain Inductor in the same mode, on `transformers` models.

The models have real ones' sizes, random weights, no head and no dropout; T5 and Whisper are their encoders. Batches and
lengths are drawn from a seed. A training step is a forward and a backward pass. Each case is compiled in a process of
its own, and while one is timed the others are stopped. Steps are timed by the wall clock, so the host's work counts, in
shuffled rounds.

    ratio      Inductor's time over gemmery's; above 1, gemmery is faster
    on GPU     the same for the sum of the kernels' times, from a profile of one step
    launches   of gemmery's GEMM kernels in that profile, and their share of its GPU time
    left       products that the backend left to Inductor
    error      of the output, or of all gradients, against f32: over eager PyTorch's, and over Inductor's
"""

import argparse
import copy
import multiprocessing
import os
import random
import signal
import statistics
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

ROUNDS, ROUND_SECONDS = 9, 0.025
MOST_ERROR = 1.25
KERNELS = ("gemm", "reduce", "copy", "clear")  # the names of gemmery's
PATIENCE = 60  # seconds for one case's timing


def sizes(hidden: int, intermediate: int | None, heads: int, **more: Any) -> dict[str, Any]:
    return {"hidden_size": hidden, "intermediate_size": intermediate, "num_attention_heads": heads, **more}


def speech(width: int, inner: int, heads: int, **more: Any) -> dict[str, Any]:
    return {"d_model": width, "encoder_ffn_dim": inner, "encoder_attention_heads": heads, "decoder_layers": 0, **more}


class Model(NamedTuple):
    kind: str  # as `transformers` names it
    config: dict[str, Any]
    layers: int
    batches: tuple[int, int]  # the least and the most
    lengths: tuple[int, int] = (0, 0)  # of text


FLAN_T5 = {"d_model": 1024, "d_ff": 2816, "num_heads": 16, "feed_forward_proj": "gated-gelu"}
MODELS = {
    "llama-8b": Model("llama", sizes(4096, 14336, 32, num_key_value_heads=8), 32, (1, 1), (1024, 4096)),
    "qwen2-1.5b": Model("qwen2", sizes(1536, 8960, 12, num_key_value_heads=2), 28, (2, 4), (512, 2048)),
    "phi3-mini": Model("phi3", sizes(3072, 8192, 32), 32, (1, 1), (1024, 4096)),
    "gpt2-large": Model("gpt2", sizes(1280, None, 20), 36, (4, 8), (512, 1024)),
    "bert-large": Model("bert", sizes(1024, 4096, 16), 24, (16, 48), (128, 512)),
    "t5-large": Model("t5", FLAN_T5, 24, (16, 48), (128, 512)),
    "vit-base": Model("vit", sizes(768, 3072, 12), 12, (48, 128)),
    "whisper-large": Model("whisper", speech(1280, 5120, 20, num_mel_bins=128), 32, (2, 8)),
}  # fmt: skip
TINY = sizes(32, 64, 2, num_key_value_heads=1, d_model=32, d_ff=64, encoder_ffn_dim=64, encoder_attention_heads=2)
TINY |= {"num_mel_bins": 8, "max_source_positions": 8, "image_size": 32, "vocab_size": 64}


class Case(NamedTuple):
    model: str
    work: str  # "inference", "decode", "training", or "autocast" for training with f32 weights
    mode: str = "default"
    only_compiles: bool = False  # Inductor's side, into its cache, while another process compiles gemmery's

    @property
    def trains(self) -> bool:
        return self.work in ("training", "autocast")

    def __str__(self) -> str:
        return f"{self.model} {self.work}" + ", CUDA graphs" * (self.mode != "default")


QUICK = [
    Case("vit-base", "training"),
    Case("whisper-large", "training"),
    Case("qwen2-1.5b", "training"),
    Case("gpt2-large", "autocast"),
    *(Case(name, "inference") for name in ("llama-8b", "phi3-mini", "bert-large", "t5-large")),
    *(Case(name, "inference") for name in ("vit-base", "whisper-large")),
    Case("qwen2-1.5b", "decode"),
    Case("llama-8b", "decode", "reduce-overhead"),
]  # fmt: skip
FULL = [
    *(Case(name, work) for name in MODELS for work in ("inference", "training", "autocast")),
    *(Case(name, "decode", mode) for name in list(MODELS)[:3] for mode in ("default", "reduce-overhead")),
]


class Run(NamedTuple):
    layers: int | None  # in place of each model's own
    tiny: bool
    seed: int


class Row(NamedTuple):
    text: str
    ratio: float | None = None
    details: str = ""
    right: bool = False


def build(case: Case, run: Run) -> Any:
    import torch
    import transformers

    kind, fields, layers, *_ = MODELS[case.model]
    fields = {"vocab_size": 32000, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | fields
    fields |= TINY if run.tiny else {}
    layers = run.layers or (min(layers, 12) if case.trains else layers)
    depth = {"whisper": "encoder_layers", "t5": "num_layers"}.get(kind, "num_hidden_layers")
    config = transformers.AutoConfig.for_model(kind, **fields, **{depth: layers}, use_cache=False)
    with torch.device("cpu" if run.tiny else "cuda"):
        model = transformers.T5EncoderModel(config) if kind == "t5" else transformers.AutoModel.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # they start at zero, where one that was dropped would not show
            torch.nn.init.normal_(parameter, std=0.02)
    if hasattr(model, "pooler"):
        model.pooler = None
    return (model.encoder if kind == "whisper" else model).eval().bfloat16()


def draw(case: Case, run: Run, model: Any) -> Any:
    """The model's one input."""
    import torch

    chance, (kind, _, _, batches, lengths), config = (
        random.Random(f"{run.seed} {case}"),
        MODELS[case.model],
        model.config,
    )
    batch, length = (2, 9) if run.tiny else (chance.randint(*batches), chance.randint(*lengths))
    if case.work == "decode":
        batch, length = round(2 ** chance.uniform(0, 5)), 1
    if kind == "vit":
        return torch.randn(batch, 3, config.image_size, config.image_size, device=model.device).bfloat16()
    if kind == "whisper":
        return torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions, device=model.device).bfloat16()
    return torch.randint(3, config.vocab_size, (batch, length), device=model.device)


def decoding(model: Any, function: Any, tokens: Any, context: int) -> Callable[[], Any]:
    """The token that fills a static cache, whose earlier keys and values are random."""
    import torch
    import transformers

    config, cache = model.config, transformers.StaticCache(config=model.config, max_cache_len=context)
    generator, width = torch.Generator(model.device).manual_seed(0), config.hidden_size // config.num_attention_heads
    for layer in range(config.num_hidden_layers):
        shape = 2, len(tokens), config.num_key_value_heads, context - 1, width
        cache.update(*torch.randn(shape, generator=generator, device=model.device).bfloat16().to(model.dtype), layer)
    position = torch.full((1, 1), context - 1, device=model.device)
    lengths = [layer.cumulative_length for layer in cache.layers]

    def step() -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        result = function(tokens, position_ids=position, past_key_values=cache, use_cache=True)[0]
        torch._foreach_sub_(lengths, 1)  # so that the next step writes the same place
        return [result]

    return step


def stepper(case: Case, model: Any, function: Any, x: Any, autocast: bool) -> Callable[[], Any]:
    """A step gives the output, or in training the gradients."""
    import torch

    x = x.to(model.dtype) if x.is_floating_point() else x
    if case.work == "decode":
        return decoding(model, function, x, 512 if x.is_cuda else 8)
    if case.work == "inference":
        return lambda: [function(x)[0]]
    weights, upstream = [each for each in model.parameters() if each.requires_grad], []

    def step() -> Any:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
            y = function(x)[0]
        if not upstream:
            generator = torch.Generator(x.device).manual_seed(0)
            upstream.append(torch.randn(y.shape, generator=generator, device=x.device).bfloat16().to(y.dtype))
        return torch.autograd.grad(y, weights, upstream[0], materialize_grads=True)

    return step


def distance(results: Any, exact: Any) -> float:
    return sum(float((one.float() - each).norm()) ** 2 for one, each in zip(results, exact, strict=True)) ** 0.5


def timed(steps: dict[str, Callable[[], Any]], finish: Callable[[], None]) -> dict[str, float]:
    """Microseconds a step."""

    def seconds(step: Callable[[], Any], count: int) -> float:
        finish()
        start = time.perf_counter()
        for _ in range(count):
            step()
        finish()
        return (time.perf_counter() - start) / count

    count = max(round(ROUND_SECONDS / max([seconds(step, 3) for step in steps.values()])), 2)
    chance, samples = random.Random(0), {name: [] for name in steps}
    for _ in range(ROUNDS):
        for name in chance.sample(list(steps), len(steps)):
            samples[name].append(seconds(steps[name], count))
    return {name: statistics.median(each) * 1e6 for name, each in samples.items()}


def profiled(step: Callable[[], Any]) -> list[tuple[str, float]]:
    """Each kernel of one step, and the microseconds by which it outlasts those before it, which it may overlap."""
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    kernels, busy = [], 0.0
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    for event in sorted(events, key=lambda event: event.time_range.start):
        kernels.append((event.name, max(event.time_range.end - max(event.time_range.start, busy), 0)))
        busy = max(busy, event.time_range.end)
    return kernels


def measure(case: Case, run: Run, alone: Callable[[], AbstractContextManager[None]]) -> Row:
    import torch

    from gemmery.torch._backend import backend

    torch.manual_seed(run.seed)
    torch.set_grad_enabled(case.trains)
    model, autocast, reports = build(case, run), case.work == "autocast", []
    x, in_f32 = draw(case, run, model), copy.deepcopy(model).float()
    exact = stepper(case, in_f32, in_f32, x, False)()
    model = in_f32 if autocast else model
    del in_f32
    options = torch._inductor.list_mode_options(case.mode)
    functions = {
        "gemmery": torch.compile(
            model, backend=backend, dynamic=False, options={"gemmery.report": reports.append, **options}
        ),
        "inductor": torch.compile(model, dynamic=False, options=options),
    }
    steps = {name: stepper(case, model, function, x, autocast) for name, function in functions.items()}
    if case.only_compiles:
        steps["inductor"]()
        return Row("", right=True)
    # The third step is the first that a CUDA graph replays.
    ours, inductors = ([distance(step(), exact) for _ in range(3)][-1] for step in steps.values())
    eagers = distance(stepper(case, model, model, x, autocast)(), exact)
    left = sum(not product.formula for report in reports for product in report.products)
    del exact
    if x.is_cuda:
        torch.cuda.empty_cache()
        for step in steps.values():
            step()

    with alone():
        times = timed(steps, torch.cuda.synchronize if x.is_cuda else lambda: None)
    ratio, details, seen, ran = times["inductor"] / times["gemmery"], [str(case), *map(str, reports)], "", True
    try:
        if x.is_cuda:
            profiled(x.clone)  # the profiler is slow to start
        with alone():
            profiles = {name: profiled(step) for name, step in steps.items() if x.is_cuda}
        totals = {name: sum(each for _, each in kernels) for name, kernels in profiles.items()}
        for name, kernels in profiles.items():
            details += [f"{name}'s kernels, in order", *(f"{each:9.1f}  {kernel[:100]}" for kernel, each in kernels)]
        if profiles:
            share = sum(each for kernel, each in profiles["gemmery"] if kernel in KERNELS) / totals["gemmery"]
            launches = Counter(kernel for kernel, _ in profiles["gemmery"])["gemm"]
            seen, ran = f"{totals['inductor'] / totals['gemmery']:8.3f}{launches:9}{share:5.0%}", launches > 0
    except Exception:  # the times still hold
        traceback.print_exc()
        seen, ran = "no profile", False
    shape, right = "x".join(map(str, x.shape)), ours <= MOST_ERROR * max(eagers, inductors) and ran
    text = f"{shape:15}{times['gemmery']:9.0f}{times['inductor']:9.0f}{ratio:7.3f}{seen:>22}{left:5}"
    text += f"{ours / eagers:6.2f}{ours / inductors:5.2f}"
    return Row(text + "  WRONG" * (not right), ratio, "\n".join(details), right)


def worker(case: Case, run: Run, parent: Connection) -> None:
    @contextmanager
    def alone() -> Iterator[None]:
        parent.send(None)
        parent.recv()
        try:
            yield
        finally:
            parent.send(None)

    try:
        parent.send(measure(case, run, alone))
    except Exception as error:
        frames = "".join(traceback.format_tb(error.__traceback__)[-3:])
        parent.send(Row(f"failed: {error!r:.400}\n{frames}", details=traceback.format_exc()))


def rows(cases: list[Case], run: Run, jobs: int, seconds: float) -> Any:
    """Each case and its row, as they are measured."""
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + seconds
    waiting, running = list(cases), {}

    def signal_others(than: Connection, number: int) -> None:
        for connection, (_, process) in running.items():
            if connection is not than and process.is_alive():
                os.kill(process.pid, number)

    def answer(connection: Connection) -> Row | None:
        """A worker sends its row, or else None to have the machine and None again to give it back."""
        if (row := connection.recv()) is not None:
            return row
        signal_others(connection, signal.SIGSTOP)
        try:
            time.sleep(0.05)  # for what they have queued on the GPU
            connection.send(None)
            return connection.recv() if connection.poll(PATIENCE) else Row("failed: it did not answer")
        finally:
            signal_others(connection, signal.SIGCONT)

    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < jobs:
                ours, theirs = context.Pipe()
                running[ours] = waiting[0], context.Process(target=worker, args=(waiting.pop(0), run, theirs))
                running[ours][1].start()
                theirs.close()
            for connection in wait(list(running), 1)[:1]:
                try:
                    row = answer(connection)
                except (EOFError, OSError):
                    row = Row("failed: its process died")
                if row is None:
                    continue
                case, process = running.pop(connection)
                process.kill()
                process.join()
                yield case, row
        yield from ((case, Row("out of time")) for case in (*(case for case, _ in running.values()), *waiting))
    finally:
        for _, process in running.values():
            process.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("only", nargs="*", help="the cases that have one of these texts, such as vit or decode")
    parser.add_argument("--quick", action="store_true", help="twelve cases at once, of three layers, in 95 seconds")
    parser.add_argument("--tiny", action="store_true", help="those cases at toy sizes, in the simulator")
    parser.add_argument("--layers", type=int, help="by default each model's own, but at most 12 in training")
    parser.add_argument("--seconds", type=float, help="after which unfinished cases are given up")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--details", type=Path, help="a file for what each case fused, and every kernel's time")
    arguments = parser.parse_args()
    quick, tiny = arguments.quick, arguments.tiny
    chosen = [
        case for case in (QUICK if quick or tiny else FULL) if any(text in str(case) for text in arguments.only or [""])
    ]
    if not chosen:
        parser.error(f"no case has {' or '.join(arguments.only)}")
    if quick:  # each process would otherwise start a compiler and a thread for every core
        os.environ |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    settings = Run(arguments.layers or (1 if tiny else 3 if quick else None), tiny, arguments.seed)
    limit, started, found = arguments.seconds or (95 if quick else float("inf")), time.monotonic(), []
    print(
        f"{'':30}{'input':15}{'us':>9}{'Inductor':>9}{'ratio':>7}{'on GPU':>8}{'launches':>14}{'left':>5}{'error':>11}"
    )
    jobs = len(os.sched_getaffinity(0)) if quick else 1
    chosen += [case._replace(only_compiles=True) for case in chosen if case.trains][: max(jobs - len(chosen), 0)]
    for each, result in rows(chosen, settings, jobs, limit):
        if each.only_compiles:
            continue
        print(f"{each!s:30}{result.text}  ({time.monotonic() - started:.0f} s)", flush=True)
        found.append(result)
        if arguments.details:
            with arguments.details.open("a", encoding="utf-8") as file:
                print(result.details, end="\n\n", file=file)
    if ratios := [result.ratio for result in found if result.ratio]:
        print(f"geometric mean of {len(ratios)}: {statistics.geometric_mean(ratios):.3f}; lowest {min(ratios):.3f}")
    raise SystemExit(not all(result.right for result in found))
