"""Which rank holds an expert, and what `moe_dispatch` returns."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from commkit.core.call import PACKET_BYTES, Call
from commkit.core.shapes import ceil_div

BAD_ID = 2  # in place of a destination's 0 or 1; csrc/protocol/routes.cuh


@dataclass
class Dispatched:
    """Every rank's tokens for this rank's experts. Token t of rank s is row `s * max_tokens + t`.

    In a row that was not delivered the ids are -1, and the rest is unspecified.
    """

    tensor: Tensor
    expert_ids: Tensor
    weights: Tensor | None = None
    scale: Tensor | None = None
    # For moe_combine, and apart from the ids, which callers edit: uint8 [tokens, ranks].
    _received: Tensor | None = field(default=None, repr=False, kw_only=True)
    _sent: Tensor | None = field(default=None, repr=False, kw_only=True)
    _group: Any = field(default=None, repr=False, kw_only=True)


def destinations_of(ids: Tensor, experts: int, ranks: int) -> Tensor:
    """For each token and rank: 1 if the token goes there, 0 if not, or BAD_ID."""
    ids, each = ids.long(), torch.arange(ranks + 1, device=ids.device)
    firsts = each * (experts // ranks) + each.clamp(max=experts % ranks)
    holds = (firsts[:-1] <= ids[..., None]) & (ids[..., None] < firsts[1:])
    is_bad = ((ids < -1) | (ids >= experts)).any(1, keepdim=True)
    return holds.any(1).to(torch.uint8).masked_fill(is_bad, BAD_ID)


def token_packets(call: Call) -> int:
    """The packets of a dispatched row. A quantiser makes each element one byte."""
    element_bytes = 1 if call.fusion else call.dtype.itemsize
    return ceil_div(call.columns * element_bytes, PACKET_BYTES)
