"""What kernels tell the host, and the errors that it makes of that."""

import ctypes
import weakref
from collections.abc import Iterable, Sequence

from commkit.core.call import Origin
from commkit.core.catalog import OP_NAMES
from commkit.errors import CommError, CommTimeoutError, MismatchError
from commkit.group.bootstrap import by_rank
from commkit.group.group import Group

TIMEOUT, OVERLAP, MISMATCH, REORDERED, CANCELLED = 1, 2, 3, 4, 6  # csrc/core/fault.cuh
MOST_RANKS = 72
Words = Sequence[int]


class Report(ctypes.Structure):
    """As csrc/core/arguments.cuh lays it out, in host memory."""

    _fields_ = (
        ("fault", ctypes.c_uint32),
        ("op", ctypes.c_uint32),
        ("sequence", ctypes.c_uint32),
        ("missing", ctypes.c_uint32 * 3),
        ("call", ctypes.c_uint32),
        ("called", ctypes.c_uint32 * MOST_RANKS * 2),
        ("cancelled", ctypes.c_uint32),
        ("stalled_op", ctypes.c_uint32),
        ("stalled_call", ctypes.c_uint32),
        ("is_late", ctypes.c_uint32 * MOST_RANKS),
        ("stall", ctypes.c_uint64),
        ("waited_ns", ctypes.c_uint64 * MOST_RANKS),
    )

    def missing_ranks(self, size: int) -> list[int]:
        return ranks_in(self.missing, size)


def ranks_in(mask: Words, size: int) -> list[int]:
    return [rank for rank in range(size) if mask[rank // 32] >> rank % 32 & 1]


def differing_calls(called: Iterable[Words], rank: int, size: int) -> dict[int, int]:
    """Each rank's hash in an epoch in which one differs from ours. See csrc/core/control.cuh."""
    for words in called:
        same_epoch = {
            each: words[each] & ~1 for each in range(size) if (words[each] ^ words[rank]) % 2 == 0
        }
        if len(set(same_epoch.values())) > 1:
            return same_epoch
    return {}


class Reporter:
    """Names calls by their hashes, while a route or a CUDA graph holds them."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self.bound: weakref.WeakValueDictionary[int, Origin] = weakref.WeakValueDictionary()
        self.captured: dict[int, Origin] = {}

    def origin(self, call_hash: int) -> Origin | None:
        return self.captured.get(call_hash) or self.bound.get(call_hash)

    def error(self, report: Report) -> CommError:
        group, what = self._group, self.origin(report.call) or OP_NAMES[report.op]
        where = f"{group.name}: {what}, sequence number {report.sequence}"
        return self.error_of(where, report.fault, report.missing, report.called)

    def error_of(self, where: str, fault: int, mask: Words, called: Iterable[Words]) -> CommError:
        group = self._group
        kind, finder = fault & 0xFF, group.ranks[fault >> 8]
        advice = "Order the calls, or use a group for each stream."
        if kind == OVERLAP:
            return CommError(f"{where}: rank {finder} had two ops in flight on the group. {advice}")
        if kind == REORDERED:
            return CommError(
                f"{where}: rank {finder} and a peer replayed graphs in different orders, as two "
                f"ops in flight can, and the results since are wrong. {advice}"
            )
        if kind == MISMATCH:
            return self._mismatch(where, finder, differing_calls(called, group.rank, group.size))
        if kind == CANCELLED:
            return CommError(f"{where}: rank {finder} has aborted the group")
        assert kind == TIMEOUT, fault
        missing = [group.ranks[rank] for rank in ranks_in(mask, group.size)]
        cause = (
            f"missing ranks {missing}" if missing else "all ranks arrived, so one died in the op"
        )
        waited = f"rank {finder} timed out after {group.config.timeout:g} s"
        return CommTimeoutError(f"{where}: {waited}; {cause}", missing)

    def _mismatch(self, where: str, finder: int, hashes: dict[int, int]) -> CommError:
        if not hashes:
            return MismatchError(
                f"{where}: rank {finder} found that ranks made different calls, gave split sizes "
                "that do not fit, or passed different tensors from commkit.empty"
            )
        unknown = "a call that this rank has not made"
        calls = [self.origin(each) or f"{unknown} ({each:08x})" for each in hashes.values()]
        shown = by_rank(calls, [self._group.ranks[rank] for rank in hashes])
        return MismatchError(
            f"{where}: ranks made different calls: {shown}. COMMKIT_CHECK=1 shows each one's."
        )
