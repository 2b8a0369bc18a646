"""sharded_argmax. Its `args` are (logits, vocab_start)."""

import math
from collections.abc import Sequence
from ctypes import Structure

import torch
import torch.distributed as dist
from torch import Tensor

from commkit import reference
from commkit.call import PACKET_BYTES, Call, Header, Layout, Place, Runner, ceil_div
from commkit.cases import Case, Problem
from commkit.checks import REAL_DTYPES, check_tensor, whole_number
from commkit.dispatch import BackendLike, GroupLike, run
from commkit.fusions.params import FusionParams
from commkit.group.group import Group
from commkit.kernels.kernel import Kernel, Tiling
from commkit.kernels.plans import Target
from commkit.ops.base import Composition, Described, Function, Question, Traffic, Zeros
from commkit.ops.several import PairOp, gather_of_rows, gather_rows

_MAX_WIDTH, _MAX_START = 1 << 31, 1 << 61
_NO_INDEX = torch.iinfo(torch.int64).max  # of a rank without columns, so that it loses each tie


def sharded_argmax(
    logits: Tensor, vocab_start: int, group: GroupLike = None, *, backend: BackendLike = None
) -> tuple[Tensor, Tensor]:
    """Each row's largest value over all ranks' columns, as fp32, and its global index.

    `logits` is this rank's [T, V] columns, which start at `vocab_start`. As in `torch.max`, the
    lowest index wins a tie, and NaN is the largest.
    """
    return run(_ARGMAX, group, backend, (logits, whole_number("vocab_start", vocab_start)))


def _candidates(logits: Tensor, start: int) -> tuple[Tensor, Tensor]:
    if logits.shape[1]:
        values, columns = logits.max(1)
        return values.double(), columns + start
    values = logits.new_full((len(logits),), -math.inf, dtype=torch.float64)
    return values, torch.full_like(values, _NO_INDEX, dtype=torch.int64)


class ShardedArgmax(PairOp):
    """Ranks differ in their widths, so the call has one column, and the width as its detail."""

    adds = True  # it computes, so a kernel needs floats

    def describe(self, place: Place, logits: Tensor, start: int) -> Described:
        tokens, width = check_tensor("logits", logits, shape="TV", dtypes=REAL_DTYPES).shape
        if width > _MAX_WIDTH:
            raise ValueError(f"logits must have at most {_MAX_WIDTH} columns, not {width}")
        if not 0 <= start <= _MAX_START:
            raise ValueError(f"vocab_start must lie in [0, 2**61], not {start}")
        results = {
            "values": Layout((tokens,), torch.float32),
            "indices": Layout((tokens,), torch.int64),
        }
        call = Call(self.name, logits.dtype, place.size, tokens, 1, detail=width)
        return Described(call, logits.device, results)

    def invoke(self, method: Function, group: object, *args: object) -> tuple[Tensor, Tensor]:
        return method(*args, group)

    def summary(self, call: Call, *_: object) -> str:
        return f"{call.rows} rows"

    def traffic(self, call: Call) -> Traffic:
        return Traffic(1, PACKET_BYTES * call.rows * (call.ranks - 1))

    def kernel(self, largest: Call, protocol: str, target: Target) -> Kernel:
        parts, tiling = (Header("kernels/sharded_argmax"),), Tiling(1024, 1, one_row=True)
        return Kernel(parts, largest.dtype, target.ranks, 1, tiling, 1)

    def setter(self, call: Call, kernel: Kernel, group: Group) -> Function:
        def set_rows(
            args: Structure, x: Tensor, start: int, values: Tensor, indices: Tensor
        ) -> None:
            args.input, args.start, args.width = x.data_ptr(), start, call.detail
            args.values, args.indices = values.data_ptr(), indices.data_ptr()

        return set_rows

    def compositions(self, call: Call) -> list[Composition]:
        """A gather of each rank's candidates."""

        def build(group: Group, gather: Runner) -> Runner:
            def choose(logits: Tensor, start: int, values: Tensor, indices: Tensor) -> None:
                own = _candidates(logits, start)
                each, at = (x.new_empty((call.ranks, call.rows)) for x in own)
                gather_rows(gather, call.rows, own, (each.view(-1), at.view(-1)))
                loses = (each != each.amax(0)) & ~each.isnan()
                lowest, winner = at.masked_fill(loses, _NO_INDEX).min(0)
                values.copy_(each.gather(0, winner[None])[0])
                indices.copy_(lowest.masked_fill(lowest == _NO_INDEX, -1))

            return choose

        return [Composition([gather_of_rows((8, 8), (call.rows,) * call.ranks)], build, 16)]

    def explained(self, place: Place, question: Question) -> Call:
        logits = torch.empty(question.shape, dtype=question.dtype, device="meta")
        return self.describe(place, logits, 0).call

    def workload(self, tokens: int, hidden: int, dtype: torch.dtype, ranks: int) -> Case:
        """`hidden` is the vocabulary."""
        return Case(self.name, (tokens, hidden), dtype, widths=(ceil_div(hidden, ranks),) * ranks)

    def prepared(self, case: Case, ranks: int, fusions: Sequence[FusionParams]) -> list[Call]:
        """Logits often have fp32 whatever the model has."""
        dtypes = [dtype for dtype in REAL_DTYPES if dtype in (case.dtype, torch.float32)]
        return [Call(self.name, dtype, ranks, case.shape[0], 1) for dtype in dtypes]

    def cases(self, ranks: int) -> list[Case]:
        uneven = ((37, 0, 4104) * ranks)[:ranks]
        return [
            self.workload(3, 40_000 * ranks, torch.bfloat16, ranks),
            Case(self.name, (5, sum(uneven)), torch.float32, widths=uneven, options={"ties": 1}),
        ]

    def draw(self, problem: Problem) -> None:
        case = problem.case
        shapes = [(case.shape[0], width) for width in case.widths]
        problem.inputs = [
            problem.integers(shape, -30, 1) if case.options.get("ties") else problem.normal(shape)
            for shape in shapes
        ]
        problem.params = [(1 << 33) + sum(case.widths[:rank]) for rank in range(problem.ranks)]

    def arguments(self, problem: Problem, rank: int) -> tuple[object, ...]:
        return problem.inputs[rank], problem.params[rank]

    def expected(self, problem: Problem, rank: int) -> tuple[Tensor, Tensor]:
        return reference.sharded_argmax(problem.inputs, problem.params)

    def baseline(self, call: Call, zeros: Zeros, peers: dist.ProcessGroup | None) -> Function:
        return super().baseline(call._replace(columns=call.detail), zeros, peers)


_ARGMAX = ShardedArgmax(sharded_argmax)
