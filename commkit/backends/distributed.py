"""What NCCL and gloo share: every op on a private torch.distributed group.

`native` adds in the library's own order. `ordered` has the library move bytes and adds them here
in rank order, so it is exact and takes every dtype.
"""

from abc import abstractmethod
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from commkit.backends import cost
from commkit.backends.built_in import BuiltIn
from commkit.core import torch_private
from commkit.core.call import FLOATS, Call, Runner
from commkit.core.numerics import reduce_in_order
from commkit.core.shapes import split_evenly
from commkit.core.tensors import as_bytes
from commkit.group.communicators import Communicator
from commkit.group.group import Group

_GATHER_WHOLE_BYTES = 64 << 10  # below about this, one trip beats the fewer bytes of two
_NATIVE_DTYPES = (*FLOATS, torch.float64, torch.int32, torch.int64)


def _trade(
    communicator: Communicator, x: Tensor, out: Tensor, sent: list[int], received: list[int]
) -> None:
    to_us, from_us = ([n * x.itemsize for n in sizes] for sizes in (received, sent))
    dist.all_to_all_single(as_bytes(out), as_bytes(x), to_us, from_us, communicator.peers)


def _gather(communicator: Communicator, x: Tensor, out: Tensor, sizes: list[int]) -> None:
    if len(set(sizes)) == 1:
        torch_private.all_gather_single(as_bytes(out), as_bytes(x), communicator.peers)
    else:
        _trade(communicator, x.view(-1).repeat(len(sizes)), out, [x.numel()] * len(sizes), sizes)


def _scatter_in_order(communicator: Communicator, x: Tensor, sizes: list[int], op: str) -> Tensor:
    ours = sizes[communicator.group.rank]
    terms = x.new_empty((len(sizes), ours))
    _trade(communicator, x, terms, sizes, [ours] * len(sizes))
    return reduce_in_order(terms.unbind(), op)


def _all_reduce(
    communicator: Communicator, call: Call, in_order: bool, x: Tensor, out: Tensor
) -> None:
    if not in_order:
        dist.all_reduce(out.copy_(x), getattr(dist.ReduceOp, call.reduce_op), communicator.peers)
    elif call.nbytes <= _GATHER_WHOLE_BYTES:
        terms = x.new_empty((call.ranks, call.numel))
        _gather(communicator, x, terms, [call.numel] * call.ranks)
        out.view(-1).copy_(reduce_in_order(terms.unbind(), call.reduce_op))
    else:
        sizes = list(split_evenly(call.numel, call.ranks))
        _gather(communicator, _scatter_in_order(communicator, x, sizes, call.reduce_op), out, sizes)


def _reduce_scatter(
    communicator: Communicator, call: Call, in_order: bool, x: Tensor, out: Tensor
) -> None:
    if in_order:
        out.view(-1).copy_(_scatter_in_order(communicator, x, call.sizes(), call.reduce_op))
    else:
        torch_private.reduce_scatter_single(out.view(-1), x.view(-1), group=communicator.peers)


def _all_gather(communicator: Communicator, call: Call, _: bool, x: Tensor, out: Tensor) -> None:
    _gather(communicator, x, out, call.sizes())


def _all_to_all(communicator: Communicator, call: Call, _: bool, x: Tensor, out: Tensor) -> None:
    _trade(communicator, x, out, *call.trades())


def _broadcast(communicator: Communicator, call: Call, _: bool, x: Tensor, out: Tensor) -> None:
    if communicator.group.rank == call.shared.root and out.data_ptr() != x.data_ptr():
        as_bytes(out).copy_(as_bytes(x))
    dist.broadcast(as_bytes(out), group=communicator.peers, group_src=call.shared.root)


class DistributedBackend(BuiltIn):
    algorithms = ("native", "ordered")
    natives = {
        "all_reduce": _all_reduce,
        "token_reduce_scatter": _reduce_scatter,
        "reduce_scatter": _reduce_scatter,
        "token_all_gather": _all_gather,
        "all_gather": _all_gather,
        "all_gather_into_tensor": _all_gather,
        "all_to_all_single": _all_to_all,
        "broadcast": _broadcast,
    }
    native_scatter = False

    @abstractmethod
    def communicator(self, group: Group) -> Communicator: ...

    @abstractmethod
    def guarded(self, run: Runner, call: Call, group: Group) -> Runner:
        """`run`, with the library's failures turned into the group's."""

    def why_unsupported(self, call: Call, algorithm: str, group: Group) -> str | None:
        if call.stripe:
            return "it gathers along the first dimension"
        return super().why_unsupported(call, algorithm, group)

    def is_exact(self, call: Call, algorithm: str) -> bool:
        """Whatever the library cannot add is added in order under either name."""
        if algorithm == "ordered" or not call.adds or call.dtype not in _NATIVE_DTYPES:
            return True
        if call.counts:
            return not (self.native_scatter and call.is_even and call.reduce_op == "SUM")
        return call.reduce_op not in ("SUM", "PRODUCT", "MIN", "MAX")

    def ordering_us(self, call: Call, algorithm: str, group: Group) -> float:
        adds_here = call.adds and self.is_exact(call, algorithm)
        return (group.size + 2) * cost.local_pass_us(call) if adds_here else 0.0

    def set_up(self, group: Group) -> None:
        self.communicator(group)

    def bind(self, call: Call, algorithm: str, group: Group) -> Runner:
        in_order, communicator = self.is_exact(call, algorithm), self.communicator(group)
        return self.guarded(
            partial(self.natives[call.op], communicator, call, in_order), call, group
        )
