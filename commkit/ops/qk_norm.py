"""fused_parallel_qknorm. Its `args` and its operands are (q, k, q_weight, k_weight, eps)."""

import operator
from collections.abc import Hashable, Sequence
from ctypes import Structure
from dataclasses import replace
from functools import lru_cache, partial

import torch
import torch.distributed as dist
from torch import Tensor

from commkit import reference
from commkit.call import Call, Header, Layout, Place, Runner, Shape, ceil_div
from commkit.cases import Case, Problem, require_close_norm
from commkit.checks import REAL_DTYPES, check_number, check_tensor, check_width, require_shape
from commkit.dense import address, dense, has_dense_rows, require_writable
from commkit.dispatch import BackendLike, GroupLike, run
from commkit.dispatch.eager import MAX_SIZES, Bind
from commkit.fusions.epilogues import are_wide, check_weight, scale_rows, sum_of_squares
from commkit.fusions.params import FusionParams
from commkit.group.group import Group
from commkit.kernels import plans, tilings
from commkit.kernels.kernel import WARP, Kernel
from commkit.kernels.launcher import launcher_of
from commkit.ops.base import Composition, Described, Function, Op, Question, Traffic, Zeros

_PASSES = {"measure": 1, "apply": 2}  # around another library's all-reduce; 0 is the whole op
_form = operator.attrgetter("dtype", "device", "layout")


def fused_parallel_qknorm(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    group: GroupLike = None,
    eps: float = 1e-6,
    backend: BackendLike = None,
) -> None:
    """RMSNorm of q and of k, each over its columns on all ranks together, in place."""
    run(_QK_NORM, group, backend, (q, k, q_weight, k_weight, eps))


def q_and_k(problem: Problem, qkv: Tensor) -> tuple[Tensor, Tensor]:
    q, k = problem.case.widths
    return qkv[:, :q], qkv[:, q : q + k]


class QkNorm(Op):
    adds = needs_rows = True

    def key(self, q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float) -> Hashable:
        forms = map(_form, (q, k, q_weight, k_weight))
        return *forms, q.shape[1:], k.shape[1:], q_weight.shape, k_weight.shape, type(eps), eps

    def describe(self, place: Place, q: Tensor, k: Tensor, *rest: Tensor) -> Described:
        check_tensor("q", q, shape="TQ", dtypes=REAL_DTYPES)
        check_tensor("k", k, shape=(q.shape[0], "K"), dtypes=(q.dtype,), device=q.device)
        for name, x, weight in zip("qk", (q, k), rest, strict=False):
            check_weight(f"{name}_weight", weight, x.shape[1:], q)
        check_number("eps", rest[2], 0)
        call = self.explained(place, Question((*q.shape, k.shape[1]), q.dtype))
        call = call._replace(wide_weights=are_wide(q.dtype, *rest[:2]))
        return Described(
            call, q.device, {"q": Layout(q.shape, q.dtype), "k": Layout(k.shape, q.dtype)}
        )

    def route(self, described: Described, bind: Bind, place: Place, *args: object) -> Function:
        @lru_cache(MAX_SIZES)
        def sized(q: Shape, k: Shape) -> Runner:
            if k[0] != q[0]:
                require_shape("k", k, (q[0], "K"))
            return bind(described.call.resized(q[0]), (q, k))

        def in_place(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float) -> None:
            run = sized(q.shape, k.shape)
            require_writable("q", q)
            require_writable("k", k)
            if described.call.wide_weights:
                q_weight, k_weight = q_weight.float(), k_weight.float()
            q, k = q.detach() if q.requires_grad else q, k.detach() if k.requires_grad else k
            dense_q = q if has_dense_rows(q) else dense(q)
            dense_k = k if has_dense_rows(k) else dense(k)
            run(dense_q, dense_k, dense(q_weight), dense(k_weight), eps)
            if dense_q is not q:
                q.copy_(dense_q)
            if dense_k is not k:
                k.copy_(dense_k)

        sized(*(layout.shape for layout in described.results.values()))
        return in_place

    def trace(self, traced: Function, place: Place, *args: Tensor) -> None:
        for x, normed in zip(args, traced(*args)):  # noqa: B905
            x.copy_(normed)

    def results(self, run: Function, *args: Tensor) -> list[Tensor]:  # type: ignore[override]
        copies = [x.new_empty(x.shape).copy_(x) for x in args[:2]]
        run(*copies, *args[2:])
        return copies

    def summary(self, call: Call, *args: object) -> str:
        return f"{[call.rows, call.columns]}, eps={args[4]}"

    def traffic(self, call: Call) -> Traffic:
        return Traffic(1, 16 * call.rows * (call.ranks - 1))

    def kernel(self, largest: Call, protocol: str, target: plans.Target) -> Kernel:
        pieces = sum(ceil_div(width, WARP * largest.pack) for width in largest.widths)
        tiling = tilings.qk_tiling(target.hardware, largest.rows, pieces, target.ranks)
        constants = ("kPass", _PASSES.get(protocol, 0)), ("kWideWeights", largest.wide_weights)
        own = Header("kernels/qk_norm", constants)
        return Kernel(
            (own,), largest.dtype, target.ranks, 1, plans.require_tiling(tiling, largest), 1
        )

    def extent(self, call: Call, kernel: Kernel) -> tuple[int, list[int]]:
        return kernel.tiling.tokens, [call.rows]  # its elements are tokens

    def setter(self, call: Call, kernel: Kernel, group: Group) -> Function:
        inverses = [1 / (width * call.ranks) for width in call.widths]

        def set_rows(
            args: Structure,
            q: Tensor,
            k: Tensor,
            q_weight: Tensor,
            k_weight: Tensor,
            eps: float,
            sums: Tensor | None = None,
        ) -> None:
            args.q, args.q_stride, args.q_weight = q.data_ptr(), q.stride(0), q_weight.data_ptr()
            args.k, args.k_stride, args.k_weight = k.data_ptr(), k.stride(0), k_weight.data_ptr()
            (args.q_width, args.k_width), args.eps, args.sums = call.widths, eps, address(sums)
            args.inverse_q_width, args.inverse_k_width = inverses

        return set_rows

    def compositions(self, call: Call) -> list[Composition]:
        def measure(q: Tensor, k: Tensor, *rest: Tensor) -> None:
            rest[3].copy_(torch.cat([sum_of_squares(q), sum_of_squares(k)], 1))

        def apply(q: Tensor, k: Tensor, *rest: Tensor) -> None:
            for x, weight, total in zip((q, k), rest, rest[3].split(1, 1), strict=False):
                x.copy_(
                    scale_rows(
                        x, total.double() / (len(weight) * call.ranks), weight, float(rest[2])
                    )
                )

        def build(group: Group, all_reduce: Runner) -> Runner:
            first: Runner = launcher_of(group).local(call, "measure") or measure
            second: Runner = launcher_of(group).local(call, "apply") or apply

            def in_steps(q: Tensor, *rest: object) -> None:
                first(q, *rest, sums := q.new_empty((call.rows, 2), dtype=torch.float32))
                all_reduce(sums, sums)
                second(q, *rest, sums)

            return in_steps

        return [Composition([call.part("all_reduce", dtype=torch.float32, columns=2)], build, 2)]

    def fits(self, method: Function, call: Call) -> bool:
        return not call.wide_weights

    def through(self, method: Function, call: Call, group: Group) -> Runner:
        return lambda *operands: method(*operands[:4], group, operands[4])

    def explained(self, place: Place, question: Question) -> Call:
        if len(shape := question.shape) != 3:
            raise ValueError(f"shape must be (tokens, q width, k width), not {shape}")
        check_width("q", shape[1])
        check_width("k", shape[2])
        return Call(
            self.name, question.dtype, place.size, shape[0], sum(shape[1:]), widths=shape[1:]
        )

    def workload(self, tokens: int, hidden: int, dtype: torch.dtype, ranks: int) -> Case:
        widths = hidden * 6 // 7 // ranks or 1, hidden // 7 // ranks or 1
        return Case(self.name, (tokens, sum(widths)), dtype, widths=widths)

    def prepared(self, case: Case, ranks: int, fusions: Sequence[FusionParams]) -> list[Call]:
        return []  # the hidden size does not give its widths

    def cases(self, ranks: int) -> list[Case]:
        wide = Case(self.name, (5, 1024), widths=(768, 128), options={"eps": 0.5})
        narrow = Case(self.name, (3, 40), torch.float32, widths=(21, 7))
        return [wide, narrow, replace(wide, weights=torch.float32)]

    def draw(self, problem: Problem) -> None:
        problem.inputs = [problem.addends(problem.case.shape) for _ in range(problem.ranks)]
        problem.params = [[problem.weight(n) for n in problem.case.widths] for _ in problem.inputs]

    def arguments(self, problem: Problem, rank: int) -> tuple[object, ...]:
        return (
            *q_and_k(problem, problem.inputs[rank]),
            *problem.params[rank],
            problem.case.options.get("eps", 1e-6),
        )

    def perform(self, problem: Problem, rank: int, method: Function, group: object) -> object:
        qkv = problem.inputs[rank] if problem.in_place else problem.inputs[rank].clone()
        method(
            *q_and_k(problem, qkv),
            *problem.params[rank],
            group,
            problem.case.options.get("eps", 1e-6),
        )
        return qkv

    def expected(self, problem: Problem, rank: int) -> Tensor:
        by_rank = [self.arguments(problem, each)[:4] for each in range(problem.ranks)]
        eps = self.arguments(problem, rank)[4]
        q, k = reference.fused_parallel_qknorm(*zip(*by_rank, strict=True), eps)[rank]  # type: ignore[arg-type, call-arg]
        return torch.cat([q, k, problem.inputs[rank][:, sum(problem.case.widths) :]], 1)

    def check(self, case: Case, result: Tensor, expected: Tensor) -> None:
        require_close_norm(f"{case}", result, expected)

    def baseline(self, call: Call, zeros: Zeros, peers: dist.ProcessGroup | None) -> Function:
        return partial(dist.all_reduce, zeros(2 * call.rows), group=peers)


_QK_NORM = QkNorm(fused_parallel_qknorm)
