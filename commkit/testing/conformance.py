"""One set of cases for any registered provider."""

import contextlib
from collections.abc import Iterable

import torch

from commkit.call import FLOATS
from commkit.errors import UnsupportedError
from commkit.fusion import NVFP4, FP8PerGroup, FP8PerToken, FP8Static, ScaleLayout
from commkit.group.membership import GroupLike, identify, resolve_device
from commkit.lifetime import synchronize
from commkit.selection.router import BackendLike
from commkit.testing.cases import Case, Problem, require_same_bits

_MOVED_DTYPES = (
    torch.uint8,
    torch.bool,
    torch.int16,
    torch.int64,
    torch.float8_e4m3fn,
    torch.float64,
)


def plain_cases(ranks: int) -> list[Case]:
    cases = []
    for dtype in FLOATS:
        for size in (512, 4096, 32768):
            cases += [Case(op, (size,), dtype) for op in ("all_reduce", "all_gather")]
            parted = (size // ranks * ranks,)
            cases += [Case(op, parted, dtype) for op in ("reduce_scatter", "all_to_all_single")]
        cases += [Case("all_reduce", shape, dtype) for shape in ((1,), (5, 1031), (0, 8))]
        cases += [Case("all_gather", (5, 3, 64), dtype, dim=dim) for dim in (0, 1, -1)]
        cases += [Case("reduce_scatter", (2 * ranks, width), dtype) for width in (1032, 7)]
    for dtype in (*FLOATS, *_MOVED_DTYPES):
        cases += [Case("all_gather", (9, 5), dtype), Case("all_gather_into_tensor", (3, 64), dtype)]
        cases.append(Case("all_to_all_single", (ranks, 37), dtype))
    uneven = (100, *[1] * (ranks - 1)), (3, 0, 0, 1) * ranks, (0, 5) * ranks
    for counts in ((4,) * ranks, (0,) * ranks, *(each[:ranks] for each in uneven)):
        for op in ("token_all_gather", "token_reduce_scatter"):
            cases += [Case(op, (sum(counts), 1032), dtype, counts) for dtype in FLOATS]
    return cases


def fused_cases(ranks: int) -> list[Case]:
    reduce, scatter, gather = "fused_all_reduce", "fused_reduce_scatter", "fused_all_gather"
    shape, kept = (ranks + 1, 256), {"keep_reduced": True, "weight_bias": 1.0}
    sharded = {"residual_reduce_scattered": True}
    return [
        Case(reduce, shape),
        Case(reduce, (3, 1031), torch.float16, quant=FP8PerToken(), add_in=True, options=kept),
        Case(reduce, shape, torch.float32, quant=FP8Static(0.02)),
        Case(reduce, shape, quant=NVFP4(-40.0, ScaleLayout.SWIZZLED_128x4), moe="reduce"),
        Case(reduce, shape, moe="finalize", options={"fusion_op": 0}),
        Case(reduce, shape, quant=FP8PerGroup(64, True, True), add_in=True, options=sharded | kept),
        Case(reduce, (max(1, ranks - 1), 256), options=sharded),
        Case(scatter, (ranks + 1, 208), quant=NVFP4(30.0, ScaleLayout.SWIZZLED_8x4), add_in=True),
        Case(scatter, (1, 64), moe="finalize", options=kept),
        Case(gather, (ranks + 1, 456), widths=(256, 128), quant=FP8PerGroup()),
        Case(gather, (1, 100), widths=(50, 21)),
        Case("fused_parallel_qknorm", (5, 1024), widths=(768, 128)),
        Case("fused_parallel_qknorm", (3, 40), torch.float32, widths=(21, 7)),
    ]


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
    member, device = identify(group), resolve_device(device)

    def check(problem: Problem, result: object) -> None:
        synchronize(group)  # a time-out is reported as one, not as the NaNs that it leaves
        problem.check(member.rank, result)

    for seed, case in enumerate(cases):
        problem = Problem(case, len(member.ranks), device, seed, any_order=not exact)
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
    for case in plain_cases(ranks) + fused_cases(ranks):
        with contextlib.suppress(UnsupportedError):
            check_cases([case], backend, group, exact=exact, replay=replay, device=device)
            if all(case.shape):
                served.add(case.op)
    if not served:
        raise AssertionError(f"{backend} declined every case; commkit.explain says why")
    return sorted(served)
