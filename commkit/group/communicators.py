"""Process groups that only commkit and its providers use, with commkit's deadline."""

import contextlib
import ctypes
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from typing import TypeVar

import torch
import torch.distributed as dist

from commkit.core import cuda, torch_private
from commkit.core.call import Origin
from commkit.core.config import log
from commkit.errors import CommError, CommTimeoutError
from commkit.group.resource import Owner, Resource

_ABORT_SECONDS = 5.0
C = TypeVar("C", bound="Communicator")


class Communicator(Resource):
    library: str

    def __init__(self, group: Owner) -> None:
        self.group = group
        self.entered: tuple[float, Origin | str] | None = (
            None  # since when a call has held the host
        )

    def _connect(self, connect: Callable[[dist.Store], object], *devices: str) -> None:
        group, bootstrap, topic = self.group, self.group.bootstrap, f"connecting {self.library}"
        bootstrap.exchange(topic)  # names an absent rank, which the library would not
        # A library holds its connection to the store while it waits, and pairs connect at once.
        shared = torch_private.own_connection(bootstrap.store) if group.is_pair else bootstrap.store
        store = dist.PrefixStore(f"{self.library} {bootstrap.round}", shared)

        def sweep() -> None:
            if group.rank == 0 and "TORCH_GLOO_LAZY_INIT" not in os.environ:  # that reads later
                for key in store.list_keys():
                    store.delete_key(key)

        bounded = partial(bootstrap.bounded, topic, timeout=bootstrap.timeout)
        backend = bootstrap.vote(topic, lambda: bounded(lambda: connect(store)))
        bounded(sweep)
        self.peers = dist.ProcessGroup(store, group.rank, group.size)
        torch_private.add_backend(self.peers, self.library, backend, *devices)

    @classmethod
    def of(cls: type[C], group: Owner) -> C:
        """Collective the first time."""
        return group.resource(cls, lambda: cls(group))

    def close(self) -> None:
        """Dropping the process group joins its threads."""
        self.peers.abort()
        del self.peers


class GlooCommunicator(Communicator):
    library = "gloo"

    def __init__(self, group: Owner) -> None:
        def connect(store: dist.Store) -> object:
            timeout = timedelta(seconds=group.config.timeout)
            return dist.ProcessGroupGloo(store, group.rank, group.size, timeout)

        super().__init__(group)
        self._connect(connect, *{"cpu", group.device.type})
        group.watchdog.watch(self._notice_stall)

    def _notice_stall(self) -> None:
        if entered := self.entered:
            since, what = entered
            self.group.stalls.notice(since, time.monotonic() - since, what, self.library)

    def set_timeout(self, seconds: float) -> None:
        self.peers.set_timeout(timedelta(seconds=seconds))

    def abandon(self) -> None:
        # A gloo thread takes the GIL to release a tensor; once Python finalises, that is SIGABRT.
        self.close()


def why_no_nccl(group: Owner) -> str | None:
    if not group.topology.on_gpu:
        return cuda.NEEDS_CUDA
    if not (group.is_described or dist.is_nccl_available()):
        return "this build of torch has no NCCL"
    allowed = os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1" or "NCCL_HOSTID" in os.environ
    if group.topology.ranks_per_gpu > 1 and not allowed:
        return "ranks share a GPU; NCCL 2.32 allows that with NCCL_MULTI_RANK_GPU_ENABLE=1"
    return None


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

    library = "NCCL"

    def __init__(self, group: Owner) -> None:
        def connect(store: dist.Store) -> object:
            options = torch_private.nccl_options(timedelta(days=30))
            with _without_torch_teardown():
                backend = dist.ProcessGroupNCCL(store, group.rank, group.size, options)
            backend.eager_connect_single_device(group.device)
            return backend

        super().__init__(group)
        self._connect(connect, "cuda")
        self.pending: deque[tuple[torch.cuda.Event, Origin]] = deque()
        self._since: float | None = None
        self._aborting: threading.Thread | None = None
        group.watchdog.watch(self.keep_deadline)

    def connect_all(self) -> None:
        """NCCL connects at first use, which a capture must not be."""
        x = torch.zeros(self.group.size, dtype=torch.float32, device=self.group.device)
        dist.all_reduce(x, group=self.peers)
        dist.all_to_all_single(torch.empty_like(x), x, group=self.peers)
        torch.cuda.current_stream(self.group.device).synchronize()

    def keep_deadline(self) -> None:
        entered, now = self.entered, time.monotonic()
        if self.group.failure or not (self.pending or entered):
            return
        with cuda.context(self.group.device), cuda.beside_captures():
            while self.pending and self.pending[0][0].query():
                self.pending.popleft()
                self._since = None
        waits = [entered] if entered else []
        if self.pending:
            self._since = self._since or now
            waits.append((self._since, self.pending[0][1]))
        timeout = self.group.config.timeout
        for since, op in waits:
            self.group.stalls.notice(since, now - since, op, self.library)
            if now - since > timeout and not self.group.failure:
                message = f"{self.group.name}: {op} on NCCL timed out after {timeout:g} s"
                self.group.fail(CommTimeoutError(message), spoils_results=bool(self.pending))
                self._abort()

    def cancel(self, error: CommError) -> None:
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
        # Never dropped: its destructor warns, and waits while a graph that holds its calls lives.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.peers))
        if self._aborting:
            self._aborting.join(_ABORT_SECONDS)
