"""Which rank holds an expert, and what `moe_dispatch` returns."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from commkit.core.call import PACKET_BYTES, Call
from commkit.core.shapes import ceil_div

BAD_ID = 2  # in place of a destination's 0 or 1; csrc/protocol/routes.cuh
MOST_SORTED_EXPERTS = 2048  # of one rank, for the kernel that sorts by expert


@dataclass
class Dispatched:
    """Every rank's tokens for this rank's experts.

    Token t of rank s is row `s * max_tokens + t`. By expert, a token has a row for each of its
    experts here, and `offsets` says where each expert's rows end. In a row that was not delivered
    the ids are -1, and the rest is unspecified.
    """

    tensor: Tensor
    expert_ids: Tensor
    weights: Tensor | None = None
    scale: Tensor | None = None
    offsets: Tensor | None = None
    # For moe_combine, and apart from the ids, which callers edit: uint8 [tokens, ranks].
    _received: Tensor | None = field(default=None, repr=False, kw_only=True)
    _sent: Tensor | None = field(default=None, repr=False, kw_only=True)
    # By expert: int32 [W * M, K], each token's rows in the order of their experts, and then -1.
    _places: Tensor | None = field(default=None, repr=False, kw_only=True)
    _group: Any = field(default=None, repr=False, kw_only=True)


def experts_of(rank: int, experts: int, ranks: int) -> range:
    fewest, fuller = divmod(experts, ranks)
    first = rank * fewest + min(rank, fuller)
    return range(first, first + fewest + (rank < fuller))


def destinations_of(ids: Tensor, experts: int, ranks: int) -> Tensor:
    """For each token and rank: 1 if the token goes there, 0 if not, or BAD_ID."""
    ids, each = ids.long(), torch.arange(ranks + 1, device=ids.device)
    firsts = each * (experts // ranks) + each.clamp(max=experts % ranks)
    holds = (firsts[:-1] <= ids[..., None]) & (ids[..., None] < firsts[1:])
    is_bad = ((ids < -1) | (ids >= experts)).any(1, keepdim=True)
    return holds.any(1).to(torch.uint8).masked_fill(is_bad, BAD_ID)


def token_packets(call: Call) -> int:
    """The packets of a dispatched row."""
    bits = 8 * call.dtype.itemsize
    if call.fusion:
        bits = 4 if call.fusion.quantiser.path == "quant/nvfp4" else 8
    return ceil_div(call.columns * bits, 8 * PACKET_BYTES)
