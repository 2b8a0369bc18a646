"""moe_combine. Its `args` and its operands are (rows, received, sent, out)."""

from collections.abc import Hashable, Sequence
from ctypes import Structure

import torch
from torch import Tensor

from commkit import reference
from commkit.call import Call, Header, Layout, Place, Runner, ceil_div, round_up
from commkit.cases import Case, Problem, require_same_numbers
from commkit.checks import MAX_HIDDEN, REAL_DTYPES, check_tensor, check_width
from commkit.dense import dense
from commkit.dispatch import BackendLike, run
from commkit.experts import BAD_ID, Dispatched, routes_of
from commkit.fusions.params import FusionParams
from commkit.group.group import Group
from commkit.kernels.kernel import Kernel, Tiling
from commkit.kernels.plans import Target
from commkit.memory.heap import heap_holding
from commkit.numerics import reduce_in_order
from commkit.ops import direct, moe_base
from commkit.ops.base import Composition, Described, Function, Question, Traffic
from commkit.outputs import Outputs, filled, rows_allocator
from commkit.records import signature

_CROWDED = {  # by ranks
    **dict.fromkeys((3, 4), Tiling(128, 2, blocks_per_sm=4, streamed=True)),
    **dict.fromkeys((5, 6, 7, 8), Tiling(128, 1, blocks_per_sm=6, streamed=True)),
}


def moe_combine(
    expert_output: Tensor,
    dispatched: Dispatched,
    *,
    out: Tensor | None = None,
    backend: BackendLike = None,
) -> Tensor:
    """This rank's [T, H] tokens, each the sum of its rows on the ranks that it went to.

    `expert_output` has a row for each of `dispatched`, with the weights applied.
    """
    if not isinstance(dispatched, Dispatched):
        raise TypeError(f"dispatched must be a Dispatched, not {type(dispatched).__name__}")
    if dispatched._sent is None:
        raise ValueError("dispatched must have come from moe_dispatch, or have been its out")
    args = expert_output, dispatched._received, dispatched._sent, out
    return run(_COMBINE, dispatched._group, backend, args)


def _check_out(out: Tensor, like: Layout | Tensor, device: torch.device) -> Tensor:
    return check_tensor("out", out, shape=tuple(like.shape), dtypes=(like.dtype,), device=device)


class MoeCombine(moe_base.MoeOp):
    adds = True

    def key(self, x: Tensor, received: Tensor, sent: Tensor, out: Tensor | None) -> Hashable:
        """Without `out`, a route takes any number of tokens."""
        given = out is None or (signature(out), sent.shape)
        return signature(x), received.shape, sent.device, given, heap_holding(x)

    def in_group(self, call: Call, group: Group, x: Tensor, *_: object) -> Call:  # type: ignore[override]
        return direct.if_ours(call, group, heap_holding(x))

    def describe(
        self, place: Place, x: Tensor, received: Tensor, sent: Tensor, out: Tensor | None
    ) -> Described:
        most, ranks = received.shape
        if ranks != place.size:
            raise ValueError(f"dispatched is from a group of {ranks}, which now has {place.size}")
        shape = ranks * most, "H"
        check_tensor("expert_output", x, shape=shape, dtypes=REAL_DTYPES, device=sent.device)
        check_width("expert_output", x.shape[1])
        result = Layout((sent.shape[0], x.shape[1]), x.dtype)
        if out is not None:
            _check_out(out, result, x.device)
        return Described(
            Call(self.name, x.dtype, ranks, most, x.shape[1]), x.device, {"out": result}
        )

    def wrap(self, described: Described, run: Runner, *_: object) -> Function:
        _call, device, layouts = described
        outputs, new = Outputs(layouts, device), rows_allocator(layouts, device)

        def combine(x: Tensor, received: Tensor, sent: Tensor, out: Tensor | None) -> Tensor:
            operands = dense(x), dense(received), dense(sent)
            if out is None:
                run(*operands, out := new(sent.shape[0])[0])
                return out
            targets = outputs.targets(given := {"out": out}, operands[:1])
            run(*operands, targets["out"])
            return filled(given, targets)["out"]

        return combine

    def trace(self, traced: Function, place: Place, *args: Tensor) -> Tensor:
        (result,), out = traced(*args[:3], None), args[3]
        return result if out is None else _check_out(out, result, result.device).copy_(result)

    def summary(self, call: Call, *_: object) -> str:
        return f"{[call.rows, call.columns]}"

    def traffic(self, call: Call) -> Traffic:
        return Traffic(1, call.nbytes * (call.ranks - 1))

    def kernel(self, largest: Call, protocol: str, target: Target) -> Kernel:
        moe_base.require_few_ranks(target)
        packets, is_direct = ceil_div(largest.columns, largest.pack), protocol == direct.DIRECT
        if is_direct:
            held = max(1, min(ceil_div(packets, 128), 8 // target.ranks))
            tiling = Tiling(128, held, blocks_per_sm=7 if target.ranks <= 8 else 4, streamed=True)
        else:
            tiling = moe_base.token_tiling(
                target, largest.rows, packets, _CROWDED.get(target.ranks)
            )
        pieces = "kPieces", ceil_div(packets, tiling.row_packets)
        own = Header("kernels/moe_combine" + "_direct" * is_direct, (pieces,))
        boxes = target.ranks * (1 if is_direct else tiling.packets)
        return Kernel((own,), largest.dtype, target.ranks, 1, tiling, boxes)

    def extent(self, call: Call, kernel: Kernel) -> tuple[int, list[int]]:
        return kernel.row_elements, [call.rows * round_up(call.columns, kernel.row_elements)]

    def setter(self, call: Call, kernel: Kernel, group: Group) -> Function:
        is_direct = kernel.is_direct

        def set_rows(
            args: Structure, x: Tensor, received: Tensor, sent: Tensor, out: Tensor
        ) -> None:
            moe_base.set_routes(args, received, sent)
            args.output, args.width = out.data_ptr(), call.columns
            if is_direct:
                args.identity, (args.inputs[:],) = direct.locate(group, call, x)
            else:
                args.input = x.data_ptr()

        return set_rows

    def compositions(self, call: Call) -> list[Composition]:
        """All rows go back as they are, so the sum is exact on every provider."""
        ranks, most = call.ranks, call.rows
        part = call.part("all_to_all_single", rows=ranks * most, counts=(most,) * ranks)

        def build(group: Group, trade: Runner) -> Runner:
            def combine(x: Tensor, received: Tensor, sent: Tensor, out: Tensor) -> None:
                trade(x, returned := torch.empty_like(x))
                rows = returned.view(ranks, most, -1)[:, : len(sent)]
                total = reduce_in_order(rows.masked_fill_(sent.T[..., None] != 1, 0).unbind())
                out.copy_(total.masked_fill_(sent[:, :1] == BAD_ID, torch.nan))

            return combine

        return [Composition([part], build, 2 * ranks + 6)]

    def explained(self, place: Place, question: Question) -> Call:
        if len(question.shape) != 2 or question.dtype not in REAL_DTYPES:
            raise ValueError(f"{self.name} takes floats, and the shape (max_tokens, H)")
        return Call(self.name, question.dtype, place.size, question.shape[0], question.shape[1])

    def prepared(self, case: Case, ranks: int, fusions: Sequence[FusionParams]) -> list[Call]:
        if case.dtype not in REAL_DTYPES or case.shape[1] > MAX_HIDDEN:
            return []
        call = self.explained(Place(0, ranks), Question(case.shape, case.dtype))
        return [call, call._replace(direct=True)]

    def cases(self, ranks: int) -> list[Case]:
        return self.routings(ranks)

    def draw(self, problem: Problem) -> None:
        """Rows that were not delivered hold NaN."""
        case, ranks, (most, hidden) = problem.case, problem.ranks, problem.case.shape
        all_ids = moe_base.draw_ids(problem)
        problem.inputs = [problem.addends((ranks * most, hidden)) for _ in range(ranks)]

        def route(routes: Tensor) -> None:
            routes.zero_()
            for sent, ids in zip(routes, all_ids, strict=True):
                sent[: len(ids)] = routes_of(ids, case.experts, ranks)
            for rank, x in enumerate(problem.inputs):
                x.masked_fill_(routes[..., rank].reshape(-1, 1) != 1, torch.nan)

        def routes_on(rank: int) -> tuple[Tensor, Tensor, Tensor]:
            ids, byte = all_ids[rank], torch.uint8
            received = problem.new((most, ranks), lambda x: x.copy_(routes[..., rank].T == 1), byte)
            sent = problem.new((len(ids), ranks), lambda x: x.copy_(routes[rank, : len(ids)]), byte)
            return ids, received, sent

        routes = problem.new((ranks, most, ranks), route, torch.uint8)
        problem.params = [routes_on(rank) for rank in range(ranks)]

    def arguments(self, problem: Problem, rank: int) -> tuple[object, ...]:
        return problem.inputs[rank], *problem.params[rank][1:], None

    def perform(self, problem: Problem, rank: int, method: Function, group: object) -> object:
        x, (ids, received, sent) = problem.inputs[rank], problem.params[rank]
        return method(x, Dispatched(x, ids, _received=received, _sent=sent, _group=group))

    def expected(self, problem: Problem, rank: int) -> Tensor:
        ids = [each[0] for each in problem.params]
        return reference.moe_combine(problem.inputs, ids, num_experts=problem.case.experts)[rank]

    def check(self, case: Case, result: Tensor, expected: Tensor) -> None:
        require_same_numbers(f"{case}", result, expected)


_COMBINE = MoeCombine(moe_combine)
