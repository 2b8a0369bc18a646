"""gloo and NCCL, for what the backend hands over: barriers, CPU sends, and unusual tensors."""

import contextlib
import ctypes
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from commkit.core import torch_private
from commkit.core.config import read_warn_after
from commkit.errors import CommError, CommTimeoutError
from commkit.group.queue import CallQueue
from commkit.group.stalls import Stalls

_SLICE = timedelta(seconds=0.05)  # between looks at Ctrl-C and abort


class Libraries:
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self.group: Any = dist.ProcessGroup(store, rank, size)  # a plain one, with torch's methods
        self.backends: dict[str, tuple[object, str]] = {}  # by library, with their device types
        if dist.is_nccl_available() and torch.cuda.is_available():  # it connects at first use
            options = torch_private.nccl_options(timeout)
            nccl = dist.ProcessGroupNCCL(dist.PrefixStore("nccl", store), rank, size, options)
            self.backends["nccl"] = nccl, "cuda"
        self._gloo: Any = dist.ProcessGroupGloo(
            dist.PrefixStore("gloo", store), rank, size, timeout
        )
        self.backends["gloo"] = self._gloo, "cpu"
        self.register_in(self.group)
        self._warn_after = read_warn_after()

    def register_in(self, group: ProcessGroup) -> None:
        for library, (backend, device_type) in self.backends.items():
            torch_private.add_backend(group, library, backend, device_type)

    def run(
        self,
        name: str,
        method: str,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        queue: CallQueue,
        device: torch.device,
    ) -> None:
        work = getattr(self.group, method)(*args, **kwargs)
        if device.type == "cpu":
            self._await(name, method, work, queue)
        elif work is not None:
            work.wait()

    def barrier(self, name: str, queue: CallQueue, seconds: float) -> None:
        """gloo notices a dead peer, even if the group has made no other call."""
        options = dist.BarrierOptions()
        options.timeout = timedelta(seconds=seconds)
        try:
            self._await(name, "barrier", self._gloo.barrier(options), queue)
        except CommError:
            raise
        except RuntimeError as error:
            raise CommTimeoutError(f"{name}: barrier lost a peer or timed out: {error}") from None

    def _await(self, name: str, what: str, work: dist.Work, queue: CallQueue) -> None:
        stalls, since = Stalls(name, self._warn_after), time.monotonic()
        try:
            while not work.is_completed():
                stalls.notice(since, time.monotonic() - since, what, "gloo")
                if queue.failure:
                    raise queue.failure.with_traceback(None)
                with contextlib.suppress(RuntimeError):  # the slice has ended, or the call
                    work.wait(_SLICE)
        except BaseException:
            # Never dropped: gloo's destructor would wait for the call, until its time-out.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.group))
            raise
        work.wait()
