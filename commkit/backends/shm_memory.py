"""Memory that the CPU ranks of one host share, and the calls of csrc/shm that run on it."""

import contextlib
import ctypes
import fcntl
import importlib
import mmap
import os
import struct
import time
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cache

import torch

from commkit.core.call import FLOATS, Call, Origin
from commkit.core.signature import origin_of
from commkit.errors import CommError, CommTimeoutError, MismatchError
from commkit.group.bootstrap import by_rank
from commkit.group.group import Group
from commkit.group.resource import Resource
from commkit.memory.descriptors import share_descriptors

MAX_RANKS = 64

# Measured with two ranks on a Xeon with 1 MiB of L2 a core.
SLOT_BYTES = 128 << 10
_SPIN_NS = 200_000  # a wake-up from sleep costs about a quarter of this

# As csrc/shm numbers them.
Kind = IntEnum(
    "Kind",
    "ALL_REDUCE ALL_REDUCE_NORM REDUCE_SCATTER ALL_GATHER ALL_TO_ALL DISPATCH COMBINE",
    start=0,
)
_FORMATS = (
    *(*FLOATS, torch.float64),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
)
_REDUCTIONS = "SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"
_Status = IntEnum("_Status", "MISMATCH TIMEOUT PEER_LEFT INTERRUPTED OVERLAP PEER_FAILED CANCELLED")

_BARRIER = Origin("barrier", "barrier", digest=0, text=lambda: "barrier()")


class _Control(ctypes.Structure):
    """As csrc/shm/exchange.h lays it out."""

    _fields_ = (
        ("epoch", ctypes.c_uint32),
        ("_published", ctypes.c_byte * 64),
        ("failed", ctypes.c_uint32),
        ("missing", ctypes.c_uint64),
        ("cancelled", ctypes.c_uint32),
        ("asleep_since_ns", ctypes.c_uint64),
        ("late", ctypes.c_uint64),
        ("waited_ns", ctypes.c_uint64 * MAX_RANKS),
        ("_padding", ctypes.c_byte * 24),
    )


@cache
def why_no_core() -> str | None:
    try:
        importlib.import_module("commkit._shm")
    except ImportError as error:
        return f"its core is not built ({error}); install commkit again with a C++17 compiler"
    return None


def core_arithmetic(call: Call) -> tuple[int, int] | None:
    """The numbers of the call's format and reduction, if csrc/shm has that arithmetic."""
    dtype, reduction = call.dtype, call.reduce_op
    if dtype == torch.bool:  # as bytes of 0 and 1, on which only a sum differs
        dtype, reduction = torch.uint8, "BOR" if reduction == "SUM" else reduction
    if dtype.is_complex and reduction != "PRODUCT":  # each part on its own
        dtype = dtype.to_real()
    if dtype not in _FORMATS or (reduction == "AVG" and not dtype.is_floating_point):
        return None
    return _FORMATS.index(dtype), _REDUCTIONS.index(reduction)


class SharedMemory(Resource):
    """Constructing one is collective. The file has no name, so it goes with its last process."""

    def __init__(self, group: Group) -> None:
        self._group, self._run = group, importlib.import_module("commkit._shm").run
        nbytes = group.size * (ctypes.sizeof(_Control) + 2 * SLOT_BYTES)
        vote = group.bootstrap.vote
        with contextlib.ExitStack() as undo:

            def create() -> int | None:
                if group.rank:
                    return None
                descriptor = os.memfd_create("commkit")
                passing.callback(os.close, descriptor)
                os.posix_fallocate(descriptor, 0, nbytes)  # fails here, and not with SIGBUS later
                return descriptor

            def attach(descriptor: int) -> None:
                self._descriptor = os.dup(descriptor)
                undo.callback(os.close, self._descriptor)
                # The array keeps the mapping alive.
                self._controls = (_Control * group.size).from_buffer(mmap.mmap(descriptor, nbytes))

            with contextlib.ExitStack() as passing:
                ours = vote("creating shared memory", create)
                shared = share_descriptors(group, ours, passing)[0] if group.size > 1 else -1
                vote("mapping shared memory", lambda: attach(shared if ours is None else ours))
            # Closing any descriptor of a file drops the process's locks on it, so this comes last.
            mode = fcntl.LOCK_EX | fcntl.LOCK_NB
            vote(
                "locking shared memory", lambda: fcntl.lockf(self._descriptor, mode, 1, group.rank)
            )
            self._undo = undo.pop_all()
        self._running: Origin | None = None
        self._barrier: Callable[..., None] | None = None
        group.watchdog.watch(self._notice_stall)

    def barrier(self) -> None:
        """A gather of nothing."""
        if self._barrier is None:
            ranks = self._group.size
            call = Call("token_all_gather", torch.uint8, ranks, 0, 0, origin=_BARRIER)
            self._barrier = self.bind(call, Kind.ALL_GATHER, [0] * ranks)
        self._barrier(0, 0)

    def set_timeout(self, seconds: float) -> None:
        self._barrier = None  # it holds the old one

    def bind(self, call: Call, kind: Kind, sizes: Sequence[int]) -> Callable[..., None]:
        """Returns what takes the words of csrc/shm/module.cpp's `run`."""
        group, core, controls, origin = self._group, self._run, self._controls, origin_of(call)
        window = ctypes.addressof(controls)
        team = window, SLOT_BYTES, group.rank, group.size, self._descriptor, _SPIN_NS
        words = *team, int(group.config.timeout * 1e9), origin.digest, kind
        arithmetic = core_arithmetic(call) or (0, 0)  # a kind that only moves bytes uses none
        plan = struct.pack(f"{11 + len(sizes)}Q", *words, *arithmetic, *sizes)

        def run(*operands: float) -> None:
            self._running = origin
            try:
                status = core(plan, *operands)
            except BaseException:
                group.cancel(CommError(f"{group.name}: {origin} was interrupted; call shutdown()"))
                raise
            if status:
                raise self._error(_Status(status), origin, controls[group.rank])

        return run

    def _ranks(self, mask: int) -> list[int]:
        return [rank for bit, rank in enumerate(self._group.ranks) if mask >> bit & 1]

    def _error(self, status: _Status, origin: Origin, own: _Control) -> CommError:
        group, ranks = self._group, self._ranks(own.missing)
        where = f"{group.name}: {origin}"
        if status == _Status.CANCELLED:
            return group.fail(CommError(f"{where} was cancelled"))
        if status == _Status.OVERLAP:
            return group.fail(CommError(f"{where}: two ops in flight on the group"))
        if status == _Status.MISMATCH and own.failed:
            text = f"{where}: ranks {ranks} send another size than this rank expects"
            return group.fail(MismatchError(text))
        if status == _Status.MISMATCH:  # which every rank has seen, so the next call works
            calls = by_rank(group.bootstrap.exchange("calls that differ", str(origin)), group.ranks)
            return group.report(
                MismatchError(f"ranks made different calls on {group.name}: {calls}")
            )
        cause = {
            _Status.TIMEOUT: f"timed out after {group.config.timeout:g} s",
            _Status.PEER_LEFT: "lost a peer, which has ended or shut the group down",
            _Status.PEER_FAILED: "lost a peer, which has given up",
        }[status]
        return group.fail(CommTimeoutError(f"{where} {cause}; missing ranks {ranks}", ranks))

    def _notice_stall(self) -> None:
        controls = self._controls
        since_ns = controls[self._group.rank].asleep_since_ns if controls else 0
        if since_ns and self._running:
            seconds = (time.monotonic_ns() - since_ns) / 1e9
            late = self._ranks(controls[self._group.rank].late)
            self._group.stalls.notice(since_ns, seconds, self._running, late)

    def waits(self) -> list[tuple[int, float]]:
        waited_ns = self._controls[self._group.rank].waited_ns
        return [(rank, ns / 1e9) for rank, ns in zip(self._group.ranks, waited_ns, strict=False)]

    def cancel(self, error: CommError) -> None:
        self._controls[self._group.rank].cancelled = True

    def close(self) -> None:
        """A call that is still running keeps the mapping."""
        self._undo.close()
        self._controls, self._barrier = (_Control * 0)(), None
