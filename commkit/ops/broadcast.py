"""broadcast."""

import math
from ctypes import Structure

import torch
import torch.distributed as dist
from torch import Tensor

from commkit import reference
from commkit.call import PACKET_BYTES, Call, Header, Place, Runner, Shape, ceil_div
from commkit.cases import Case, Problem
from commkit.checks import check_root, whole_number
from commkit.dispatch import BackendLike, GroupLike, run
from commkit.group.group import Group
from commkit.kernels import plans, tilings
from commkit.kernels.kernel import Kernel
from commkit.ops import plain
from commkit.ops.base import Composition, Function, Question, Traffic, Zeros


def broadcast(
    tensor: Tensor,
    src: int,
    group: GroupLike = None,
    backend: BackendLike = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """The tensor of rank `src` of the group. On the others, `tensor` gives the shape and dtype."""
    return run(BROADCAST, group, backend, (tensor, whole_number("src", src), out))


class Broadcast(plain.PlainOp):
    adds = False

    def call(self, place: Place, shape: Shape, dtype: torch.dtype, src: int) -> tuple[Call, Shape]:
        check_root("src", src, place.size)
        matrix = math.prod(shape[:-1]), shape[-1] if shape else 1
        return Call(self.name, dtype, place.size, *matrix, detail=src), shape

    def detail(self, place: Place, question: Question) -> int:
        return place.size // 2

    def invoke(
        self, method: Function, group: object, call: Call, x: Tensor, **out: Tensor
    ) -> Tensor:
        return method(x, call.detail, group, **out)

    def summary(self, call: Call, x: Tensor, *_: object) -> str:
        return f"{list(x.shape)}, src={call.detail}"

    def in_place_at(self, call: Call, rank: int) -> int:
        return 0

    def traffic(self, call: Call) -> Traffic:
        return Traffic(1, call.nbytes * (call.ranks - 1), fans_out=True)

    def kernel(self, largest: Call, protocol: str, target: plans.Target) -> Kernel:
        packets = ceil_div(largest.nbytes, PACKET_BYTES)
        tiling = tilings.flat_tiling(target.hardware, packets, tilings.packet_choices(), 2)
        parts, boxes = (target.transport, Header("kernels/broadcast")), tiling.packets
        return Kernel(parts, torch.uint8, target.ranks, 1, tiling, plans.with_escape_masks(boxes))

    def setter(self, call: Call, kernel: Kernel, group: Group) -> Function:
        def set_with_root(args: Structure, x: Tensor, out: Tensor) -> None:
            args.input, args.output, args.root = x.data_ptr(), out.data_ptr(), call.detail

        return set_with_root

    def compositions(self, call: Call) -> list[Composition]:
        """A gather in which only the root has rows."""
        counts = tuple(call.rows * (rank == call.detail) for rank in range(call.ranks))

        def build(group: Group, gather: Runner) -> Runner:
            shape, own = (call.rows, call.columns), counts[group.rank]
            return lambda x, out: gather(x.view(shape)[:own].clone(), out.view(shape))

        return [Composition([call.part("token_all_gather", counts=counts)], build, 1)]

    def workload(self, tokens: int, hidden: int, dtype: torch.dtype, ranks: int) -> Case:
        return Case(self.name, (tokens, hidden), dtype)

    def cases(self, ranks: int) -> list[Case]:
        cases = [Case(self.name, shape) for shape in ((), (32768,), (0, 8))]
        return cases + [Case(self.name, (9, 37), dtype) for dtype in plain.MOVED_DTYPES]

    def expected(self, problem: Problem, rank: int) -> Tensor:
        return reference.broadcast(problem.inputs, problem.call.detail)

    def baseline(self, call: Call, zeros: Zeros, peers: dist.ProcessGroup | None) -> Function:
        whole = zeros(call.numel)
        return lambda: dist.broadcast(whole, call.detail, peers)


BROADCAST = Broadcast(broadcast)
