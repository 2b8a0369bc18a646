"""Examples of the ops that take one tensor and give one."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from commkit import reference
from commkit.cases.case import Case, Data
from commkit.cases.comparisons import require_same_numbers
from commkit.cases.examples import Examples, Function, Query, blank
from commkit.core.call import FLOATS, Call, Place
from commkit.core.catalog import FUNCTIONS
from commkit.core.checks import rows_of
from commkit.core.op import DryRun
from commkit.core.shapes import Shape, ceil_div, round_up, split_evenly
from commkit.core.wire import with_int8_wire
from commkit.fusions.params import FusionParams

MOVED_DTYPES = (
    *(torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.float8_e4m3fn),
    *(torch.uint8, torch.bool, torch.int16, torch.int64),
)
_SIZES = (512, 4096, 32768)


def also_direct(call: Call) -> list[Call]:
    return [call, call._replace(direct=True)]


def _uneven_cases(op: str, ranks: int) -> list[Case]:
    uneven = (100, *[1] * (ranks - 1)), (3, 0, 0, 1) * ranks, (0, 5) * ranks
    splits = (4,) * ranks, (0,) * ranks, *(each[:ranks] for each in uneven)
    return [Case(op, (sum(n), 1032), dtype, n) for n in splits for dtype in FLOATS]


def _whole_shards(query: Query, ranks: int) -> Query:
    tokens, hidden = query.shape
    return query._replace(shape=(round_up(tokens, ranks), hidden))


class _Plain(Examples):
    @abstractmethod
    def invoke(
        self, function: Function, x: Tensor, group: object, place: Place, query: Query
    ) -> Any:
        """Calls `function` on `x`, with the query's other arguments."""

    def draw(self, data: Data) -> None:
        new = data.addends if self.traits.adds else data.bits
        data.inputs = [new(data.case.shape) for _ in range(data.ranks)]

    def perform(self, data: Data, rank: int, function: Function, group: object) -> Any:
        x, case = data.inputs[rank], data.case
        counts = data.counts if self.traits.takes_uneven_rows else None
        query = Query(case.shape, case.dtype, case.dim, counts=counts)
        return self.invoke(function, x, group, Place(rank, data.ranks), query)

    def ask(self, query: Query, group: DryRun) -> None:
        self.invoke(self.function, blank(query.shape, query.dtype), group, group.place, query)


class AllReduceExamples(_Plain):
    def invoke(
        self, function: Function, x: Tensor, group: object, place: Place, query: Query
    ) -> Any:
        if query.reduce_op == "SUM":
            return function(x, group)
        return function(x, group, op=getattr(ReduceOp, query.reduce_op))

    def cases(self, ranks: int) -> list[Case]:
        shapes = (*((size,) for size in _SIZES), (1,), (5, 1031), (0, 8))
        return [Case(self.name, shape, dtype) for dtype in FLOATS for shape in shapes]

    def expected(self, data: Data, rank: int) -> Tensor:
        return reference.all_reduce(data.inputs)

    def prepared(self, place: Place, query: Query, fusions: Sequence[FusionParams]) -> list[Call]:
        return also_direct(self.explained(place, query))


class Int8WireExamples(_Plain):
    def invoke(
        self, function: Function, x: Tensor, group: object, place: Place, query: Query
    ) -> Any:
        return function(x, group, wire="int8")

    def cases(self, ranks: int) -> list[Case]:
        shapes = (5, 1024), (3, 131), (1,)
        return [Case(self.name, *each) for each in zip(shapes, FLOATS, strict=True)]

    def expected(self, data: Data, rank: int) -> Tensor:
        return reference.all_reduce(data.inputs, wire="int8")

    def check(self, data: Data, rank: int, result: Any, expected: Any) -> None:
        require_same_numbers(f"{data.case}", result, expected)

    def describe(self, data: Data, rank: int) -> Call:
        return with_int8_wire(super().describe(data, rank))

    def explained(self, place: Place, query: Query) -> Call:
        return with_int8_wire(super().explained(place, query))


class AllGatherExamples(_Plain):
    def invoke(
        self, function: Function, x: Tensor, group: object, place: Place, query: Query
    ) -> Any:
        return function(x, group, dim=-1 if query.dim is None else query.dim)

    def workload(self, tokens: int, hidden: int, dtype: torch.dtype, ranks: int) -> Case:
        return Case(self.name, (tokens, ceil_div(hidden, ranks)), dtype)

    def cases(self, ranks: int) -> list[Case]:
        cases = [Case(self.name, (9, 5), dtype) for dtype in MOVED_DTYPES]
        for dtype in FLOATS:
            cases += [Case(self.name, (size,), dtype) for size in _SIZES]
            cases += [Case(self.name, (5, 3, 64), dtype, dim=dim) for dim in (0, 1, -1)]
        return cases

    def expected(self, data: Data, rank: int) -> Any:
        return reference.all_gather(data.inputs, -1 if data.case.dim is None else data.case.dim)

    def prepared(self, place: Place, query: Query, fusions: Sequence[FusionParams]) -> list[Call]:
        """Gathers of whole rows, and of each rank's columns."""
        tokens, hidden = query.shape
        shapes = [(max(2, tokens), width) for width in (hidden, max(1, hidden // place.size))]
        queries = [Query(shape, query.dtype, dim) for shape in shapes for dim in (0, -1)]
        return [self.explained(place, each) for each in queries]


class GatherExamples(AllGatherExamples):
    """The last rank is the root."""

    def invoke(
        self, function: Function, x: Tensor, group: object, place: Place, query: Query
    ) -> Any:
        return function(x, place.size - 1, group, dim=-1 if query.dim is None else query.dim)

    def cases(self, ranks: int) -> list[Case]:
        return [Case(self.name, (9, 5), torch.int64), Case(self.name, (3, 1024), dim=0)]

    def expected(self, data: Data, rank: int) -> Any:
        dim = -1 if data.case.dim is None else data.case.dim
        return reference.gather(data.inputs, data.ranks - 1, dim)[rank]

    def check(self, data: Data, rank: int, result: Any, expected: Any) -> None:
        if result is not None and expected is not None:
            super().check(data, rank, result, expected)
        elif result is not expected:
            raise AssertionError(f"{data.case}: only the root gets a result")


class GatherIntoTensorExamples(_Plain):
    def invoke(
        self, function: Function, x: Tensor, group: object, place: Place, query: Query
    ) -> Any:
        rows, *row = x.shape or (1,)
        output = x.new_empty((place.size * rows, *row))
        function(output, x, group)
        return output

    def workload(self, tokens: int, hidden: int, dtype: torch.dtype, ranks: int) -> Case:
        return Case(self.name, (ceil_div(tokens, ranks), hidden), dtype)

    def cases(self, ranks: int) -> list[Case]:
        return [Case(self.name, (3, 64), dtype) for dtype in MOVED_DTYPES]

    def expected(self, data: Data, rank: int) -> Tensor:
        return reference.all_gather_into_tensor(data.inputs)

    def prepared(self, place: Place, query: Query, fusions: Sequence[FusionParams]) -> list[Call]:
        return [self.explained(place, _whole_shards(query, place.size))]


class TokenGatherExamples(_Plain):
    def invoke(
        self, function: Function, x: Tensor, group: object, place: Place, query: Query
    ) -> Any:
        return function(x, group, query.counts or (rows_of("tensor", query.shape),) * place.size)

    def workload(self, tokens: int, hidden: int, dtype: torch.dtype, ranks: int) -> Case:
        return Case(self.name, (tokens, hidden), dtype, split_evenly(tokens, ranks))

    def cases(self, ranks: int) -> list[Case]:
        return _uneven_cases(self.name, ranks)

    def draw(self, data: Data) -> None:
        data.inputs = [data.bits((n, *data.case.shape[1:])) for n in data.counts]

    def expected(self, data: Data, rank: int) -> Tensor:
        return reference.token_all_gather(data.inputs)

    def prepared(self, place: Place, query: Query, fusions: Sequence[FusionParams]) -> list[Call]:
        tokens, hidden = query.shape
        counts = split_evenly(tokens, place.size)
        own = Query((counts[place.rank], hidden), query.dtype, counts=counts)
        return also_direct(self.explained(place, own))


class ReduceScatterExamples(_Plain):
    def invoke(
        self, function: Function, x: Tensor, group: object, place: Place, query: Query
    ) -> Any:
        return function(x, group, dim=query.dim) if query.dim else function(x, group)

    def workload(self, tokens: int, hidden: int, dtype: torch.dtype, ranks: int) -> Case:
        return Case(self.name, (round_up(tokens, ranks), hidden), dtype)

    def cases(self, ranks: int) -> list[Case]:
        shapes: list[Shape] = [(size // ranks * ranks,) for size in _SIZES]
        shapes += [(2 * ranks, 1032), (2 * ranks, 7)]
        return [Case(self.name, shape, dtype) for dtype in FLOATS for shape in shapes]

    def expected(self, data: Data, rank: int) -> Tensor:
        return reference.reduce_scatter(data.inputs, data.case.dim or 0)[rank]

    def prepared(self, place: Place, query: Query, fusions: Sequence[FusionParams]) -> list[Call]:
        return [self.explained(place, _whole_shards(query, place.size))]


class TokenScatterExamples(_Plain):
    def invoke(
        self, function: Function, x: Tensor, group: object, place: Place, query: Query
    ) -> Any:
        counts = query.counts or split_evenly(rows_of("tensor", query.shape), place.size)
        return function(x, group, counts)

    def cases(self, ranks: int) -> list[Case]:
        return _uneven_cases(self.name, ranks)

    def expected(self, data: Data, rank: int) -> Tensor:
        return reference.token_reduce_scatter(data.inputs, data.counts)[rank]

    def prepared(self, place: Place, query: Query, fusions: Sequence[FusionParams]) -> list[Call]:
        return also_direct(self.explained(place, query))


class AllToAllExamples(_Plain):
    """With the option `uneven`, `params` are the rows that each rank sends to each."""

    def invoke(
        self, function: Function, x: Tensor, group: object, place: Place, query: Query
    ) -> Any:
        output = x.new_empty(x.shape)
        function(output, x, group, output_split_sizes=query.counts, input_split_sizes=query.counts)
        return output

    def perform(self, data: Data, rank: int, function: Function, group: object) -> Any:
        if not data.params:
            return super().perform(data, rank, function, group)
        x, sent = data.inputs[rank], data.params[rank]
        received = [splits[rank] for splits in data.params]
        output = x.new_empty((sum(received), *x.shape[1:]))
        function(output, x, group, output_split_sizes=received, input_split_sizes=sent)
        return output

    def workload(self, tokens: int, hidden: int, dtype: torch.dtype, ranks: int) -> Case:
        return Case(self.name, (round_up(tokens, ranks), hidden), dtype)

    def cases(self, ranks: int) -> list[Case]:
        sizes = [size // ranks * ranks for size in _SIZES]
        cases = [Case(self.name, (size,), dtype) for dtype in FLOATS for size in sizes]
        cases += [Case(self.name, shape, options={"uneven": 1}) for shape in ((3, 37), (300, 1024))]
        return cases + [Case(self.name, (ranks, 37), dtype) for dtype in MOVED_DTYPES]

    def draw(self, data: Data) -> None:
        """An uneven rank sends each other up to the case's rows, but rank 1 sends none."""
        if not data.case.options.get("uneven"):
            return super().draw(data)
        rows, *row = data.case.shape
        ranks = range(data.ranks)
        data.params = [
            tuple(0 if s == 1 else rows * ((s + 2 * r + 1) % 4) // 3 for r in ranks) for s in ranks
        ]
        data.inputs = [data.bits((sum(sent), *row)) for sent in data.params]

    def expected(self, data: Data, rank: int) -> Tensor:
        return reference.all_to_all_single(data.inputs, data.params)[rank]

    def prepared(self, place: Place, query: Query, fusions: Sequence[FusionParams]) -> list[Call]:
        even = _whole_shards(query, place.size)
        with_splits = even._replace(counts=split_evenly(even.shape[0], place.size))
        return [self.explained(place, even), self.explained(place, with_splits)]


class BroadcastExamples(_Plain):
    """The middle rank is the root."""

    def invoke(
        self, function: Function, x: Tensor, group: object, place: Place, query: Query
    ) -> Any:
        return function(x, place.size // 2, group)

    def cases(self, ranks: int) -> list[Case]:
        cases = [Case(self.name, shape) for shape in ((), (32768,), (0, 8))]
        return cases + [Case(self.name, (9, 37), dtype) for dtype in MOVED_DTYPES]

    def expected(self, data: Data, rank: int) -> Tensor:
        return reference.broadcast(data.inputs, data.ranks // 2)

    def prepared(self, place: Place, query: Query, fusions: Sequence[FusionParams]) -> list[Call]:
        return [self.explained(place, query)]


class PairExamples(_Plain):
    """Each even rank sends to the next. A pair's first call prepares it for all sizes."""

    def invoke(
        self, function: Function, x: Tensor, group: object, place: Place, query: Query
    ) -> Any:
        return function(x, (place.rank + 1) % place.size, group)

    def describe(self, data: Data, rank: int) -> Call:
        return self.explained(Place(rank, data.ranks), Query(data.case.shape, data.case.dtype))

    def perform(self, data: Data, rank: int, function: Function, group: object) -> Any:
        x = data.inputs[rank]
        if rank % 2:
            return FUNCTIONS["recv"](torch.empty_like(x), rank - 1, group, data.backend)
        if rank + 1 < data.ranks:
            FUNCTIONS["send"](x, rank + 1, group, data.backend)
        return x

    def cases(self, ranks: int) -> list[Case]:
        return [Case(self.name, (9, 37), torch.uint8), Case(self.name, (40, 4096))]

    def expected(self, data: Data, rank: int) -> Tensor:
        return reference.recv(data.inputs, rank // 2 * 2)
