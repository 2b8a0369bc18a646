"""MoE's round trip, for compare.py: dispatch and combine around experts that return their input."""

import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

import commkit

EXPERTS, TOP_K = 256, 8
Run = Callable[[], Tensor]


class RoundTrip:
    """This rank's tokens. If `is_skewed`, half of each token's choices are on the first rank."""

    def __init__(self, tokens: int, hidden: int, dtype: torch.dtype, is_skewed: bool) -> None:
        self.ranks, device = dist.get_world_size(), "cuda" if torch.cuda.is_available() else "cpu"
        self.per_rank, generator = -(-EXPERTS // self.ranks), torch.Generator()
        scores = torch.rand((tokens, EXPERTS), generator=generator.manual_seed(dist.get_rank()))
        ids = scores.topk(TOP_K).indices
        if is_skewed:
            first, rest = scores[:, : self.per_rank], scores[:, self.per_rank :]
            halves = first.topk(TOP_K // 2).indices, rest.topk(TOP_K // 2).indices + self.per_rank
            ids = torch.cat(halves, 1)
        self.ids, self.weights = ids.to(device, torch.int32), scores.gather(1, ids).to(device)
        self.x = torch.randn((tokens, hidden), generator=generator).to(device, dtype)

    def holds(self, rank: int, ids: Tensor) -> Tensor:
        """For each token, whether the rank has any of its experts."""
        experts = torch.arange(EXPERTS, device=ids.device).tensor_split(self.ranks)[rank]
        return torch.isin(ids, experts).any(1, keepdim=True)

    def expected(self, rank: int) -> Tensor:
        return self.x.float() * sum(self.holds(each, self.ids) for each in range(self.ranks))


class ByExpert(RoundTrip):
    """Each of a token's experts gets a row, and the weights are applied."""

    def expected(self, rank: int) -> Tensor:
        return self.x.float() * self.weights.sum(1, keepdim=True)


def permuted_in_torch(trip: RoundTrip) -> Run:
    """The plain round trip, with the glue that gives rows by expert and that a graph can hold."""
    first = dist.get_rank() * trip.per_rank
    ends = torch.arange(1, trip.per_rank + 1, dtype=torch.int32, device=trip.x.device)

    def run() -> Tensor:
        sizes = {"num_experts": EXPERTS, "max_tokens": len(trip.x)}
        got = commkit.moe_dispatch(trip.x, trip.ids, trip.weights, **sizes)
        local = got.expert_ids - first
        is_ours = (local >= 0) & (local < trip.per_rank)
        keys, order = local.masked_fill(~is_ours, trip.per_rank).flatten().sort(stable=True)
        rows, _offsets = got.tensor[order // TOP_K], torch.searchsorted(keys, ends)
        by_token = rows[order.argsort()].view(*local.shape, -1)
        weights = torch.where(is_ours, got.weights, 0).to(rows.dtype)
        return commkit.moe_combine(torch.bmm(weights[:, None], by_token)[:, 0], got)

    return run


def _experts_once(
    dispatch: Callable[[], Any], experts: Callable[[Any], object], combine: Callable[[Any], Tensor]
) -> Run:
    """The experts run only in the first call, which is the one that is checked."""
    pending = [experts]

    def run() -> Tensor:
        received = dispatch()
        if pending:
            pending.pop()(received)
        return combine(received)

    return run


def on_commkit(trip: RoundTrip, is_direct: bool) -> Run:
    sizes, out = {"num_experts": EXPERTS, "max_tokens": len(trip.x)}, None
    by_expert = isinstance(trip, ByExpert)
    parts = trip.x, trip.ids, trip.weights
    if is_direct:
        rows = trip.ranks * len(trip.x)
        out = commkit.Dispatched(*(commkit.empty((rows, x.shape[1]), x.dtype) for x in parts))

    def run() -> Tensor:
        received = commkit.moe_dispatch(*parts, **sizes, by_expert=by_expert, out=out)
        return commkit.moe_combine(received.tensor, received)

    return run


def by_gather_and_scatter(trip: RoundTrip) -> Run:
    counts = [len(trip.x)] * trip.ranks
    return _experts_once(
        lambda: commkit.token_all_gather((trip.x, trip.ids, trip.weights), None, counts),
        lambda got: got[0].mul_(trip.holds(dist.get_rank(), got[1])),
        lambda got: commkit.token_reduce_scatter(got[0], None, counts),
    )


@functools.cache
def _flashinfer_all_to_all(tokens: int, hidden: int, protocol: str, pdl: bool) -> Any:
    from flashinfer import moe_ep
    from flashinfer.comm.mnnvl import MnnvlMemory

    world = moe_ep.BootstrapConfig(
        dist.get_world_size(),
        dist.get_rank(),
        process_group=dist.group.WORLD,
        device=torch.cuda.current_device(),
    )
    sizes = moe_ep.MoEEpCommParams(EXPERTS, TOP_K, tokens, hidden)
    config = moe_ep.NVLinkOneSidedConfig(sync_protocol=protocol, enable_pdl=pdl, timeout_sec=5)
    with mock.patch.object(MnnvlMemory, "supports_mnnvl", return_value=True):  # on one GPU
        return moe_ep.NVLinkOneSidedAlltoAll(world, sizes, config)


def on_flashinfer(trip: RoundTrip, algorithm: str, pdl: bool) -> Run:
    """`in_place` has the experts write into its workspace, which spares the combine a copy."""
    protocol, _, in_place = algorithm.partition(" ")
    theirs = _flashinfer_all_to_all(*trip.x.shape, protocol, pdl)

    def results(got: Any) -> Tensor:
        return theirs.get_combine_input_buffer(trip.x.dtype) if in_place else got.hidden_states

    return _experts_once(
        lambda: theirs.dispatch(
            trip.x, trip.ids, trip.weights, runtime_max_tokens_per_rank=len(trip.x)
        ),
        lambda got: results(got).copy_(got.hidden_states),
        lambda got: theirs.combine(results(got)),
    )
