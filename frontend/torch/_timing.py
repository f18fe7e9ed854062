"""Timing calls side by side, as graph replays. A GPU's clock drifts, so only ratios within one run mean anything."""

import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch

ROTATED_BYTES = 200 << 20  # of operands, so that none stays in L2


class Replay:
    """A call on each set in turn, captured as a graph."""

    def __init__(self, call: Callable[..., object], sets: Sequence[Mapping[str, Any]], repeats: int = 1) -> None:
        call(**sets[0])
        self.graph, self.calls = torch.cuda.CUDAGraph(), len(sets) * repeats
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            call(**sets[0])  # cuBLAS allocates its workspace for a stream at the first call on it
            self.graph.capture_begin()
            for tensors in list(sets) * repeats:
                call(**tensors)
            self.graph.capture_end()
        torch.cuda.synchronize()


def interleaved(replays: Mapping[str, Replay], rounds: int) -> dict[str, float]:
    """Microseconds a call. All is queued at once, in shuffled rounds, so each meets the same clocks."""
    chance = random.Random(0)
    order = [label for _ in range(rounds) for label in chance.sample(list(replays), len(replays))]
    events = [torch.cuda.Event(enable_timing=True) for _ in range(len(order) + 1)]
    for replay in replays.values():
        replay.graph.replay()
    events[0].record()
    for label, event in zip(order, events[1:], strict=True):
        replays[label].graph.replay()
        event.record()
    torch.cuda.synchronize()
    samples = {label: list[float]() for label in replays}
    for label, (start, end) in zip(order, pairwise(events), strict=True):
        samples[label].append(start.elapsed_time(end) * 1e3 / replays[label].calls)
    return {label: statistics.median(times) for label, times in samples.items()}
