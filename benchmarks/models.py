"""`transformers` models after `gemmery.torch.swap`, beside the unchanged ones: outputs, time and gradients.

The Llama has the 8B model's sizes and four of its 32 layers, and the BERT is BERT-base. Both have random bf16 weights.
Errors are against the same weights in f32. The swapped models serve from a catalog of their own problems, and are timed
before and after it is tuned. Above 1, the swapped model is faster.

The Llama's head makes logits for each sequence's last token. Beside four layers it weighs eight times what it does
beside 32, so each case is timed with the head and without. The head is not tuned.
"""

import argparse
import copy
import shutil
import time
import traceback
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from harness import Replay, interleaved
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import gemmery
import gemmery.torch
from gemmery._settings import Settings

ROUNDS = 15
CANDIDATES = 6
MOST_ERROR = 1.25  # times the unchanged model's
MOST_ERROR_OF_ONE = 2.0  # the same for one parameter's gradient, a smaller sample
# While a graph is captured, transformers makes a mask even where none is needed, which rules out the fast attention
# kernels. It makes none for an attention whose name it does not know.
ATTENTION = "sdpa_without_masks"
transformers.AttentionInterface.register(ATTENTION, sdpa_attention_forward)


class Scale(NamedTuple):
    device: str
    target: str | None
    llama: dict[str, int]
    bert: dict[str, int]
    batches: tuple[int, ...]  # of decoding
    context: int  # tokens in each sequence's cache, the new one included
    prefill: int
    sentences: tuple[int, int]  # BERT's batch, and training's


def sizes(hidden: int, intermediate: int, layers: int, heads: int, vocabulary: int, **more: int) -> dict[str, int]:
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
    return dict(zip(names, (hidden, intermediate, layers, heads, vocabulary), strict=True)) | more


FULL = Scale(
    "cuda", None, sizes(4096, 14336, 4, 32, 128256, num_key_value_heads=8), sizes(768, 3072, 12, 12, 30522),
    (1, 16), 512, 2048, (8, 128),
)  # fmt: skip
TINY = Scale(
    "cpu", "gfx942", sizes(64, 128, 2, 2, 256, num_key_value_heads=1), sizes(64, 128, 2, 2, 256), (1, 4), 8, 32, (2, 16)
)


class Models(NamedTuple):
    exact: Any
    unchanged: Any
    swapped: Any


Step = Callable[[], Any]


@cache
def folder() -> Path:
    """It starts empty, so that no earlier run's tuning counts."""
    shutil.rmtree(path := Settings.current().cache_path / "benchmark-models", ignore_errors=True)
    return path


def make(kind: str, scale: Scale) -> Models:
    torch.manual_seed(0)
    if kind == "llama":
        auto, config = transformers.AutoModelForCausalLM, transformers.LlamaConfig(**scale.llama)
    else:
        auto = transformers.AutoModel
        config = transformers.BertConfig(**scale.bert, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    with torch.device(scale.device):
        model = auto.from_config(config, dtype=torch.bfloat16, attn_implementation=ATTENTION).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # they start at zero, where one that was dropped would not show
            torch.nn.init.normal_(parameter, std=0.02)
    return Models(copy.deepcopy(model).float(), model, copy.deepcopy(model))


def serve(model: Any, problems: Sequence[gemmery.Problem], candidates: int = 1) -> None:
    catalog = gemmery.build(shapes=problems, candidates=candidates, out=folder())
    changed = gemmery.torch.swap(model, catalog=catalog)
    print(f"{len(changed)} modules swapped, to {'; '.join(sorted(set(changed.values())))}")


def ids(model: Any, *shape: int) -> Any:
    return torch.randint(1, model.config.vocab_size, shape, generator=torch.Generator().manual_seed(0)).to(model.device)


def decode(model: Any, head: bool, batch: int, context: int) -> Step:
    """The token that fills a static cache, and so attends to all of it. The earlier keys and values are random."""
    config, cache = model.config, transformers.StaticCache(config=model.config, max_cache_len=context)
    generator = torch.Generator(model.device).manual_seed(0)
    for layer in range(config.num_hidden_layers):
        shape = 2, batch, config.num_key_value_heads, context - 1, config.head_dim
        earlier = torch.randn(shape, generator=generator, device=model.device).bfloat16().to(model.dtype)
        cache.update(*earlier, layer)
    tokens, position = ids(model, batch, 1), torch.full((1, 1), context - 1, device=model.device)
    lengths = [layer.cumulative_length for layer in cache.layers]

    def step() -> Any:
        result = (model if head else model.model)(tokens, position_ids=position, past_key_values=cache)[0]
        torch._foreach_sub_(lengths, 1)  # so that the next step writes the same place
        return result

    return step


def prefill(model: Any, head: bool, length: int) -> Step:
    call = partial(model, logits_to_keep=1) if head else model.model
    tokens = ids(model, 1, length)
    return lambda: call(tokens, use_cache=False)[0]


def encode(model: Any, shape: tuple[int, int]) -> Step:
    tokens = ids(model, *shape)
    return lambda: model(tokens)[0]


def distance(result: Any, exact: Any) -> float:
    return float((result.float() - exact).norm())


def compare(models: Models, cases: dict[str, Callable[[Any], Step]], problems: Sequence[gemmery.Problem]) -> bool:
    """Whether every case ran, and was as accurate as the unchanged model."""
    timed, right = models.swapped.device.type == "cuda", True
    for tuned in (False, True) if timed else (False,):
        if tuned:
            gemmery.tune(problems, folder(), top=CANDIDATES)
        print(
            f"{'tuned' if tuned else 'untuned':32}{'error':>9}{'unchanged':>10}{'us':>9}{'unchanged':>10}{'ratio':>7}"
        )
        for name, case in cases.items():
            right &= attempt(partial(measure, name, case, models, timed))
    return right


def measure(name: str, case: Callable[[Any], Step], models: Models, timed: bool) -> bool:
    steps = [case(model) for model in models]
    exact, unchanged, swapped = (step() for step in steps)
    theirs, ours = (distance(result, exact) / float(exact.norm()) for result in (unchanged, swapped))
    print(f"{name:32}{ours:9.2e}{theirs:10.2e}", end="", flush=True)
    if timed:
        kept: list[Any] = []
        replays = {"theirs": Replay(steps[1], [{}]), "ours": Replay(lambda: kept.append(steps[2]()), [{}])}
        times = interleaved(replays, ROUNDS)
        ours = max(distance(kept[-1], exact) / float(exact.norm()), ours)  # what the replays wrote counts too
        print(f"{times['ours']:9.1f}{times['theirs']:10.1f}{times['theirs'] / times['ours']:7.3f}", end="")
    print("" if ours <= MOST_ERROR * theirs else "  WRONG", flush=True)
    return ours <= MOST_ERROR * theirs


@torch.no_grad()
def llama(scale: Scale) -> bool:
    models, wanted = make("llama", scale), partial(gemmery.torch.problems, target=scale.target)
    problems = wanted(models.swapped.model, (*scale.batches, scale.prefill))
    serve(models.swapped, problems + wanted(models.swapped.lm_head, scale.batches), CANDIDATES if scale is FULL else 1)
    steps = {f"decode, batch {batch}": partial(decode, batch=batch, context=scale.context) for batch in scale.batches}
    steps[f"prefill, {scale.prefill} tokens"] = partial(prefill, length=scale.prefill)
    cases: dict[str, Callable[[Any], Step]] = {
        name + ("" if head else ", no head"): partial(step, head=head)
        for name, step in steps.items()
        for head in (True, False)
    }
    return compare(models, cases, problems)


@torch.no_grad()
def bert(scale: Scale) -> bool:
    models, (batch, length) = make("bert", scale), scale.sentences
    problems = gemmery.torch.problems(models.swapped.encoder, batch * length, target=scale.target)
    problems += gemmery.torch.problems(models.swapped.pooler, batch, target=scale.target)
    serve(models.swapped, problems, CANDIDATES if scale is FULL else 1)
    return compare(models, {f"{batch} x {length} tokens": partial(encode, shape=scale.sentences)}, problems)


def train(kind: str, scale: Scale) -> bool:
    models, (batch, length) = make(kind, scale), scale.sentences
    serve(models.swapped, gemmery.torch.problems(models.swapped, batch * length, target=scale.target, training=True))
    tokens = ids(models.exact, batch, length)
    for model in models:
        scores = model.train()(tokens, use_cache=False)[0].flatten(0, 1).float()
        torch.nn.functional.cross_entropy(scores, tokens.roll(1).flatten() % scores.shape[1]).backward()
    errors = {
        name: (distance(swapped.grad, exact.grad), distance(unchanged.grad, exact.grad), float(exact.grad.norm()))
        for (name, exact), unchanged, swapped in zip(
            models.exact.named_parameters(), models.unchanged.parameters(), models.swapped.parameters(), strict=True
        )
        if exact.grad is not None
    }
    ours, theirs, whole = torch.tensor(list(errors.values())).norm(dim=0).tolist()
    ratio, worst = max((own / max(peer, 1e-30), name) for name, (own, peer, _) in errors.items())
    print(f"{len(errors)} gradients: error {ours / whole:.2e}, and eager PyTorch's {theirs / whole:.2e}")
    print(f"the worst has {ratio:.2f} times eager PyTorch's error: {worst}")
    return bool(ours <= MOST_ERROR * theirs and ratio <= MOST_ERROR_OF_ONE)


def attempt(part: Callable[[], bool]) -> bool:
    """One failure does not lose the other figures."""
    try:
        return part()
    except Exception:
        traceback.print_exc()
        return False


# Those that capture graphs come last, since a capture that fails can leave the GPU unusable.
PARTS: dict[str, Callable[[Scale], bool]] = {
    "llama-training": partial(train, "llama"),
    "bert-training": partial(train, "bert"),
    "llama": llama,
    "bert": bert,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help=f"of {', '.join(PARTS)}; all if none is named")
    parser.add_argument("--tiny", action="store_true", help="small models in the simulator, and no timing")
    arguments = parser.parse_args()
    if unknown := set(arguments.only) - set(PARTS):
        parser.error(f"no part is called {' or '.join(unknown)}")
    machine = "simulator" if arguments.tiny else torch.cuda.get_device_name()
    print(f"{machine}, torch {torch.__version__}, transformers {transformers.__version__}")
    failed = []
    for name in arguments.only or PARTS:
        print(f"\n{name}", flush=True)
        started = time.monotonic()
        failed += [] if attempt(partial(PARTS[name], TINY if arguments.tiny else FULL)) else [name]
        print(f"({time.monotonic() - started:.0f} s)", flush=True)
    if failed:
        raise SystemExit(f"failed: {', '.join(failed)}")
