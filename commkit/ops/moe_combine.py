"""moe_combine."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from commkit.backends.base import BackendLike
from commkit.core.call import Call, Place, Runner, Shared
from commkit.core.checks import REAL_DTYPES, check_tensor, check_width
from commkit.core.experts import Dispatched
from commkit.core.op import Composition, Described, Inputs, Op, Output, Site, Traffic
from commkit.dispatch.entry import run
from commkit.ops.by_expert import weighing_step
from commkit.ops.moe_exchanges import by_an_all_to_all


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
            After `by_expert=True` it is [R, H] without them, and `dispatched.weights` are applied
            here. Rows that were not delivered are never used.
        dispatched: what `moe_dispatch` returned, which also gives the group.

    A token without experts comes back as zeros, and one with a bad id as NaN.
    """
    if not isinstance(dispatched, Dispatched):
        raise TypeError(f"dispatched must be a Dispatched, not {type(dispatched).__name__}")
    if dispatched._sent is None:
        raise ValueError("dispatched must have come from moe_dispatch, or have been its out")
    inputs = expert_output, dispatched._received, dispatched._sent
    if dispatched._places is not None:
        by_expert = *inputs, dispatched.weights, dispatched._places
        return run(_BY_EXPERT, dispatched._group, backend, by_expert, (out,), _NO_OPTIONS)[0]
    return run(_COMBINE, dispatched._group, backend, inputs, (out,), _NO_OPTIONS)[0]


class MoeCombine(Op[NoOptions]):
    """The call has `max_tokens` rows."""

    options_type = NoOptions

    def describe(self, place: Place, inputs: Inputs, options: NoOptions) -> Described:
        x, received, sent, *_ = inputs
        most, ranks = received.shape
        if ranks != place.size:
            raise ValueError(f"dispatched is from a group of {ranks}, which now has {place.size}")
        shape = self._rows(inputs), "H"
        _, hidden = check_tensor(
            "expert_output", x, shape=shape, dtypes=REAL_DTYPES, device=sent.device
        ).shape
        check_width("expert_output", hidden)
        call = Call(self.name, x.dtype, ranks, most, hidden, shared=Shared((ranks * most, hidden)))
        return call, (Output((sent.shape[0], hidden), x.dtype),)

    def _rows(self, inputs: Inputs) -> int:
        _, received, _ = inputs
        return received.numel()

    def traffic(self, call: Call) -> Traffic:
        return Traffic(1, call.nbytes * (call.ranks - 1))

    def compositions(self, call: Call) -> list[Composition]:
        """All rows go back as they are, so the sum is exact on every provider."""
        ranks, most = call.ranks, call.rows
        part = call.part("all_to_all_single", rows=ranks * most, counts=(most,) * ranks)
        return [Composition([part], partial(by_an_all_to_all, call), passes=2 * ranks + 6)]

    def direct_operands(self, inputs: Inputs, outs: Inputs, options: NoOptions) -> Inputs:
        expert_output, _, _ = inputs
        return (expert_output,)


class MoeCombineByExpert(MoeCombine):
    """One local step, and then the plain combine."""

    def _rows(self, inputs: Inputs) -> int:
        _, _, sent, weights, _ = inputs
        name, fp32 = "dispatched.weights", (torch.float32,)
        return check_tensor(name, weights, shape=("R", 1), dtypes=fp32, device=sent.device).shape[0]

    def compositions(self, call: Call) -> list[Composition]:
        def build(site: Site, combine: Runner) -> Runner:
            weigh = weighing_step(call, site)

            def run(
                x: Tensor,
                received: Tensor,
                sent: Tensor,
                weights: Tensor,
                places: Tensor,
                out: Tensor,
            ) -> None:
                by_token = x.new_empty((len(places), call.columns))
                weigh(x, weights, places, by_token)
                combine(by_token, received, sent, out)

            return run

        return [Composition([call._replace(op="moe_combine")], build, passes=1)]

    def direct_operands(self, inputs: Inputs, outs: Inputs, options: NoOptions) -> Inputs:
        return ()


_NO_OPTIONS = NoOptions()
_BY_EXPERT = MoeCombineByExpert("moe_combine_by_expert", "moe_combine")
_COMBINE = MoeCombine("moe_combine")
