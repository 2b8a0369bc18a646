"""all_reduce."""

import math
from collections.abc import Sequence
from ctypes import Structure

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ReduceOp

from commkit import reference
from commkit.call import FLOATS, NO_QUANTISER, Call, Header, Place, Shape, ceil_div, round_up
from commkit.cases import Case, Problem
from commkit.checks import check_flag
from commkit.dense import overlap
from commkit.dispatch import BackendLike, GroupLike, run
from commkit.errors import UnsupportedError
from commkit.fusions.params import FusionParams
from commkit.group.group import Group
from commkit.kernels import plans, tilings
from commkit.kernels.kernel import WARP, Kernel, Tiling
from commkit.kernels.plans import Target
from commkit.memory.heap import Heap, heap_holding
from commkit.memory.layout import lay_out
from commkit.numerics import check_reducible, reduce_op_name
from commkit.ops import direct
from commkit.ops.base import Function, Question, Traffic, Zeros
from commkit.ops.plain import CONFORMANCE_SIZES, PlainOp, set_plain

_SUM = ReduceOp.SUM
_DIRECT = Header("kernels/all_reduce_direct")
_IN_SWITCH = Header("kernels/all_reduce_in_switch")
# SGLang found 128 / W blocks best on 8 GPUs. Larger groups keep 16, which also do the copying.
_IN_SWITCH_BLOCKS, _FEWEST_IN_SWITCH_BLOCKS = 128, 16
_MOST_SPARSE_ROWS = 80  # the most with which it was measured, on a shared GPU
Detail = tuple[str, bool | None]  # the reduce op, and early_signal


def all_reduce(
    tensor: Tensor,
    group: GroupLike = None,
    backend: BackendLike = None,
    op: ReduceOp | ReduceOp.RedOpType | None = _SUM,
    *,
    out: Tensor | None = None,
    early_signal: bool | None = None,
) -> Tensor:
    """The sum, or `op`, of `tensor` over the group. `out=tensor` works in place."""
    name = "SUM" if op is _SUM or op is None else reduce_op_name(op)
    early = early_signal if early_signal is None else check_flag("early_signal", early_signal)
    return run(ALL_REDUCE, group, backend, (tensor, (name, early), out))


class AllReduce(PlainOp):
    adds = True

    def call(
        self, place: Place, shape: Shape, dtype: torch.dtype, detail: Detail
    ) -> tuple[Call, Shape]:
        check_reducible(dtype, detail[0])
        matrix, (name, early) = (math.prod(shape[:-1]), shape[-1] if shape else 1), detail
        call = Call(self.name, dtype, place.size, *matrix, reduce_op=name, early_signal=early)
        return call, shape

    def detail(self, place: Place, question: Question) -> Detail:
        return question.reduce_op, None

    def details(self, call: Call) -> tuple[object, ...]:
        return () if call.reduce_op == "SUM" else (getattr(ReduceOp, call.reduce_op),)

    def heap(self, x: Tensor, out: Tensor | None) -> Heap | None:
        if out is None or not (heap := heap_holding(x, out)):
            return None
        return heap if x.data_ptr() == out.data_ptr() or not overlap(x, out) else None

    def in_place_at(self, call: Call, rank: int) -> int:
        return 0

    def traffic(self, call: Call) -> Traffic:
        return Traffic(2, 2 * call.nbytes * (call.ranks - 1) / call.ranks, fans_out=True)

    def protocols(self, call: Call) -> tuple[str, ...]:
        return "one_shot", "two_shot", "staged", direct.DIRECT

    def kernel(self, largest: Call, protocol: str, target: Target) -> Kernel:
        ranks, hardware = target.ranks, target.hardware
        if protocol == direct.DIRECT:
            return Kernel((_DIRECT,), largest.dtype, ranks, ranks, direct.tiling(8 // ranks), ranks)
        if protocol == "in_switch":
            return _in_switch_kernel(largest, ranks)
        choices = _packet_choices(largest, protocol, target)
        if not largest.fusion:
            fan = {"one_shot": ranks, "two_shot": 2, "staged": 1}[protocol]
            packets = ceil_div(largest.numel, largest.pack)
            return _kernel(
                largest, protocol, target, tilings.flat_tiling(hardware, packets, choices, fan)
            )
        row = hardware, largest.rows, ceil_div(largest.columns, largest.pack), choices
        # A cluster has room for two reductions, and a quantiser may take one.
        reductions = largest.fusion.epilogue.norms + (largest.fusion.quantiser != NO_QUANTISER)
        may_cluster = reductions <= 2 and not largest.widths and protocol != "staged"
        try:
            kernel = _kernel(largest, protocol, target, tilings.row_tiling(*row, may_cluster))
            return plans.fit(largest, kernel, target).kernel
        except UnsupportedError:
            return _kernel(largest, protocol, target, tilings.row_tiling(*row, may_cluster=False))

    def extent(self, call: Call, kernel: Kernel) -> tuple[int, list[int]]:
        if not kernel.is_direct:
            return super().extent(call, kernel)
        size = round_up(ceil_div(call.numel, call.ranks), WARP * call.pack)
        sizes = [min(size, max(0, call.numel - rank * size)) for rank in range(call.ranks)]
        return kernel.row_elements, sizes

    def setter(self, call: Call, kernel: Kernel, group: Group) -> Function:
        def set_direct(args: Structure, x: Tensor, out: Tensor) -> None:
            args.identity, (args.inputs[:], args.outputs[:]) = direct.locate(group, call, x, out)

        return set_direct if kernel.is_direct else set_plain

    def workload(self, tokens: int, hidden: int, dtype: torch.dtype, ranks: int) -> Case:
        return Case(self.name, (tokens, hidden), dtype)

    def prepared(self, case: Case, ranks: int, fusions: Sequence[FusionParams]) -> list[Call]:
        (call,) = super().prepared(case, ranks, fusions)
        return [call, call._replace(direct=True)]

    def cases(self, ranks: int) -> list[Case]:
        shapes = (*((size,) for size in CONFORMANCE_SIZES), (1,), (5, 1031), (0, 8))
        return [Case(self.name, shape, dtype) for dtype in FLOATS for shape in shapes]

    def expected(self, problem: Problem, rank: int) -> Tensor:
        return reference.all_reduce(problem.inputs)

    def baseline(self, call: Call, zeros: Zeros, peers: dist.ProcessGroup | None) -> Function:
        whole = zeros(call.numel)
        return lambda: dist.all_reduce(whole, group=peers)


def _packet_choices(call: Call, protocol: str, target: Target) -> list[int]:
    """Two-shot on fewer packets than ranks leaves mailboxes unused, so it needs larger channels."""
    if protocol not in ("two_shot", "staged"):
        return tilings.packet_choices()
    most = min(_MOST_SPARSE_ROWS, lay_out(target.workspace_bytes, target.ranks).pools[1].channels)
    may_be_sparse = protocol == "two_shot" and (not call.fusion or call.rows <= most)
    return tilings.packet_choices(1 if may_be_sparse else target.ranks, target.ranks)


def _in_switch_kernel(call: Call, ranks: int) -> Kernel:
    if call.fusion:
        raise UnsupportedError("its few blocks would be slow to norm")
    blocks = max(_FEWEST_IN_SWITCH_BLOCKS, _IN_SWITCH_BLOCKS // ranks)
    tiling = tilings.in_switch_tiling(ceil_div(call.numel, call.pack), blocks)
    boxes = tiling.packets
    return Kernel((_IN_SWITCH,), call.dtype, ranks, 1, tiling, boxes, True, few_blocks=blocks)


def _kernel(call: Call, protocol: str, target: Target, tiling: Tiling | None) -> Kernel:
    tiling, ranks, staged = plans.require_tiling(tiling, call), target.ranks, protocol == "staged"
    held = tiling.packets
    boxes = {"one_shot": held * ranks, "two_shot": held + round_up(held, ranks), "staged": held}
    boxes |= {"none": 2 * held}
    files = (
        ["kernels/all_reduce_staged"] if staged else [f"protocol/{protocol}", "kernels/all_reduce"]
    )
    parts = plans.pipeline(call, target, *map(Header, files))
    return Kernel(parts, call.dtype, ranks, 1, tiling, boxes[protocol], staged)


ALL_REDUCE = AllReduce(all_reduce)
