"""The timer of all benchmarks. Collective on the world; the slowest rank counts."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist

CALLS, REPEATS = 20, 5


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


class _Graph:
    """`calls` calls in one CUDA graph, after one eager call."""

    def __init__(self, call: Callable[[], object], calls: int) -> None:
        call()
        self._graph, self._calls, self._replays = torch.cuda.CUDAGraph(), calls, 1
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            self._graph.capture_begin()
            try:
                for _ in range(calls):
                    call()
            finally:
                self._graph.capture_end()
        dist.barrier()
        self._replays = max(1, min(20, int(2000 / (calls * self.time(1).us))))

    def time(self, repeats: int) -> Timing:
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
        # Before the first mark the ranks fall into step, and the host gets ahead.
        for mark in marks:
            for _ in range(self._replays):
                self._graph.replay()
            mark.record()
        marks[-1].synchronize()
        spans = [start.elapsed_time(end) for start, end in itertools.pairwise(marks)]
        return _summary([ms * 1e3 / (self._replays * self._calls) for ms in spans])


def time_graph(call: Callable[[], object], calls: int = CALLS) -> Timing:
    return _Graph(call, calls).time(REPEATS)


def time_in_turns(
    rivals: Mapping[str, Callable[[], object]], rounds: int, calls: int = CALLS
) -> dict[str, list[float]]:
    """Each one's median in each round, for differences that a drifting clock would hide."""
    graphs = {name: _Graph(call, calls) for name, call in rivals.items()}
    turns = [[graph.time(REPEATS).us for graph in graphs.values()] for _ in range(rounds)]
    return dict(zip(graphs, map(list, zip(*turns, strict=True)), strict=True))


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
