"""What NCCL and gloo share: every op on a private torch.distributed group.

`native` adds in the library's own order. `ordered` has the library move bytes and adds them here
in rank order, so it is exact and takes every dtype.
"""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from commkit.backends import cost
from commkit.backends.base import CommBackend
from commkit.call import Call, Kind, PlainRunner, split_evenly
from commkit.group.group import Group, Resource
from commkit.numerics import reduce_in_order

_GATHER_WHOLE_BYTES = 64 << 10  # below this, one trip beats the fewer bytes of two

# Newer releases renamed these and warn of the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def as_bytes(tensor: Tensor) -> Tensor:
    """Of a contiguous tensor, whose strides may be anything if it has one element or none."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def interleave(gathered: Tensor, out: Tensor, ranks: int, run_bytes: int) -> None:
    """From one block of bytes a rank to the layout of a gather along an inner dimension."""
    by_rank = gathered.view(ranks, -1, run_bytes)
    as_bytes(out).view(-1, ranks, run_bytes).copy_(by_rank.transpose(0, 1))


class Communicator(Resource):
    """A process group that only commkit uses, with commkit's deadline."""

    def __init__(self, group: Group, kind: str, make: Callable[[dist.Store], object]) -> None:
        store = dist.PrefixStore(kind, group.bootstrap.store)
        self.group, self.peers = group, dist.ProcessGroup(store, group.rank, group.size)
        backend_type = getattr(dist.ProcessGroup.BackendType, kind.upper())
        device = torch.device("cuda" if kind == "nccl" else "cpu")
        self.peers._set_default_backend(backend_type)
        self.peers._register_backend(device, backend_type, make(store))  # type: ignore[arg-type]

    def close(self) -> None:
        """Dropping the process group joins its threads."""
        self.peers.abort()
        del self.peers

    def gather(self, x: Tensor, out: Tensor, sizes: list[int]) -> None:
        if len(set(sizes)) == 1:
            _all_gather(as_bytes(out), as_bytes(x), self.peers)
        else:
            self.trade(x.view(-1).repeat(len(sizes)), out, [x.numel()] * len(sizes), sizes)

    def trade(self, x: Tensor, out: Tensor, sent: list[int], received: list[int]) -> None:
        to_us, from_us = ([n * x.itemsize for n in sizes] for sizes in (received, sent))
        dist.all_to_all_single(as_bytes(out), as_bytes(x), to_us, from_us, self.peers)

    def scatter_in_order(self, x: Tensor, sizes: list[int], op: str = "SUM") -> Tensor:
        ours = sizes[self.group.rank]
        terms = x.new_empty((len(sizes), ours))
        self.trade(x, terms, sizes, [ours] * len(sizes))
        return reduce_in_order(terms.unbind(), op)


class DistributedBackend(CommBackend):
    algorithms = ("native", "ordered")
    native_dtypes: tuple[torch.dtype, ...] = (
        torch.bfloat16,
        torch.float16,
        torch.float32,
        torch.float64,
        torch.int32,
        torch.int64,
    )
    native_scatter = False

    @abstractmethod
    def communicator(self, group: Group) -> Communicator: ...

    @abstractmethod
    def guarded(self, run: PlainRunner, call: Call, group: Group) -> PlainRunner:
        """`run`, with the library's failures turned into the group's."""

    def why_unsupported(self, call: Call, algorithm: str, group: Group) -> str | None:
        if call.fusion or call.kind == Kind.QK_NORM:
            return "it has no fused kernels"
        return None

    def is_exact(self, call: Call, algorithm: str) -> bool:
        """Whatever the library cannot add is added in order under either name."""
        if algorithm == "ordered" or not call.adds or call.dtype not in self.native_dtypes:
            return True
        if call.kind == Kind.SCATTER:
            return not (self.native_scatter and call.is_even)
        return call.reduce_op not in ("SUM", "PRODUCT", "MIN", "MAX")

    def ordering_us(self, call: Call, algorithm: str, group: Group) -> float:
        adds_here = call.adds and self.is_exact(call, algorithm)
        return (group.size + 2) * cost.local_pass_us(call) if adds_here else 0.0

    def set_up(self, group: Group) -> None:
        self.communicator(group)

    def bind(self, call: Call, algorithm: str, group: Group) -> PlainRunner:
        if call.adds:
            run = _add_in_order if self.is_exact(call, algorithm) else _add_natively
        else:
            run = _move
        return self.guarded(partial(run, self.communicator(group), call), call, group)


def _add_natively(communicator: Communicator, call: Call, x: Tensor, out: Tensor) -> None:
    if call.kind == Kind.SCATTER:
        _reduce_scatter(out.view(-1), x.view(-1), group=communicator.peers)
    else:
        dist.all_reduce(out.copy_(x), getattr(dist.ReduceOp, call.reduce_op), communicator.peers)


def _add_in_order(communicator: Communicator, call: Call, x: Tensor, out: Tensor) -> None:
    ranks = communicator.group.size
    if call.kind == Kind.SCATTER:
        out.view(-1).copy_(communicator.scatter_in_order(x, call.sizes()))
    elif call.nbytes <= _GATHER_WHOLE_BYTES:
        terms = x.new_empty((ranks, call.numel))
        communicator.gather(x, terms, [call.numel] * ranks)
        out.view(-1).copy_(reduce_in_order(terms.unbind(), call.reduce_op))
    else:
        sizes = list(split_evenly(call.numel, ranks))
        communicator.gather(communicator.scatter_in_order(x, sizes, call.reduce_op), out, sizes)


def _move(communicator: Communicator, call: Call, x: Tensor, out: Tensor) -> None:
    sizes = call.sizes()
    if call.kind == Kind.ALL_TO_ALL:
        communicator.trade(x, out, sizes, sizes)
    elif call.run:
        gathered = torch.empty_like(out)
        communicator.gather(x, gathered, sizes)
        interleave(as_bytes(gathered), out, len(sizes), call.run * x.itemsize)
    else:
        communicator.gather(x, out, sizes)
