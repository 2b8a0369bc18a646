"""What moe_dispatch and moe_combine share. Their calls have `max_tokens` rows."""

import math
from ctypes import Structure
from dataclasses import replace

import torch
from torch import Tensor

from commkit.call import Call, ceil_div, round_up
from commkit.cases import Case, Problem
from commkit.errors import UnsupportedError
from commkit.kernels import tilings
from commkit.kernels.kernel import WARP, Tiling
from commkit.kernels.plans import Target
from commkit.ops import direct
from commkit.ops.several import RowsOp


def set_routes(args: Structure, received: Tensor, sent: Tensor) -> None:
    args.received, args.max_tokens = received.data_ptr(), received.shape[0]
    args.sent, args.tokens = sent.data_ptr(), sent.shape[0]


def require_few_ranks(target: Target) -> None:
    if target.ranks > WARP:
        raise UnsupportedError(f"its kernel takes up to {WARP} ranks")


def token_tiling(target: Target, tokens: int, packets: int, crowded: Tiling | None) -> Tiling:
    """For tokens of so many packets, each cut into tiles of its own.

    Among more ranks a tile waits longer for its peers, so several waves get `crowded`, which has
    more blocks. These and the direct kernels' tilings were measured on one H200 under MPS.
    """
    choices = [held for held in tilings.packet_choices() if held < 2 * ceil_div(packets, 128)]
    choices = choices[target.ranks <= 2 and len(choices) > 1 :]
    tiling = tilings.flat_tiling(target.hardware, tokens * packets, choices, target.ranks)
    if crowded and not tiling.one_row and crowded.packets in choices:
        tiling = crowded
    return evened(tiling, packets)


def evened(tiling: Tiling, packets: int) -> Tiling:
    """The smallest tile that cuts a token into as few pieces.

    Ids and weights put most tokens just over a power of two, and a block may only ever get the
    last piece of its tokens.
    """
    share = ceil_div(packets, ceil_div(packets, tiling.row_packets))
    helds = range(1, tiling.packets + 1)
    shapes = [(max(2 * WARP, round_up(ceil_div(share, held), WARP)), held) for held in helds]
    fitting = [shape for shape in shapes if shape[0] <= tiling.threads]
    threads, held = min(fitting, key=math.prod)
    return replace(tiling, threads=threads, packets=held)


def draw_ids(problem: Problem) -> list[Tensor]:
    """A case's shape is (max_tokens, H), and its one width the top-k."""
    case = problem.case
    (top_k,), dtype = case.widths, torch.int64 if case.options.get("long_ids") else torch.int32
    low = int(case.options.get("lowest", 0))
    high = int(case.options.get("highest", case.experts - 1))
    return [problem.integers((count, top_k), low, high + 1, dtype) for count in problem.counts]


class MoeOp(RowsOp):
    provided = False  # a provider's method could not know the private routes

    def protocols(self, call: Call) -> tuple[str, ...]:
        return (direct.DIRECT,)

    def workload(self, tokens: int, hidden: int, dtype: torch.dtype, ranks: int) -> Case:
        return Case(self.name, (tokens, hidden), dtype, (tokens,) * ranks, widths=(8,), experts=256)

    def routings(self, ranks: int) -> list[Case]:
        """An even one; idle ranks, with ids that are none or bad; all tokens to one rank."""
        uneven, bad = ((7, 0, 2) * ranks)[:ranks], {"lowest": -2, "highest": 11, "long_ids": 1}
        return [
            self.workload(3, 1024, torch.bfloat16, ranks),
            Case(
                self.name,
                (8, 37),
                torch.float16,
                uneven,
                widths=(2,),
                experts=11,
                options=dict(bad),
            ),
            Case(
                self.name,
                (7, 1032),
                torch.float32,
                uneven,
                widths=(32,),
                experts=1,
                options={"lowest": -1},
            ),
        ]
