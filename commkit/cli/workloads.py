"""Each op as an engine would call it on some tokens, and how it is timed. Runs in the ranks."""

import functools
from collections.abc import Callable

import torch
import torch.distributed as dist

import commkit
from commkit.cases.case import Case
from commkit.cases.problem import Problem
from commkit.cli.baselines import BASELINES
from commkit.cli.options import Row
from commkit.cli.timing import Timing, time_eager, time_graph
from commkit.cli.world import world_group
from commkit.core.op import traffic_of
from commkit.selection.router import router_of


def timed(call: Callable[[], object], capturable: bool) -> Timing:
    on_gpu = world_group().topology.on_gpu
    return time_graph(call) if on_gpu and capturable else time_eager(call, on_gpu)


def measure(case: Case, backend: str | None) -> Row:
    """Checks the case against the reference on every rank, and times it."""
    group = world_group()
    problem = Problem(case, group.size, group.device, any_order=True)
    call, result = problem.call_on(group.rank), problem.run(group.rank, None, backend)
    try:
        problem.check(group.rank, result)
        wrong = False
    except AssertionError:
        wrong = True
    chosen, problem.in_place = router_of(group).choose(call, backend), True
    run = functools.partial(problem.run, group.rank, None, backend)
    timing = timed(run, chosen.backend != "gloo")
    commkit.synchronize()
    return {
        "bytes": call.nbytes,
        "backend": chosen.backend,
        "algorithm": chosen.algorithm,
        "us": timing.us,
        "best_us": timing.low,
        "worst_us": timing.high,
        "busbw_gbps": traffic_of(call).sent / timing.us / 1e3,
        "correct": not any(group.bootstrap.exchange("the check", wrong)),
    }


@functools.cache
def torch_baseline() -> tuple[str, dist.ProcessGroup | None]:
    """The process group that a user of torch.distributed would have."""
    topology = world_group().topology
    if topology.on_gpu and topology.ranks_per_gpu == 1 and dist.is_nccl_available():
        return "NCCL", dist.new_group(backend="nccl")
    return "gloo", None


def baseline_name() -> str:
    return torch_baseline()[0]


def measure_torch(case: Case) -> float:
    """torch.distributed's collective on as many bytes, without any fusion."""
    (name, peers), group = torch_baseline(), world_group()
    call, device = Problem(case, group.size, "meta").call, group.device if peers else "cpu"
    zeros = functools.partial(torch.zeros, dtype=call.dtype, device=device)
    return timed(BASELINES[case.op](call, zeros, peers), name == "NCCL").us
