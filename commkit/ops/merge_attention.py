"""merge_attention. Its `args` are (output, lse, scatter_heads)."""

import math
from ctypes import Structure

import torch
from torch import Tensor

from commkit import reference
from commkit.call import Call, Header, Layout, Place, Runner, Shape, ceil_div, round_up
from commkit.cases import Case, Problem
from commkit.checks import REAL_DTYPES, check_flag, check_tensor
from commkit.dispatch import BackendLike, GroupLike, run
from commkit.errors import UnsupportedError
from commkit.group.group import Group
from commkit.kernels import tilings
from commkit.kernels.kernel import WARP, Kernel
from commkit.kernels.plans import Target
from commkit.ops import plain
from commkit.ops.base import Composition, Described, Function, Question, Traffic
from commkit.ops.several import PairOp, gather_of_rows
from commkit.packing import pack, unpack

_MAX_RANKS, _MAX_THREADS = 8, 1 << 31  # a thread holds every rank's packet, and counts in 32 bits
_LEAST_SPAN = 8  # a thread for each rank, and a cache line of packets


def merge_attention(
    output: Tensor,
    lse: Tensor,
    group: GroupLike = None,
    *,
    scatter_heads: bool = False,
    backend: BackendLike = None,
) -> tuple[Tensor, Tensor]:
    """Attention over a context that is split among the ranks, from each one's over its part.

    `output` is [T, heads, D], and `lse` fp32 [T, heads] in natural logarithms; so are the results.
    With `scatter_heads`, rank r gets only the r-th part of the heads.
    """
    return run(_MERGE, group, backend, (output, lse, check_flag("scatter_heads", scatter_heads)))


def _merge_in_torch(outputs: Tensor, lses: Tensor, output: Tensor, lse: Tensor) -> None:
    """The first two are stacked by rank."""
    largest, absent = lses.amax(0), lses == -math.inf
    weights = (lses - largest).double().exp().float().masked_fill(absent, 0)
    wide = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
    terms = weights[..., None] * wide.masked_fill(absent[..., None], 0)
    weighted, total = (sum(each, torch.zeros_like(each[0])) for each in (terms, weights))
    output.copy_(weighted / total.masked_fill(total == 0, 1)[..., None])
    torch.add(largest, total.double().log().float(), out=lse)


def _span(head_packets: int, held: int) -> int:
    """The neighbouring threads that share a head's weights."""
    return min(WARP, max(_LEAST_SPAN, 1 << (ceil_div(head_packets, held) - 1).bit_length()))


def _threads(call: Call, held: int) -> int:
    """That the output takes, if each holds so many packets."""
    size, own = call.widths
    packets = size // call.pack
    return call.rows * own // size * round_up(ceil_div(packets, held), _span(packets, held))


class MergeAttention(PairOp):
    """The call's widths are those of a head, and of the heads that a rank gets."""

    adds = True

    def call(self, ranks: int, shape: Shape, dtype: torch.dtype, scatters: bool) -> Call:
        tokens, heads, size = shape
        if not size:
            raise ValueError(f"output must have heads with elements, not shape {list(shape)}")
        own = plain.equal_parts("output", heads, 1, ranks) if scatters else heads
        return Call(self.name, dtype, ranks, tokens, heads * size, widths=(size, own * size))

    def describe(self, place: Place, output: Tensor, lse: Tensor, scatters: bool) -> Described:
        check_tensor("output", output, shape=("T", "heads", "D"), dtypes=REAL_DTYPES)
        tokens, heads, size = shape = tuple(output.shape)
        check_tensor("lse", lse, shape=shape[:2], dtypes=(torch.float32,), device=output.device)
        call = self.call(place.size, shape, output.dtype, scatters)
        own = tokens, heads // place.size if scatters else heads
        results = {"output": Layout((*own, size), output.dtype), "lse": Layout(own, torch.float32)}
        return Described(call, output.device, results)

    def invoke(self, method: Function, group: object, *args: object) -> tuple[Tensor, Tensor]:
        return method(*args[:2], group, scatter_heads=args[2])

    def summary(self, call: Call, output: Tensor, lse: Tensor, scatters: bool) -> str:
        return f"{list(output.shape)}, scatter_heads={scatters}"

    def traffic(self, call: Call) -> Traffic:
        return Traffic(1, call.rows * call.widths[1] * call.dtype.itemsize * (call.ranks - 1))

    def kernel(self, largest: Call, protocol: str, target: Target) -> Kernel:
        if largest.is_ragged:
            raise UnsupportedError(f"a head of {largest.widths[0]} ends inside a packet")
        ranks, (size, own), threads = target.ranks, largest.widths, _threads(largest, 1)
        if ranks > _MAX_RANKS or threads > _MAX_THREADS:
            raise UnsupportedError(f"its kernel takes up to {_MAX_RANKS} ranks and 2**31 packets")
        packets = size // largest.pack
        most = max(1, min(packets // _LEAST_SPAN, _MAX_RANKS // ranks))
        choices = [held for held in tilings.packet_choices() if held <= most]
        tiling = tilings.flat_tiling(target.hardware, threads, choices, ranks)
        constants = {
            "kHeads": largest.columns // size,
            "kOwnHeads": own // size,
            "kHeadPackets": packets,
            "kSpan": _span(packets, tiling.packets),
        }
        parts = (Header("kernels/merge_attention", tuple(constants.items())),)
        return Kernel(parts, largest.dtype, ranks, 1, tiling, ranks * tiling.packets + 1)

    def extent(self, call: Call, kernel: Kernel) -> tuple[int, list[int]]:
        return kernel.tiling.threads, [_threads(call, kernel.tiling.packets)]

    def setter(self, call: Call, kernel: Kernel, group: Group) -> Function:
        def set_heads(args: Structure, x: Tensor, lse: Tensor, _: bool, *results: Tensor) -> None:
            args.input, args.lse = x.data_ptr(), lse.data_ptr()
            args.output, args.lse_out = results[0].data_ptr(), results[1].data_ptr()

        return set_heads

    def compositions(self, call: Call) -> list[Composition]:
        """Every rank's rows come by one gather, or with `scatter_heads` by one all-to-all."""
        (size, own), ranks, tokens = call.widths, call.ranks, call.rows
        part = gather_of_rows((own * call.dtype.itemsize, own // size * 4), (tokens,) * ranks)
        shares = call.columns // own

        def by_share(x: Tensor) -> Tensor:
            return x.unflatten(1, (shares, -1)).transpose(0, 1).flatten(0, 1).contiguous()

        def build(group: Group, exchange: Runner) -> Runner:
            def merge(x: Tensor, lse: Tensor, _: bool, *results: Tensor) -> None:
                sent = pack([by_share(x), by_share(lse)], shares * tokens)
                exchange(sent, arrived := sent.new_empty((part.rows, part.columns)))
                stacked = [result.new_empty((ranks, *result.shape)) for result in results]
                unpack(arrived, [each.flatten(0, 1) for each in stacked])
                _merge_in_torch(stacked[0], stacked[1], *results)

            return merge

        moves = part if shares == 1 else part.part("all_to_all_single")
        return [Composition([moves], build, 2 * ranks + 12)]

    def explained(self, place: Place, question: Question) -> Call:
        if len(question.shape) != 3 or question.dtype not in REAL_DTYPES:
            raise ValueError(f"{self.name} takes floats of shape (tokens, heads, D)")
        return self.call(place.size, question.shape, question.dtype, question.dim == 1)

    def workload(self, tokens: int, hidden: int, dtype: torch.dtype, ranks: int) -> Case:
        return Case(self.name, (tokens, max(1, hidden // 128), 128), dtype)

    def cases(self, ranks: int) -> list[Case]:
        return [
            Case(self.name, (3, 5, 72)),
            Case(self.name, (2, 2 * ranks, 512), torch.float16, dim=1),
            Case(self.name, (7, 3 * ranks, 4), torch.float32, dim=1),
        ]

    def draw(self, problem: Problem) -> None:
        """A third of the heads have no context on a rank, and there hold NaN."""

        def hide(lse: Tensor, drawn: Tensor, absent: Tensor, output: Tensor) -> None:
            torch.mul(drawn, 4, out=lse).masked_fill_(absent == 0, -math.inf)
            output.masked_fill_(absent[..., None] == 0, torch.nan)

        shape, wide = problem.case.shape, torch.float32
        problem.inputs = [problem.normal(shape) for _ in range(problem.ranks)]
        for output in problem.inputs:
            drawn = problem.normal(shape[:2], wide), problem.integers(shape[:2], 0, 3), output
            problem.params.append(problem.new(shape[:2], lambda x, d=drawn: hide(x, *d), wide))  # type: ignore[misc]

    def arguments(self, problem: Problem, rank: int) -> tuple[object, ...]:
        return problem.inputs[rank], problem.params[rank], problem.case.dim == 1

    def expected(self, problem: Problem, rank: int) -> tuple[Tensor, Tensor]:
        scatters = problem.case.dim == 1
        return reference.merge_attention(problem.inputs, problem.params, scatter_heads=scatters)[
            rank
        ]


_MERGE = MergeAttention(merge_attention)
