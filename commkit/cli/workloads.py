"""Each op as an engine would call it on some tokens, and how it is timed. Runs in the ranks."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import commkit
from commkit.call import Call, Kind, round_up
from commkit.cli.timing import Timing, time_eager, time_graph
from commkit.cli.world import world_group
from commkit.inspection import call_of
from commkit.selection.router import router_of
from commkit.testing.cases import Case, Problem


def case_for(op: str, tokens: int, hidden: int, dtype: torch.dtype, ranks: int) -> Case:
    """The whole matrix is `tokens` by `hidden`, or a little more where ranks must divide it."""
    parted = round_up(tokens, ranks)
    shapes = {
        "all_gather": (tokens, round_up(hidden, ranks) // ranks),
        "all_gather_into_tensor": (parted // ranks, hidden),
        "reduce_scatter": (parted, hidden),
        "all_to_all_single": (parted, hidden),
    }
    if op == "fused_parallel_qknorm":
        widths = (max(1, hidden * 6 // 7 // ranks), max(1, hidden // 7 // ranks))
        return Case(op, (tokens, sum(widths)), dtype, widths=widths)
    widths = (max(1, hidden // 4), max(1, hidden // 8))
    gathers_two = op == "fused_all_gather"
    return Case(op, shapes.get(op, (tokens, hidden)), dtype, widths=widths if gathers_two else ())


def call_for(problem: Problem) -> Call:
    case, rank = problem.case, dist.get_rank()
    shape = tuple(problem.inputs[rank].shape)
    return call_of(
        case.op,
        (shape[0], *case.widths) if case.op == "fused_parallel_qknorm" else shape,
        case.dtype,
        rank,
        problem.ranks,
        scattered_num_tokens=problem.counts if case.op.startswith("token_") else None,
        fusion_params=problem.params[rank] if problem.params else None,
    )


def timed(call: Callable[[], object], capturable: bool) -> Timing:
    on_gpu = world_group().topology.on_gpu
    return time_graph(call) if on_gpu and capturable else time_eager(call, on_gpu)


def measure(case: Case, backend: str | None) -> dict[str, Any]:
    """Checks the case against the reference on every rank, and times it."""
    group = world_group()
    problem = Problem(case, group.size, group.device, any_order=True)
    call, result = call_for(problem), problem.run(group.rank, None, backend)
    try:
        problem.check(group.rank, result)
        wrong = False
    except AssertionError:
        wrong = True
    chosen, _ = router_of(group).choose(call, backend)
    run = functools.partial(problem.run, group.rank, None, backend, in_place=True)
    timing = timed(run, chosen.backend != "gloo")
    commkit.synchronize()
    share = (2 if call.kind == Kind.REDUCE else 1) * (group.size - 1) / group.size
    return {
        "bytes": call.nbytes,
        "backend": chosen.backend,
        "algorithm": chosen.algorithm,
        "us": timing.us,
        "busbw_gbps": None if call.kind == Kind.QK_NORM else share * call.nbytes / timing.us / 1e3,
        "correct": not any(group.bootstrap.exchange("the check", wrong)),
    }


@functools.cache
def torch_baseline() -> tuple[str, Any]:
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
    call = call_for(Problem(case, group.size, "meta"))
    count = 2 * call.rows if call.kind == Kind.QK_NORM else round_up(call.numel, group.size)
    whole = torch.zeros(count, dtype=call.dtype, device=group.device if peers else "cpu")
    parts, other = list(whole.tensor_split(group.size)), torch.zeros_like(whole)
    own = parts[0].clone()
    collectives: dict[Kind, Callable[[], object]] = {
        Kind.GATHER: lambda: dist.all_gather(parts, own, peers),
        Kind.SCATTER: lambda: dist.reduce_scatter(own, parts, group=peers),
        Kind.ALL_TO_ALL: lambda: dist.all_to_all_single(other, whole, group=peers),
    }
    run = collectives.get(call.kind, lambda: dist.all_reduce(whole, group=peers))
    return timed(run, name == "NCCL").us
