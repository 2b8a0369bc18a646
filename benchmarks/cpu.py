"""All-reduce of CPU tensors beside gloo and MPICH, in one run on the same ranks.

    pip install mpich mpi4py
    mpiexec -n 2 python benchmarks/cpu.py

Every library returns a new result, or for gloo works in place, and is checked before it is timed.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from mpi4py import MPI
from torch import Tensor

import commkit

WORLD, HIDDEN, ROUNDS = MPI.COMM_WORLD, 7168, 9


def contenders(x: Tensor) -> dict[str, Callable[[], Tensor]]:
    own, kept = x.clone(), torch.empty_like(x)
    ours = {
        "commkit": partial(commkit.all_reduce, x),
        "gloo": lambda: (dist.all_reduce(own), own)[1],
    }
    if x.dtype == torch.float32:  # MPI has no bf16. Its output is allocated once, which favours it.
        source, target = x.numpy(), kept.numpy()
        ours["MPICH"] = lambda: (WORLD.Allreduce(source, target), kept)[1]
    return ours | {"copy": partial(kept.copy_, x)}


def burst_us(call: Callable[[], Tensor], calls: int) -> float:
    WORLD.Barrier()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return WORLD.allreduce((time.perf_counter() - start) / calls * 1e6, MPI.MAX)


def measure(tokens: int, dtype: torch.dtype, names: list[str]) -> dict[str, float]:
    """The median of rounds in which the libraries take turns."""
    pattern = torch.arange(tokens * HIDDEN).view(tokens, HIDDEN) % 5
    calls = {n: c for n, c in contenders((pattern + WORLD.rank).to(dtype)).items() if n in names}
    for name in sorted(calls.keys() - {"copy"}):
        expected = pattern * WORLD.size + sum(range(WORLD.size))
        assert torch.equal(calls[name]().long(), expected), f"{name} is wrong"
    counts = {name: min(500, 2 + int(20e3 / burst_us(call, 2))) for name, call in calls.items()}
    rounds = [[burst_us(call, counts[name]) for name, call in calls.items()] for _ in range(ROUNDS)]
    return dict(zip(calls, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def main() -> None:
    libraries = ["commkit", "gloo", "MPICH", "copy"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 8, 32, 128, 512])
    parser.add_argument("--libraries", nargs="+", choices=libraries, default=libraries)
    args = parser.parse_args()
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        store = dist.FileStore(WORLD.bcast(f"{folder}/store"))
        dist.init_process_group("gloo", store=store, rank=WORLD.rank, world_size=WORLD.size)
        lines = [
            f"Microseconds a call, {WORLD.size} ranks on {len(os.sched_getaffinity(0))} cores."
        ]
        lines += ["", f"| dtype | tokens | {' | '.join(args.libraries)} |"]
        lines.append("| --- " + "| --: " * (len(args.libraries) + 1) + "|")
        for dtype in ("float32", "bfloat16"):
            for tokens in args.tokens:
                times = measure(tokens, getattr(torch, dtype), args.libraries)
                shown = (f"{times[name]:.1f}" if name in times else "" for name in args.libraries)
                lines.append(f"| {dtype} | {tokens} | {' | '.join(shown)} |")
        WORLD.Barrier()
    if WORLD.rank == 0:
        print("\n".join(lines))


if __name__ == "__main__":
    main()
