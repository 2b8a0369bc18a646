"""moe_combine."""

from typing import NamedTuple

import torch
from torch import Tensor

from commkit.backends.base import BackendLike
from commkit.core.call import Call, Place, Runner, Shared
from commkit.core.checks import REAL_DTYPES, check_tensor, check_width
from commkit.core.experts import BAD_ID, Dispatched
from commkit.core.numerics import reduce_in_order
from commkit.core.op import Composition, Described, Inputs, Op, Output, Site, Traffic
from commkit.dispatch.entry import run


class NoOptions(NamedTuple):
    pass


def moe_combine(
    expert_output: Tensor,
    dispatched: Dispatched,
    *,
    out: Tensor | None = None,
    backend: BackendLike = None,
) -> Tensor:
    """Returns this rank's [T, H] tokens, each the sum of its rows on the ranks that it went to.

    Args:
        expert_output: [W * M, H] floats, a row for each of `dispatched`, with the weights applied.
            Rows that were not delivered are never used.
        dispatched: what `moe_dispatch` returned, which also gives the group.

    A token without experts comes back as zeros, and one with a bad id as NaN.
    """
    if not isinstance(dispatched, Dispatched):
        raise TypeError(f"dispatched must be a Dispatched, not {type(dispatched).__name__}")
    if dispatched._sent is None:
        raise ValueError("dispatched must have come from moe_dispatch, or have been its out")
    inputs = expert_output, dispatched._received, dispatched._sent
    return run(_COMBINE, dispatched._group, backend, inputs, (out,), _NO_OPTIONS)[0]


class MoeCombine(Op[NoOptions]):
    """The call has `max_tokens` rows."""

    options_type = NoOptions

    def describe(self, place: Place, inputs: Inputs, options: NoOptions) -> Described:
        x, received, sent = inputs
        most, ranks = received.shape
        if ranks != place.size:
            raise ValueError(f"dispatched is from a group of {ranks}, which now has {place.size}")
        shape = ranks * most, "H"
        _, hidden = check_tensor(
            "expert_output", x, shape=shape, dtypes=REAL_DTYPES, device=sent.device
        ).shape
        check_width("expert_output", hidden)
        call = Call(self.name, x.dtype, ranks, most, hidden, shared=Shared(tuple(x.shape)))
        return call, (Output((sent.shape[0], hidden), x.dtype),)

    def traffic(self, call: Call) -> Traffic:
        return Traffic(1, call.nbytes * (call.ranks - 1))

    def compositions(self, call: Call) -> list[Composition]:
        """All rows go back as they are, so the sum is exact on every provider."""
        ranks, most = call.ranks, call.rows
        part = call.part("all_to_all_single", rows=ranks * most, counts=(most,) * ranks)

        def build(site: Site, trade: Runner) -> Runner:
            def combine(x: Tensor, received: Tensor, sent: Tensor, out: Tensor) -> None:
                returned = torch.empty_like(x)
                trade(x, returned)
                rows = returned.view(ranks, most, -1)[:, : len(sent)]
                total = reduce_in_order(rows.masked_fill_(sent.T[..., None] != 1, 0).unbind())
                out.copy_(total.masked_fill_(sent[:, :1] == BAD_ID, torch.nan))

            return combine

        return [Composition([part], build, passes=2 * ranks + 6)]

    def direct_operands(self, inputs: Inputs, outs: Inputs, options: NoOptions) -> Inputs:
        expert_output, _, _ = inputs
        return (expert_output,)


_NO_OPTIONS = NoOptions()
_COMBINE = MoeCombine("moe_combine")
