"""sharded_argmax."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from commkit.backends.base import BackendLike
from commkit.core.call import PACKET_BYTES, Call, Own, Place, Runner, Shared
from commkit.core.checks import REAL_DTYPES, check_tensor, whole_number
from commkit.core.op import Composition, Described, Inputs, Op, Output, Site, Traffic
from commkit.core.packing import gather_of_rows, gather_rows
from commkit.dispatch.entry import run
from commkit.group.membership import GroupLike

_MAX_WIDTH = 1 << 31
_MAX_START = 1 << 61
_NO_INDEX = torch.iinfo(torch.int64).max  # of a rank without columns, so that it loses each tie


class VocabOptions(NamedTuple):
    vocab_start: int


def sharded_argmax(
    logits: Tensor, vocab_start: int, group: GroupLike = None, *, backend: BackendLike = None
) -> tuple[Tensor, Tensor]:
    """Returns each row's largest value over all ranks' columns, as fp32 [T], and its int64 index.

    `logits` is this rank's [T, V] columns of floats, which start at `vocab_start`. V may differ
    between the ranks, or be 0. As in `torch.max`, the lowest index wins a tie, and NaN is the
    largest. `group` and `backend` are as in `all_reduce`.
    """
    options = VocabOptions(whole_number("vocab_start", vocab_start))
    values, indices = run(_ARGMAX, group, backend, (logits,), (None, None), options)
    return values, indices


def checked_columns(logits: Tensor, start: int) -> Own:
    _, width = check_tensor("logits", logits, shape="TV", dtypes=REAL_DTYPES).shape
    if width > _MAX_WIDTH:
        raise ValueError(f"logits must have at most {_MAX_WIDTH} columns, not {width}")
    if not 0 <= start <= _MAX_START:
        raise ValueError(f"vocab_start must lie in [0, 2**61], not {start}")
    return Own(vocab_start=start, vocab_width=width)


class ShardedArgmax(Op[VocabOptions]):
    """Ranks differ in their widths, so the call has one column."""

    options_type = VocabOptions
    output_names = ("values", "indices")

    def describe(self, place: Place, inputs: Inputs, options: VocabOptions) -> Described:
        (logits,) = inputs
        own, tokens = checked_columns(logits, options.vocab_start), logits.shape[0]
        call = Call(
            self.name, logits.dtype, place.size, tokens, 1, shared=Shared((tokens,)), own=own
        )
        return call, (Output((tokens,), torch.float32), Output((tokens,), torch.int64))

    def traffic(self, call: Call) -> Traffic:
        return Traffic(1, PACKET_BYTES * call.rows * (call.ranks - 1))

    def compositions(self, call: Call) -> list[Composition]:
        """A gather of each rank's candidates."""

        def build(site: Site, gather: Runner) -> Runner:
            def choose(logits: Tensor, values: Tensor, indices: Tensor) -> None:
                own = _candidates(logits, call.own.vocab_start)
                each, at = (x.new_empty((call.ranks, call.rows)) for x in own)
                gather_rows(gather, call.rows, own, (each.view(-1), at.view(-1)))
                loses = (each != each.amax(0)) & ~each.isnan()
                lowest, winner = at.masked_fill(loses, _NO_INDEX).min(0)
                values.copy_(each.gather(0, winner[None])[0])
                indices.copy_(lowest.masked_fill(lowest == _NO_INDEX, -1))

            return choose

        return [Composition([gather_of_rows((8, 8), (call.rows,) * call.ranks)], build, passes=16)]


def _candidates(logits: Tensor, start: int) -> tuple[Tensor, Tensor]:
    if logits.shape[1]:
        values, columns = logits.max(1)
        return values.double(), columns + start
    values = logits.new_full((len(logits),), -math.inf, dtype=torch.float64)
    return values, torch.full_like(values, _NO_INDEX, dtype=torch.int64)


_ARGMAX = ShardedArgmax("sharded_argmax")
