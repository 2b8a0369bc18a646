"""Memory that the CPU ranks of one host share, and the calls of csrc/shm that run on it."""

import contextlib
import fcntl
import importlib
import mmap
import os
import struct
import zlib
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cache

import torch

from commkit.core.call import FLOATS, Call
from commkit.errors import CommError, CommTimeoutError, MismatchError
from commkit.group.bootstrap import by_rank
from commkit.group.group import Group
from commkit.group.resource import Resource
from commkit.memory.descriptors import share_descriptors

MAX_RANKS = 64
_CONTROL_BYTES = 128
_FAILURE = struct.Struct("68xIQ")  # of a Control: `failed` and `missing`
# Measured with two ranks on a Xeon with 1 MiB of L2 a core.
_SLOT_BYTES = 128 << 10
_SPIN_NS = 200_000  # a wake-up from sleep costs about a quarter of this

Kind = IntEnum("Kind", "ALL_REDUCE ALL_REDUCE_NORM REDUCE_SCATTER ALL_GATHER ALL_TO_ALL", start=0)
_Status = IntEnum("_Status", "MISMATCH TIMEOUT PEER_LEFT INTERRUPTED OVERLAP PEER_FAILED")


@cache
def why_no_core() -> str | None:
    try:
        importlib.import_module("commkit._shm")
    except ImportError as error:
        return f"its core is not built ({error}); install commkit again with a C++17 compiler"
    return None


class SharedMemory(Resource):
    """Constructing one is collective. The file has no name, so it goes with its last process."""

    def __init__(self, group: Group) -> None:
        self._group, self._run = group, importlib.import_module("commkit._shm").run
        nbytes, vote = group.size * (_CONTROL_BYTES + 2 * _SLOT_BYTES), group.bootstrap.vote
        with contextlib.ExitStack() as undo:

            def create() -> int | None:
                if group.rank:
                    return None
                passing.callback(os.close, descriptor := os.memfd_create("commkit"))
                os.posix_fallocate(descriptor, 0, nbytes)  # fails here, and not with SIGBUS later
                return descriptor

            def attach(descriptor: int) -> None:
                self._descriptor = os.dup(descriptor)
                undo.callback(os.close, self._descriptor)
                self._memory = torch.frombuffer(mmap.mmap(descriptor, nbytes), dtype=torch.uint8)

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

    def bind(self, call: Call, kind: Kind, sizes: Sequence[int]) -> Callable[..., None]:
        """Takes the arguments of csrc/shm/module.cpp's `run` after the plan."""
        group, core, memory = self._group, self._run, self._memory
        shown = f"{call.op}({call.numel} of {call.dtype}, {call.reduce_op}, {call.counts or ''})"
        agreed = f"{shown}{kind}{call.stripe}{sizes if kind != Kind.ALL_TO_ALL else call.columns}"
        team = memory.data_ptr(), _SLOT_BYTES, group.rank, group.size, self._descriptor, _SPIN_NS
        words = *team, int(group.config.timeout * 1e9), zlib.crc32(agreed.encode()), kind
        number = FLOATS.index(call.dtype) if call.dtype in FLOATS else 0
        plan = struct.pack(f"{10 + len(sizes)}Q", *words, number, *sizes)

        def run(*operands: float) -> None:
            try:
                status = core(plan, *operands)
            except BaseException:
                group.fail(CommError(f"{group.name}: {call.op} was interrupted; call shutdown()"))
                raise
            if status:
                raise self._error(_Status(status), call.op, shown, memory)

        return run

    def _error(self, status: _Status, op: str, shown: str, memory: torch.Tensor) -> CommError:
        group = self._group
        failed, mask = _FAILURE.unpack_from(memory.numpy().data, group.rank * _CONTROL_BYTES)
        ranks = [rank for bit, rank in enumerate(group.ranks) if mask >> bit & 1]
        if status == _Status.OVERLAP:
            return group.fail(CommError(f"{group.name}: {op}: two ops in flight on the group"))
        if status == _Status.MISMATCH and failed:
            text = f"{group.name}: {op}: ranks {ranks} send another size than this rank expects"
            return group.fail(MismatchError(text))
        if status == _Status.MISMATCH:  # which every rank has seen
            calls = by_rank(group.bootstrap.exchange("calls that differ", shown), group.ranks)
            return MismatchError(f"ranks made different calls on {group.name}: {calls}")
        cause = {
            _Status.TIMEOUT: f"timed out after {group.config.timeout:g} s",
            _Status.PEER_LEFT: "lost a peer, which has ended or shut the group down",
            _Status.PEER_FAILED: "lost a peer, which has given up",
        }[status]
        return group.fail(
            CommTimeoutError(f"{group.name}: {op} {cause}; missing ranks {ranks}", ranks)
        )

    def close(self) -> None:
        """A call that is still running keeps the mapping."""
        self._undo.close()
        del self._memory
