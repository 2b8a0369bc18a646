"""A group's one queue. Its calls run in the order in which they were made, whoever makes them.

The host keeps that order with one thread. The GPU keeps it because each call's stream waits for the
stream of the call before.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from queue import SimpleQueue

import torch
from torch import Tensor

from commkit.core import torch_private
from commkit.core.streams import SwitchedTo, current_stream
from commkit.errors import CommError
from commkit.group.resource import Owner

Callback = Callable[[], object]
_ALREADY = threading.Event()
_ALREADY.set()


class Queued:
    """A call that runs beside its caller. It is over once it has run, or on a GPU been launched."""

    def __init__(self, queue: "CallQueue", device: torch.device, is_over: bool) -> None:
        """A call that its caller runs is over before anyone can see it, and needs no signal."""
        self.queue, self.device = queue, device
        self.error: Exception | None = None
        self.ended: torch.cuda.Event | None = None  # follows it on the GPU
        self.is_over = is_over
        self._callbacks: list[Callback] = []
        self._lock = threading.Lock()
        self._called_back = _ALREADY if is_over else threading.Event()

    def when_over(self, callback: Callback) -> None:
        """Calls that `callback` makes come before any that was queued after this one."""
        with self._lock:
            if not self.is_over:
                self._callbacks.append(callback)
                return
        callback()

    def wait(self, seconds: float | None = None) -> bool:
        """Whether it is over, and has called back, within the time."""
        if self._called_back.is_set() or (self.is_over and self.queue.is_own_thread()):
            return True
        return self._called_back.wait(seconds)

    def has_ended(self) -> bool:
        """On the GPU too. It never blocks."""
        return self.is_over and (self.ended is None or self.ended.query())

    def failure(self) -> Exception | None:
        """A kernel fails after its launch, and tells only its group."""
        if self.error is None and self.device.type == "cuda":
            for group in self.queue.groups:
                if group.device == self.device:
                    return group.heard_failure()
        return self.error

    def finish(self, error: Exception | None) -> None:
        """The first outcome counts."""
        with self._lock:
            if self.is_over:
                return
            self.error, self.is_over = error, True
        try:
            for callback in self._callbacks:
                callback()
        finally:
            self._callbacks.clear()
            self._called_back.set()


class CallQueue:
    def __init__(self) -> None:
        self.is_used = False  # until then the caller orders its own streams, and a turn is free
        self.groups: list[Owner] = []  # one for each kind of device
        self.failure: CommError | None = None
        self.side_stream: torch.cuda.Stream | None = None
        self._pending: deque[Queued] = deque()
        self._inbox: SimpleQueue[Callback | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._last_stream: torch.cuda.Stream | None = None
        self._last_key = (-1, 0)  # that stream's handle, and whether it was being captured

    @property
    def has_pending(self) -> bool:
        """Whether the thread has calls to run, which a new one must follow."""
        return bool(self._pending)

    def take_turn(self, device: torch.device) -> None:
        """What the caller runs next, on its current stream, follows all earlier calls."""
        if self._pending:
            self.drain()
        if self.failure:
            raise self.failure.with_traceback(None)
        if device.type == "cuda":
            self._follow_last_stream(device)

    def submit(
        self,
        call: Callback,
        device: torch.device,
        tensors: Iterable[Tensor],
        may_block: bool = False,
    ) -> Queued:
        """Runs `call` on the side stream, after what is on the current one, or on the thread.

        A CUDA call is launched by the caller's thread, unless it `may_block` the host or others
        are still waiting for theirs. `tensors` stay allocated until it ends.
        """
        if self.failure:
            raise self.failure.with_traceback(None)
        self.is_used = True
        is_on_gpu = device.type == "cuda"
        if is_on_gpu and torch_private.is_capturing():
            self.drain()
            runs_here = True
        else:  # a callback's calls take the place of the callback
            runs_here = (is_on_gpu and not (may_block or self._pending)) or self.is_own_thread()
        queued = Queued(self, device, is_over=runs_here)
        if is_on_gpu:
            call = self._on_side_stream(call, queued, tensors)
        if runs_here:
            call()
            return queued
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="commkit queue", daemon=True)
            self._thread.start()
        self._pending.append(queued)
        self._inbox.put(partial(self._run, queued, call, torch.is_inference_mode_enabled()))
        return queued

    def drain(self, seconds: float | None = None) -> None:
        """Waits until every call is over. A callback has its turn already."""
        with contextlib.suppress(IndexError):
            if not self.is_own_thread():
                self._pending[-1].wait(seconds)

    def is_own_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def abort(self, error: CommError) -> None:
        """Fails every call that is not over, and all later ones."""
        self.failure = self.failure or error
        self._cancel(error)

    def fail_pending(self, error: CommError) -> None:
        """Fails the calls that are not over, if any, and with them the groups."""
        if not all(queued.is_over for queued in list(self._pending)):
            self._cancel(error)

    def _cancel(self, error: CommError) -> None:
        for queued in reversed(list(self._pending)):  # last first, so that none of them starts
            queued.finish(error)
        for group in list(self.groups):
            group.cancel(error)

    def close(self, seconds: float) -> None:
        """Gives the calls `seconds` to end, then aborts them, and stops the thread."""
        self.drain(seconds)
        self.failure = self.failure or CommError(
            "the group was destroyed, or the process is exiting"
        )
        self.fail_pending(self.failure)
        if self._thread is not None:
            self._inbox.put(None)
            if not self.is_own_thread():
                self._thread.join(seconds)

    def after_fork(self) -> None:
        """In the child, which lacks the thread."""
        self._pending.clear()
        self._thread = None

    def _serve(self) -> None:
        for task in iter(self._inbox.get, None):
            task()
            del task  # it holds the caller's tensors

    def _run(self, queued: Queued, call: Callback, in_inference_mode: bool) -> None:
        error = None
        with torch.inference_mode(in_inference_mode), torch.no_grad():
            try:
                if queued.device.type == "cuda":  # or the thread would make a context on GPU 0
                    torch.cuda.set_device(queued.device)
                if not queued.is_over:
                    call()
            except Exception as failure:
                error = failure
            queued.finish(error)
        self._pending.popleft()

    def _on_side_stream(
        self, call: Callback, queued: Queued, tensors: Iterable[Tensor]
    ) -> Callback:
        device = queued.device
        if self.side_stream is None:
            self.side_stream = torch.cuda.Stream(device, priority=-1)
        side = self.side_stream
        ready = current_stream(device).record_event()
        for x in tensors:
            if x.layout == torch.strided:
                x.record_stream(side)

        def launch() -> None:
            side.wait_event(ready)
            with SwitchedTo(side):
                self._follow_last_stream(device)
                call()
                queued.ended = side.record_event()

        return launch

    def _follow_last_stream(self, device: torch.device) -> None:
        """Nothing can wait across the edge of a capture: there the caller keeps the order."""
        is_capturing = torch_private.is_capturing()
        key = torch_private.current_stream(device.index), is_capturing
        if key == self._last_key:
            return
        current = current_stream(device)
        _, was_capturing = self._last_key
        if self._last_stream is not None and is_capturing == was_capturing:
            with SwitchedTo(self._last_stream):
                is_alike = torch_private.is_capturing() == is_capturing
            if is_alike:
                current.wait_stream(self._last_stream)
        self._last_stream, self._last_key = current, key
