"""What the benchmarks of whole models run. A time is the host's clock round a call and the GPU's work."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import transformers
from architectures import tokens

Step = Callable[[], Any]


def seconds(step: Step) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else int
    wait()
    start = time.perf_counter()
    step()
    wait()
    return time.perf_counter() - start


def medians(steps: Sequence[Step], rounds: int, warm_ups: int = 1, first: int = 0) -> list[float]:
    """The steps take turns, in an order that is reversed in each odd round. Rounds are numbered from `first`."""
    times: list[list[float]] = [[] for _ in steps]
    for turn in range(first, first + warm_ups + rounds):
        for at in list(range(len(steps)))[:: -1 if turn % 2 else 1]:
            times[at].append(seconds(steps[at]))
    return [statistics.median(own[warm_ups:]) for own in times]


def ratio(theirs: float, ours: float) -> str:
    return f"{theirs / ours:6.3f}   {ours * 1e3:.2f} ms, unchanged {theirs * 1e3:.2f}"


def generation(model: Any, batch: int, length: int, count: int) -> Step:
    prompt = tokens(model, batch, length)
    options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
    return partial(model.generate, prompt, attention_mask=torch.ones_like(prompt), **options)


def prefill(model: Any, length: int) -> Step:
    return partial(model, tokens(model, 1, length), logits_to_keep=1)


def backward(model: Any, batch: Any, autocast: bool) -> None:
    with torch.autocast(batch.device.type, torch.bfloat16, autocast):
        loss = model(batch, labels=batch, use_cache=False).loss
    loss.backward()


def decoding(model: Any, mode: str, context: int) -> Step:
    """The token that fills a static cache. The earlier keys and values are random."""
    config, cache = model.config, transformers.StaticCache(config=model.config, max_cache_len=context)
    for layer in range(config.num_hidden_layers):
        shape = 2, 1, config.num_key_value_heads, context - 1, config.head_dim
        cache.update(*torch.randn(shape, device=model.device, dtype=model.dtype), layer)
    token, position = tokens(model, 1, 1), torch.full((1, 1), context - 1, device=model.device)
    lengths = [layer.cumulative_length for layer in cache.layers]
    compiled = torch.compile(model, mode=mode, fullgraph=True, dynamic=False)

    def steps() -> None:
        for _ in range(1 if token.is_cpu else 20):
            compiled(token, position_ids=position, past_key_values=cache)
            torch._foreach_sub_(lengths, 1)  # so that the next step writes the same place

    return steps
