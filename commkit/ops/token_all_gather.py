"""token_all_gather, of one tensor or of a tuple."""

import math
from collections.abc import Sequence
from typing import NamedTuple, overload

import torch
from torch import Tensor

from commkit.backends.base import BackendLike
from commkit.core.call import Call, Place, Runner, Shared
from commkit.core.checks import check_counts, check_own_rows, check_tensor, row_counts
from commkit.core.op import Composition, Described, Inputs, Op, Output, Site, Traffic
from commkit.core.packing import gather_of_rows, gather_rows, row_bytes
from commkit.core.shapes import Shape
from commkit.core.tensors import as_bytes
from commkit.dispatch.entry import run
from commkit.group.membership import GroupLike
from commkit.ops.all_gather import gather_traffic, on_matrices, own_shard


class TokenOptions(NamedTuple):
    counts: Shape


@overload
def token_all_gather(
    tensor: Tensor,
    group: GroupLike,
    scattered_num_tokens: Sequence[int],
    backend: BackendLike = None,
    *,
    out: Tensor | None = None,
) -> Tensor: ...


@overload
def token_all_gather(
    tensor: Sequence[Tensor],
    group: GroupLike,
    scattered_num_tokens: Sequence[int],
    backend: BackendLike = None,
    *,
    out: Sequence[Tensor] | None = None,
) -> tuple[Tensor, ...]: ...


def token_all_gather(
    tensor: Tensor | Sequence[Tensor],
    group: GroupLike,
    scattered_num_tokens: Sequence[int],
    backend: BackendLike = None,
    *,
    out: Tensor | Sequence[Tensor] | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """Returns every rank's rows, in rank order, with every bit kept.

    Args:
        tensor: this rank's `scattered_num_tokens[rank]` rows, of any dtype and trailing shape. A
            tuple of such tensors is gathered in one launch, and gives a tuple.
        scattered_num_tokens: each rank's rows, the same list on all ranks. Any entry may be 0.
        out: where to write all rows. `tensor` may be this rank's part of it. For a tuple it is a
            tuple, in which None stands for a new tensor.

    `group` and `backend` are as in `all_reduce`.
    """
    options = TokenOptions(row_counts(scattered_num_tokens))
    if not isinstance(tensor, (tuple, list)):
        return run(TOKEN_ALL_GATHER, group, backend, (tensor,), (out,), options)[0]
    if out is not None and not (isinstance(out, (tuple, list)) and len(out) == len(tensor)):
        raise ValueError(f"out must be a tuple of {len(tensor)} tensors, like the input")
    outs = (None,) * len(tensor) if out is None else tuple(out)
    return tuple(run(_TUPLE, group, backend, tuple(tensor), outs, options))


class TokenAllGather(Op[TokenOptions]):
    options_type = TokenOptions

    def describe(self, place: Place, inputs: Inputs, options: TokenOptions) -> Described:
        (x,), counts = inputs, options.counts
        shape = tuple(check_tensor("tensor", x).shape)
        check_counts(counts, place.size)
        check_own_rows("tensor", shape, counts, place.rank)
        rows, row = sum(counts), shape[1:]
        whole = (rows, *row)
        call = Call(
            self.name, x.dtype, place.size, rows, math.prod(row), counts, shared=Shared(whole)
        )
        return call, (Output(whole, x.dtype, in_place=own_shard(call, place.rank)),)

    def traffic(self, call: Call) -> Traffic:
        return gather_traffic(call)

    def compositions(self, call: Call) -> list[Composition]:
        """An even gather, with each rank's rows padded to the longest."""
        longest = max(call.counts)
        even = call._replace(rows=longest * call.ranks, counts=(longest,) * call.ranks)

        def build(site: Site, gather: Runner) -> Runner:
            def padded(x: Tensor, out: Tensor) -> None:
                own = x.new_zeros((longest, call.columns))
                whole = x.new_empty((even.rows, call.columns))
                as_bytes(own)[: x.nbytes].copy_(as_bytes(x))
                gather(own, whole)
                parts = zip(whole.split(longest), call.counts, strict=True)
                torch.cat([as_bytes(part[:count]) for part, count in parts], out=as_bytes(out))

            return on_matrices(even, longest, gather) if call.is_even else padded

        passes = 0 if call.is_even else 2
        ops = "all_gather", "all_gather_into_tensor"
        return [Composition([even.part(op)], build, passes) for op in ops]

    def direct_operands(self, inputs: Inputs, outs: Inputs, options: TokenOptions) -> Inputs:
        return outs


class TupleGather(Op[TokenOptions]):
    """The call's rows are bytes, and its widths those of the tensors."""

    options_type = TokenOptions

    def describe(self, place: Place, inputs: Inputs, options: TokenOptions) -> Described:
        counts = options.counts
        check_counts(counts, place.size)
        if not inputs:
            raise ValueError("tensor is an empty tuple")
        device = None
        for slot, x in enumerate(inputs):
            device = check_tensor(f"tensor[{slot}]", x, device=device).device
            check_own_rows(f"tensor[{slot}]", tuple(x.shape), counts, place.rank)
        rows, widths = sum(counts), tuple(map(row_bytes, inputs))
        packed = tuple([(x.dtype, tuple(x.shape[1:])) for x in inputs])
        shared = Shared((rows,), packed=packed)
        call = Call(
            self.name,
            torch.uint8,
            place.size,
            rows,
            sum(widths),
            counts,
            widths=widths,
            shared=shared,
        )
        return call, tuple([Output((rows, *row), dtype) for dtype, row in packed])

    def traffic(self, call: Call) -> Traffic:
        return gather_traffic(call)

    def compositions(self, call: Call) -> list[Composition]:
        """One gather of all tensors' rows, side by side."""
        count = len(call.widths)

        def build(site: Site, gather: Runner) -> Runner:
            rows = call.counts[site.rank]
            return lambda *operands: gather_rows(gather, rows, operands[:count], operands[count:])

        return [Composition([gather_of_rows(call.widths, call.counts)], build, passes=2 * count)]

    def output_count(self, inputs: Inputs) -> int:
        return len(inputs)

    def output_name(self, slot: int) -> str:
        return f"out[{slot}]"


TOKEN_ALL_GATHER = TokenAllGather("token_all_gather")
_TUPLE = TupleGather("token_all_gather_tuple", function="token_all_gather")
