"""fused_all_reduce, fused_reduce_scatter and fused_all_gather."""

from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor

from commkit import reference
from commkit.call import Call, Header, Place
from commkit.cases import Case, Problem, allowed_ulps
from commkit.dispatch import BackendLike, GroupLike
from commkit.fusions.params import FusedOutput, FusionParams, NormOutput
from commkit.fusions.quantisers import (
    MXFP8,
    NVFP4,
    FP8PerGroup,
    FP8PerToken,
    FP8Static,
    ScaleLayout,
)
from commkit.fusions.sources import MoeFinalize, MoeReduce
from commkit.kernels import plans
from commkit.kernels.kernel import Kernel
from commkit.ops.all_gather import ALL_GATHER, TOKEN_ALL_GATHER
from commkit.ops.all_reduce import ALL_REDUCE
from commkit.ops.base import Composition, Question
from commkit.ops.fused_examples import ExemplifiedOp
from commkit.ops.fused_steps import around
from commkit.ops.plain import PlainOp, shard_tiling
from commkit.ops.reduce_scatter import TOKEN_REDUCE_SCATTER

_KEPT: dict[str, float] = {"keep_reduced": True, "weight_bias": 1.0, "eps": 0.5}


def fused_all_reduce(
    tensor: Tensor | None,
    rank: int,
    group: GroupLike,
    backend: BackendLike = None,
    fusion_params: FusionParams | None = None,
    *,
    out: FusedOutput | None = None,
    early_signal: bool | None = None,
) -> Tensor | FusedOutput:
    """All-reduce, with MoE before it and residual, RMSNorm and a quantiser after it."""
    return _ALL_REDUCE.run(tensor, rank, group, backend, fusion_params, early_signal, out)


def fused_reduce_scatter(
    tensor: Tensor | None,
    rank: int,
    group: GroupLike,
    backend: BackendLike = None,
    fusion_params: FusionParams | None = None,
    *,
    out: FusedOutput | None = None,
    early_signal: bool | None = None,
) -> Tensor | FusedOutput:
    """As `fused_all_reduce`, for this rank's rows alone."""
    return _REDUCE_SCATTER.run(tensor, rank, group, backend, fusion_params, early_signal, out)


def fused_all_gather(
    tensor: Tensor,
    rank: int,
    group: GroupLike,
    dim: int = -1,
    backend: BackendLike = None,
    fusion_params: FusionParams | None = None,
    *,
    out: FusedOutput | None = None,
    early_signal: bool | None = None,
) -> Tensor | FusedOutput:
    """All-gather of rows `[q | kv | rest]`, with an RMSNorm of q and one of kv."""
    return _ALL_GATHER.run(tensor, rank, group, backend, fusion_params, early_signal, out, dim)


def _lopsided(ranks: int) -> tuple[int, ...]:
    """Five rows, most of them on the last rank."""
    return (1, *[0] * (ranks - 2), 4) if ranks > 1 else (5,)


class _WithResidual(ExemplifiedOp):
    adds = True

    def example(self, problem: Problem, base: FusionParams) -> list[FusionParams]:
        case, is_split = problem.case, self.scatters or self.is_sharded(base)
        weight, residual = problem.weight(case.shape[1]), problem.normal(case.shape)
        add_in = problem.normal(case.shape) if case.add_in else None

        def own(whole: Tensor | None, rank: int) -> Tensor | None:
            return whole.split(problem.counts)[rank] if is_split and whole is not None else whole

        kept = residual if case.residual else None
        rows = [(own(kept, rank), own(add_in, rank)) for rank in range(problem.ranks)]
        inner = problem.weight(case.shape[1]) if case.sandwich else None
        base = replace(base, norm_weight=weight, inner_norm_weight=inner)
        bias = problem.normal(case.shape[1:]) if case.bias else None
        return [replace(base, residual=r, add_in=bias if case.bias else a) for r, a in rows]

    def verify(self, problem: Problem, rank: int, result: FusedOutput) -> None:
        """A sandwich's residual may be off by its inner norm's error. Its norm follows from it."""
        if not problem.case.sandwich:
            return super().verify(problem, rank, result)
        p, expected = problem.params[rank], cast(NormOutput, problem.expected(rank))
        got, own = cast(NormOutput, result), slice(None)
        if self.is_sharded(p):  # each rank checks the rows that it has normed
            own = slice(sum(problem.counts[:rank]), sum(problem.counts[: rank + 1]))
        kept = [replace(each, keep_reduced=True) for each in problem.params]
        reduced = getattr(reference, self.family)(problem.inputs, kept)[rank].reduced[own]
        norm_of = partial(reference.all_reduce_rms_norm, eps=p.eps, weight_bias=p.weight_bias)
        inner = norm_of([reduced], cast(Tensor, p.inner_norm_weight)).norm.double()
        wanted = expected.residual
        slack = torch.finfo(wanted.dtype).eps * (
            allowed_ulps(wanted.dtype) * inner.abs() + wanted.abs()
        )
        if not ((got.residual.double() - wanted).abs() <= slack).all():
            raise AssertionError(f"residual of {problem.case}: off by more than its inner norm")
        expected.residual, expected.norm = got.residual, got.norm.clone()
        expected.norm[own] = norm_of([got.residual], cast(Tensor, p.norm_weight)).norm
        self.check(problem.case, result, expected)


class FusedAllReduce(_WithResidual):
    plain = ALL_REDUCE

    def unfused(
        self, place: Place, question: Question, early: bool | None
    ) -> tuple[PlainOp, object]:
        return self.plain, (question.reduce_op, early)

    def is_sharded(self, params: FusionParams) -> bool:
        return bool(params.residual_reduce_scattered)

    def protocols(self, call: Call) -> tuple[str, ...]:
        return () if call.counts else ("one_shot", "two_shot", "staged")

    def kernel(self, largest: Call, protocol: str, target: plans.Target) -> Kernel:
        if not (largest.fusion and largest.fusion.sharded):
            return super().kernel(largest, protocol, target)
        keeps, ranks = largest.fusion.keep_reduced, target.ranks
        tiling = shard_tiling(largest, target)
        own = Header("kernels/all_reduce_sharded", (("kKeepReduced", keeps),))
        boxes = plans.with_escape_masks((2 + keeps) * ranks * tiling.packets)
        return Kernel(
            plans.pipeline(largest, target, own), largest.dtype, ranks, ranks, tiling, boxes
        )

    def compositions(self, call: Call) -> list[Composition]:
        if not call.counts:
            return super().compositions(call)
        halves = [call.part(op.name) for op in (TOKEN_REDUCE_SCATTER, TOKEN_ALL_GATHER)]
        return [Composition(halves, partial(around, call, call.counts), 2)]

    def cases(self, ranks: int) -> list[Case]:
        case, shape = partial(Case, self.name), (ranks + 1, 256)
        sharded: dict[str, float] = {"residual_reduce_scattered": True}
        return [
            case(shape),
            case(shape, residual=False, quant=MXFP8(ScaleLayout.SWIZZLED_8x4)),
            case((3, 1031), torch.float16, quant=FP8PerToken(), add_in=True, options=_KEPT),
            case(shape, torch.float32, quant=FP8Static(0.02)),
            case(shape, quant=NVFP4(-40.0, ScaleLayout.SWIZZLED_128x4), moe=MoeReduce),
            case(shape, moe=MoeFinalize, options={"fusion_op": 0}),
            case(shape, quant=FP8PerGroup(64, True, True), add_in=True, options=sharded | _KEPT),
            case((max(1, ranks - 1), 256), options=sharded),
            case((3, 1031), weights=torch.float32, bias=True),
            case(shape, sandwich=True, quant=FP8PerToken(), options=_KEPT),
            case((5, 256), counts=_lopsided(ranks), sandwich=True, bias=True, options=sharded),
        ]


class FusedReduceScatter(_WithResidual):
    plain, scatters = TOKEN_REDUCE_SCATTER, True

    def cases(self, ranks: int) -> list[Case]:
        quant = NVFP4(30.0, ScaleLayout.SWIZZLED_8x4)
        return [
            Case(self.name, (ranks + 1, 208), quant=quant, add_in=True),
            Case(self.name, (1, 64), moe=MoeFinalize, options=_KEPT),
            Case(self.name, (5, 64), counts=_lopsided(ranks), weights=torch.float32, bias=True),
        ]


class FusedAllGather(ExemplifiedOp):
    plain, adds, gathers = TOKEN_ALL_GATHER, False, True

    def unfused(
        self, place: Place, question: Question, early: bool | None
    ) -> tuple[PlainOp, object]:
        return ALL_GATHER, ALL_GATHER.detail(place, question)

    def workload(self, tokens: int, hidden: int, dtype: torch.dtype, ranks: int) -> Case:
        return Case(self.name, (tokens, hidden), dtype, widths=(hidden // 4 or 1, hidden // 8 or 1))

    def example(self, problem: Problem, base: FusionParams) -> list[FusionParams]:
        q, kv = map(problem.weight, problem.case.widths)
        params = replace(
            base, norm_weight=q, norm_weight_2=kv, total_num_tokens=sum(problem.counts)
        )
        return [params] * problem.ranks

    def cases(self, ranks: int) -> list[Case]:
        options = {"eps": 0.25, "eps_2": 3.0}
        return [
            Case(
                self.name, (ranks + 1, 456), widths=(256, 128), quant=FP8PerGroup(), options=options
            ),
            Case(self.name, (1, 100), widths=(50, 21), options=options),
            Case(
                self.name, (5, 96), counts=_lopsided(ranks), widths=(64, 24), weights=torch.float32
            ),
        ]


_ALL_REDUCE, _ALL_GATHER = FusedAllReduce(fused_all_reduce), FusedAllGather(fused_all_gather)
_REDUCE_SCATTER = FusedReduceScatter(fused_reduce_scatter)
