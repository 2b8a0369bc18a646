"""All-reduce of CPU tensors beside gloo and MPICH, in one run on the same ranks.

    pip install mpich mpi4py
    mpiexec -n 2 python benchmarks/cpu.py

Each library writes to a tensor that is allocated once, gloo in place, and is checked first.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist
from mpi4py import MPI
from torch import Tensor

import commkit

WORLD, HIDDEN = MPI.COMM_WORLD, 7168
ROUNDS = 9
LIBRARIES = ["commkit", "gloo", "MPICH", "copy"]
_OVER_RANKS = {"SUM": torch.sum, "MAX": torch.amax, "MIN": torch.amin, "PRODUCT": torch.prod}


def contenders(x: Tensor, op: str) -> dict[str, Callable[[], Tensor]]:
    own, kept, reduce_op = x.clone(), torch.empty_like(x), getattr(dist.ReduceOp, op)
    ours = {
        "commkit": partial(commkit.all_reduce, x, op=reduce_op, out=kept),
        "gloo": lambda: (dist.all_reduce(own, reduce_op), own)[1],
    }
    if x.dtype == torch.float32 and op == "SUM":  # MPI has no bf16
        source, target = x.numpy(), kept.numpy()
        ours["MPICH"] = lambda: (WORLD.Allreduce(source, target), kept)[1]
    return ours | {"copy": partial(kept.copy_, x)}


def burst_us(call: Callable[[], object], calls: int) -> float:
    """MPI's own waits spin, and would hold up ranks that share a core."""
    commkit.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    us = torch.tensor((time.perf_counter() - start) / calls * 1e6)
    return commkit.all_reduce(us, op=dist.ReduceOp.MAX).item()


def in_turns(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """The median of rounds in which the libraries take turns."""
    counts = {name: min(500, 2 + int(20e3 / burst_us(call, 2))) for name, call in calls.items()}
    rounds = [[burst_us(call, counts[name]) for name, call in calls.items()] for _ in range(ROUNDS)]
    return dict(zip(calls, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def measure(tokens: int, dtype: torch.dtype, op: str, names: list[str]) -> dict[str, float]:
    pattern, rows = torch.arange(5 * HIDDEN).view(5, HIDDEN) % 5, torch.arange(tokens) % 5
    by_rank = pattern + torch.arange(WORLD.size)[:, None, None]
    x = by_rank[WORLD.rank].to(dtype)[rows]
    expected = _OVER_RANKS[op](by_rank, 0).to(dtype)[rows]
    calls = {name: call for name, call in contenders(x, op).items() if name in (*names, "copy")}
    for name in sorted(calls.keys() - {"copy"}):
        calls["copy"]()  # over the last library's result
        assert (calls[name]() == expected).all(), f"{name} is wrong"
    return in_turns(calls)


def barriers() -> str:
    one = partial(commkit.all_reduce, torch.ones(1))
    times = in_turns({"commkit": commkit.barrier, "gloo": dist.barrier, "a sum of one": one})
    return "Barrier: " + ", ".join(f"{name} {us:.1f}" for name, us in times.items())


def experts(tokens: int) -> str:
    """A dispatch and a combine for the top 8 of 256 experts, beside a gather and a scatter."""
    x, counts = torch.randn(tokens, HIDDEN, dtype=torch.bfloat16), [tokens] * WORLD.size
    weights, ids = torch.rand(tokens, 256).topk(8)
    dispatch = partial(commkit.moe_dispatch, x, ids, weights, num_experts=256)

    def round_trip(most: int, out: commkit.Dispatched | None = None) -> Tensor:
        dispatched = dispatch(max_tokens=most, out=out)
        return commkit.moe_combine(dispatched.tensor, dispatched)

    def gather_and_scatter() -> Tensor:
        return commkit.token_reduce_scatter(commkit.token_all_gather(x, None, counts), None, counts)

    calls = {"gather and scatter": gather_and_scatter}
    calls |= {f"max_tokens={most}": partial(round_trip, most) for most in (tokens, 256, 2048)}
    calls["the last with out="] = partial(round_trip, 2048, dispatch(max_tokens=2048))
    return f"{tokens} tokens: " + ", ".join(f"{n} {us:.0f}" for n, us in in_turns(calls).items())


@contextlib.contextmanager
def busy_neighbour() -> Iterator[None]:
    """Holds this rank to one core, beside a process that never sleeps."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[WORLD.rank % len(cores)]])
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            yield
        finally:
            neighbour.kill()


def table(args: argparse.Namespace) -> list[str]:
    lines = [f"| op | dtype | tokens | {' | '.join(args.libraries)} |"]
    lines.append("| --- | --- " + "| --: " * (len(args.libraries) + 1) + "|")
    for dtype in args.dtypes:
        for tokens in args.tokens:
            times = measure(tokens, getattr(torch, dtype), args.op, args.libraries)
            shown = (f"{times[name]:.1f}" if name in times else "" for name in args.libraries)
            lines.append(f"| {args.op} | {dtype} | {tokens} | {' | '.join(shown)} |")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 8, 32, 128, 512])
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--op", choices=_OVER_RANKS, default="SUM")
    parser.add_argument("--busy", action="store_true", help="a busy process on each rank's core")
    parser.add_argument("--experts", action="store_true", help="dispatch and combine instead")
    args = parser.parse_args()
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    title = f"Microseconds a call, {WORLD.size} ranks on {len(os.sched_getaffinity(0))} cores."
    with (
        tempfile.TemporaryDirectory() as folder,
        busy_neighbour() if args.busy else contextlib.nullcontext(),
    ):
        store = dist.FileStore(WORLD.bcast(f"{folder}/store"))
        dist.init_process_group("gloo", store=store, rank=WORLD.rank, world_size=WORLD.size)
        if args.experts:
            lines = [title, *map(experts, (1, 32, 256))]
        else:
            lines = [title, "", *table(args), "", barriers()]
        WORLD.Barrier()
    if WORLD.rank == 0:
        print("\n".join(lines))


if __name__ == "__main__":
    main()
