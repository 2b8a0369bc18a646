"""all_gather, all_gather_into_tensor and gather."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from commkit.backends.base import BackendLike
from commkit.core.call import Call, Place, Runner, Shared
from commkit.core.checks import check_dim, check_root, check_tensor, whole_number
from commkit.core.op import Composition, Described, InPlace, Inputs, Op, Output, Site, Traffic
from commkit.core.shapes import as_matrix
from commkit.core.tensors import as_bytes
from commkit.dispatch.entry import place_in, run
from commkit.group.membership import GroupLike


class GatherOptions(NamedTuple):
    dim: int
    stacked: bool = False  # the result has a dimension of its own for the ranks


def all_gather(
    tensor: Tensor,
    group: GroupLike = None,
    dim: int = -1,
    backend: BackendLike = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Returns every rank's tensor, joined along `dim` in rank order, with every bit kept.

    `tensor` has any dtype, and the same shape on all ranks. The result, or `out`, is W times as
    long in `dim`. `group` and `backend` are as in `all_reduce`.
    """
    options = GatherOptions(whole_number("dim", dim))
    return run(ALL_GATHER, group, backend, (tensor,), (out,), options)[0]


def all_gather_into_tensor(
    output: Tensor, input: Tensor, group: GroupLike = None, backend: BackendLike = None
) -> None:
    """Fills `output` with every rank's input, in rank order.

    For an input of [T, ...] on every rank, `output` is [W * T, ...] or [W, T, ...], of the same
    dtype. `input` may be this rank's part of it. `group` and `backend` are as in `all_reduce`.
    """
    if not (isinstance(output, Tensor) and isinstance(input, Tensor)):
        check_tensor("output", output)
        check_tensor("input", input)
    options = GatherOptions(dim=0, stacked=output.dim() > input.dim() > 0)
    run(ALL_GATHER_INTO_TENSOR, group, backend, (input,), (output,), options)


def gather(
    tensor: Tensor, dst: int, group: GroupLike = None, dim: int = -1, backend: BackendLike = None
) -> Tensor | None:
    """Returns what `all_gather` would on rank `dst` of the group, and None on the others.

    It moves as much as `all_gather`, since the root's link is the limit of both.
    """
    place, dst = place_in(group), whole_number("dst", dst)
    check_root("dst", dst, place.size)
    (whole,) = run(
        _GATHER, group, backend, (tensor,), (None,), GatherOptions(whole_number("dim", dim))
    )
    return whole if place.rank == dst else None


def gather_traffic(call: Call) -> Traffic:
    return Traffic(1, max(call.sizes()) * call.dtype.itemsize * (call.ranks - 1), fans_out=True)


def own_shard(call: Call, rank: int) -> InPlace:
    """Where a gather's input may lie in its output."""
    return InPlace(0, sum(call.counts[:rank]) * call.columns * call.dtype.itemsize)


def on_matrices(part: Call, own_rows: int, gather: Runner) -> Runner:
    """Shows a gather its operands as matrices, whatever their shapes."""
    own, whole = (own_rows, part.columns), (part.rows, part.columns)
    return lambda x, out: gather(x.view(own), out.view(whole))


class AllGather(Op[GatherOptions]):
    options_type = GatherOptions
    input_name = "tensor"

    def describe(self, place: Place, inputs: Inputs, options: GatherOptions) -> Described:
        (x,) = inputs
        given = tuple(check_tensor(self.input_name, x).shape)
        shape, ranks = given or (1,), place.size
        dim = check_dim(options.dim, shape)
        rows, columns = as_matrix(shape)
        stripe = math.prod(shape[dim:]) if dim and math.prod(shape[:dim]) > 1 else 0
        call = Call(
            self.name,
            x.dtype,
            ranks,
            ranks * rows,
            columns,
            counts=(rows,) * ranks,
            stripe=stripe,
            shared=Shared(given, dim=dim),
        )
        joined = (*shape[:dim], ranks * shape[dim], *shape[dim + 1 :])
        result = (ranks, *shape) if options.stacked else joined
        return call, (
            Output(result, x.dtype, in_place=None if stripe else own_shard(call, place.rank)),
        )

    def traffic(self, call: Call) -> Traffic:
        return gather_traffic(call)

    def compositions(self, call: Call) -> list[Composition]:
        """A gather of rows, which a copy then interleaves if it must."""
        part = call.part("token_all_gather")

        def build(site: Site, gather: Runner) -> Runner:
            gather = on_matrices(part, call.counts[0], gather)
            return partial(_interleave, call, gather) if call.stripe else gather

        return [Composition([part], build, passes=1 if call.stripe else 0)]


def _interleave(call: Call, gather: Runner, x: Tensor, out: Tensor) -> None:
    gathered = torch.empty_like(out)
    gather(x, gathered)
    stripe_bytes = call.stripe * x.itemsize
    by_rank = as_bytes(gathered).view(call.ranks, -1, stripe_bytes)
    as_bytes(out).view(-1, call.ranks, stripe_bytes).copy_(by_rank.transpose(0, 1))


class AllGatherIntoTensor(AllGather):
    input_name = "input"
    output_names = ("output",)

    def first_tensor(self, inputs: Inputs, outs: Inputs) -> Tensor:
        return outs[0] if outs[0] is not None else inputs[0]  # a compiled graph gives no output


ALL_GATHER = AllGather("all_gather")
ALL_GATHER_INTO_TENSOR = AllGatherIntoTensor("all_gather_into_tensor")
_GATHER = AllGather("gather")
