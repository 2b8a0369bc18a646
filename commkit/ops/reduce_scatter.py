"""reduce_scatter and token_reduce_scatter."""

import math
from collections.abc import Sequence
from ctypes import Structure

import torch
import torch.distributed as dist
from torch import Tensor

from commkit import reference
from commkit.call import (
    FLOATS,
    Call,
    Header,
    Place,
    Runner,
    Shape,
    ceil_div,
    round_up,
    split_evenly,
)
from commkit.cases import Case, Problem
from commkit.checks import check_counts, check_dim, check_tensor, row_counts, whole_number
from commkit.dispatch import BackendLike, GroupLike, place, run
from commkit.fusions.params import FusionParams
from commkit.group.group import Group
from commkit.kernels import plans
from commkit.kernels.kernel import Kernel
from commkit.memory.heap import Heap, heap_holding
from commkit.numerics import check_reducible
from commkit.ops import direct, plain
from commkit.ops.base import Composition, Function, Question, Traffic, Zeros

_DIRECT = Header("kernels/reduce_scatter_direct")


def reduce_scatter(
    tensor: Tensor,
    group: GroupLike = None,
    backend: BackendLike = None,
    *,
    dim: int = 0,
    out: Tensor | None = None,
) -> Tensor:
    """This rank's equal part, along `dim`, of the sum. Any `dim` but 0 costs two copies."""
    if type(dim) is int and not dim:
        return run(_REDUCE_SCATTER, group, backend, (tensor, None, out))
    dim = check_dim(whole_number("dim", dim), tuple(check_tensor("tensor", tensor).shape))
    shape = list(tensor.shape)
    shape[dim] = plain.equal_parts("tensor", shape[dim], dim, place(group).size)
    if out is not None:
        check_tensor("out", out, shape=tuple(shape), dtypes=(tensor.dtype,), device=tensor.device)
    target = None if out is None else out.movedim(dim, 0)
    rows = run(_REDUCE_SCATTER, group, backend, (tensor.movedim(dim, 0), None, target))
    return rows.movedim(0, dim).contiguous() if out is None else out


def token_reduce_scatter(
    tensor: Tensor,
    group: GroupLike,
    scattered_num_tokens: Sequence[int],
    backend: BackendLike = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """This rank's `scattered_num_tokens[rank]` rows of the sum."""
    return run(
        TOKEN_REDUCE_SCATTER, group, backend, (tensor, row_counts(scattered_num_tokens), out)
    )


class _Scatter(plain.PlainOp):
    adds = True

    def call(
        self, place: Place, shape: Shape, dtype: torch.dtype, counts: Shape
    ) -> tuple[Call, Shape]:
        check_counts(counts, place.size)
        if (rows := plain.rows_of("tensor", shape)) != sum(counts):
            raise ValueError(
                f"tensor has {rows} rows, but the sum of scattered_num_tokens is {sum(counts)}"
            )
        check_reducible(dtype, "SUM")
        call = Call(self.name, dtype, place.size, rows, math.prod(shape[1:]), counts)
        return call, (counts[place.rank], *shape[1:])

    def traffic(self, call: Call) -> Traffic:
        return Traffic(1, max(call.sizes()) * call.dtype.itemsize * (call.ranks - 1))

    def kernel(self, largest: Call, protocol: str, target: plans.Target) -> Kernel:
        parts = plans.pipeline(largest, target, Header("kernels/reduce_scatter"))
        tiling, ranks = plain.shard_tiling(largest, target), target.ranks
        return Kernel(parts, largest.dtype, ranks, ranks, tiling, ranks * tiling.packets)

    def expected(self, problem: Problem, rank: int) -> Tensor:
        return reference.token_reduce_scatter(problem.inputs, problem.counts)[rank]

    def baseline(self, call: Call, zeros: Zeros, peers: dist.ProcessGroup | None) -> Function:
        own, *parts = (zeros(ceil_div(call.numel, call.ranks)) for _ in range(call.ranks + 1))
        return lambda: dist.reduce_scatter(own, parts, group=peers)


class ReduceScatter(_Scatter):
    def call(self, place: Place, shape: Shape, dtype: torch.dtype, _: object) -> tuple[Call, Shape]:
        rows = plain.equal_parts("tensor", plain.rows_of("tensor", shape), 0, place.size)
        return super().call(place, shape, dtype, (rows,) * place.size)

    def explained(self, place: Place, question: Question) -> Call:
        shape = list(question.shape)
        if question.dim:
            shape.insert(0, shape.pop(check_dim(question.dim, question.shape)))
        return super().explained(place, question._replace(shape=tuple(shape)))

    def compositions(self, call: Call) -> list[Composition]:
        return [plain.same_as(call.part(TOKEN_REDUCE_SCATTER.name))]

    def workload(self, tokens: int, hidden: int, dtype: torch.dtype, ranks: int) -> Case:
        return Case(self.name, (round_up(tokens, ranks), hidden), dtype)

    def cases(self, ranks: int) -> list[Case]:
        shapes: list[Shape] = [(size // ranks * ranks,) for size in plain.CONFORMANCE_SIZES]
        shapes += [(2 * ranks, 1032), (2 * ranks, 7)]
        return [Case(self.name, shape, dtype) for dtype in FLOATS for shape in shapes]


class TokenReduceScatter(_Scatter):
    takes_uneven_rows = True

    def detail(self, place: Place, question: Question) -> Shape:
        return question.counts or split_evenly(plain.rows_of("tensor", question.shape), place.size)

    def details(self, call: Call) -> tuple[object, ...]:
        return (list(call.counts),)

    def heap(self, x: Tensor, out: Tensor | None) -> Heap | None:
        return heap_holding(x)

    def protocols(self, call: Call) -> tuple[str, ...]:
        return (direct.DIRECT,)

    def kernel(self, largest: Call, protocol: str, target: plans.Target) -> Kernel:
        if protocol != direct.DIRECT:
            return super().kernel(largest, protocol, target)
        ranks = target.ranks
        return Kernel((_DIRECT,), largest.dtype, ranks, ranks, direct.tiling(8 // ranks), ranks)

    def setter(self, call: Call, kernel: Kernel, group: Group) -> Function:
        def set_direct(args: Structure, x: Tensor, out: Tensor) -> None:
            args.identity, (args.inputs[:],) = direct.locate(group, call, x)
            args.output = out.data_ptr()

        return set_direct if kernel.is_direct else plain.set_plain

    def prepared(self, case: Case, ranks: int, fusions: Sequence[FusionParams]) -> list[Call]:
        (call,) = super().prepared(case, ranks, fusions)
        return [call, call._replace(direct=True)]

    def compositions(self, call: Call) -> list[Composition]:
        """An even scatter, with each rank's rows padded to the longest."""
        longest, ranks = max(call.counts), call.ranks
        even = call.part(_REDUCE_SCATTER.name, rows=longest * ranks, counts=(longest,) * ranks)

        def build(group: Group, scatter: Runner) -> Runner:
            def padded(x: Tensor, out: Tensor) -> None:
                own, whole = (x.new_zeros((n, call.columns)) for n in (longest, even.rows))
                shards = x.view(call.rows, call.columns).split(list(call.counts))
                for part, shard in zip(whole.split(longest), shards, strict=True):
                    part[: len(shard)].copy_(shard)
                scatter(whole, own)
                out.copy_(own[: call.counts[group.rank]].view(out.shape))

            return scatter if call.is_even else padded

        return [Composition([even], build, 2 * (not call.is_even))]

    def workload(self, tokens: int, hidden: int, dtype: torch.dtype, ranks: int) -> Case:
        return Case(self.name, (tokens, hidden), dtype)

    def cases(self, ranks: int) -> list[Case]:
        return plain.uneven_cases(self.name, ranks)


_REDUCE_SCATTER = ReduceScatter(reduce_scatter)
TOKEN_REDUCE_SCATTER = TokenReduceScatter(token_reduce_scatter)
