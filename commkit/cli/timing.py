"""The timer of all benchmarks. Collective on the world; the slowest rank counts."""

import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

CALLS = 20


@dataclass(frozen=True)
class Timing:
    """Microseconds a call: the median of the repeats, and their range."""

    us: float
    low: float
    high: float


def _summary(samples: list[float]) -> Timing:
    slowest = torch.tensor(samples, device="cpu")
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    values = slowest.tolist()
    return Timing(statistics.median(values), min(values), max(values))


def time_graph(call: Callable[[], object], repeats: int = 5, calls: int = CALLS) -> Timing:
    """`calls` calls in one CUDA graph, after one eager call."""
    call()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        try:
            for _ in range(calls):
                call()
        finally:
            graph.capture_end()

    def sample(count: int, replays: int) -> Timing:
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
        # Before the first mark the ranks fall into step, and the host gets ahead.
        for mark in marks:
            for _ in range(replays):
                graph.replay()
            mark.record()
        marks[-1].synchronize()
        spans = [start.elapsed_time(end) for start, end in itertools.pairwise(marks)]
        return _summary([ms * 1e3 / (replays * calls) for ms in spans])

    dist.barrier()
    return sample(repeats, max(1, min(20, int(2000 / (calls * sample(1, 1).us)))))


def time_eager(call: Callable[[], object], on_gpu: bool, repeats: int = 3) -> Timing:
    """By the clock, with as many calls as fit in about 30 ms a repeat."""

    def sample(calls: int) -> float:
        dist.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if on_gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6 / calls

    call()
    calls = max(1, min(CALLS, int(30e3 / _summary([sample(1)]).us)))
    return _summary([sample(calls) for _ in range(repeats)])
