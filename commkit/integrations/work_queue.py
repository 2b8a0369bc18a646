"""Runs calls in the order of their submission, at once or beside the caller's own work."""

from collections.abc import Callable
from concurrent import futures

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from commkit.core import torch_private


class Work(dist.Work):
    """For CUDA tensors, `wait` makes the current stream wait, as NCCL's does."""

    def __init__(self, future: Future[list[Tensor]], ended: torch.cuda.Event | None = None) -> None:
        super().__init__()
        self._future, self._ended = future, ended

    def wait(self, timeout: object = None) -> bool:
        self._future.wait()
        return True

    def is_completed(self) -> bool:
        return self._future.done() and (self._ended is None or self._ended.query())

    def get_future(self) -> Future[list[Tensor]]:
        return self._future

    def result(self) -> list[Tensor]:
        return self._future.wait()


class _Done(Work):
    def wait(self, timeout: object = None) -> bool:
        return True


_nothing: Future[list[Tensor]] = Future()
_nothing.set_result([])
_DONE = _Done(_nothing)


class WorkQueue:
    """A group allows one op in flight, whichever streams and threads its calls come from."""

    def __init__(self) -> None:
        self._worker = futures.ThreadPoolExecutor(1, "commkit queue")
        self._pending: futures.Future[None] | None = None
        self._side: torch.cuda.Stream | None = None
        self._last: torch.cuda.Stream | None = None  # on which the last CUDA call was queued
        self._last_key = (-1, 0)  # its handle, and whether it was being captured

    def now(self, call: Callable[[], object], device: torch.device) -> Work:
        if self._pending:
            self.drain()
        if device.type == "cuda":
            self._follow_the_last(device)
        call()
        return _DONE

    def beside(
        self,
        call: Callable[[], object],
        results: list[Tensor],
        inputs: list[Tensor],
        may_block: bool = False,
    ) -> Work:
        """On a side stream, and on a thread if the call `may_block` the host or is on the CPU."""
        device = results[0].device
        on_gpu = device.type == "cuda"
        future: Future[list[Tensor]] = Future(devices=[device] if on_gpu else None)
        ended = torch.cuda.Event() if on_gpu else None
        if on_gpu:
            self._side = self._side or torch.cuda.Stream(device, priority=-1)
            self._side.wait_stream(torch.cuda.current_stream(device))
            for tensor in (*results, *inputs):
                tensor.record_stream(self._side)

        def run() -> None:
            with torch.cuda.stream(self._side if on_gpu else None), torch.inference_mode(inference):
                if ended:
                    self._follow_the_last(device)
                call()
                if ended:
                    ended.record()
                future.set_result(results)

        def run_on_thread() -> None:
            try:
                run()
            except Exception as error:
                future.set_exception(error)  # type: ignore[arg-type]

        inference = torch.is_inference_mode_enabled()
        if on_gpu and (torch_private.is_capturing() or not may_block):
            self.drain()
            run()
        else:
            self._pending = self._worker.submit(run_on_thread)
        return Work(future, ended)

    def drain(self) -> None:
        if pending := self._pending:
            pending.result()
            self._pending = None

    def _follow_the_last(self, device: torch.device) -> None:
        """Nothing can wait across the edge of a capture: there the caller keeps the order."""
        key = torch_private.current_stream(device.index), torch_private.is_capturing()
        if key != self._last_key:
            current = torch.cuda.current_stream(device)
            if self._last is not None and key[1] == self._last_key[1]:
                with torch.cuda.stream(self._last):
                    is_alike = torch_private.is_capturing() == key[1]
                if is_alike:
                    current.wait_stream(self._last)
            self._last, self._last_key = current, key
