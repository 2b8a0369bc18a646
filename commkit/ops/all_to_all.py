"""all_to_all_single."""

import math

import torch
import torch.distributed as dist
from torch import Tensor

from commkit import reference
from commkit.call import FLOATS, Call, Header, Place, Runner, Shape, round_up
from commkit.cases import Case, Problem
from commkit.checks import check_tensor
from commkit.dense import as_bytes
from commkit.dispatch import BackendLike, GroupLike, run
from commkit.group.group import Group
from commkit.kernels.kernel import Kernel, Tiling
from commkit.kernels.plans import Target
from commkit.ops import plain
from commkit.ops.base import Composition, Function, Traffic, Zeros


def all_to_all_single(
    output: Tensor, input: Tensor, group: GroupLike = None, backend: BackendLike = None
) -> None:
    """Part r of `input`, along dimension 0, goes to rank r; part r of `output` comes from it."""
    run(_ALL_TO_ALL, group, backend, (input, None, check_tensor("output", output)))


class AllToAll(plain.PlainOp):
    adds, output_first = False, True

    def call(self, place: Place, shape: Shape, dtype: torch.dtype, _: object) -> tuple[Call, Shape]:
        rows = plain.rows_of("input", shape)
        counts = (plain.equal_parts("input", rows, 0, place.size),) * place.size
        return Call(self.name, dtype, place.size, rows, math.prod(shape[1:]), counts), shape

    def traffic(self, call: Call) -> Traffic:
        return Traffic(1, call.nbytes * (call.ranks - 1) / call.ranks)

    def protocols(self, call: Call) -> tuple[str, ...]:
        return ("staged",)

    def kernel(self, largest: Call, protocol: str, target: Target) -> Kernel:
        ranks = target.ranks
        if protocol != "staged":
            parts = target.transport, Header("kernels/all_to_all")
            return plain.moving_kernel(parts, largest, target, ranks)
        tiling = Tiling(128, max(1, 8 // ranks), blocks_per_sm=4, streamed=True)
        staged = (Header("kernels/all_to_all_staged"),)
        return Kernel(staged, torch.uint8, ranks, ranks, tiling, ranks * tiling.packets, True)

    def compositions(self, call: Call) -> list[Composition]:
        """Each rank gathers all inputs, and keeps its part of each."""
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

    def cases(self, ranks: int) -> list[Case]:
        sizes = [size // ranks * ranks for size in plain.CONFORMANCE_SIZES]
        cases = [Case(self.name, (size,), dtype) for dtype in FLOATS for size in sizes]
        return cases + [Case(self.name, (ranks, 37), dtype) for dtype in plain.MOVED_DTYPES]

    def expected(self, problem: Problem, rank: int) -> Tensor:
        return reference.all_to_all_single(problem.inputs)[rank]

    def baseline(self, call: Call, zeros: Zeros, peers: dist.ProcessGroup | None) -> Function:
        x, out = zeros(call.numel), zeros(call.numel)
        return lambda: dist.all_to_all_single(out, x, group=peers)


_ALL_TO_ALL = AllToAll(all_to_all_single)
