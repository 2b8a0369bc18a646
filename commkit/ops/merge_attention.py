"""merge_attention."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from commkit.backends.base import BackendLike
from commkit.core.call import Call, Place, Runner, Shared
from commkit.core.checks import REAL_DTYPES, as_flag, check_tensor, equal_parts
from commkit.core.op import Composition, Described, Inputs, Op, Output, Site, Traffic
from commkit.core.packing import gather_of_rows, pack, unpack
from commkit.dispatch.entry import run
from commkit.group.membership import GroupLike


class MergeOptions(NamedTuple):
    scatter_heads: bool


def merge_attention(
    output: Tensor,
    lse: Tensor,
    group: GroupLike = None,
    *,
    scatter_heads: bool = False,
    backend: BackendLike = None,
) -> tuple[Tensor, Tensor]:
    """Returns attention over a context that is split among the ranks, from each one's part.

    Args:
        output: [T, heads, D] floats, this rank's attention over its own keys.
        lse: fp32 [T, heads], its log-sum-exp in natural logarithms. A rank whose `lse` is -inf, or
            +inf as FlashAttention 2 marks it, has no keys there, and is left out.
        scatter_heads: gives rank r only the r-th of W equal parts of the heads.

    The results are like these two. `group` and `backend` are as in `all_reduce`.
    """
    options = MergeOptions(as_flag("scatter_heads", scatter_heads))
    merged, merged_lse = run(_MERGE, group, backend, (output, lse), (None, None), options)
    return merged, merged_lse


class MergeAttention(Op[MergeOptions]):
    """The call's widths are those of a head, and of the heads that a rank gets."""

    options_type = MergeOptions
    output_names = ("output", "lse")

    def describe(self, place: Place, inputs: Inputs, options: MergeOptions) -> Described:
        x, lse = inputs
        shape = tuple(
            check_tensor("output", x, shape=("T", "heads", "D"), dtypes=REAL_DTYPES).shape
        )
        tokens, heads, size = shape
        check_tensor("lse", lse, shape=(tokens, heads), dtypes=(torch.float32,), device=x.device)
        if not size:
            raise ValueError(f"output must have heads with elements, not shape {list(shape)}")
        own = equal_parts("output", heads, 1, place.size) if options.scatter_heads else heads
        call = Call(
            self.name,
            x.dtype,
            place.size,
            tokens,
            heads * size,
            widths=(size, own * size),
            shared=Shared(shape),
        )
        return call, (Output((tokens, own, size), x.dtype), Output((tokens, own), torch.float32))

    def traffic(self, call: Call) -> Traffic:
        _, own = call.widths
        return Traffic(1, call.rows * own * call.dtype.itemsize * (call.ranks - 1))

    def compositions(self, call: Call) -> list[Composition]:
        """Every rank's rows come by one gather, or with `scatter_heads` by one all-to-all."""
        size, own = call.widths
        ranks, tokens, shares = call.ranks, call.rows, call.columns // own
        part = gather_of_rows((own * call.dtype.itemsize, own // size * 4), (tokens,) * ranks)

        def by_share(x: Tensor) -> Tensor:
            return x.unflatten(1, (shares, -1)).transpose(0, 1).flatten(0, 1).contiguous()

        def build(site: Site, exchange: Runner) -> Runner:
            def merge(x: Tensor, lse: Tensor, out: Tensor, lse_out: Tensor) -> None:
                sent = pack([by_share(x), by_share(lse)], shares * tokens)
                arrived = sent.new_empty((part.rows, part.columns))
                exchange(sent, arrived)
                outputs = out.new_empty((ranks, *out.shape))
                lses = lse_out.new_empty((ranks, *lse_out.shape))
                unpack(arrived, [outputs.flatten(0, 1), lses.flatten(0, 1)])
                _merge_in_torch(outputs, lses, out, lse_out)

            return merge

        moves = part if shares == 1 else part.part("all_to_all_single")
        return [Composition([moves], build, passes=2 * ranks + 12)]


def _merge_in_torch(outputs: Tensor, lses: Tensor, output: Tensor, lse: Tensor) -> None:
    """The first two are stacked by rank."""
    absent = lses.isinf()
    largest = lses.masked_fill(absent, -math.inf).amax(0)
    weights = (lses - largest).double().exp().float().masked_fill(absent, 0)
    wide = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
    terms = weights[..., None] * wide.masked_fill(absent[..., None], 0)
    weighted, total = (sum(each, torch.zeros_like(each[0])) for each in (terms, weights))
    output.copy_(weighted / total.masked_fill(total == 0, 1)[..., None])
    torch.add(largest, total.double().log().float(), out=lse)


_MERGE = MergeAttention("merge_attention")
