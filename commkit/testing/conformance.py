"""One set of cases for any registered provider."""

import contextlib
from collections.abc import Iterable

import torch

from commkit.api.lifetime import synchronize
from commkit.backends.base import BackendLike
from commkit.cases.case import Case
from commkit.cases.comparisons import require_same_bits
from commkit.cases.problem import EXAMPLES, Problem
from commkit.errors import UnsupportedError
from commkit.group.membership import GroupLike, identify, resolve_device


def all_cases(ranks: int) -> list[Case]:
    return [case for examples in EXAMPLES.values() for case in examples.cases(ranks)]


def check_cases(
    cases: Iterable[Case],
    backend: BackendLike = None,
    group: GroupLike = None,
    *,
    exact: bool = True,
    replay: bool = False,
    device: torch.device | str | None = None,
) -> None:
    """Collective. With `replay`, each case also runs from a CUDA graph, twice, on fresh values."""
    member, device = identify(group).place, resolve_device(device)

    def check(problem: Problem, result: object) -> None:
        synchronize(group)  # a time-out is reported as one, not as the NaNs that it leaves
        problem.check(member.rank, result)

    for seed, case in enumerate(cases):
        problem = Problem(case, member.size, device, seed, any_order=not exact)
        before = problem.inputs[member.rank].clone()
        check(problem, problem.run(member.rank, group, backend))
        require_same_bits(f"the input of {case}", problem.inputs[member.rank], before)
        if replay and device.type == "cuda":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(torch.cuda.Stream()):
                graph.capture_begin()
                try:
                    torch.zeros(1, device=device)  # a call may launch nothing, which torch warns of
                    result = problem.run(member.rank, group, backend)
                finally:
                    graph.capture_end()
            for _ in range(2):
                problem.refresh()
                graph.replay()
                check(problem, result)


def check_backend(
    backend: BackendLike,
    group: GroupLike = None,
    *,
    exact: bool = False,
    replay: bool = False,
    device: torch.device | str | None = None,
) -> list[str]:
    """Collective. Checks the provider against the reference, and returns the ops that it served.

    Cases that it declines with UnsupportedError are passed over. Unless `exact`, sums are ones
    that are the same in any order. `replay` also runs each case from a CUDA graph.
    """
    ranks, served = len(identify(group).ranks), set()
    for case in all_cases(ranks):
        with contextlib.suppress(UnsupportedError):
            check_cases([case], backend, group, exact=exact, replay=replay, device=device)
            if all(case.shape):
                served.add(case.op)
    if not served:
        raise AssertionError(f"{backend} declined every case; commkit.explain says why")
    return sorted(served)
