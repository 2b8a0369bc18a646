"""fused_parallel_qknorm."""

from typing import NamedTuple

import torch
from torch import Tensor

from commkit.backends.base import BackendLike
from commkit.core.call import PACKET_BYTES, Call, Place, Runner, Shared
from commkit.core.checks import REAL_DTYPES, check_number, check_tensor, check_width
from commkit.core.op import Composition, Described, InPlace, Inputs, Op, Output, Site, Traffic
from commkit.dispatch.entry import run
from commkit.fusions.epilogues import check_weight, is_wide, scale_rows, sum_of_squares
from commkit.fusions.operands import alike
from commkit.group.membership import GroupLike


class QkOptions(NamedTuple):
    eps: float


def fused_parallel_qknorm(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    group: GroupLike = None,
    eps: float = 1e-6,
    backend: BackendLike = None,
) -> None:
    """Applies RMSNorm to q and to k, each over its columns on all ranks together, in place.

    `q` is [T, Q] and `k` [T, K], of one float dtype. They may be column slices of one qkv tensor,
    but must not overlap. The weights are this rank's [Q] and [K], of that dtype or fp32. `group`
    and `backend` are as in `all_reduce`.
    """
    q_weight, k_weight = alike(q_weight, k_weight)
    run(_QK_NORM, group, backend, (q, k, q_weight, k_weight), (q, k), QkOptions(eps))


class QkNorm(Op[QkOptions]):
    options_type = QkOptions
    output_names = ("q", "k")
    takes_row_strides = True

    def describe(self, place: Place, inputs: Inputs, options: QkOptions) -> Described:
        q, k, q_weight, k_weight = inputs
        tokens, q_width = check_tensor("q", q, shape="TQ", dtypes=REAL_DTYPES).shape
        _, k_width = check_tensor(
            "k", k, shape=(tokens, "K"), dtypes=(q.dtype,), device=q.device
        ).shape
        check_width("q", q_width)
        check_width("k", k_width)
        check_weight("q_weight", q_weight, (q_width,), q)
        check_weight("k_weight", k_weight, (k_width,), q)
        check_number("eps", options.eps, least=0)
        call = Call(
            self.name,
            q.dtype,
            place.size,
            tokens,
            q_width + k_width,
            widths=(q_width, k_width),
            wide_weights=is_wide(q.dtype, q_weight),
            shared=Shared((tokens, q_width), eps=options.eps),
        )
        return call, (
            Output((tokens, q_width), q.dtype, in_place=InPlace(0)),
            Output((tokens, k_width), q.dtype, in_place=InPlace(1)),
        )

    def traffic(self, call: Call) -> Traffic:
        return Traffic(1, PACKET_BYTES * call.rows * (call.ranks - 1))

    def compositions(self, call: Call) -> list[Composition]:
        """An all-reduce of each token's two sums of squares, between two local passes."""

        def build(site: Site, all_reduce: Runner) -> Runner:
            measure = site.local_kernel(call, "measure")
            apply = site.local_kernel(call, "apply")

            def norm(
                q: Tensor,
                k: Tensor,
                q_weight: Tensor,
                k_weight: Tensor,
                q_out: Tensor,
                k_out: Tensor,
            ) -> None:
                sums = q.new_empty((call.rows, 2), dtype=torch.float32)
                if measure and apply:
                    measure(q, k, q_weight, k_weight, q_out, k_out, sums)
                    all_reduce(sums, sums)
                    apply(q_out, k_out, q_weight, k_weight, q_out, k_out, sums)
                    return
                sums.copy_(torch.cat([sum_of_squares(q), sum_of_squares(k)], 1))
                all_reduce(sums, sums)
                q_out.copy_(_scaled(call, q, q_weight, sums[:, :1]))
                k_out.copy_(_scaled(call, k, k_weight, sums[:, 1:]))

            return norm

        part = call.part("all_reduce", dtype=torch.float32, columns=2)
        return [Composition([part], build, passes=2)]


def _scaled(call: Call, x: Tensor, weight: Tensor, squares: Tensor) -> Tensor:
    mean = squares.double() / (len(weight) * call.ranks)
    return scale_rows(x, mean, weight, float(call.shared.eps))


_QK_NORM = QkNorm("fused_parallel_qknorm")
