"""all_to_all_single."""

import inspect
import math
import struct
from collections.abc import Sequence
from ctypes import Structure

import torch
import torch.distributed as dist
from torch import Tensor

from commkit import reference
from commkit.call import FLOATS, Call, Header, Place, Runner, Shape, ceil_div, round_up
from commkit.cases import Case, Problem
from commkit.checks import check_counts, check_tensor, row_counts
from commkit.dense import as_bytes
from commkit.dispatch import BackendLike, GroupLike, place, run
from commkit.fusions.params import FusionParams
from commkit.group.group import Group
from commkit.kernels.kernel import Kernel, Tiling
from commkit.kernels.plans import Target, ring_order, with_escape_masks
from commkit.ops import plain
from commkit.ops.base import Composition, Function, Question, Traffic, Zeros

_UNEVEN = Header("kernels/all_to_all_uneven")
# Ranks share no row count in an uneven call, so all route it as one of this size. It is odd, so
# that a row alone decides whether the call is ragged.
_NOMINAL_ROWS = 255


def all_to_all_single(
    output: Tensor,
    input: Tensor,
    group: GroupLike = None,
    backend: BackendLike = None,
    *,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
) -> None:
    """Part r of `input`, along dimension 0, goes to rank r; part r of `output` comes from it.

    Parts are equal unless their rows are given, which all ranks do or none.
    """
    output, splits = check_tensor("output", output), None
    if input_split_sizes is not None or output_split_sizes is not None:
        sent = _rows("input", check_tensor("input", input), input_split_sizes, group)
        splits = sent, _rows("output", output, output_split_sizes, group)
    run(_ALL_TO_ALL, group, backend, (input, splits, output))


def _rows(name: str, x: Tensor, given: Sequence[int] | None, group: GroupLike) -> Shape:
    if given is not None:
        return row_counts(given, f"{name}_split_sizes")
    ranks = place(group).size
    return (plain.equal_parts(name, plain.rows_of(name, tuple(x.shape)), 0, ranks),) * ranks


class AllToAll(plain.PlainOp):
    adds, output_first = False, True

    def call(
        self, place: Place, shape: Shape, dtype: torch.dtype, splits: tuple[Shape, Shape] | None
    ) -> tuple[Call, Shape]:
        rows, columns = plain.rows_of("input", shape), math.prod(shape[1:])
        if splits is None:
            counts = (plain.equal_parts("input", rows, 0, place.size),) * place.size
            return Call(self.name, dtype, place.size, rows, columns, counts), shape
        sent, received = splits
        check_counts(sent, place.size, "input_split_sizes")
        check_counts(received, place.size, "output_split_sizes")
        if rows != sum(sent):
            raise ValueError(
                f"input has {rows} rows, but the sum of input_split_sizes is {sum(sent)}"
            )
        if sent[place.rank] != received[place.rank]:
            raise ValueError("the split sizes differ in what this rank sends to itself")
        call = Call(self.name, dtype, place.size, _NOMINAL_ROWS, columns, splits=splits)
        return call, (sum(received), *shape[1:])

    def detail(self, place: Place, question: Question) -> object:
        return question.counts and (question.counts, question.counts)

    def summary(self, call: Call, x: Tensor, *_: object) -> str:
        return f"uneven rows of {list(x.shape[1:])}" if call.splits else f"{list(x.shape)}"

    def invoke(
        self, method: Function, group: object, call: Call, x: Tensor, **out: Tensor
    ) -> Tensor:
        names = "input_split_sizes", "output_split_sizes"
        method(out["out"], x, group, **dict(zip(names, map(list, call.splits))))  # noqa: B905
        return out["out"]

    def fits(self, method: Function, call: Call) -> bool:
        return not call.splits or "input_split_sizes" in inspect.signature(method).parameters

    def traffic(self, call: Call) -> Traffic:
        return Traffic(1, call.nbytes * (call.ranks - 1) / call.ranks)

    def protocols(self, call: Call) -> tuple[str, ...]:
        return () if call.splits else ("staged",)

    def kernel(self, largest: Call, protocol: str, target: Target) -> Kernel:
        ranks = target.ranks
        if largest.splits:
            tiling = Tiling(
                128 if ranks <= 8 else 32, max(1, 8 // ranks), blocks_per_sm=2, streamed=True
            )
            boxes = with_escape_masks(ranks * tiling.packets)
            return Kernel(
                (target.transport, _UNEVEN),
                torch.uint8,
                ranks,
                ranks,
                tiling,
                boxes,
                fixed_grid=True,
            )
        if protocol != "staged":
            parts = target.transport, Header("kernels/all_to_all")
            return plain.moving_kernel(parts, largest, target, ranks)
        tiling = Tiling(128, max(1, 8 // ranks), blocks_per_sm=4, streamed=True)
        staged = (Header("kernels/all_to_all_staged"),)
        return Kernel(staged, torch.uint8, ranks, ranks, tiling, ranks * tiling.packets, True)

    def extent(self, call: Call, kernel: Kernel) -> tuple[int, list[int]]:
        columns = super().extent(call, kernel)[0]
        return columns, [size * call.dtype.itemsize for size in call.trades()[0]]

    def setter(self, call: Call, kernel: Kernel, group: Group) -> Function:
        if not call.splits:
            return plain.set_plain
        columns = self.extent(call, kernel)[0]
        sizes = [n * call.dtype.itemsize for n in call.trades()[1]]
        edges, rows = ring_order(sizes, columns, group.rank), ceil_div(max(sizes), columns)

        def set_uneven(args: Structure, x: Tensor, out: Tensor) -> None:
            args.input, args.output, args.rows = x.data_ptr(), out.data_ptr(), max(args.rows, rows)
            struct.pack_into(f"{len(edges)}Q", args.received, 0, *edges)

        return set_uneven

    def compositions(self, call: Call) -> list[Composition]:
        """Each rank gathers all inputs, and keeps its part of each."""
        if call.splits:
            return [_by_gathers(call)]
        ranks = call.ranks
        part = call.part("token_all_gather", rows=call.rows * ranks, counts=(call.rows,) * ranks)

        def build(group: Group, gather: Runner) -> Runner:
            def run(x: Tensor, out: Tensor) -> None:
                gather(x.view(call.rows, -1), whole := x.new_empty((part.rows, call.columns)))
                as_bytes(out).view(ranks, -1).copy_(
                    as_bytes(whole).view(ranks, ranks, -1)[:, group.rank]
                )

            return run

        return [Composition([part], build, 1)]

    def workload(self, tokens: int, hidden: int, dtype: torch.dtype, ranks: int) -> Case:
        return Case(self.name, (round_up(tokens, ranks), hidden), dtype)

    def prepared(self, case: Case, ranks: int, fusions: Sequence[FusionParams]) -> list[Call]:
        uneven = Case(self.name, case.shape, case.dtype, options={"uneven": 1})
        return [Problem(each, ranks, "meta").call for each in (case, uneven)]

    def draw(self, problem: Problem) -> None:
        """With `uneven`, rank s sends rank r up to `rows` rows, and rank 1 sends none."""
        (rows, *rest), ranks = problem.case.shape, range(problem.ranks)
        if not problem.case.options.get("uneven"):
            return super().draw(problem)
        problem.params = [
            tuple(rows * ((s + 2 * r + 1) % 4) // 3 * (s != 1) for r in ranks) for s in ranks
        ]
        problem.inputs = [problem.bits((sum(sent), *rest)) for sent in problem.params]

    def arguments(self, problem: Problem, rank: int) -> tuple[object, ...]:
        sent = problem.params
        return (
            problem.inputs[rank],
            (sent[rank], tuple(s[rank] for s in sent)) if sent else None,
            None,
        )

    def cases(self, ranks: int) -> list[Case]:
        sizes = [size // ranks * ranks for size in plain.CONFORMANCE_SIZES]
        cases = [Case(self.name, (size,), dtype) for dtype in FLOATS for size in sizes]
        cases += [Case(self.name, shape, options={"uneven": 1}) for shape in ((3, 37), (300, 1024))]
        return cases + [Case(self.name, (ranks, 37), dtype) for dtype in plain.MOVED_DTYPES]

    def expected(self, problem: Problem, rank: int) -> Tensor:
        return reference.all_to_all_single(problem.inputs, problem.params)[rank]

    def baseline(self, call: Call, zeros: Zeros, peers: dist.ProcessGroup | None) -> Function:
        x, out = (zeros(round_up(call.numel, call.ranks)) for _ in range(2))
        return lambda: dist.all_to_all_single(out, x, group=peers)


def _by_gathers(call: Call) -> Composition:
    """The host learns all ranks' splits, and then all inputs go round a chunk at a time."""
    ranks, chunk = call.ranks, _NOMINAL_ROWS
    sizes = Call("token_all_gather", torch.int64, ranks, ranks, ranks, (1,) * ranks)
    data = call.part("token_all_gather", rows=chunk * ranks, counts=(chunk,) * ranks)

    def build(group: Group, gather_sizes: Runner, gather: Runner) -> Runner:
        own_splits, _ = call.splits or (call.counts, ())

        def all_splits() -> list[list[int]]:
            if group.topology.on_gpu:  # a capture cannot read from the device
                return group.bootstrap.exchange("split sizes", own_splits)
            table = torch.empty((ranks, ranks), dtype=torch.int64, device="cpu")
            gather_sizes(table.new_tensor([own_splits]), table)
            return table.tolist()

        def run(x: Tensor, out: Tensor) -> None:
            sent, row = all_splits(), call.columns * x.itemsize
            own = x.new_zeros((round_up(max(map(sum, sent)), chunk), call.columns))
            as_bytes(own)[: x.nbytes].copy_(as_bytes(x))
            whole = x.new_empty((ranks, *own.shape))
            for first in range(0, len(own), chunk):
                gather(
                    own[first : first + chunk].clone(),
                    part := x.new_empty((data.rows, call.columns)),
                )
                whole[:, first : first + chunk] = part.view(ranks, chunk, -1)
            shards = (
                as_bytes(rows)[sum(n[: group.rank]) * row :][: n[group.rank] * row]
                for rows, n in zip(whole, sent, strict=True)
            )
            as_bytes(out).copy_(torch.cat(list(shards)))

        return run

    return Composition([sizes, data], build, 3)


_ALL_TO_ALL = AllToAll(all_to_all_single)
