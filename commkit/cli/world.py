"""The ranks of a command: those of torchrun, or ones that it starts."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

import commkit
from commkit.core.config import read_config
from commkit.group.group import Group
from commkit.group.membership import identify, join, resolve_device
from commkit.group.topology import under_mps
from commkit.testing import Ranks

MAX_STARTED_RANKS = 48  # the most clients that MPS takes


@dataclass(frozen=True)
class World:
    size: int
    on_gpu: bool
    speaks: bool  # one process prints and writes files
    run: Callable[..., Any]  # a function on every rank; returns one rank's result

    def tokens(self, given: list[int] | None) -> list[int]:
        return given or [1, 8, 32, 128, 512, 2048][: 6 if self.on_gpu else 5]


def world_group() -> Group:
    return join(identify(None), resolve_device())


def hardware() -> str:
    topology = world_group().topology
    return f"{topology} under MPS" if topology.ranks_per_gpu > 1 and under_mps() else str(topology)


def _without_traceback(function: Callable[..., object], *args: object) -> object:
    try:
        return function(*args)
    except (commkit.CommError, ValueError) as error:
        return error


@contextlib.contextmanager
def open_world(ranks: int | None) -> Iterator[World]:
    read_config()
    gpus = torch.cuda.device_count()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        size = int(os.environ["WORLD_SIZE"])
        if ranks not in (None, size):
            raise ValueError(f"--ranks is {ranks}, but torchrun started {size}")
        if gpus:
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % gpus)
        dist.init_process_group("gloo")
        try:
            yield World(size, gpus > 0, dist.get_rank() == 0, lambda function, *a: function(*a))
            dist.barrier()
        finally:
            commkit.shutdown()
            dist.destroy_process_group()
        return

    if ranks and ranks > MAX_STARTED_RANKS:
        raise ValueError(f"--ranks starts at most {MAX_STARTED_RANKS}; use torchrun for more")
    with Ranks(ranks or max(2, gpus)) as started:

        def run(function: Callable[..., object], *args: object) -> object:
            results = started.run(_without_traceback, function, *args, timeout=3600)
            for result in results:
                if isinstance(result, Exception):
                    raise result
            return results[0]

        yield World(started.size, gpus > 0, True, run)
