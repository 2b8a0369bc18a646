"""The ProcessGroup. Every collective takes its turn in the group's queue, whoever runs it."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from commkit.api.lifetime import barrier
from commkit.backends.shm_memory import SharedMemory
from commkit.core import torch_private
from commkit.core.checks import check_root
from commkit.core.config import read_timeout
from commkit.core.tensors import CPU, tensors_in
from commkit.dispatch import eager
from commkit.errors import CommError, CommTimeoutError, UnsupportedError
from commkit.group.membership import (
    TimedProcessGroup,
    find_group,
    identify,
    live_groups,
    queue_of,
    queues_of,
)
from commkit.group.queue import CallQueue
from commkit.integrations.torch_backend import collectives
from commkit.integrations.torch_backend.collectives import Context
from commkit.integrations.torch_backend.libraries import Libraries
from commkit.integrations.torch_backend.methods import (
    METHODS,
    Method,
    Reader,
    Request,
    usual_request,
)
from commkit.integrations.torch_backend.work import Done, Joined, Work


class CommkitProcessGroup(TimedProcessGroup):
    """Its collective methods are those of METHODS, which `_collective` serves."""

    supports_abort_hooks = False  # whatever the libraries beneath it say

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[arg-type, call-arg]
        self._store = store
        self._libraries = Libraries(store, rank, size, timeout)
        self._libraries.register_in(self)  # torch asks a group's backends what they can do
        self._sequence_number = 0
        self._coalesced: list[dist.Work] | None = None
        self._set_deadline(timeout)

    @cached_property
    def _queue(self) -> CallQueue:
        """Not known before torch has registered the group."""
        queue = queue_of(identify(self))
        queue.is_used = True
        return queue

    def _collective(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dist.Work:
        method = METHODS[name]
        if kwargs and kwargs.keys() == {"opts"}:
            args, kwargs = (*args, kwargs["opts"]), {}
        is_watched = torch_private.has_dispatch_modes()
        request = None if kwargs or is_watched else usual_request(method, args)
        tensors = tensors_in(request.operands) if request else []
        if request and _is_plain(method, request, tensors):
            return self._run_at_once(method, request, tensors)
        if request is None or torch_private.has_no_values(tensors):
            reader, their_work = self._show_to_torch(name, args, kwargs)
            if reader.request is None:
                return their_work
            request = reader.request._replace(operands=reader.request.operands[: method.operands])
            tensors = tensors_in(request.operands)
        device = tensors[0].device if tensors else CPU
        if method.function == "barrier":
            call = partial(self._barrier, request.seconds)
        elif method.perform and _is_ours(method, request, tensors):
            context = Context(self, method.function, request.reduce_op, request.root)
            call = partial(method.perform, context, *request.operands)
        else:
            call = partial(self._libraries.run, self._name, name, args, kwargs, self._queue, device)
        with torch_private.without_dispatch_modes() if is_watched else _NO_CONTEXT:
            return self._issue(method.function, call, request, tensors, device)

    def _run_at_once(self, method: Method, request: Request, tensors: list[Tensor]) -> dist.Work:
        """The short way of a plain call, which a decode step makes many times."""
        assert method.perform
        self._sequence_number += 1
        self._queue.take_turn(tensors[0].device)
        context = Context(self, method.function, request.reduce_op, request.root)
        method.perform(context, *request.operands)
        return Done(request.operands[0])

    def _show_to_torch(
        self, name: str, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Reader, Any]:
        reader = Reader()
        with torch_private.beneath_dispatch_modes(reader):
            return reader, getattr(self._libraries.group, name)(*args, **kwargs)

    def _issue(
        self,
        function: str,
        call: Callable[[], object],
        request: Request,
        tensors: list[Tensor],
        device: torch.device,
        pair_queue: CallQueue | None = None,
    ) -> dist.Work:
        self._sequence_number += 1
        queue, results = pair_queue or self._queue, tensors_in(request.operands[:1])
        if any(map(Tensor.is_inference, results)):  # gloo and NCCL write to those in any mode
            call = torch.inference_mode()(call)
        with torch_private.profiler_range(f"commkit:{function}", tensors):
            if not (request.is_async or request.seconds > 0):
                queue.take_turn(device)
                call()
                return Done(results)
            name = f"{function} on {self._name}"
            if request.seconds > 0 and device.type == "cpu":
                call = partial(_within, request.seconds, name, queue, call)
            queued = queue.submit(call, device, tensors, may_block=pair_queue is not None)
        work = Work(queued, results, name, request.seconds)
        if not request.is_async:
            work.wait()
        return self._noted(work)

    def _noted(self, work: dist.Work) -> dist.Work:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    @cached_property
    def _name(self) -> str:
        return f"group {identify(self).ranks}"

    def _barrier(self, seconds: float) -> None:
        """Like NCCL's, it ends after the group's earlier calls have ended on the device."""
        for group in list(self._queue.groups):
            group.wait_for_device()
            if failure := group.heard_failure():
                raise failure.with_traceback(None)
        on_host = find_group(identify(self), CPU)
        if on_host and on_host.find(SharedMemory):
            barrier(self)
        else:
            deadline = seconds if seconds > 0 else self.deadline
            self._libraries.barrier(self._name, self._queue, deadline)

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> dist.Work:
        return self._point_to_point("send", tensors, dstRank, tag)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> dist.Work:
        return self._point_to_point("recv", tensors, srcRank, tag)

    def _point_to_point(self, name: str, tensors: list[Tensor], peer: int, tag: int) -> dist.Work:
        """CPU tensors keep gloo, which has tags and receives from any source. NCCL has neither."""
        if not tensors[0].is_cuda:
            self._sequence_number += 1
            return self._noted(getattr(self._libraries.group, name)(tensors, peer, tag))
        if torch_private.has_dispatch_modes() or torch_private.has_no_values(tensors):
            reader, their_work = self._show_to_torch(name, (tensors, peer, tag), {})
            if reader.request is None:
                return their_work
        member = identify(self)
        check_root("the peer", peer, member.place.size)
        if peer == member.place.rank:
            raise UnsupportedError(f"commkit cannot {name} CUDA tensors within one rank")
        sends = name == "send"
        pair = member.of_pair(self.rank(), peer) if sends else member.of_pair(peer, self.rank())
        perform = collectives.send if sends else collectives.recv
        call = partial(perform, Context(self, name, "SUM", root=0), tensors, peer)
        request = Request([tensors], "SUM", root=0, is_async=True, seconds=0.0)
        return self._issue(name, call, request, tensors, tensors[0].device, queue_of(pair))

    def monitored_barrier(self, *args: Any, **kwargs: Any) -> None:
        self._queue.take_turn(CPU)
        self._libraries.group.monitored_barrier(*args, **kwargs)

    def _start_coalescing(self, device_type: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device_type: torch.device) -> dist.Work:
        works, self._coalesced = self._coalesced or [], None
        return Joined(works)

    def _get_sequence_number_for_group(self) -> int:
        return self._sequence_number

    def _set_deadline(self, timeout: timedelta) -> None:
        self.deadline = read_timeout(timeout.total_seconds())
        self._libraries.group.set_timeout(timedelta(seconds=self.deadline))

    def set_timeout(self, timeout: timedelta) -> None:
        """Graphs that were captured earlier keep the old one."""
        self._wait_for_pending_works()
        self._set_deadline(timeout)
        for group in live_groups(self):
            group.set_timeout(self.deadline)
        eager.routes.clear()

    def _wait_for_pending_works(self) -> None:
        for queue in queues_of(self):
            queue.drain()

    def shutdown(self) -> None:
        self._wait_for_pending_works()
        super().shutdown()

    def abort(self) -> None:
        error = CommError(f"{self._name} was aborted")
        for queue in {self._queue, *queues_of(self)}:
            queue.abort(error)
        self._libraries.group.abort()

    def getBackendName(self) -> str:
        return "commkit"

    def get_group_store(self) -> dist.Store:
        return self._store


_NO_CONTEXT = contextlib.nullcontext()


def _is_plain(method: Method, request: Request, tensors: list[Tensor]) -> bool:
    """Whether the call is synchronous and ours, and needs no timer, mode or profiler range."""
    if request.is_async or request.seconds > 0 or torch_private.is_profiling():
        return False
    for x in tensors:
        if type(x) is not Tensor or x.is_meta:
            return False
        if x.is_inference() and not torch.is_inference_mode_enabled():
            return False
    return _is_ours(method, request, tensors)


def _is_ours(method: Method, request: Request, tensors: list[Tensor]) -> bool:
    """Whether commkit's ops can run the call. The same holds on every rank."""
    if request.reduce_op == "PREMUL_SUM" or not tensors:
        return False
    for operand in () if method.takes_many else request.operands[:2]:
        if type(operand) is list and len(operand) > 1:  # a tensor on each of several devices
            return False
    for x in tensors:  # noqa: SIM110  # all() would cost a small call 5%
        if x.layout is not torch.strided or x.is_quantized:
            return False
    return True


def _within(seconds: float, name: str, queue: CallQueue, call: Callable[[], object]) -> None:
    """Runs a call on the host, and aborts the group if it outlasts its own time-out."""
    error = CommTimeoutError(f"{name} timed out after {seconds:g} s")
    timer = threading.Timer(seconds, queue.abort, [error])
    timer.daemon = True
    timer.start()
    try:
        call()
    finally:
        timer.cancel()


def _serve(name: str) -> Callable[..., dist.Work]:
    def method(self: CommkitProcessGroup, *args: Any, **kwargs: Any) -> dist.Work:
        return self._collective(name, args, kwargs)

    return method


def _refuse(name: str) -> Callable[..., None]:
    def method(self: CommkitProcessGroup, *args: Any, **kwargs: Any) -> None:
        raise UnsupportedError(f'the backend "commkit" does not support ProcessGroup.{name}')

    return method


# These would work on the gloo or NCCL group beneath, and so miss commkit's calls.
REFUSED = (
    "_add_ephemeral_timeout",
    "_enable_collectives_timing",
    "_register_on_completion_hook",
    "get_reconfigure_handle",
    "merge_remote_group",
    "new_window",
    "reconfigure",
    "register_abort_hook",
    "register_post_hook",
    "register_pre_hook",
    "split_group",
)
for _name in (*METHODS, *REFUSED):
    if hasattr(ProcessGroup, _name):  # each release of torch has some of them
        setattr(CommkitProcessGroup, _name, _serve(_name) if _name in METHODS else _refuse(_name))
