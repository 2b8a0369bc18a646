"""sharded_topk."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from commkit.backends.base import BackendLike
from commkit.core.call import Call, Place, Runner, Shared
from commkit.core.checks import whole_number
from commkit.core.op import Composition, Described, Inputs, Op, Output, Site, Traffic
from commkit.dispatch.entry import run
from commkit.group.membership import GroupLike
from commkit.ops.sharded_argmax import checked_columns

_MAX_K = 1 << 20
_NO_INDEX = torch.iinfo(torch.int64).max  # of a missing column, so that it loses each tie


class TopkOptions(NamedTuple):
    k: int
    vocab_start: int


def sharded_topk(
    logits: Tensor,
    k: int,
    vocab_start: int,
    group: GroupLike = None,
    *,
    backend: BackendLike = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each row's k largest values over all ranks' columns, their indices, and its lse.

    `logits` is this rank's [T, V] columns, as in `sharded_argmax`. The values are fp32 [T, k] in
    descending order, the indices int64 [T, k], and the log-sum-exp fp32 [T], so that
    `values - lse[:, None]` are log-probabilities. The lowest index wins a tie, and NaN is the
    largest. Where a row has fewer than k columns, the rest are -inf and -1. All ranks get the same
    bits. `group` and `backend` are as in `all_reduce`.
    """
    options = TopkOptions(whole_number("k", k), whole_number("vocab_start", vocab_start))
    values, indices, lse = run(_TOPK, group, backend, (logits,), (None, None, None), options)
    return values, indices, lse


class ShardedTopk(Op[TopkOptions]):
    """Ranks differ in their widths, so the call has k columns."""

    options_type = TopkOptions
    output_names = ("values", "indices", "lse")

    def describe(self, place: Place, inputs: Inputs, options: TopkOptions) -> Described:
        (logits,), k = inputs, options.k
        own, tokens = checked_columns(logits, options.vocab_start), logits.shape[0]
        if not 0 < k <= _MAX_K:
            raise ValueError(f"k must lie in [1, 2**20], not {k}")
        shape = tokens, k
        call = Call(self.name, logits.dtype, place.size, tokens, k, shared=Shared(shape), own=own)
        lse = Output((tokens,), torch.float32)
        return call, (Output(shape, torch.float32), Output(shape, torch.int64), lse)

    def traffic(self, call: Call) -> Traffic:
        return Traffic(1, 8 * _words(call.columns) * call.rows * (call.ranks - 1))

    def compositions(self, call: Call) -> list[Composition]:
        """A gather of each rank's candidates."""
        ranks, tokens, words = call.ranks, call.rows, _words(call.columns)
        part = Call(
            "token_all_gather", torch.int64, ranks, ranks * tokens, words, (tokens,) * ranks
        )

        def build(site: Site, gather: Runner) -> Runner:
            in_torch = partial(_find_candidates, call.own.vocab_start)
            find = site.local_kernel(call, "topk_candidates") or in_torch
            merge = site.local_kernel(call, "topk_merge") or _merge

            def choose(logits: Tensor, values: Tensor, indices: Tensor, lse: Tensor) -> None:
                own, everyone = (
                    indices.new_empty((tokens, words)),
                    indices.new_empty((part.rows, words)),
                )
                find(logits, own)
                gather(own, everyone)
                merge(everyone, values, indices, lse)

            return choose

        return [Composition([part], build, passes=2)]


def _words(k: int) -> int:
    """The 64-bit words of a rank's candidates for a token; see csrc/protocol/candidates.cuh."""
    return 2 * k + 2


def _descending(values: Tensor) -> Tensor:
    """Each row's order. A GPU's sort would tell the two zeros apart, and NaNs by their sign."""
    keys = (values + 0.0).masked_fill(values.isnan(), math.nan)
    return keys.argsort(dim=1, descending=True, stable=True)


def _find_candidates(start: int, logits: Tensor, own: Tensor) -> None:
    k, numbers = own.shape[1] // 2 - 1, own.view(torch.float64)
    columns = _descending(logits)[:, :k]
    own[:, :k], numbers[:, k:] = _NO_INDEX, -math.inf
    own[:, : columns.shape[1]] = columns + start
    numbers[:, k : k + columns.shape[1]] = logits.gather(1, columns)
    numbers[:, 2 * k] = logits.to(torch.promote_types(logits.dtype, torch.float32)).logsumexp(1)


def _merge(everyone: Tensor, values: Tensor, indices: Tensor, lse: Tensor) -> None:
    tokens, k = values.shape
    by_token = everyone.view(-1, tokens, _words(k)).transpose(0, 1)
    numbers = by_token.view(torch.float64)
    at, by_index = by_token[..., :k].flatten(1).sort(dim=1, stable=True)
    each = numbers[..., k : 2 * k].flatten(1).gather(1, by_index)
    best = _descending(each)[:, :k]
    values.copy_(each.gather(1, best))
    torch.gather(at, 1, best, out=indices)
    indices.masked_fill_(indices == _NO_INDEX, -1)
    lse.copy_(numbers[..., 2 * k].logsumexp(1))


_TOPK = ShardedTopk("sharded_topk")
