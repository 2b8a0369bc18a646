"""Examples of moe_dispatch and moe_combine with rows by expert."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from commkit import reference
from commkit.cases.case import Case, Data
from commkit.cases.examples import Function, Query, blank
from commkit.cases.experts import MoeCombineExamples, MoeDispatchExamples, draw_ids, most_and_hidden
from commkit.core.call import Call, Place
from commkit.core.experts import Dispatched, experts_of
from commkit.core.op import DryRun
from commkit.fusions.params import FusionParams


class DispatchByExpertExamples(MoeDispatchExamples):
    keywords: ClassVar[dict[str, Any]] = {"by_expert": True}
    always_specified = *MoeDispatchExamples.always_specified, "offsets", "_places"

    def cases(self, ranks: int) -> list[Case]:
        """The last has FP4 rows, and scales that end inside a packet."""
        cases = super().cases(ranks)
        return [*cases[:4], replace(cases[-1], shape=(3, 160))]


class CombineByExpertExamples(MoeCombineExamples):
    def draw(self, data: Data) -> None:
        """The reference dispatches into tensors that stay. Unused rows hold NaN."""
        case, ranks = data.case, data.ranks
        (most, hidden), (top_k,) = case.shape, case.widths
        all_ids = draw_ids(data)
        weights = [data.addends(ids.shape, torch.float32) for ids in all_ids]

        def new(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return data.new(shape, lambda x: None, dtype)

        data.inputs = []
        for rank, ids in enumerate(all_ids):
            rows = ranks * most * min(top_k, len(experts_of(rank, case.experts, ranks)))
            data.inputs.append(data.addends((rows, hidden)))
            got = Dispatched(data.inputs[-1], new(rows, 1), new(rows, 1, dtype=torch.float32))
            got._received, got._sent = (new(n, ranks, dtype=torch.uint8) for n in (most, len(ids)))
            got._places = new(ranks * most, top_k)
            data.params.append((ids, got))

        def dispatch(_: Tensor) -> None:
            sizes: dict[str, Any] = {"num_experts": case.experts, "max_tokens": most}
            results = reference.moe_dispatch(weights, all_ids, weights, **sizes, by_expert=True)
            for (_ids, got), result in zip(data.params, results, strict=True):
                for name in ("expert_ids", "weights", "_received", "_sent", "_places"):
                    getattr(got, name).copy_(getattr(result, name))
                got.tensor.masked_fill_(got.expert_ids < 0, torch.nan)

        data.new((0,), dispatch, torch.uint8)

    def perform(self, data: Data, rank: int, function: Function, group: object) -> Any:
        _, got = data.params[rank]
        tables = {"_received": got._received, "_sent": got._sent, "_places": got._places}
        x = data.inputs[rank]
        return function(x, Dispatched(x, got.expert_ids, got.weights, **tables, _group=group))

    def expected(self, data: Data, rank: int) -> Tensor:
        ids, got = zip(*data.params, strict=True)
        experts = data.case.experts
        return reference.moe_combine(data.inputs, ids, num_experts=experts, by_expert=got)[rank]

    def ask(self, query: Query, group: DryRun) -> None:
        """Each token has one row."""
        (most, hidden), ranks = most_and_hidden(query), group.place.size
        x, table = blank((ranks * most, hidden), query.dtype), blank((most, ranks), torch.uint8)
        ids, weights = (blank((len(x), 1), dtype) for dtype in (torch.int32, torch.float32))
        tables = {"_received": table, "_sent": table, "_places": ids}
        self.function(x, Dispatched(x, ids, weights, **tables, _group=group))

    def prepared(self, place: Place, query: Query, fusions: Sequence[FusionParams]) -> list[Call]:
        return super().prepared(place, query, fusions)[:1]  # it has no direct path
