"""Examples of QK-norm, merge_attention and sharded_argmax."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from commkit import reference
from commkit.cases.case import Case, Data
from commkit.cases.comparisons import require_close_norm, require_same_bits, require_same_numbers
from commkit.cases.examples import Examples, Function, Query, blank
from commkit.core.call import Call, Place
from commkit.core.checks import REAL_DTYPES
from commkit.core.op import DryRun
from commkit.core.shapes import ceil_div
from commkit.fusions.params import FusionParams


def q_and_k(data: Data, qkv: Tensor) -> tuple[Tensor, Tensor]:
    q, k = data.case.widths
    return qkv[:, :q], qkv[:, q : q + k]


class QkNormExamples(Examples):
    """A query's shape is (tokens, q width, k width)."""

    def workload(self, tokens: int, hidden: int, dtype: torch.dtype, ranks: int) -> Case:
        widths = hidden * 6 // 7 // ranks or 1, hidden // 7 // ranks or 1
        return Case(self.name, (tokens, sum(widths)), dtype, widths=widths)

    def cases(self, ranks: int) -> list[Case]:
        wide = Case(self.name, (5, 1024), widths=(768, 128), options={"eps": 0.5})
        narrow = Case(self.name, (3, 40), torch.float32, widths=(21, 7))
        return [wide, narrow, replace(wide, weights=torch.float32)]

    def draw(self, data: Data) -> None:
        data.inputs = [data.addends(data.case.shape) for _ in range(data.ranks)]
        data.params = [[data.weight(n) for n in data.case.widths] for _ in data.inputs]

    def perform(self, data: Data, rank: int, function: Function, group: object) -> Any:
        qkv = data.inputs[rank] if data.in_place else data.inputs[rank].clone()
        eps = data.case.options.get("eps", 1e-6)
        function(*q_and_k(data, qkv), *data.params[rank], group, eps=eps)
        return qkv

    def expected(self, data: Data, rank: int) -> Tensor:
        qs, ks = zip(*[q_and_k(data, qkv) for qkv in data.inputs], strict=True)
        q_weights, k_weights = zip(*data.params, strict=True)
        eps = data.case.options.get("eps", 1e-6)
        q, k = reference.fused_parallel_qknorm(qs, ks, q_weights, k_weights, eps)[rank]
        return torch.cat([q, k, data.inputs[rank][:, sum(data.case.widths) :]], 1)

    def check(self, data: Data, rank: int, result: Any, expected: Any) -> None:
        require_close_norm(f"{data.case}", result, expected)

    def ask(self, query: Query, group: DryRun) -> None:
        if len(query.shape) != 3:
            raise ValueError(f"shape must be (tokens, q width, k width), not {query.shape}")
        tokens, *widths = query.shape
        rows = [blank((tokens, width), query.dtype) for width in widths]
        weights = [blank((width,), query.dtype) for width in widths]
        self.function(*rows, *weights, group)


class _TwoResults(Examples):
    def check(self, data: Data, rank: int, result: Any, expected: Any) -> None:
        for got, wanted in zip(result, expected, strict=True):
            require_same = require_same_numbers if wanted.is_floating_point() else require_same_bits
            require_same(f"{data.case}", got, wanted)


class MergeAttentionExamples(_TwoResults):
    """`dim=1` stands for `scatter_heads`."""

    def workload(self, tokens: int, hidden: int, dtype: torch.dtype, ranks: int) -> Case:
        return Case(self.name, (tokens, max(1, hidden // 128), 128), dtype)

    def cases(self, ranks: int) -> list[Case]:
        return [
            Case(self.name, (3, 5, 72)),
            Case(self.name, (2, 2 * ranks, 512), torch.float16, dim=1),
            Case(self.name, (7, 3 * ranks, 4), torch.float32, dim=1),
        ]

    def draw(self, data: Data) -> None:
        """A third of the heads have no context on a rank, and there hold NaN."""

        def hide(drawn: Tensor, absent: Tensor, output: Tensor, lse: Tensor) -> None:
            torch.where(absent == 0, drawn * math.inf, drawn * 4, out=lse)  # either infinity
            output.masked_fill_(absent[..., None] == 0, torch.nan)

        shape, heads = data.case.shape, data.case.shape[:2]
        data.inputs = [data.normal(shape) for _ in range(data.ranks)]
        for output in data.inputs:
            drawn, absent = data.normal(heads, torch.float32), data.integers(heads, 0, 3)
            data.params.append(data.new(heads, partial(hide, drawn, absent, output), torch.float32))

    def perform(self, data: Data, rank: int, function: Function, group: object) -> Any:
        scatters = data.case.dim == 1
        return function(data.inputs[rank], data.params[rank], group, scatter_heads=scatters)

    def expected(self, data: Data, rank: int) -> tuple[Tensor, Tensor]:
        scatters = data.case.dim == 1
        return reference.merge_attention(data.inputs, data.params, scatter_heads=scatters)[rank]

    def ask(self, query: Query, group: DryRun) -> None:
        output, lse = blank(query.shape, query.dtype), blank(query.shape[:2], torch.float32)
        self.function(output, lse, group, scatter_heads=query.dim == 1)


class ShardedArgmaxExamples(_TwoResults):
    def workload(self, tokens: int, hidden: int, dtype: torch.dtype, ranks: int) -> Case:
        """`hidden` is the vocabulary."""
        return Case(self.name, (tokens, hidden), dtype, widths=(ceil_div(hidden, ranks),) * ranks)

    def cases(self, ranks: int) -> list[Case]:
        uneven = ((37, 0, 4104) * ranks)[:ranks]
        return [
            self.workload(3, 40_000 * ranks, torch.bfloat16, ranks),
            Case(self.name, (5, sum(uneven)), torch.float32, widths=uneven, options={"ties": 1}),
        ]

    def draw(self, data: Data) -> None:
        case = data.case
        shapes = [(case.shape[0], width) for width in case.widths]
        data.inputs = [
            data.integers(shape, -30, 1) if case.options.get("ties") else data.normal(shape)
            for shape in shapes
        ]
        data.params = [(1 << 33) + sum(case.widths[:rank]) for rank in range(data.ranks)]

    def perform(self, data: Data, rank: int, function: Function, group: object) -> Any:
        return function(data.inputs[rank], data.params[rank], group)

    def expected(self, data: Data, rank: int) -> tuple[Tensor, Tensor]:
        return reference.sharded_argmax(data.inputs, data.params)

    def ask(self, query: Query, group: DryRun) -> None:
        self.function(blank(query.shape, query.dtype), 0, group)

    def prepared(self, place: Place, query: Query, fusions: Sequence[FusionParams]) -> list[Call]:
        """Logits often have fp32 whatever the model has."""
        dtypes = [dtype for dtype in REAL_DTYPES if dtype in (query.dtype, torch.float32)]
        return [self.explained(place, Query((query.shape[0], 1), dtype)) for dtype in dtypes]


class ShardedTopkExamples(ShardedArgmaxExamples):
    """The option `k` is 50 unless it is given."""

    def cases(self, ranks: int) -> list[Case]:
        wide, tied = super().cases(ranks)
        few = Case(self.name, (2, 3), torch.float16, widths=(3,) + (0,) * (ranks - 1))
        return [wide, replace(tied, options={"ties": 1, "k": 300}), few]

    def perform(self, data: Data, rank: int, function: Function, group: object) -> Any:
        return function(data.inputs[rank], _k_of(data), data.params[rank], group)

    def expected(self, data: Data, rank: int) -> Any:
        return reference.sharded_topk(data.inputs, _k_of(data), data.params)

    def check(self, data: Data, rank: int, result: Any, expected: Any) -> None:
        """The log-sum-exp is a sum of thousands of terms in no fixed order."""
        super().check(data, rank, result[:2], expected[:2])
        torch.testing.assert_close(result[2], expected[2], rtol=1e-6, atol=1e-5, equal_nan=True)

    def ask(self, query: Query, group: DryRun) -> None:
        self.function(blank(query.shape, query.dtype), _USUAL_K, 0, group)

    def prepared(self, place: Place, query: Query, fusions: Sequence[FusionParams]) -> list[Call]:
        return []


_USUAL_K = 50


def _k_of(data: Data) -> int:
    return int(data.case.options.get("k", _USUAL_K))
