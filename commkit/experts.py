"""Which rank holds an expert, and what `moe_dispatch` returns."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

BAD_ID = 2  # in place of a route's 0 or 1; csrc/protocol/routes.cuh


@dataclass
class Dispatched:
    """Every rank's tokens for this rank's experts. Token t of rank s is row `s * max_tokens + t`.

    In a row that was not delivered the ids are -1, and the rest is unspecified.
    """

    tensor: Tensor
    expert_ids: Tensor
    weights: Tensor | None = None
    scale: Tensor | None = None
    # For moe_combine. The routes are uint8 [tokens, ranks], apart from the ids, which callers edit.
    _received: Tensor | None = field(default=None, repr=False, kw_only=True)
    _sent: Tensor | None = field(default=None, repr=False, kw_only=True)
    _group: Any = field(default=None, repr=False, kw_only=True)


def routes_of(ids: Tensor, experts: int, ranks: int) -> Tensor:
    """For each token and rank: 1 if the token goes there, 0 if not, or BAD_ID."""
    ids, each = ids.long(), torch.arange(ranks + 1, device=ids.device)
    firsts = each * (experts // ranks) + each.clamp(max=experts % ranks)
    holds = (firsts[:-1] <= ids[..., None]) & (ids[..., None] < firsts[1:])
    is_bad = ((ids < -1) | (ids >= experts)).any(1, keepdim=True)
    return holds.any(1).to(torch.uint8).masked_fill(is_bad, BAD_ID)
