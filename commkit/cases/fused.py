"""Examples of the fused collectives."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from commkit import reference
from commkit.cases.case import Case, Data
from commkit.cases.comparisons import allowed_ulps, require_close_norm, require_same_bits
from commkit.cases.examples import Examples, Function, Query, blank
from commkit.core.call import Call, Place
from commkit.core.catalog import FUNCTIONS, family_of
from commkit.core.checks import MAX_HIDDEN, REAL_DTYPES, check_counts, row_counts
from commkit.core.op import DryRun
from commkit.core.shapes import Shape, as_matrix, split_evenly
from commkit.core.wire import with_int8_wire
from commkit.fusions.epilogues import FUSION_OF
from commkit.fusions.operands import fusion_number, split_quant
from commkit.fusions.params import FusionOp, FusionParams
from commkit.fusions.quantisers import (
    MXFP8,
    NVFP4,
    FP8PerGroup,
    FP8PerToken,
    FP8Static,
    ScaleLayout,
)
from commkit.fusions.sources import MoeFinalize, MoeReduce, Source

_KEPT: dict[str, float] = {"keep_reduced": True, "weight_bias": 1.0, "eps": 0.5}


def _lopsided(ranks: int) -> tuple[int, ...]:
    """Five rows, most of them on the last rank."""
    return (1, *[0] * (ranks - 2), 4) if ranks > 1 else (5,)


def _draw_source(data: Data) -> Source:
    (tokens, hidden), experts = data.case.shape, data.case.experts
    if data.case.moe is MoeReduce:
        scales = data.addends((experts, tokens), torch.float32)
        return MoeReduce(data.addends((experts, tokens, hidden)), scales)
    count = max(1, tokens * experts)
    indices = data.integers((tokens, experts), -1, count, torch.int32)
    rows, weights = data.addends((count, hidden)), data.addends(indices.shape)
    return MoeFinalize(rows, indices, weights, 1.0 if data.any_order else 2.5)


def _blank_source(moe: object, tokens: int, hidden: int, dtype: torch.dtype) -> Any:
    """One with the same dtypes, for rows of this size. What is no source stays, to be refused."""
    if isinstance(moe, MoeReduce):
        return MoeReduce(blank((1, tokens, hidden), dtype), blank((1, tokens), moe.scales.dtype))
    if isinstance(moe, MoeFinalize):
        indices, weights = (blank((tokens, 1), x.dtype) for x in (moe.indices, moe.weights))
        return MoeFinalize(blank((1, hidden), dtype), indices, weights)
    return moe


def _blank_params(params: FusionParams, shape: Shape, dtype: torch.dtype) -> FusionParams:
    """Params for rows of `shape`. Of an example's tensors, only a few widths and dtypes matter."""
    tokens, hidden = as_matrix(shape)
    has_one_norm = fusion_number(params) not in (FusionOp.NONE, FusionOp.AG_DUAL_RMS_NORM)

    def like(weight: Any) -> Any:
        if not isinstance(weight, Tensor):
            return weight
        is_fp32 = weight.dtype == torch.float32
        return blank(
            (hidden,) if has_one_norm else weight.shape, torch.float32 if is_fp32 else dtype
        )

    weight = params.norm_weight
    return replace(
        params,
        residual=None,
        add_in=None,
        norm_weight=blank((hidden,), dtype) if weight is None and has_one_norm else like(weight),
        norm_weight_2=like(params.norm_weight_2),
        inner_norm_weight=like(params.inner_norm_weight),
        quant=split_quant(params.quant)[0],
        moe=_blank_source(params.moe, tokens, hidden, dtype),
    )


class _Fused(Examples):
    takes_fusion_params = True

    def __init__(self, op: str) -> None:
        super().__init__(op)
        self.family = family_of(op)
        self.fusion = FUSION_OF[self.family]

    @abstractmethod
    def with_tensors(self, data: Data, base: FusionParams) -> list[FusionParams]:
        """Every rank's params, with the epilogue's tensors."""

    def input_rows(self, counts: Shape) -> Shape:
        """The rows of each rank's input."""
        return (sum(counts),) * len(counts)

    def draw(self, data: Data) -> None:
        case = data.case
        data.inputs = [data.addends((rows, case.shape[1])) for rows in self.input_rows(data.counts)]
        fields: dict[str, Any] = {"fusion_op": self.fusion, **case.options}
        base = FusionParams(quant=case.quant, scattered_num_tokens=case.counts, **fields)
        data.params = self.with_tensors(data, base) if base.fusion_op else [base] * data.ranks
        if case.moe:
            data.params = [replace(params, moe=_draw_source(data)) for params in data.params]

    def perform(self, data: Data, rank: int, function: Function, group: object) -> Any:
        return function(data.inputs[rank], rank, group, fusion_params=data.params[rank])

    def expected(self, data: Data, rank: int) -> object:
        return getattr(reference, self.family)(data.inputs, data.params)[rank]

    def check(self, data: Data, rank: int, result: Any, expected: Any) -> None:
        case = data.case
        if isinstance(expected, Tensor):
            return require_same_bits(f"{case}", result, expected)
        if case.quant and result.norm is not None:  # of the kernel's own norm
            expected.quant, expected.scale = reference.quantise(result.norm, case.quant)
        for name, wanted in vars(expected).items():
            got, label = getattr(result, name), f"{name} of {case}"
            if got is not None and wanted is not None:
                (require_close_norm if "norm" in name else require_same_bits)(label, got, wanted)
            elif got is not wanted:
                raise AssertionError(f"{label} is {'missing' if got is None else 'not None'}")

    def ask(self, query: Query, group: DryRun, **keywords: object) -> None:
        params = FusionParams() if query.params is None else query.params
        if not isinstance(params, FusionParams):
            raise TypeError(f"fusion_params must be a FusionParams, not {type(params).__name__}")
        params = _blank_params(params, query.shape, query.dtype)
        if query.counts:
            params = replace(params, scattered_num_tokens=query.counts)
        x, params = self.blank_input(query, params, group.place)
        FUNCTIONS[self.family](x, group.place.rank, group, fusion_params=params, **keywords)

    def blank_input(
        self, query: Query, params: FusionParams, place: Place
    ) -> tuple[Tensor, FusionParams]:
        return blank(query.shape, query.dtype), replace(params, total_num_tokens=0)

    def serves(self, params: FusionParams) -> bool:
        number = fusion_number(params)
        return FusionOp(number) == self.fusion if number else params.moe is not None

    def prepared(self, place: Place, query: Query, fusions: Sequence[FusionParams]) -> list[Call]:
        sizes: dict[str, Any] = {"total_num_tokens": query.shape[0], "scattered_num_tokens": None}
        examples = [replace(params, **sizes) for params in fusions if self.serves(params)]
        return [self.explained(place, query._replace(params=params)) for params in examples]


class _WithResidual(_Fused):
    def with_tensors(self, data: Data, base: FusionParams) -> list[FusionParams]:
        case = data.case
        is_split = self.name == "fused_reduce_scatter" or base.residual_reduce_scattered
        weight, residual = data.weight(case.shape[1]), data.normal(case.shape)
        add_in = data.normal(case.shape) if case.add_in else None
        inner = data.weight(case.shape[1]) if case.sandwich else None
        bias = data.normal(case.shape[1:]) if case.bias else None

        def own(whole: Tensor | None, rank: int) -> Tensor | None:
            return whole.split(data.counts)[rank] if is_split and whole is not None else whole

        return [
            replace(
                base,
                norm_weight=weight,
                inner_norm_weight=inner,
                residual=own(residual, rank) if case.residual else None,
                add_in=bias if case.bias else own(add_in, rank),
            )
            for rank in range(data.ranks)
        ]

    def check(self, data: Data, rank: int, result: Any, expected: Any) -> None:
        if data.case.sandwich:
            self._follow_the_sandwich(data, rank, result, expected)
        super().check(data, rank, result, expected)

    def _follow_the_sandwich(self, data: Data, rank: int, got: Any, expected: Any) -> None:
        """A sandwich's residual may be off by its inner norm's error. Its norm follows from it."""
        params, own = data.params[rank], slice(None)
        if params.residual_reduce_scattered:  # each rank checks the rows that it has normed
            own = slice(sum(data.counts[:rank]), sum(data.counts[: rank + 1]))
        kept = [replace(each, keep_reduced=True) for each in data.params]
        reduced = getattr(reference, self.family)(data.inputs, kept)[rank].reduced[own]

        def norm_of(x: Tensor, weight: Tensor) -> Any:
            return reference.all_reduce_rms_norm(
                [x], weight, eps=params.eps, weight_bias=params.weight_bias
            ).norm

        inner, wanted = norm_of(reduced, params.inner_norm_weight).double(), expected.residual
        slack = torch.finfo(wanted.dtype).eps * (
            allowed_ulps(wanted.dtype) * inner.abs() + wanted.abs()
        )
        if not ((got.residual.double() - wanted).abs() <= slack).all():
            raise AssertionError(f"residual of {data.case}: off by more than its inner norm")
        expected.residual, expected.norm = got.residual, got.norm.clone()
        expected.norm[own] = norm_of(got.residual, params.norm_weight)


class FusedAllReduceExamples(_WithResidual):
    def perform(self, data: Data, rank: int, function: Function, group: object) -> Any:
        return super().perform(data, rank, partial(function, wire=data.case.wire), group)

    def expected(self, data: Data, rank: int) -> object:
        wire = data.case.wire or "full"
        return reference.fused_all_reduce(data.inputs, data.params, wire=wire)[rank]

    def describe(self, data: Data, rank: int) -> Call:
        call = super().describe(data, rank)
        return with_int8_wire(call) if data.case.wire == "int8" else call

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


class RmsNormExamples(_WithResidual):
    def cases(self, ranks: int) -> list[Case]:
        other = {"eps": 0.5, "weight_bias": 1.0}
        return [
            Case(self.name, (ranks + 1, 256), residual=False),
            Case(self.name, (2, 256), quant=FP8PerGroup(), weights=torch.float32, options=other),
        ]

    def perform(self, data: Data, rank: int, function: Function, group: object) -> Any:
        x, p = data.inputs[rank], data.params[rank]
        return function(
            x, p.norm_weight, p.residual, group, eps=p.eps, weight_bias=p.weight_bias, quant=p.quant
        )

    def explained(self, place: Place, query: Query) -> Call:
        params = query.params or FusionParams(self.fusion)
        return super().explained(place, query._replace(params=params))

    def prepared(self, place: Place, query: Query, fusions: Sequence[FusionParams]) -> list[Call]:
        has_norm = query.dtype in REAL_DTYPES and query.shape[1] <= MAX_HIDDEN
        return [self.explained(place, query)] if has_norm else []


class FusedScatterExamples(_WithResidual):
    def cases(self, ranks: int) -> list[Case]:
        quant = NVFP4(30.0, ScaleLayout.SWIZZLED_8x4)
        return [
            Case(self.name, (ranks + 1, 208), quant=quant, add_in=True),
            Case(self.name, (1, 64), moe=MoeFinalize, options=_KEPT),
            Case(self.name, (5, 64), counts=_lopsided(ranks), weights=torch.float32, bias=True),
        ]


class FusedGatherExamples(_Fused):
    def workload(self, tokens: int, hidden: int, dtype: torch.dtype, ranks: int) -> Case:
        return Case(self.name, (tokens, hidden), dtype, widths=(hidden // 4 or 1, hidden // 8 or 1))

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

    def input_rows(self, counts: Shape) -> Shape:
        return counts

    def with_tensors(self, data: Data, base: FusionParams) -> list[FusionParams]:
        q, kv = map(data.weight, data.case.widths)
        params = replace(base, norm_weight=q, norm_weight_2=kv, total_num_tokens=sum(data.counts))
        return [params] * data.ranks

    def ask(self, query: Query, group: DryRun, **keywords: object) -> None:
        super().ask(query, group, dim=-1 if query.dim is None else query.dim)

    def blank_input(
        self, query: Query, params: FusionParams, place: Place
    ) -> tuple[Tensor, FusionParams]:
        """The params' rows count if they give any, and otherwise each rank has the query's."""
        if not params.fusion_op:
            return blank(query.shape, query.dtype), params
        rows, hidden = as_matrix(query.shape)
        even = split_evenly(params.total_num_tokens or rows * place.size, place.size)
        counts = (
            even if params.scattered_num_tokens is None else row_counts(params.scattered_num_tokens)
        )
        check_counts(counts, place.size)
        x = blank((counts[place.rank], hidden), query.dtype)
        return x, replace(params, scattered_num_tokens=counts)

    def serves(self, params: FusionParams) -> bool:
        return fusion_number(params) == self.fusion
