"""all_to_all_single."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from commkit.backends.base import BackendLike
from commkit.core.call import Call, Own, Place, Runner, Shared
from commkit.core.checks import check_counts, check_tensor, equal_parts, row_counts, rows_of
from commkit.core.op import Composition, Described, Inputs, Op, Output, Site, Traffic
from commkit.core.shapes import Shape, round_up
from commkit.core.tensors import as_bytes
from commkit.dispatch.entry import place_in, run
from commkit.group.membership import GroupLike

# Ranks share no row count in an uneven call, so all route it as one of this size. It is odd, so
# that a row alone decides whether the call is ragged.
NOMINAL_ROWS = 255


class SplitOptions(NamedTuple):
    """The rows for each rank and from each, or None for equal parts."""

    sent: Shape | None = None
    received: Shape | None = None


def all_to_all_single(
    output: Tensor,
    input: Tensor,
    group: GroupLike = None,
    backend: BackendLike = None,
    *,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
) -> None:
    """Sends part r of `input`, along dimension 0, to rank r, and fills part r of `output` from it.

    Both have one dtype and one trailing shape. Parts are equal unless their rows are given, which
    all ranks must do or none. `group` and `backend` are as in `all_reduce`.
    """
    if not isinstance(output, Tensor):
        check_tensor("output", output)
    options = SplitOptions()
    if input_split_sizes is not None or output_split_sizes is not None:
        sent = _split("input", input, input_split_sizes, group)
        options = SplitOptions(sent, _split("output", output, output_split_sizes, group))
    run(ALL_TO_ALL, group, backend, (input,), (output,), options)


def _split(name: str, x: Tensor, given: Sequence[int] | None, group: GroupLike) -> Shape:
    if given is not None:
        return row_counts(given, f"{name}_split_sizes")
    rows, ranks = rows_of(name, tuple(check_tensor(name, x).shape)), place_in(group).size
    return (equal_parts(name, rows, 0, ranks),) * ranks


class AllToAll(Op[SplitOptions]):
    options_type = SplitOptions
    output_names = ("output",)

    def describe(self, place: Place, inputs: Inputs, options: SplitOptions) -> Described:
        (x,) = inputs
        shape = tuple(check_tensor("input", x).shape)
        rows, row = rows_of("input", shape), shape[1:]
        sent, received = options
        if sent is None or received is None:
            counts = (equal_parts("input", rows, 0, place.size),) * place.size
            call = Call(
                self.name, x.dtype, place.size, rows, math.prod(row), counts, shared=Shared(shape)
            )
            return call, (Output(shape, x.dtype),)
        check_counts(sent, place.size, "input_split_sizes")
        check_counts(received, place.size, "output_split_sizes")
        if rows != sum(sent):
            raise ValueError(
                f"input has {rows} rows, but the sum of input_split_sizes is {sum(sent)}"
            )
        if sent[place.rank] != received[place.rank]:
            raise ValueError("the split sizes differ in what this rank sends to itself")
        own = Own(sent=sent, received=received)
        call = Call(
            self.name,
            x.dtype,
            place.size,
            NOMINAL_ROWS,
            math.prod(row),
            has_splits=True,
            shared=Shared(row),
            own=own,
        )
        return call, (Output((sum(received), *row), x.dtype),)

    def traffic(self, call: Call) -> Traffic:
        return Traffic(1, call.nbytes * (call.ranks - 1) / call.ranks)

    def first_tensor(self, inputs: Inputs, outs: Inputs) -> Tensor:
        return outs[0] if outs[0] is not None else inputs[0]  # a compiled graph gives no output

    def compositions(self, call: Call) -> list[Composition]:
        return [_in_chunks(call) if call.has_splits else _by_one_gather(call)]


def _by_one_gather(call: Call) -> Composition:
    """Each rank gathers all inputs, and keeps its part of each."""
    ranks = call.ranks
    part = call.part("token_all_gather", rows=call.rows * ranks, counts=(call.rows,) * ranks)

    def build(site: Site, gather: Runner) -> Runner:
        def trade(x: Tensor, out: Tensor) -> None:
            whole = x.new_empty((part.rows, call.columns))
            gather(x.view(call.rows, -1), whole)
            ours = as_bytes(whole).view(ranks, ranks, -1)[:, site.rank]
            as_bytes(out).view(ranks, -1).copy_(ours)

        return trade

    return Composition([part], build, passes=1)


def _in_chunks(call: Call) -> Composition:
    """The host learns all ranks' splits, and then all inputs go round a chunk at a time."""
    ranks, chunk = call.ranks, NOMINAL_ROWS
    sizes = Call("token_all_gather", torch.int64, ranks, ranks, ranks, counts=(1,) * ranks)
    data = call.part("token_all_gather", rows=chunk * ranks, counts=(chunk,) * ranks)

    def build(site: Site, gather_sizes: Runner, gather: Runner) -> Runner:
        def all_splits() -> list[list[int]]:
            if site.device.type == "cuda":  # a capture cannot read from the device
                return site.tell_all("split sizes", call.own.sent)
            table = torch.empty((ranks, ranks), dtype=torch.int64, device="cpu")
            gather_sizes(table.new_tensor([call.own.sent]), table)
            return table.tolist()

        def trade(x: Tensor, out: Tensor) -> None:
            sent, row = all_splits(), call.columns * x.itemsize
            own = x.new_zeros((round_up(max(map(sum, sent)), chunk), call.columns))
            as_bytes(own)[: x.nbytes].copy_(as_bytes(x))
            whole = x.new_empty((ranks, *own.shape))
            for first in range(0, len(own), chunk):
                part = x.new_empty((data.rows, call.columns))
                gather(own[first : first + chunk].clone(), part)
                whole[:, first : first + chunk] = part.view(ranks, chunk, -1)
            shards = [
                as_bytes(rows).narrow(0, sum(splits[: site.rank]) * row, splits[site.rank] * row)
                for rows, splits in zip(whole, sent, strict=True)
            ]
            torch.cat(shards, out=as_bytes(out))

        return trade

    return Composition([sizes, data], build, passes=3)


ALL_TO_ALL = AllToAll("all_to_all_single")
