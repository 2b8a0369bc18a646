"""NCCL: the provider for everything that commkit's kernels cannot reach."""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from commkit.backends import cost
from commkit.backends.distributed import Communicator, DistributedBackend
from commkit.backends.windowed import NEEDS_CUDA
from commkit.call import Call, PlainRunner
from commkit.config import log
from commkit.errors import CommTimeoutError
from commkit.group.group import Group, is_capturing
from commkit.memory import cuda

_BASE_US = 8.0  # with a ring's trips, the published 15 to 18 us on 8 Hopper GPUs
_EFFICIENCY = 0.95
_ABORT_SECONDS = 5.0


@contextlib.contextmanager
def _without_torch_teardown() -> Iterator[None]:
    """torch would end the process on an NCCL error. It reads this when a group is built."""
    name = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
    before, os.environ[name] = os.environ.get(name), "0"
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


class NcclCommunicator(Communicator):
    """NCCL returns before the GPU has run the op, so the watchdog keeps its deadline."""

    def __init__(self, group: Group) -> None:
        def connect(store: dist.Store) -> object:
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = timedelta(days=30)
            with _without_torch_teardown():
                backend = dist.ProcessGroupNCCL(store, group.rank, group.size, options)
            backend.eager_connect_single_device(group.device)
            return backend

        super().__init__(group, "nccl", connect)
        self.pending: deque[tuple[torch.cuda.Event, str]] = deque()
        self.entered: tuple[float, str] | None = None  # NCCL may also block the host, to connect
        self._since: float | None = None
        self._aborting: threading.Thread | None = None

    def connect_all(self) -> None:
        """NCCL connects at first use, which a capture must not be."""
        x = torch.zeros(self.group.size, device=self.group.device)
        dist.all_reduce(x, group=self.peers)
        self.trade(x, torch.empty_like(x), [1] * len(x), [1] * len(x))
        torch.cuda.synchronize(self.group.device)

    def keep_deadline(self) -> None:
        entered, now = self.entered, time.monotonic()
        if self.group.failure or not (self.pending or entered):
            return
        with cuda.beside_captures():
            while self.pending and self.pending[0][0].query():
                self.pending.popleft()
                self._since = None
        waits = [entered] if entered else []
        if self.pending:
            self._since = self._since or now
            waits.append((self._since, self.pending[0][1]))
        timeout = self.group.config.timeout
        for since, op in waits:
            if now - since > timeout and not self.group.failure:
                message = f"{self.group.name}: {op} on NCCL timed out after {timeout:g} s"
                self.group.fail(CommTimeoutError(message))
                self._abort()

    def _abort(self) -> None:
        """NCCL does not return from this while a CUDA graph that holds its calls is alive."""
        if self._aborting is None:
            self._aborting = threading.Thread(target=self.peers.abort, daemon=True)
            self._aborting.start()

    def close(self) -> None:
        self._abort()
        assert self._aborting
        self._aborting.join(_ABORT_SECONDS)
        if self._aborting.is_alive():
            log.warning("NCCL keeps %s until the graphs that use it are deleted", self.group.name)
        del self.peers

    def abandon(self) -> None:
        if self._aborting:
            self._aborting.join(_ABORT_SECONDS)


class NcclBackend(DistributedBackend):
    name = "nccl"
    native_scatter = True

    def why_unavailable(self, group: Group) -> str | None:
        if not group.topology.on_gpu:
            return NEEDS_CUDA
        if not dist.is_nccl_available():
            return "this build of torch has no NCCL"
        allowed = os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1" or "NCCL_HOSTID" in os.environ
        if group.topology.ranks_per_gpu > 1 and not allowed:
            return "ranks share a GPU; NCCL 2.32 allows that with NCCL_MULTI_RANK_GPU_ENABLE=1"
        return None

    def estimate_us(self, call: Call, algorithm: str, group: Group) -> float | None:
        topology, link = group.topology, cost.link_of(group.topology)
        if topology.link == "network":
            trips: float = 2 * (len(topology.hosts) - 1).bit_length()
            hops_inside = 2 * (len(topology.hosts[0]) - 1)
            trips += hops_inside * cost.LINKS["nvswitch"].trip_us / link.trip_us
            # Its rings cross between hosts on every GPU's adapter at once.
            rate = min(
                len(topology.hosts[0]) * link.bytes_per_us, cost.LINKS["nvswitch"].bytes_per_us
            )
            link = cost.Link(link.trip_us, rate)
        else:
            trips = min(group.size - 1, 16)
        wire = cost.transfer_us(link, trips, cost.least_bytes(call, group.size), _EFFICIENCY)
        return _BASE_US + wire + self.ordering_us(call, algorithm, group)

    def communicator(self, group: Group) -> NcclCommunicator:
        def make() -> NcclCommunicator:
            group.bootstrap.exchange(
                "connecting NCCL"
            )  # names an absent rank, which NCCL would not
            communicator = group.bootstrap.vote("connecting NCCL", lambda: NcclCommunicator(group))
            group.watchdog.watch(communicator.keep_deadline)
            return communicator

        return group.resource(self.name, make)

    def set_up(self, group: Group) -> None:
        communicator = self.communicator(group)
        communicator.entered = time.monotonic(), "set-up"
        try:
            group.bootstrap.vote("NCCL's first collective", communicator.connect_all)
        finally:
            communicator.entered = None

    def guarded(self, run: PlainRunner, call: Call, group: Group) -> PlainRunner:
        communicator = self.communicator(group)

        def watched(x: Tensor, out: Tensor) -> None:
            communicator.entered = time.monotonic(), call.op
            try:
                run(x, out)
            except dist.DistBackendError as error:
                message = f"{group.name}: {call.op} on NCCL lost a peer: {error}"
                raise group.fail(CommTimeoutError(message)) from error
            finally:
                communicator.entered = None
            if not is_capturing(group.device):
                communicator.pending.append(
                    (torch.cuda.current_stream(x.device).record_event(), call.op)
                )

        return watched
