"""moe_dispatch and moe_combine on plain collectives.

On a GPU every size is `max_tokens`, so that a graph can replay them. On the CPU only tokens travel.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from commkit.core.call import Call, Own, Runner
from commkit.core.experts import BAD_ID, destinations_of, experts_of
from commkit.core.numerics import reduce_in_order
from commkit.core.op import Site
from commkit.core.packing import gather_of_rows, gather_rows, pack, row_bytes, unpack
from commkit.fusions.operands import FusedInputs
from commkit.fusions.params import FusedOutput
from commkit.fusions.steps import local_step
from commkit.ops.all_to_all import NOMINAL_ROWS


def by_a_gather(call: Call, site: Site, gather: Runner) -> Runner:
    """Every rank gathers all tokens, and hides those that are not for it."""
    most, ranks, experts = call.rows, call.ranks, call.shared.num_experts
    is_on_cpu = site.device.type == "cpu"
    quantise = call.fusion and local_step(call._replace(widths=()), site, most, call.fusion)
    gather_tokens = (
        _gather_of_tokens(call, site) if is_on_cpu else partial(gather_rows, gather, most)
    )

    def quantised(
        x: Tensor, given: Tensor | None, rows_out: Tensor, scale_out: Tensor | None
    ) -> FusedOutput:
        assert quantise
        if not is_on_cpu:
            x = torch.nn.functional.pad(x, (0, 0, 0, most - len(x)))
        out = FusedOutput(quant=rows_out.new_empty((len(x), rows_out.shape[1])))
        if scale_out is not None:
            out.scale = scale_out.new_empty((len(x), scale_out.shape[1]))
        quantise(FusedInputs(x, quant_scale=given), out)
        return out

    def dispatch(
        ids: Tensor, weights: Tensor | None, scale: Tensor | None, x: Any, *outputs: Any
    ) -> None:
        *targets, received, sent = outputs
        ids_out, _, scale_out, rows_out = targets
        if quantise:
            out = quantised(x, scale, rows_out, scale_out)
            x, scale = out.quant, out.scale
        sent.copy_(destinations_of(ids, experts, ranks))
        narrow = ids.int().masked_fill((sent != 1).all(1, keepdim=True), -1)
        own = [each for each in (narrow, weights, scale, x) if each is not None]
        gather_tokens(own, [each for each in targets if each is not None])
        own_experts = experts_of(site.rank, experts, ranks)
        comes = ((ids_out >= own_experts.start) & (ids_out < own_experts.stop)).any(1, keepdim=True)
        ids_out.masked_fill_(~comes, -1)
        received.copy_(comes.view(ranks, most).T)

    return dispatch


def _gather_of_tokens(call: Call, site: Site) -> Callable[[list[Tensor], list[Tensor]], None]:
    """Rank s's tokens go to the rows from `s * max_tokens`. The other rows get only ids of -1."""
    most, ranks = call.rows, call.ranks
    gather_counts = site.bind(Call("token_all_gather", torch.int64, ranks, ranks, 1, (1,) * ranks))
    bind = lru_cache(64)(site.bind)

    def run(inputs: list[Tensor], outputs: list[Tensor]) -> None:
        table = torch.empty((ranks, 1), dtype=torch.int64, device="cpu")
        gather_counts(table.new_full((1, 1), len(inputs[0])), table)
        counts = tuple(table.view(-1).tolist())
        outputs[0].fill_(-1)
        if not any(counts):
            return
        part = gather_of_rows(list(map(row_bytes, inputs)), counts)
        whole = torch.empty((part.rows, part.columns), dtype=torch.uint8, device="cpu")
        bind(part)(pack(inputs, counts[site.rank]), whole)
        for rank, rows in enumerate(whole.split(list(counts))):
            unpack(rows, [x[rank * most : rank * most + len(rows)] for x in outputs])

    return run


def by_an_all_to_all(call: Call, site: Site, trade: Runner) -> Runner:
    """All rows go back as they are, so the sum is exact on every provider."""
    ranks, most = call.ranks, call.rows
    bind = lru_cache(64)(site.bind)

    def all_rows(x: Tensor, received: Tensor, sent: Tensor) -> Tensor:
        returned = torch.empty_like(x)
        trade(x, returned)
        rows = returned.view(ranks, most, -1)[:, : len(sent)]
        return rows.masked_fill_(sent.T[..., None] != 1, 0)

    def delivered_rows(x: Tensor, received: Tensor, sent: Tensor) -> Tensor:
        goes_back, comes_back = received.T == 1, sent.T == 1
        own = Own(sent=tuple(goes_back.sum(1).tolist()), received=tuple(comes_back.sum(1).tolist()))
        part = call.part("all_to_all_single", rows=NOMINAL_ROWS, has_splits=True, own=own)
        returned = x.new_empty((sum(own.received), call.columns))
        bind(part)(x.index_select(0, goes_back.flatten().nonzero()[:, 0]), returned)
        rows = x.new_zeros((ranks * len(sent), call.columns))
        rows.index_copy_(0, comes_back.flatten().nonzero()[:, 0], returned)
        return rows.view(ranks, len(sent), call.columns)

    rows_by_rank = delivered_rows if site.device.type == "cpu" else all_rows

    def combine(x: Tensor, received: Tensor, sent: Tensor, out: Tensor) -> None:
        total = reduce_in_order(rows_by_rank(x, received, sent).unbind())
        out.copy_(total.masked_fill_(sent[:, :1] == BAD_ID, torch.nan))

    return combine
