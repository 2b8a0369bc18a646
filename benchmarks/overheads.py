"""What commkit costs beside the exchange itself: host time, the deadline, compilation.

python benchmarks/overheads.py
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from compare import NCCL_AT_ITS_BEST, shared_gpu_env
from torch import Tensor

import commkit
from commkit.backends.ipc import IpcBackend
from commkit.cli.timing import time_graph, time_in_turns
from commkit.cli.world import hardware, world_group
from commkit.core.call import Call, KernelPart
from commkit.group.group import Group
from commkit.kernels import compiler, specs
from commkit.kernels.launcher import launcher_of
from commkit.kernels.plans import Plan
from commkit.testing import Ranks

HIDDEN, MAX_TOKENS = 7168, 512
BURST = 200  # calls, too few to fill the launch queue
COPIES, ROUNDS = 12, 7
NORM, SCATTER, GATHER = map(commkit.FusionParams, list(commkit.FusionOp)[1:])


def host_us(*calls: Callable[[], object]) -> list[float]:
    """In turns, and in bursts."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(30):
        for call, times in zip(calls, samples, strict=True):
            torch.cuda.synchronize()
            dist.barrier()
            start = time.perf_counter()
            for _ in range(BURST):
                call()
            times.append((time.perf_counter() - start) / BURST * 1e6)
    return [statistics.median(times) for times in samples]


def deadline_cost(plan: Plan, call: Call, x: Tensor, group: Group) -> str:
    """Two loads of one kernel can differ by more than the deadline costs, so each has many.

    The control is the same comparison between two sets that both have the deadline.
    """
    workspace, out, runs = IpcBackend().workspace(group), torch.empty_like(x), {}
    for copy, is_bounded in enumerate((True, False, True) * COPIES):
        *parts, own = plan.kernel.parts
        own = KernelPart(own.path, (("kBounded", is_bounded), ("kCopy", copy)))
        kernel = replace(plan.kernel, parts=(*parts, own))
        run = launcher_of(group).binder(replace(plan, kernel=kernel), workspace)(call)
        runs[str(copy)] = partial(run, x, out)
    medians = [statistics.median(rounds) for rounds in time_in_turns(runs, ROUNDS).values()]
    bounded, unbounded, control = medians[0::3], medians[1::3], medians[2::3]

    def excess(ours: list[float], theirs: list[float]) -> str:
        ratios = [a / b - 1 for a, b in zip(ours, theirs, strict=True)]
        return f"{statistics.mean(ratios):+.1%} ± {statistics.stdev(ratios) / COPIES**0.5:.1%}"

    return (
        f"{statistics.mean(bounded):.3f} us with the deadline, {statistics.mean(unbounded):.3f} us "
        f"without: {excess(bounded, unbounded)}; control {excess(bounded, control)}"
    )


def calls_on(x: Tensor, ids: Tensor, group: Group) -> dict[str, Callable[[], object]]:
    """With nearly all rows on rank 0."""
    rank, weight, counts = group.rank, x[0], [len(x) - group.size + 1] + [1] * (group.size - 1)
    own, own_ids, q, k = x[: counts[rank]], ids[: counts[rank]], *x[:, :2048].clone().chunk(2, 1)
    norm = replace(NORM, residual=x, norm_weight=weight)
    scatter = replace(SCATTER, residual=own, norm_weight=weight, scattered_num_tokens=counts)
    weights = {"norm_weight": weight[:1536], "norm_weight_2": weight[:512]}
    gather = replace(GATHER, **weights, scattered_num_tokens=counts)
    fused = partial(commkit.fused_all_reduce, x, rank, None, None)
    finalize = commkit.MoeFinalize(x, ids[: len(x)], ids[: len(x)].float())
    heads = x.view(len(x), -1, 128)
    dispatch = partial(commkit.moe_dispatch, own, own_ids, num_experts=256)
    return {
        "torch.neg": partial(torch.neg, x),
        "all_reduce": partial(commkit.all_reduce, x),
        "token_reduce_scatter": partial(commkit.token_reduce_scatter, x, None, counts),
        "token_all_gather": partial(commkit.token_all_gather, own, None, counts),
        "of three tensors": partial(
            commkit.token_all_gather, (own, own_ids, own_ids), None, counts
        ),
        "fused norm": partial(fused, norm),
        "with FP8": partial(fused, replace(norm, quant=commkit.FP8PerToken())),
        "with MoeFinalize": partial(fused, replace(norm, moe=finalize)),
        "fused scatter": partial(commkit.fused_reduce_scatter, x, rank, None, None, scatter),
        "fused gather": partial(commkit.fused_all_gather, own, rank, None, -1, None, gather),
        "QK-norm": partial(commkit.fused_parallel_qknorm, q, k, weight[:1024], weight[:1024]),
        "merge_attention": partial(commkit.merge_attention, heads, heads[..., 0].float()),
        "sharded_argmax": partial(commkit.sharded_argmax, x, rank * HIDDEN),
        "moe_dispatch": partial(dispatch, max_tokens=MAX_TOKENS),
        "with a new max_tokens": partial(dispatch, max_tokens=len(x)),
    }


def single_us(calls: list[tuple[str, Callable[[], object]]]) -> dict[str, float]:
    """The median of each name's calls, timed one by one."""
    samples = defaultdict[str, list[float]](list)
    for index, (name, call) in enumerate(calls):
        if not index % BURST:
            torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        samples[name].append((time.perf_counter() - start) * 1e6)
    return {name: statistics.median(us) for name, us in samples.items()}


def unseen_us(group: Group) -> str:
    """200 new sizes and then the same again: for one op at a time, and for all in turn."""
    commkit.prepare(max_tokens=MAX_TOKENS, hidden_size=HIDDEN, dtype=torch.bfloat16)
    rows = torch.randn(MAX_TOKENS, HIDDEN, dtype=torch.bfloat16, device="cuda")
    ids = torch.zeros(MAX_TOKENS, 8, dtype=torch.int32, device="cuda")
    first, *sizes = [calls_on(rows[:tokens], ids, group) for tokens in range(99, 500)]
    single_us(list(first.items()))  # loads their kernels
    alone = [(name, calls[name]) for name in first for calls in sizes[::2]]
    in_turn = [each for calls in sizes[1::2] for each in calls.items()]
    columns = [single_us(calls) for calls in (alone, alone, in_turn, in_turn)]
    lines = [f"    {name:22}" + "".join(f"{us[name]:7.1f}" for us in columns) for name in first]
    return "\n".join(["new and again, alone and in turn, in us:", *lines])


def through_torch() -> str:
    x = torch.zeros(1, HIDDEN, dtype=torch.bfloat16, device="cuda")
    groups = [dist.new_group(backend=name) for name in ("commkit", "nccl")]
    ours, nccl = host_us(*(partial(dist.all_reduce, x, group=group) for group in groups))
    return f"  host time of dist.all_reduce: {ours:.1f} us on commkit, {nccl:.1f} us on NCCL"


def measure() -> list[str]:
    group = world_group()
    x = torch.randn(1, HIDDEN, dtype=torch.bfloat16, device="cuda")
    params = replace(NORM, residual=x, norm_weight=x[0])
    fused = partial(commkit.fused_all_reduce, x, group.rank, None, None, params)
    out = commkit.FusedOutput(norm=torch.empty_like(x), residual=torch.empty_like(x))
    calls = {
        "all_reduce": partial(commkit.all_reduce, x),
        "torch.neg": partial(torch.neg, x),
        "fused norm": fused,
        "with out=": partial(fused, out=out),
        "all_reduce_rms_norm": (usual := partial(commkit.all_reduce_rms_norm, x, x[0], x)),
        "that with out=": partial(usual, out=out),
    }
    host = zip(calls, host_us(*calls.values()), strict=True)

    call = Call("all_reduce", x.dtype, group.size, 1, HIDDEN)
    plan = specs.plan(call, "one_shot", launcher_of(group).target)
    deadline = deadline_cost(plan, call, x, group)

    start = time.perf_counter()
    unseen = f"{plan.kernel.source}__device__ long unseen = {time.time_ns()};"  # NVRTC caches too
    compiler.compile_source(unseen, compiler.arch_of(group.topology.capability))
    seconds = time.perf_counter() - start

    large = torch.randn(2048, HIDDEN, dtype=torch.bfloat16, device="cuda")
    copy_us = time_graph(partial(torch.empty_like(large).copy_, large)).us
    return [
        hardware(),
        "  host time: " + ", ".join(f"{name} {us:.1f} us" for name, us in host),
        f"  host time of a size, {unseen_us(group)}",
        f"  one token: {deadline}",
        f"  compiling that kernel: {seconds:.2f} s",
        f"  memory floor, every rank copying 2048 tokens: {copy_us:.1f} us",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 4, 8])
    parser.add_argument("--nccl", action="store_true", help="also torch.distributed's backends")
    args = parser.parse_args()
    for size in args.ranks:
        with Ranks(size, device="cuda", env=shared_gpu_env(size) | NCCL_AT_ITS_BEST) as ranks:
            print("\n".join(ranks.run(measure)[0]), flush=True)
            if args.nccl:
                print(ranks.run(through_torch)[0], flush=True)


if __name__ == "__main__":
    main()
