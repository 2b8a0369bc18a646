"""The local steps around the plain dispatch and combine: a kernel each, or else torch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from commkit.core.call import Call, Runner
from commkit.core.experts import MOST_SORTED_EXPERTS, Dispatched, experts_of
from commkit.core.numerics import reduce_in_order
from commkit.core.op import Site
from commkit.core.packing import row_bytes
from commkit.core.tensors import as_bytes


def _by_token(call: Call) -> Call:
    """The call of a step, which has a row for each token of each rank."""
    return Call(call.op, call.dtype, 1, call.ranks * call.rows, call.columns)


def _worth_a_look(is_used: Tensor) -> Tensor:
    """The places that are used. A GPU takes all, as a graph cannot tell the host how many."""
    if is_used.is_cuda:
        return torch.arange(len(is_used), device=is_used.device)
    return is_used.nonzero()[:, 0]


def sorting_step(call: Call, site: Site) -> Callable[[Dispatched, Dispatched], object]:
    """From the plain rows to those by expert."""
    experts = experts_of(site.rank, call.shared.num_experts, call.ranks)
    kernel = site.local_kernel(_by_token(call), "sort_by_expert")
    fits = len(experts) <= MOST_SORTED_EXPERTS
    return partial(kernel if kernel and fits else _sort_in_torch, experts)


def _sort_in_torch(experts: range, plain: Dispatched, out: Dispatched) -> None:
    assert out.weights is not None and out.offsets is not None and out._places is not None
    tokens = _worth_a_look((plain.expert_ids >= 0).any(1))
    ids, top_k = plain.expert_ids[tokens], plain.expert_ids.shape[1]
    same = ids[:, :, None] == ids[:, None, :]
    has_row = (ids >= experts.start) & (ids < experts.stop) & ~same.tril(-1).any(2)
    terms = same.float()
    if plain.weights is not None:
        terms = torch.where(same, plain.weights[tokens][:, None, :], 0)
    weights = reduce_in_order(terms.unbind(2))

    keys, order = ids.masked_fill(~has_row, experts.stop).flatten().sort(stable=True)
    ends = torch.arange(experts.start + 1, experts.stop + 1, device=ids.device, dtype=torch.int32)
    out.offsets.copy_(torch.searchsorted(keys, ends))
    rows = order[_worth_a_look(keys < experts.stop)[: len(out.tensor)]]
    sources, count = tokens[rows // top_k], len(rows)
    out.expert_ids.fill_(-1)[:count, 0] = keys[:count].masked_fill(keys[:count] == experts.stop, -1)
    out.weights[:count, 0] = weights.flatten()[rows]
    for source, target in ((plain.tensor, out.tensor), (plain.scale, out.scale)):
        if source is not None and target is not None:
            torch.index_select(_as_byte_rows(source), 0, sources, out=_as_byte_rows(target)[:count])

    places = order.argsort().view(ids.shape).sort(1).values
    is_used = torch.arange(top_k, device=ids.device) < has_row.sum(1, keepdim=True)
    out._places.fill_(-1).index_copy_(0, tokens, places.masked_fill(~is_used, -1).int())


def _as_byte_rows(x: Tensor) -> Tensor:
    return as_bytes(x).view(len(x), row_bytes(x))


def weighing_step(call: Call, site: Site) -> Runner:
    """From the experts' rows, their weights and their places, to a row for each token."""
    return site.local_kernel(_by_token(call), "weigh_experts") or _weigh_in_torch


def _weigh_in_torch(x: Tensor, weights: Tensor, places: Tensor, out: Tensor) -> None:
    if not len(x):
        return
    tokens, wide = _worth_a_look(places[:, 0] >= 0), torch.promote_types(x.dtype, torch.float32)
    total = x.new_zeros((len(tokens), x.shape[1]), dtype=wide)
    for rows in places[tokens].unbind(1):
        some = _worth_a_look(rows >= 0)
        rows = rows[some]
        total[some] += torch.where(rows[:, None] >= 0, x[rows].to(wide) * weights[rows], 0)
    out.index_copy_(0, tokens, total.to(x.dtype))
