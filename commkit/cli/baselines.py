"""torch.distributed's collective on as many bytes as an op moves, without any fusion."""

from collections.abc import Callable
from functools import partial

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from commkit.core.call import Call
from commkit.core.shapes import ceil_div, round_up

Zeros = Callable[[int], Tensor]  # so many elements, of the call's dtype
Baseline = Callable[[], object]


def _all_reduce(call: Call, zeros: Zeros, group: ProcessGroup | None) -> Baseline:
    return partial(dist.all_reduce, zeros(call.numel), group=group)


def _sums_of_squares(call: Call, zeros: Zeros, group: ProcessGroup | None) -> Baseline:
    return _all_reduce(call._replace(columns=2), zeros, group)


def _all_gather(call: Call, zeros: Zeros, group: ProcessGroup | None) -> Baseline:
    """Also what a program would start from that lacked an op for experts or for decoding."""
    size = ceil_div(call.numel, len(call.counts) or 1)
    return partial(dist.all_gather, [zeros(size) for _ in range(call.ranks)], zeros(size), group)


def _logits(call: Call, zeros: Zeros, group: ProcessGroup | None) -> Baseline:
    return _all_gather(call._replace(columns=call.own.vocab_width), zeros, group)


def _reduce_scatter(call: Call, zeros: Zeros, group: ProcessGroup | None) -> Baseline:
    size = ceil_div(call.numel, call.ranks)
    parts = [zeros(size) for _ in range(call.ranks)]
    return partial(dist.reduce_scatter, zeros(size), parts, group=group)


def _all_to_all(call: Call, zeros: Zeros, group: ProcessGroup | None) -> Baseline:
    size = round_up(call.numel, call.ranks)
    return partial(dist.all_to_all_single, zeros(size), zeros(size), group=group)


def _broadcast(call: Call, zeros: Zeros, group: ProcessGroup | None) -> Baseline:
    return partial(dist.broadcast, zeros(call.numel), call.shared.root, group)


def _pair(call: Call, zeros: Zeros, group: ProcessGroup | None) -> Baseline:
    whole, rank = zeros(call.numel), dist.get_rank()
    if rank % 2:
        return partial(dist.recv, whole, rank - 1, group)
    if rank + 1 < dist.get_world_size():
        return partial(dist.send, whole, rank + 1, group)
    return lambda: None


BASELINES: dict[str, Callable[[Call, Zeros, ProcessGroup | None], Baseline]] = {
    "all_reduce": _all_reduce,
    "all_reduce_int8": _all_reduce,
    "all_reduce_rms_norm": _all_reduce,
    "fused_all_reduce": _all_reduce,
    "fused_parallel_qknorm": _sums_of_squares,
    "all_gather": _all_gather,
    "all_gather_into_tensor": _all_gather,
    "gather": _all_gather,
    "token_all_gather": _all_gather,
    "token_all_gather_tuple": _all_gather,
    "fused_all_gather": _all_gather,
    "merge_attention": _all_gather,
    "moe_dispatch": _all_gather,
    "moe_combine": _all_gather,
    "moe_dispatch_by_expert": _all_gather,
    "moe_combine_by_expert": _all_gather,
    "sharded_argmax": _logits,
    "sharded_topk": _logits,
    "reduce_scatter": _reduce_scatter,
    "token_reduce_scatter": _reduce_scatter,
    "fused_reduce_scatter": _reduce_scatter,
    "all_to_all_single": _all_to_all,
    "broadcast": _broadcast,
    "send": _pair,
    "recv": _pair,
}
