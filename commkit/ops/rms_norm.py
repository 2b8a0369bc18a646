"""all_reduce_rms_norm: the usual form of fused_all_reduce, whose routes and tuning it shares."""

from collections.abc import Sequence

import torch
from torch import Tensor

from commkit import dispatch
from commkit.call import Call, Place
from commkit.cases import Case, Problem
from commkit.checks import MAX_HIDDEN, REAL_DTYPES, check_flag
from commkit.dispatch import BackendLike, GroupLike
from commkit.fusions.params import FusedOutput, FusionOp, FusionParams, NormOutput
from commkit.fusions.quantisers import FP8PerGroup, Quantiser
from commkit.ops.base import Function, Question
from commkit.ops.fused import FusedAllReduce
from commkit.ops.fused_base import OWN_RANK
from commkit.ops.fused_kinds import Kinds

_NORM = FusionOp.RESIDUAL_RMS_NORM


def all_reduce_rms_norm(
    tensor: Tensor,
    norm_weight: Tensor,
    residual: Tensor | None = None,
    group: GroupLike = None,
    *,
    eps: float = 1e-6,
    weight_bias: float = 0.0,
    quant: Quantiser | None = None,
    backend: BackendLike = None,
    out: FusedOutput | None = None,
    early_signal: bool | None = None,
) -> NormOutput:
    """The sum over the group plus `residual`, as `.residual`, and its RMSNorm, as `.norm`."""
    params = FusionParams(
        _NORM,
        residual=residual,
        norm_weight=norm_weight,
        eps=eps,
        weight_bias=weight_bias,
        quant=quant,
    )
    early = early_signal if early_signal is None else check_flag("early_signal", early_signal)
    return dispatch.run(_RMS_NORM, group, backend, (tensor, OWN_RANK, params, early, out))


class AllReduceRmsNorm(FusedAllReduce):
    output, kinds = NormOutput, Kinds("residual", "norm_weight", "eps", "weight_bias")

    def explained(self, place: Place, question: Question) -> Call:
        params = question.params or FusionParams(_NORM)
        return super().explained(place, question._replace(params=params))

    def prepared(self, case: Case, ranks: int, fusions: Sequence[FusionParams]) -> list[Call]:
        has_norm = case.dtype in REAL_DTYPES and case.shape[1] <= MAX_HIDDEN
        return super().prepared(case, ranks, [FusionParams(_NORM)] * has_norm)

    def cases(self, ranks: int) -> list[Case]:
        other = {"eps": 0.5, "weight_bias": 1.0}
        return [
            Case(self.name, (ranks + 1, 256), residual=False),
            Case(self.name, (2, 256), quant=FP8PerGroup(), weights=torch.float32, options=other),
        ]

    def perform(self, problem: Problem, rank: int, method: Function, group: object) -> object:
        p = problem.params[rank]
        numbers = {"eps": p.eps, "weight_bias": p.weight_bias, "quant": p.quant}
        return method(problem.inputs[rank], p.norm_weight, p.residual, group, **numbers)


_RMS_NORM = AllReduceRmsNorm(all_reduce_rms_norm, family="fused_all_reduce")
