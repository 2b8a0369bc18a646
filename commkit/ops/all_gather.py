"""all_gather, all_gather_into_tensor and token_all_gather."""

import math
from collections.abc import Sequence
from ctypes import Structure
from dataclasses import replace
from functools import partial
from typing import overload

import torch
import torch.distributed as dist
from torch import Tensor

from commkit import reference
from commkit.call import FLOATS, Call, Header, Place, Runner, Shape, ceil_div, split_evenly
from commkit.cases import Case, Problem
from commkit.checks import check_counts, check_dim, check_tensor, row_counts, whole_number
from commkit.dense import as_bytes
from commkit.dispatch import BackendLike, GroupLike, run
from commkit.fusions.params import FusionParams
from commkit.group.group import Group
from commkit.kernels import plans
from commkit.kernels.kernel import Kernel
from commkit.memory.heap import Heap, heap_holding
from commkit.ops import direct, plain
from commkit.ops.base import Composition, Function, Question, Traffic, Zeros
from commkit.ops.tuple_gather import TupleGather

_DIRECT = Header("kernels/all_gather_direct")


def all_gather(
    tensor: Tensor,
    group: GroupLike = None,
    dim: int = -1,
    backend: BackendLike = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Every rank's tensor, joined along `dim` in rank order."""
    dim = dim if type(dim) is int else whole_number("dim", dim)
    return run(ALL_GATHER, group, backend, (tensor, dim, out))


def all_gather_into_tensor(
    output: Tensor, input: Tensor, group: GroupLike = None, backend: BackendLike = None
) -> None:
    """Every rank's input, joined along dimension 0, in `output`."""
    run(_INTO_TENSOR, group, backend, (input, 0, check_tensor("output", output)))


@overload
def token_all_gather(
    tensor: Tensor,
    group: GroupLike,
    scattered_num_tokens: Sequence[int],
    backend: BackendLike = None,
    *,
    out: Tensor | None = None,
) -> Tensor: ...


@overload
def token_all_gather(
    tensor: Sequence[Tensor],
    group: GroupLike,
    scattered_num_tokens: Sequence[int],
    backend: BackendLike = None,
    *,
    out: Sequence[Tensor] | None = None,
) -> tuple[Tensor, ...]: ...


def token_all_gather(
    tensor: Tensor | Sequence[Tensor],
    group: GroupLike,
    scattered_num_tokens: Sequence[int],
    backend: BackendLike = None,
    *,
    out: Tensor | Sequence[Tensor] | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """Every rank's rows, of which rank r has `scattered_num_tokens[r]`.

    A tuple of tensors, of any dtypes, is gathered in one launch, and gives a tuple.
    """
    op = _TUPLE if isinstance(tensor, (tuple, list)) else TOKEN_ALL_GATHER
    return run(op, group, backend, (tensor, row_counts(scattered_num_tokens), out))


class _Gather(plain.PlainOp):
    adds = False

    def in_place_at(self, call: Call, rank: int) -> int | None:
        return None if call.run else sum(call.sizes()[:rank]) * call.dtype.itemsize

    def traffic(self, call: Call) -> Traffic:
        return Traffic(1, max(call.sizes()) * call.dtype.itemsize * (call.ranks - 1), fans_out=True)

    def kernel(self, largest: Call, protocol: str, target: plans.Target) -> Kernel:
        if largest.run:
            parts = target.transport, Header("kernels/all_gather_interleaved")
            return plain.moving_kernel(parts, largest, target, 1)
        whole = plans.pipeline(largest, target, Header("kernels/all_gather"))
        return plain.moving_kernel(whole, largest, target, target.ranks)

    def expected(self, problem: Problem, rank: int) -> Tensor:
        return reference.all_gather(problem.inputs, problem.call.detail)

    def baseline(self, call: Call, zeros: Zeros, peers: dist.ProcessGroup | None) -> Function:
        own, *parts = (zeros(ceil_div(call.numel, call.ranks)) for _ in range(call.ranks + 1))
        return lambda: dist.all_gather(parts, own, peers)


class AllGather(_Gather):
    def call(self, place: Place, shape: Shape, dtype: torch.dtype, dim: int) -> tuple[Call, Shape]:
        shape, ranks = shape or (1,), place.size
        dim, rows = check_dim(dim, shape), math.prod(shape[:-1])
        inner = math.prod(shape[dim:]) if dim and math.prod(shape[:dim]) > 1 else 0
        matrix = ranks * rows, shape[-1], (rows,) * ranks
        result = (*shape[:dim], ranks * shape[dim], *shape[dim + 1 :])
        return Call(self.name, dtype, ranks, *matrix, inner, detail=dim), result

    def detail(self, place: Place, question: Question) -> int:
        return -1 if question.dim is None else question.dim

    def details(self, call: Call) -> tuple[object, ...]:
        return (call.detail,)

    def summary(self, call: Call, x: Tensor, *_: object) -> str:
        return f"{list(x.shape)}, dim={call.detail}"

    def extent(self, call: Call, kernel: Kernel) -> tuple[int, list[int]]:
        columns, sizes = super().extent(call, kernel)
        return columns, [sizes[0] // call.ranks] if call.run else sizes

    def setter(self, call: Call, kernel: Kernel, group: Group) -> Function:
        def set_interleaved(args: Structure, x: Tensor, out: Tensor) -> None:
            args.input, args.output, args.run = x.data_ptr(), out.data_ptr(), run_bytes

        run_bytes = call.run * call.dtype.itemsize
        return set_interleaved if call.run else plain.set_plain

    def compositions(self, call: Call) -> list[Composition]:
        rows = call.part(TOKEN_ALL_GATHER.name)

        def build(group: Group, gather: Runner) -> Runner:
            gather = plain.as_rows(rows, call.counts[0], call.rows, gather)
            return partial(_interleave, call, gather) if call.run else gather

        return [Composition([rows], build, bool(call.run))]

    def workload(self, tokens: int, hidden: int, dtype: torch.dtype, ranks: int) -> Case:
        return Case(self.name, (tokens, ceil_div(hidden, ranks)), dtype, options={"hidden": hidden})

    def prepared(self, case: Case, ranks: int, fusions: Sequence[FusionParams]) -> list[Call]:
        """Of whole rows, and of each rank's columns."""
        tokens, hidden = max(2, case.shape[0]), int(case.options["hidden"])
        shapes = (tokens, hidden), (tokens, max(1, hidden // ranks))
        cases = [replace(case, shape=shape, dim=dim) for shape in shapes for dim in (0, -1)]
        return [Problem(each, ranks, "meta").call for each in cases]

    def cases(self, ranks: int) -> list[Case]:
        cases = [Case(self.name, (9, 5), dtype) for dtype in plain.MOVED_DTYPES]
        for dtype in FLOATS:
            cases += [Case(self.name, (size,), dtype) for size in plain.CONFORMANCE_SIZES]
            cases += [Case(self.name, (5, 3, 64), dtype, dim=dim) for dim in (0, 1, -1)]
        return cases


def _interleave(call: Call, gather: Runner, x: Tensor, out: Tensor) -> None:
    gather(x, gathered := torch.empty_like(out))
    by_rank = as_bytes(gathered).view(call.ranks, -1, run_bytes := call.run * x.itemsize)
    as_bytes(out).view(-1, call.ranks, run_bytes).copy_(by_rank.transpose(0, 1))


class AllGatherIntoTensor(AllGather):
    output_first = True

    def detail(self, place: Place, question: Question) -> int:
        return 0

    def out_shape(self, result: Shape, shape: Shape, given: Shape) -> Shape:
        """torch.distributed takes the stacked form too."""
        is_stacked = len(given) > len(shape) > 0 and shape[0]
        return (result[0] // shape[0], *shape) if is_stacked else result

    def workload(self, tokens: int, hidden: int, dtype: torch.dtype, ranks: int) -> Case:
        return Case(self.name, (ceil_div(tokens, ranks), hidden), dtype, options={"hidden": hidden})

    def prepared(self, case: Case, ranks: int, fusions: Sequence[FusionParams]) -> list[Call]:
        return [
            Problem(replace(case, shape=(case.shape[0] * ranks, case.shape[1])), ranks, "meta").call
        ]

    def cases(self, ranks: int) -> list[Case]:
        return [Case(self.name, (3, 64), dtype) for dtype in plain.MOVED_DTYPES]


class TokenAllGather(_Gather):
    takes_uneven_rows = True

    def call(
        self, place: Place, shape: Shape, dtype: torch.dtype, counts: Shape
    ) -> tuple[Call, Shape]:
        check_counts(counts, place.size)
        plain.check_own_rows("tensor", shape, counts, place.rank)
        rows, row = sum(counts), shape[1:]
        return Call(self.name, dtype, place.size, rows, math.prod(row), counts), (rows, *row)

    def detail(self, place: Place, question: Question) -> Shape:
        return question.counts or (plain.rows_of("tensor", question.shape),) * place.size

    def details(self, call: Call) -> tuple[object, ...]:
        return (list(call.counts),)

    def heap(self, x: Tensor, out: Tensor | None) -> Heap | None:
        return None if out is None else heap_holding(out)

    def protocols(self, call: Call) -> tuple[str, ...]:
        return (direct.DIRECT,)

    def kernel(self, largest: Call, protocol: str, target: plans.Target) -> Kernel:
        if protocol != direct.DIRECT:
            return super().kernel(largest, protocol, target)
        ranks = target.ranks
        return Kernel((_DIRECT,), torch.uint8, ranks, ranks, direct.tiling(4), ranks)

    def setter(self, call: Call, kernel: Kernel, group: Group) -> Function:
        def set_direct(args: Structure, x: Tensor, out: Tensor) -> None:
            args.identity, (args.outputs[:],) = direct.locate(group, call, out)
            args.input = x.data_ptr()

        return set_direct if kernel.is_direct else plain.set_plain

    def prepared(self, case: Case, ranks: int, fusions: Sequence[FusionParams]) -> list[Call]:
        (call,) = super().prepared(case, ranks, fusions)
        return [call, call._replace(direct=True)]

    def compositions(self, call: Call) -> list[Composition]:
        """An even gather, with each rank's rows padded to the longest."""
        longest = max(call.counts)
        even = call._replace(rows=longest * call.ranks, counts=(longest,) * call.ranks)

        def build(group: Group, gather: Runner) -> Runner:
            def padded(x: Tensor, out: Tensor) -> None:
                own, whole = (x.new_zeros((n, call.columns)) for n in (longest, even.rows))
                as_bytes(own)[: x.nbytes].copy_(as_bytes(x))
                gather(own, whole)
                parts = zip(whole.split(longest), call.counts, strict=True)
                torch.cat([as_bytes(part[:count]) for part, count in parts], out=as_bytes(out))

            return plain.as_rows(even, longest, even.rows, gather) if call.is_even else padded

        parts = even.part(ALL_GATHER.name), even.part(_INTO_TENSOR.name)
        return [Composition([part], build, 2 * (not call.is_even)) for part in parts]

    def workload(self, tokens: int, hidden: int, dtype: torch.dtype, ranks: int) -> Case:
        return Case(self.name, (tokens, hidden), dtype, split_evenly(tokens, ranks))

    def cases(self, ranks: int) -> list[Case]:
        return plain.uneven_cases(self.name, ranks)

    def draw(self, problem: Problem) -> None:
        problem.inputs = [problem.bits((n, *problem.case.shape[1:])) for n in problem.counts]


ALL_GATHER, _INTO_TENSOR = AllGather(all_gather), AllGatherIntoTensor(all_gather_into_tensor)
TOKEN_ALL_GATHER = TokenAllGather(token_all_gather)
_TUPLE = TupleGather(token_all_gather, "token_all_gather_tuple", TOKEN_ALL_GATHER.name)
