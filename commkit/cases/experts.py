"""Examples of moe_dispatch and moe_combine, and of the tuple gather that can stand for them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from commkit import reference
from commkit.cases.case import Case, Data
from commkit.cases.comparisons import require_same_bits, require_same_numbers
from commkit.cases.examples import Examples, Function, Query, blank
from commkit.cases.plain import also_direct
from commkit.core.call import Call, Place
from commkit.core.checks import MAX_HIDDEN, REAL_DTYPES, rows_of
from commkit.core.experts import Dispatched, destinations_of
from commkit.core.op import DryRun
from commkit.core.shapes import Shape, split_evenly
from commkit.fusions.params import FusionParams
from commkit.fusions.quantisers import MXFP8, NVFP4, FP8PerGroup, FP8PerToken, FP8Static

_TOP_K = 8


def draw_ids(data: Data) -> list[Tensor]:
    case = data.case
    dtype = torch.int64 if case.options.get("long_ids") else torch.int32
    low = int(case.options.get("lowest", 0))
    high = int(case.options.get("highest", case.experts - 1))
    return [data.integers((count, *case.widths), low, high + 1, dtype) for count in data.counts]


def most_and_hidden(query: Query) -> Shape:
    if len(query.shape) != 2:
        raise ValueError(f"shape must be (max_tokens, H), not {query.shape}")
    return query.shape


class _Moe(Examples):
    """A case's shape is (max_tokens, H), and its one width the top-k."""

    def workload(self, tokens: int, hidden: int, dtype: torch.dtype, ranks: int) -> Case:
        counts = (tokens,) * ranks
        return Case(self.name, (tokens, hidden), dtype, counts, widths=(_TOP_K,), experts=256)

    def cases(self, ranks: int) -> list[Case]:
        """An even routing; idle ranks, with ids that are none or bad; all tokens to one rank."""
        uneven = partial(Case, self.name, counts=((7, 0, 2) * ranks)[:ranks])
        bad: dict[str, float] = {"lowest": -2, "highest": 11, "long_ids": 1}
        return [
            self.workload(3, 1024, torch.bfloat16, ranks),
            uneven((8, 37), torch.float16, widths=(2,), experts=11, options=bad),
            uneven((7, 1032), torch.float32, widths=(32,), experts=1, options={"lowest": -1}),
        ]


class MoeDispatchExamples(_Moe):
    keywords: ClassVar[dict[str, Any]] = {}
    always_specified: ClassVar[tuple[str, ...]] = "expert_ids", "_received", "_sent"

    def cases(self, ranks: int) -> list[Case]:
        even, odd, lopsided = super().cases(ranks)
        return [
            *(even, odd, lopsided),
            replace(odd, dtype=torch.float8_e4m3fn, options=odd.options | {"scales": 3}),
            replace(odd, quant=FP8PerToken()),
            replace(even, quant=FP8PerGroup(power_of_two=True)),
            *(replace(even, quant=quant) for quant in (FP8Static(0.02), MXFP8(), NVFP4(300.0))),
        ]

    def draw(self, data: Data) -> None:
        case, scales = data.case, int(data.case.options.get("scales", 0))
        new = data.normal if case.quant else data.bits
        data.inputs = [new((count, case.shape[1])) for count in data.counts]
        for ids in draw_ids(data):
            weights = None if scales else data.normal(ids.shape, torch.float32)
            scale = data.bits((len(ids), scales), torch.uint8) if scales else None
            data.params.append((ids, weights, scale))

    def perform(self, data: Data, rank: int, function: Function, group: object) -> Any:
        case = data.case
        ids, weights, scale = data.params[rank]
        sizes = {"num_experts": case.experts, "max_tokens": case.shape[0], **self.keywords}
        return function(
            data.inputs[rank], ids, weights, group, scale=scale, quant=case.quant, **sizes
        )

    def expected(self, data: Data, rank: int) -> Dispatched:
        case = data.case
        ids, weights, scales = (
            each if each[0] is not None else None for each in zip(*data.params, strict=True)
        )
        assert ids
        details = {"num_experts": case.experts, "max_tokens": case.shape[0], **self.keywords}
        return reference.moe_dispatch(
            data.inputs, ids, weights, scales=scales, quant=case.quant, **details
        )[rank]

    def check(self, data: Data, rank: int, result: Any, expected: Any) -> None:
        delivered = (expected.expert_ids >= 0).any(1)
        with_gaps = "weights", "scale", "tensor"
        for name in (*self.always_specified, *with_gaps):
            got, wanted = getattr(result, name), getattr(expected, name)
            label = f"{name} of {data.case}"
            if (got is None) != (wanted is None):
                raise AssertionError(f"{label} is {'missing' if got is None else 'not None'}")
            if got is not None:
                rows = delivered if name in with_gaps else slice(None)
                require_same_bits(label, got[rows], wanted[rows])

    def ask(self, query: Query, group: DryRun) -> None:
        """Each token has eight experts and their weights."""
        most, _ = most_and_hidden(query)
        ids, weights = blank((most, _TOP_K), torch.int32), blank((most, _TOP_K), torch.float32)
        x = blank(query.shape, query.dtype)
        self.function(x, ids, weights, group, num_experts=256, max_tokens=most, **self.keywords)


class MoeCombineExamples(_Moe):
    def draw(self, data: Data) -> None:
        """Rows that were not delivered hold NaN."""
        case, ranks = data.case, data.ranks
        most, hidden = case.shape
        all_ids = draw_ids(data)
        data.inputs = [data.addends((ranks * most, hidden)) for _ in range(ranks)]

        def find_destinations(table: Tensor) -> None:
            table.zero_()
            for sent, ids in zip(table, all_ids, strict=True):
                sent[: len(ids)] = destinations_of(ids, case.experts, ranks)
            for rank, x in enumerate(data.inputs):
                x.masked_fill_(table[..., rank].reshape(-1, 1) != 1, torch.nan)

        def params_on(rank: int) -> tuple[Tensor, Tensor, Tensor]:
            ids, byte = all_ids[rank], torch.uint8
            received = data.new((most, ranks), lambda x: x.copy_(table[..., rank].T == 1), byte)
            sent = data.new((len(ids), ranks), lambda x: x.copy_(table[rank, : len(ids)]), byte)
            return ids, received, sent

        table = data.new((ranks, most, ranks), find_destinations, torch.uint8)
        data.params = [params_on(rank) for rank in range(ranks)]

    def perform(self, data: Data, rank: int, function: Function, group: object) -> Any:
        x = data.inputs[rank]
        ids, received, sent = data.params[rank]
        return function(x, Dispatched(x, ids, _received=received, _sent=sent, _group=group))

    def expected(self, data: Data, rank: int) -> Tensor:
        ids = [each[0] for each in data.params]
        return reference.moe_combine(data.inputs, ids, num_experts=data.case.experts)[rank]

    def check(self, data: Data, rank: int, result: Any, expected: Any) -> None:
        require_same_numbers(f"{data.case}", result, expected)

    def ask(self, query: Query, group: DryRun) -> None:
        (most, hidden), ranks = most_and_hidden(query), group.place.size
        x, table = blank((ranks * most, hidden), query.dtype), blank((most, ranks), torch.uint8)
        self.function(x, Dispatched(x, table, _received=table, _sent=table, _group=group))

    def prepared(self, place: Place, query: Query, fusions: Sequence[FusionParams]) -> list[Call]:
        if query.dtype not in REAL_DTYPES or query.shape[1] > MAX_HIDDEN:
            return []
        return also_direct(self.explained(place, query))


class TupleGatherExamples(Examples):
    def workload(self, tokens: int, hidden: int, dtype: torch.dtype, ranks: int) -> Case:
        """Tokens with their experts' ids and weights."""
        return Case(self.name, (tokens, hidden), dtype, split_evenly(tokens, ranks), widths=(8, 8))

    def cases(self, ranks: int) -> list[Case]:
        uneven = ((40, 0, 1) * ranks)[:ranks]
        return [
            self.workload(ranks + 1, 1032, torch.bfloat16, ranks),
            Case(self.name, (sum(uneven), 301), torch.float8_e4m3fn, uneven, widths=(0, 3)),
        ]

    def draw(self, data: Data) -> None:
        case = data.case
        data.inputs = [data.bits((n, case.shape[1])) for n in data.counts]
        kinds = list(zip(case.widths, (torch.float32, torch.int32), strict=True))
        data.params = [
            (x, *(data.bits((len(x), width), dtype) for width, dtype in kinds)) for x in data.inputs
        ]

    def perform(self, data: Data, rank: int, function: Function, group: object) -> Any:
        return function(data.params[rank], group, data.counts)

    def expected(self, data: Data, rank: int) -> list[Tensor]:
        return [reference.token_all_gather(each) for each in zip(*data.params, strict=True)]

    def check(self, data: Data, rank: int, result: Any, expected: Any) -> None:
        for got, wanted in zip(result, expected, strict=True):
            require_same_bits(f"{data.case}", got, wanted)

    def ask(self, query: Query, group: DryRun) -> None:
        counts = query.counts or (rows_of("tensor", query.shape),) * group.place.size
        self.function([blank(query.shape, query.dtype)], group, counts)
