"""W ranks on this host that live for many calls."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import TypeVar

import torch
import torch.distributed as dist

from commkit.api.lifetime import shutdown
from commkit.testing.mps import private_mps

T = TypeVar("T")
_LOOPBACK = "127.0.0.1"
_ON_LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "lo",
    "NVSHMEM_REMOTE_TRANSPORT": "none",
}
_GRACE_SECONDS = 1.0  # for the other ranks' errors, after the first


class RankError(RuntimeError):
    """A rank raised, died or ran out of time. The message has each traceback."""


class Ranks:
    """Processes with torch.distributed initialised on gloo. Use it in a `with` block.

    Each has a GPU of its own where there are enough; otherwise all share one under MPS; without a
    GPU, or with `device="cpu"`, they see none. After a failure the next `run` starts new ones.
    """

    def __init__(
        self, size: int, *, device: str | None = None, env: Mapping[str, str] | None = None
    ) -> None:
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"size must be a positive integer, not {size!r}")
        if device not in (None, "cpu", "cuda"):
            raise ValueError(f"device must be 'cpu', 'cuda' or None, not {device!r}")
        self._gpus = 0 if device == "cpu" else torch.cuda.device_count()
        if device == "cuda" and not self._gpus:
            raise ValueError("device is 'cuda', and torch finds no GPU")
        self.size, self.device = size, "cuda" if self._gpus else "cpu"
        self._env = dict(env or {})
        self._pipes: list[Connection] = []
        self._running = contextlib.ExitStack()

    @property
    def share_a_gpu(self) -> bool:
        return 0 < self._gpus < self.size

    def __enter__(self) -> "Ranks":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._pipes = []
        self._running.close()

    def run(self, function: Callable[..., T], *args: object, timeout: float = 300.0) -> list[T]:
        """Each rank's `function(*args)`. It must be importable, as for multiprocessing."""
        job = pickle.dumps((function, args))
        try:
            if not self._pipes:
                self._start()
                self._collect(300.0)
            for pipe in self._pipes:
                with contextlib.suppress(OSError):  # a dead rank shows when its reply is due
                    pipe.send_bytes(job)
            return self._collect(timeout)  # type: ignore[return-value]
        except BaseException:
            self.close()
            raise

    def _start(self) -> None:
        env = _ON_LOOPBACK | dict(os.environ)
        if self.device == "cpu":
            env["CUDA_VISIBLE_DEVICES"] = ""
        if self.share_a_gpu:
            env |= self._running.enter_context(private_mps())
            env["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] = str(100 // self.size)
            env.setdefault("NVSHMEM_DISABLE_NCCL", "1")  # NCCL refuses a GPU that appears twice
        listener = socket.create_server((_LOOPBACK, 0))
        port = listener.getsockname()[1]
        # The store lives here, so that it outlives any rank.
        self._store = dist.TCPStore(
            _LOOPBACK,
            port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        self._running.callback(delattr, self, "_store")

        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["commkit.testing"])
        processes: list[BaseProcess] = []
        self._running.callback(_stop, processes, self._pipes)
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            gpu = None if not self._gpus else 0 if self.share_a_gpu else rank
            arguments = (theirs, rank, self.size, port, gpu, env | self._env)
            processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            processes[-1].start()
            theirs.close()
            self._pipes.append(ours)

    def _collect(self, timeout: float) -> list[object]:
        replies: dict[int, tuple[bool, object]] = {}
        deadline = time.monotonic() + timeout
        while waiting := [pipe for rank, pipe in enumerate(self._pipes) if rank not in replies]:
            if not (ready := wait(waiting, max(0.0, deadline - time.monotonic()))):
                break
            for rank, pipe in enumerate(self._pipes):
                if pipe in ready:
                    try:
                        replies[rank] = pickle.loads(pipe.recv_bytes())
                    except (EOFError, OSError):
                        replies[rank] = False, "the process ended"
                    if not replies[rank][0]:
                        deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        errors = {text: rank for rank, (fine, text) in reversed(replies.items()) if not fine}
        problems = [f"rank {rank}: {text}" for text, rank in reversed(errors.items())]
        if silent := sorted(set(range(self.size)) - set(replies)):
            problems.append(f"ranks {silent} gave no answer in time")
        if problems:
            raise RankError("\n".join(problems))
        return [replies[rank][1] for rank in range(self.size)]


def _stop(processes: list[BaseProcess], pipes: list[Connection]) -> None:
    for pipe in pipes:
        pipe.close()
    deadline = time.monotonic() + 3.0
    for process in processes:
        process.join(max(0.0, deadline - time.monotonic()))
    for process in processes:
        process.kill()
    for process in processes:
        process.join()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _serve(
    pipe: Connection, rank: int, size: int, port: int, gpu: int | None, env: dict[str, str]
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears it, and stops us
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.environ.clear()
    os.environ.update(env)

    def join() -> None:
        torch.set_num_threads(max(1, (os.cpu_count() or 1) // size))
        if gpu is not None:
            torch.cuda.set_device(gpu)
        dist.init_process_group(
            "gloo", store=dist.TCPStore(_LOOPBACK, port), rank=rank, world_size=size
        )

    def call(job: bytes) -> object:
        function, args = pickle.loads(job)
        return function(*args)

    def answer(work: Callable[..., object], *args: object) -> None:
        try:
            reply = pickle.dumps((True, work(*args)))
        except BaseException:
            reply = pickle.dumps((False, traceback.format_exc()))
        pipe.send_bytes(reply)

    with contextlib.suppress(EOFError, OSError):
        answer(join)
        while True:
            answer(call, pipe.recv_bytes())
    shutdown()
