"""reduce_scatter and token_reduce_scatter."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from commkit.backends.base import BackendLike
from commkit.core.call import Call, Place, Runner, Shared
from commkit.core.checks import (
    check_counts,
    check_dim,
    check_tensor,
    equal_parts,
    row_counts,
    rows_of,
    whole_number,
)
from commkit.core.numerics import check_reducible
from commkit.core.op import Composition, Described, Inputs, Op, Output, Site, Traffic
from commkit.core.shapes import Shape
from commkit.dispatch.entry import place_in, run
from commkit.group.membership import GroupLike


class ScatterOptions(NamedTuple):
    counts: Shape | None  # None for equal parts
    reduce_op: str = "SUM"  # only the torch backend asks for another


_EQUAL_PARTS = ScatterOptions(counts=None)


def reduce_scatter(
    tensor: Tensor,
    group: GroupLike = None,
    backend: BackendLike = None,
    *,
    dim: int = 0,
    out: Tensor | None = None,
) -> Tensor:
    """Returns this rank's equal part, along `dim`, of the sum of every rank's tensor.

    W must divide the size of `dim`, and the result, or `out`, has a W-th of it. Any `dim` but 0
    costs two copies. `group` and `backend` are as in `all_reduce`.
    """
    dim = whole_number("dim", dim)
    if dim == 0:
        return run(_REDUCE_SCATTER, group, backend, (tensor,), (out,), _EQUAL_PARTS)[0]
    shape = list(check_tensor("tensor", tensor).shape)
    dim = check_dim(dim, tuple(shape))
    shape[dim] = equal_parts("tensor", shape[dim], dim, place_in(group).size)
    if out is not None:
        check_tensor("out", out, shape=tuple(shape), dtypes=(tensor.dtype,), device=tensor.device)
    target = None if out is None else out.movedim(dim, 0)
    (rows,) = run(
        _REDUCE_SCATTER, group, backend, (tensor.movedim(dim, 0),), (target,), _EQUAL_PARTS
    )
    return rows.movedim(0, dim).contiguous() if out is None else out


def token_reduce_scatter(
    tensor: Tensor,
    group: GroupLike,
    scattered_num_tokens: Sequence[int],
    backend: BackendLike = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Returns this rank's `scattered_num_tokens[rank]` rows of the sum of every rank's tensor.

    `scattered_num_tokens` is the same list on all ranks, and adds up to the rows of `tensor`. Any
    entry may be 0. `group` and `backend` are as in `all_reduce`.
    """
    options = ScatterOptions(row_counts(scattered_num_tokens))
    return run(TOKEN_REDUCE_SCATTER, group, backend, (tensor,), (out,), options)[0]


class _Scatter(Op[ScatterOptions]):
    options_type = ScatterOptions

    def describe(self, place: Place, inputs: Inputs, options: ScatterOptions) -> Described:
        (x,), counts = inputs, options.counts
        shape = tuple(check_tensor("tensor", x).shape)
        rows = rows_of("tensor", shape)
        if counts is None:
            counts = (equal_parts("tensor", rows, 0, place.size),) * place.size
        check_counts(counts, place.size)
        if rows != sum(counts):
            raise ValueError(
                f"tensor has {rows} rows, but the sum of scattered_num_tokens is {sum(counts)}"
            )
        check_reducible(x.dtype, options.reduce_op)
        call = Call(
            self.name,
            x.dtype,
            place.size,
            rows,
            math.prod(shape[1:]),
            counts,
            reduce_op=options.reduce_op,
            shared=Shared(shape),
        )
        return call, (Output((counts[place.rank], *shape[1:]), x.dtype),)

    def traffic(self, call: Call) -> Traffic:
        return Traffic(1, max(call.sizes()) * call.dtype.itemsize * (call.ranks - 1))


class ReduceScatter(_Scatter):
    def compositions(self, call: Call) -> list[Composition]:
        part = call.part("token_reduce_scatter", reduce_op=call.reduce_op)
        return [Composition([part], lambda site, scatter: scatter)]


class TokenReduceScatter(_Scatter):
    def compositions(self, call: Call) -> list[Composition]:
        """An even scatter, with each rank's rows padded to the longest."""
        longest, ranks = max(call.counts), call.ranks
        even = call.part(
            "reduce_scatter",
            rows=longest * ranks,
            counts=(longest,) * ranks,
            reduce_op=call.reduce_op,
        )

        def build(site: Site, scatter: Runner) -> Runner:
            def padded(x: Tensor, out: Tensor) -> None:
                own = x.new_empty((longest, call.columns))
                whole = x.new_zeros((even.rows, call.columns))
                shards = x.view(call.rows, call.columns).split(list(call.counts))
                for part, shard in zip(whole.split(longest), shards, strict=True):
                    part[: len(shard)].copy_(shard)
                scatter(whole, own)
                out.copy_(own[: call.counts[site.rank]].view(out.shape))

            return scatter if call.is_even else padded

        return [Composition([even], build, passes=0 if call.is_even else 2)]

    def direct_operands(self, inputs: Inputs, outs: Inputs, options: ScatterOptions) -> Inputs:
        return inputs


_REDUCE_SCATTER = ReduceScatter("reduce_scatter")
TOKEN_REDUCE_SCATTER = TokenReduceScatter("token_reduce_scatter")
