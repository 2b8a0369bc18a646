"""What the ops share that return several tensors, and move rows of several kinds."""

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from functools import lru_cache

import torch
import torch.distributed as dist
from torch import Tensor

from commkit.call import Call, Place, Runner, Shape, ceil_div
from commkit.cases import Case, Problem, require_same_numbers
from commkit.dense import dense
from commkit.dispatch.eager import MAX_SIZES, Bind
from commkit.fusions.params import FusionParams
from commkit.group.group import Group
from commkit.guards import kind_of
from commkit.ops.base import Described, Function, Op, Zeros
from commkit.outputs import rows_allocator
from commkit.packing import pack, packed_width, unpack
from commkit.records import signature


def gather_of_rows(widths: Sequence[int], counts: Shape) -> Call:
    """The part of a composition that `gather_rows` runs on, for rows of so many bytes."""
    matrix = sum(counts), packed_width(widths), counts
    return Call("token_all_gather", torch.uint8, len(counts), *matrix)


def gather_rows(
    gather: Runner, rows: int, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> None:
    """This rank has `rows` rows. Inputs with fewer are padded."""
    own = pack(inputs, rows)
    gather(own, whole := own.new_empty((len(outputs[0]), own.shape[1])))
    unpack(whole, outputs)


class RowsOp(Op):
    """Its kernels depend on widths that `prepare` does not know, so one eager call prepares it."""

    needs_rows = True

    def prepared(self, case: Case, ranks: int, fusions: Sequence[FusionParams]) -> list[Call]:
        return []

    def baseline(self, call: Call, zeros: Zeros, peers: dist.ProcessGroup | None) -> Function:
        """A gather, which is what a program without the op would start from."""
        size = ceil_div(call.numel, len(call.counts) or 1)
        own, *parts = (zeros(size) for _ in range(call.ranks + 1))
        return lambda: dist.all_gather(parts, own, peers)


class PairOp(RowsOp):
    """It returns two new tensors, with its inputs' rows.

    Its `args` are tensors and then one value. Its operands are those, and then its results.
    """

    @abstractmethod
    def invoke(self, method: Function, group: object, *args: object) -> tuple[Tensor, Tensor]:
        """Calls the public function, or a provider's method."""

    def key(self, *args: Tensor) -> Hashable:
        return kind_of(args[:-1]) or signature(args[:-1]), args[-1]

    def route(self, described: Described, bind: Bind, place: Place, *args: Tensor) -> Function:  # type: ignore[override]
        like, new = described.call, rows_allocator(described.results, described.device)

        @lru_cache(MAX_SIZES)
        def sized(shape: Shape) -> Runner:
            return bind(like.resized(shape[0]), (shape,))

        def returning(*args: Tensor) -> tuple[Tensor, ...]:
            run, results = sized(shape := args[0].shape), new(shape[0])
            run(*map(dense, args[:-1]), args[-1], *results)
            return tuple(results)

        sized(args[0].shape)
        return returning

    def trace(self, traced: Function, place: object, *args: object) -> tuple[Tensor, ...]:
        return tuple(traced(*args))

    def results(self, run: Function, *args: object) -> list[Tensor]:
        return list(run(*args))

    def through(self, method: Function, call: Call, group: Group) -> Runner:
        def run(*operands: Tensor) -> None:
            results = self.invoke(method, group, *operands[:-2])
            for target, result in zip(operands[-2:], results, strict=True):
                target.copy_(result)

        return run

    def perform(self, problem: Problem, rank: int, method: Function, group: object) -> object:
        return self.invoke(method, group, *self.arguments(problem, rank))

    def check(self, case: Case, result: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
        for got, wanted in zip(result, expected, strict=True):
            if wanted.is_floating_point():
                require_same_numbers(f"{case}", got, wanted)
            else:
                super().check(case, got, wanted)
