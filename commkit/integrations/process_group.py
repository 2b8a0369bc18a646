"""The torch.distributed backend "commkit". What it does not override goes to gloo or NCCL."""

# The overrides take what torch passes, not every overload of its stubs.
# mypy: disable-error-code="override, assignment"

from collections import defaultdict
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

import commkit
from commkit.core import torch_private
from commkit.integrations.work_queue import Work, WorkQueue

Tensors = list[Tensor]


class Options(Protocol):
    """torch's, of which each call has its own fields."""

    asyncOp: bool
    reduceOp: dist.ReduceOp
    rootRank: int


def _is_ours(tensors: Tensors, options: Options | None = None) -> bool:
    is_scaled = options is not None and options.reduceOp == dist.ReduceOp.PREMUL_SUM
    return bool(tensors) and not is_scaled and all(x.layout == torch.strided for x in tensors)


def _op(options: Options | None) -> dist.ReduceOp | None:
    return None if options is None or options.reduceOp == dist.ReduceOp.SUM else options.reduceOp


def _plain(x: Tensor) -> Tensor:
    return x.detach() if x.requires_grad else x


class CommkitProcessGroup(dist.ProcessGroup):
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[arg-type, call-arg]
        self._store = store
        self._queue = WorkQueue()
        self._links: dict[tuple[str, int], WorkQueue] = defaultdict(WorkQueue)
        gloo = dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), rank, size, timeout)
        if dist.is_nccl_available() and torch.cuda.is_available():  # it connects at first use
            options = torch_private.nccl_options(timeout)
            nccl = dist.ProcessGroupNCCL(dist.PrefixStore("nccl", store), rank, size, options)
            torch_private.add_backend(self, "nccl", nccl, "cuda")
        torch_private.add_backend(self, "gloo", gloo, "cpu")

    def getBackendName(self) -> str:
        return "commkit"

    def get_group_store(self) -> dist.Store:
        return self._store

    def _submit(
        self, call: Callable[[], object], results: Tensors, inputs: Tensors, options: Options | None
    ) -> Work:
        if options is None or options.asyncOp:
            return self._queue.beside(call, results, inputs)
        return self._queue.now(call, results[0].device)

    def allreduce(self, tensors: Tensors, opts: Options | None = None) -> dist.Work:
        if not _is_ours(tensors, opts):
            return super().allreduce(tensors, opts)

        def call() -> None:
            for x in map(_plain, tensors):
                commkit.all_reduce(x, self, None, op, out=x)

        op = _op(opts)
        return self._submit(call, tensors, [], opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Options | None = None) -> dist.Work:
        if not _is_ours(tensors, opts):
            return super().allreduce_coalesced(tensors, opts)
        return self.allreduce(tensors, opts)

    def broadcast(self, tensors: Tensors, opts: Options) -> dist.Work:
        x = _plain(tensors[0])
        return self._submit(
            partial(commkit.broadcast, x, opts.rootRank, self, out=x), tensors, [], opts
        )

    def allgather(
        self, outputs: list[Tensors], inputs: Tensors, opts: Options | None = None
    ) -> dist.Work:
        def call() -> None:
            for parts, x in zip(outputs, inputs, strict=True):
                sizes = [part.numel() for part in parts]
                whole = commkit.token_all_gather(_plain(x).flatten(), self, sizes)
                for part, shard in zip(parts, whole.split(sizes), strict=True):
                    _plain(part).copy_(shard.view(part.shape))

        return self._submit(call, [part for parts in outputs for part in parts], inputs, opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Options | None = None
    ) -> dist.Work:
        def call() -> None:
            for out, x in zip(outputs, inputs, strict=True):
                commkit.all_gather_into_tensor(out.view(-1), _plain(x).flatten(), self)

        return self._submit(call, outputs, inputs, opts)

    def all_gather_single(
        self, output: Tensor, input: Tensor, opts: Options | None = None
    ) -> dist.Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def _scatter(self, out: Tensor, x: Tensor, sizes: list[int], op: dist.ReduceOp | None) -> None:
        x, out = _plain(x).flatten(), _plain(out)
        if op is None and out.is_contiguous():
            commkit.token_reduce_scatter(x, self, sizes, out=out.view(-1))
        elif op == dist.ReduceOp.AVG and x.is_floating_point():
            out.copy_(
                commkit.token_reduce_scatter(x, self, sizes).div_(self.size()).view(out.shape)
            )
        else:
            out.copy_(
                commkit.all_reduce(x, self, None, op).split(sizes)[self.rank()].view(out.shape)
            )

    def reduce_scatter(
        self, outputs: Tensors, inputs: list[Tensors], opts: Options | None = None
    ) -> dist.Work:
        if not _is_ours(outputs, opts):
            return super().reduce_scatter(outputs, inputs, opts)

        def call() -> None:
            for out, parts in zip(outputs, inputs, strict=True):
                whole = torch.cat([_plain(part).flatten() for part in parts])
                self._scatter(out, whole, [part.numel() for part in parts], op)

        op = _op(opts)
        return self._submit(call, outputs, [part for parts in inputs for part in parts], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Options | None = None
    ) -> dist.Work:
        if not _is_ours(outputs, opts):
            return super().reduce_scatter_tensor_coalesced(outputs, inputs, opts)  # type: ignore[arg-type]

        def call() -> None:
            for out, x in zip(outputs, inputs, strict=True):
                self._scatter(out, x, [out.numel()] * self.size(), op)

        op = _op(opts)
        return self._submit(call, outputs, inputs, opts)

    def reduce_scatter_single(
        self, output: Tensor, input: Tensor, opts: Options | None = None
    ) -> dist.Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        received: list[int],
        sent: list[int],
        opts: Options | None = None,
    ) -> dist.Work:
        splits = {"output_split_sizes": received or None, "input_split_sizes": sent or None}
        target = output if received or sent else output.view(input.shape)
        call = partial(commkit.all_to_all_single, target, _plain(input), self, **splits)  # type: ignore[arg-type]
        return self._submit(call, [output], [input], opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Options | None = None) -> dist.Work:
        def call() -> None:
            sent, received = ([x.numel() for x in side] for side in (inputs, outputs))
            x = torch.cat([_plain(part).flatten() for part in inputs])
            whole = x.new_empty(sum(received))
            commkit.all_to_all_single(
                whole, x, self, output_split_sizes=received, input_split_sizes=sent
            )
            for part, shard in zip(outputs, whole.split(received), strict=True):
                _plain(part).copy_(shard.view(part.shape))

        return self._submit(call, outputs, inputs, opts)

    def barrier(self, opts: Options | None = None) -> dist.Work:
        """Like NCCL's, it ends after the calls before it have ended on the device."""

        def call() -> None:
            commkit.synchronize(self)
            commkit.barrier(self)

        return self._queue.now(call, torch.device("cpu"))

    # CPU tensors keep gloo, which has tags and receives from any source. NCCL has neither.

    def send(self, tensors: Tensors, dst: int, tag: int) -> dist.Work:
        if not tensors[0].is_cuda:
            return super().send(tensors, dst, tag)
        call = partial(commkit.send, _plain(tensors[0]), dst, self)
        return self._links["to", dst].beside(call, tensors, [], may_block=True)

    def recv(self, tensors: Tensors, src: int, tag: int) -> dist.Work:
        if not tensors[0].is_cuda:
            return super().recv(tensors, src, tag)
        call = partial(commkit.recv, _plain(tensors[0]), src, self)
        return self._links["from", src].beside(call, tensors, [], may_block=True)

    def shutdown(self) -> None:
        for queue in (self._queue, *self._links.values()):
            queue.drain()
        super().shutdown()

    # Their names up to torch 2.12.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
