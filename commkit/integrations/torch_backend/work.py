"""What the backend's calls return."""

import contextlib
import time
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from commkit.core.streams import current_stream
from commkit.core.tensors import tensors_in
from commkit.errors import CommTimeoutError, UnsupportedError
from commkit.group.queue import Queued

_POLL_SECONDS = 0.001


class _Base(dist.Work):
    """Every method of torch's Work, by way of `wait`, `exception` and `get_future`."""

    def is_success(self) -> bool:
        return self.exception() is None

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def result(self) -> list[Tensor]:
        self.wait()
        return self.get_future().wait()

    def get_future_result(self) -> Future:
        raise UnsupportedError("commkit's Work has no get_future_result; use get_future")


class Done(_Base):
    """Stands for a synchronous call, which has ended or is on the caller's own stream."""

    def __init__(self, results: object) -> None:
        """`results` is a tensor, or lists of them."""
        super().__init__()
        self._results = results

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def exception(self) -> Exception | None:
        return None

    def get_future(self) -> Future:
        results = tensors_in([self._results])
        future: Future = Future(devices=[x.device for x in results[:1] if x.is_cuda])
        future.set_result(results)
        return future


class Work(_Base):
    """For CUDA tensors `wait` makes the current stream wait, and with a time-out the host too."""

    def __init__(
        self, queued: Queued, results: list[Tensor], name: str, seconds: float = 0.0
    ) -> None:
        """`seconds` is the call's own time-out, if positive."""
        super().__init__()
        self._queued, self._results, self._name, self._seconds = queued, results, name, seconds
        self._future: Future | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        queued, seconds = self._queued, timeout.total_seconds() if timeout else 0.0
        if seconds > 0:
            self._await_end(seconds)
        elif self._seconds > 0 and queued.device.type == "cuda":
            try:
                self._await_end(self._seconds)
            except CommTimeoutError as error:
                queued.queue.abort(error)
                raise
        else:
            queued.wait()
        self._raise_failure()
        if queued.ended:
            current_stream(queued.device).wait_event(queued.ended)
        return True

    def is_completed(self) -> bool:
        return self._queued.has_ended()

    def exception(self) -> Exception | None:
        return self._queued.failure()

    def get_future(self) -> Future:
        """Only a callback that raises gives a future an error that C++, and so DDP, can see."""
        if self._future is None:
            device = self._queued.device
            promise: Future = Future(devices=[device] if device.type == "cuda" else None)
            self._future = promise.then(self._outcome)
            self._queued.when_over(partial(self._keep_promise, promise))
        return self._future

    def _keep_promise(self, promise: Future) -> None:
        side = self._queued.queue.side_stream if self._queued.ended else None
        with torch.cuda.stream(side) if side else contextlib.nullcontext():
            promise.set_result(self._results)

    def _outcome(self, promise: Future) -> list[Tensor]:
        self._raise_failure()
        return self._results

    def _raise_failure(self) -> None:
        if error := self.exception():
            raise error.with_traceback(None)

    def _await_end(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        self._queued.wait(seconds)
        while not self.is_completed():
            if time.monotonic() > deadline:
                raise CommTimeoutError(f"{self._name} timed out after {seconds:g} s")
            time.sleep(_POLL_SECONDS)


class Joined(_Base):
    """All the calls of a coalescing block."""

    def __init__(self, works: list[dist.Work]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout) if timeout else work.wait() for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def exception(self) -> Exception | None:
        errors = (work.exception() for work in self._works if isinstance(work, _Base))
        return next(filter(None, errors), None)

    def get_future(self) -> Future:
        """Its results are ready for every stream, so it blocks the host for those on a GPU."""

        def results(parts: Future) -> list[Tensor]:
            tensors = [x for part in parts.wait() for x in part.wait()]
            for device in {x.device for x in tensors if x.is_cuda}:
                torch.cuda.current_stream(device).synchronize()
            return tensors

        return torch.futures.collect_all([work.get_future() for work in self._works]).then(results)
