"""Mixed collectives, eager and replayed, with random delays and every result checked."""

import os
import random
import time
from collections.abc import Sequence

import torch
from torch import Tensor

import commkit
from commkit.cli.world import world_group
from commkit.core import torch_private

HIDDEN = 1032
STEPS_PER_GRAPH, EAGER_STEPS, PER_STEP = 60, 4, 9
FAULTS = "wrong steps", "more bytes", "more descriptors"


class Soak:
    """Each step sends new values through nine collectives, and counts wrong results on the device.

    Values are small integers, different on each rank, so that every rank knows every exact result.
    """

    def __init__(self, backends: Sequence[str | None], tokens: Sequence[int]) -> None:
        self.group = group = world_group()
        self.backends, self.tokens = backends, tokens
        self.shared, self.own = random.Random(0), random.Random(group.rank + 1)
        generator = torch.Generator(group.device).manual_seed(0)
        shape = (group.size, max(self.tokens) + 256, HIDDEN)
        self.table = torch.randint(
            -3, 4, shape, generator=generator, device=group.device
        ).bfloat16()
        self.sums = self.table.sum(0)
        self.largest = torch.cat(list(self.table), 1).argmax(1)
        self.rows = torch.arange(max(self.tokens), device=group.device)
        self.wrong = torch.zeros((), dtype=torch.int64, device=group.device)
        self.weight = self.table.new_ones(HIDDEN)
        self.collectives = 0

    def draw(self) -> tuple[int, list[int], list[str | None]]:
        tokens = self.shared.choice(self.tokens)
        cuts = sorted(self.shared.randint(0, tokens) for _ in range(self.group.size - 1))
        counts = [end - begin for begin, end in zip([0, *cuts], [*cuts, tokens], strict=True)]
        return tokens, counts, self.shared.choices(self.backends, k=4)

    def step(self, tokens: int, counts: list[int], backends: list[str | None]) -> None:
        rank = self.group.rank
        own = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
        rows = self.rows.add_(37).remainder_(len(self.sums))[:tokens]
        x, total = self.table[rank, rows], self.sums[rows]
        if self.group.topology.on_gpu and self.own.random() < 0.2:
            torch_private.hold_stream(self.own.randrange(60_000))

        summed = commkit.all_reduce(x, None, backends[0])
        shard = commkit.token_reduce_scatter(x, None, counts, backends[1])
        gathered = commkit.token_all_gather(shard, None, counts, backends[2])
        fused = commkit.all_reduce_rms_norm(x, self.weight, total, backend=backends[3])
        columns = commkit.all_gather(fused.norm, None, -1, backends[0])
        again, numbers = commkit.token_all_gather((shard, rows[own]), None, counts, backends[1])
        _, largest = commkit.sharded_argmax(x, rank * HIDDEN, backend=backends[2])
        x.fill_(torch.nan)
        self.to_experts_and_back(total[own], rows[own], max(counts), backends[3])

        sums = torch.stack([summed, gathered, again, fused.residual / 2])
        self.wrong += (numbers != rows).any() | (largest != self.largest[rows]).any()
        copies: Tensor = columns.view(tokens, -1, HIDDEN)
        self.wrong += (sums != total).any() | (copies != fused.norm[:, None]).any()
        self.collectives += PER_STEP

    def to_experts_and_back(self, x: Tensor, rows: Tensor, most: int, backend: str | None) -> None:
        """A rank has one expert, which multiplies by the rank's number plus one."""
        ranks, rank = self.group.size, self.group.rank
        ids = torch.stack([rows % (ranks + 1), rows // 7 % (ranks + 1)], 1) - 1
        got = commkit.moe_dispatch(x, ids, num_experts=ranks, max_tokens=most, backend=backend)
        back = commkit.moe_combine(got.tensor.float() * (rank + 1), got, backend=backend)
        gain = ids[:, :1] + 1 + (ids[:, 1:] + 1) * (ids[:, 1:] != ids[:, :1])
        self.wrong += (back != x.float() * gain).any()

    def capture(self) -> torch.cuda.CUDAGraph:
        steps, graph = [self.draw() for _ in range(STEPS_PER_GRAPH)], torch.cuda.CUDAGraph()
        for step in steps:
            self.step(*step)
        counted = self.collectives
        with torch.cuda.graph(graph):
            for step in steps:
                self.step(*step)
        self.collectives = counted
        return graph

    def usage(self) -> dict[str, int]:
        commkit.synchronize()
        tensors = torch.cuda.memory_allocated() if self.group.topology.on_gpu else 0
        return {
            "bytes": commkit.memory_usage() + tensors,
            "descriptors": len(os.listdir("/proc/self/fd")),
        }


def soak(
    backends: Sequence[str | None], tokens: Sequence[int], collectives: int, captures: int
) -> dict[str, int]:
    """Collective on the world. Each figure is the worst rank's, and those of FAULTS must be 0."""
    state = Soak(backends, tokens)
    graphs = [state.capture() for _ in range(captures if state.group.topology.on_gpu else 0)]
    eager = [state.draw() for _ in range(50)]
    for step in eager:
        state.step(*step)
    before, start = state.usage(), time.monotonic()
    while state.collectives < collectives:
        for step in state.shared.choices(eager, k=EAGER_STEPS):
            state.step(*step)
        if state.own.random() < 0.01:
            time.sleep(state.own.random() / 200)
        for graph in state.shared.sample(graphs, len(graphs)):
            graph.replay()
            state.collectives += PER_STEP * STEPS_PER_GRAPH
    growth = {f"more {name}": value - before[name] for name, value in state.usage().items()}
    result = {"collectives": state.collectives, "wrong steps": int(state.wrong), **growth}
    result["seconds"] = round(time.monotonic() - start)
    results = state.group.bootstrap.exchange("results", result)
    return {name: max(each[name] for each in results) for name in result}
