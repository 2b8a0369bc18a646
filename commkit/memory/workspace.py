"""A window made ready for kernels, and the report that they leave when a wait fails."""

import ctypes
import itertools
import math

import torch

from commkit.core import cuda, torch_private
from commkit.core.call import PACKET_BYTES
from commkit.core.catalog import OP_NAMES
from commkit.errors import CommError, CommTimeoutError, MismatchError
from commkit.group.group import Group
from commkit.group.resource import Resource
from commkit.memory.layout import lay_out
from commkit.memory.vmm import VmmWindow
from commkit.memory.window import Window

TIMEOUT, OVERLAP, MISMATCH, REORDERED = 1, 2, 3, 4  # csrc/core/fault.cuh
DISTANCES = 64  # in the header: the packets from our window to each of 8 ranks', for Triton


class Report(ctypes.Structure):
    _fields_ = (
        ("fault", ctypes.c_uint32),
        ("op", ctypes.c_uint32),
        ("sequence", ctypes.c_uint32),
        ("missing", ctypes.c_uint32 * 3),
    )

    def missing_ranks(self, size: int) -> list[int]:
        return [rank for rank in range(size) if self.missing[rank // 32] >> rank % 32 & 1]


def whole_pages(megabytes: int) -> int:
    return megabytes // 2 * 2 << 20  # the driver allocates in units of 2 MiB


def workspace_bytes(group: Group) -> int:
    return whole_pages(group.config.workspace_mb)


class Workspace(Resource):
    """Constructing, resetting and resuming are collective."""

    def __init__(self, group: Group, window: Window) -> None:
        self.group, self.window = group, window
        self.layout = lay_out(workspace_bytes(group), group.size)
        # Set during a self-test, whose fault rejects a provider and spares the group.
        self.trial_seconds: float | None = None
        self.launch_ids, self._captured = itertools.count(2, 2), itertools.count(1, 2)
        try:
            self.report_words = group.bootstrap.vote(
                "pinning host memory",
                lambda: torch.zeros(
                    ctypes.sizeof(Report) // 4, dtype=torch.int32, device="cpu", pin_memory=True
                ),
            )
            self.report = Report.from_address(self.report_words.data_ptr())
            self.reset()
        except BaseException:
            window.close()
            raise
        group.watchdog.watch(self._notice_fault)

    def reset(self) -> None:
        def fill() -> None:
            own = self.window.addresses[self.group.rank]
            memory = cuda.as_tensor(own, self.window.nbytes, self.group.device)
            memory[: self.layout.mailboxes].zero_()
            memory[self.layout.mailboxes :].fill_(0xFF)
            distances = [(address - own) // PACKET_BYTES for address in self.window.addresses[:8]]
            table = memory[DISTANCES:].view(torch.int64)[: len(distances)]
            table.copy_(torch.tensor(distances, device="cpu"))
            torch.cuda.synchronize(self.group.device)
            ctypes.memset(self.report_words.data_ptr(), 0, ctypes.sizeof(Report))

        self.launch_ids = itertools.count(2, 2)
        self.group.bootstrap.vote("clearing the workspace", fill)

    @property
    def timeout_ticks(self) -> int:
        """Kernels count time in units of 2^20 ns, with an error of up to two."""
        return math.ceil((self.trial_seconds or self.group.config.timeout) * 1e9 / 2**20) + 2

    @property
    def view(self) -> tuple[int, tuple[int, ...], int, int, int]:
        """The fields of a WindowView."""
        window, report = self.window, ctypes.addressof(self.report)
        return (
            self.group.rank,
            tuple(window.addresses),
            window.multicast,
            report,
            self.timeout_ticks,
        )

    def next_launch_id(self, stream: int) -> int:
        """Tells launches apart. Eager ones count in twos, so the device sees one overtake."""
        capturing = (
            stream and torch_private.is_capturing()
        )  # no graph can capture the default stream
        return next(self._captured if capturing else self.launch_ids) & 0xFFFFFFFF

    def raise_fault(self) -> None:
        if not self.trial_seconds:
            raise self.group.fail(self.fault())

    def fault(self) -> CommError:
        report, group = self.report, self.group
        kind, finder = report.fault & 0xFF, group.ranks[report.fault >> 8]
        where = f"{group.name}: {OP_NAMES[report.op]}, sequence number {report.sequence}"
        if kind in (OVERLAP, REORDERED):
            cause = (
                f"rank {finder} had two ops in flight on the group"
                if kind == OVERLAP
                else f"rank {finder} and a peer replayed graphs in different orders, as two ops in "
                "flight can, and the results since are wrong"
            )
            return CommError(f"{where}: {cause}. Order the calls, or use a group for each stream.")
        if kind == MISMATCH:
            return MismatchError(f"{where}: ranks passed different tensors from commkit.empty")
        missing = [group.ranks[rank] for rank in report.missing_ranks(group.size)]
        cause = (
            f"missing ranks {missing}"
            if missing
            else "all ranks arrived, so one died in the op or made another call (COMMKIT_CHECK=1)"
        )
        waited = f"rank {finder} timed out after {group.config.timeout:g} s"
        return CommTimeoutError(f"{where}: {waited}; {cause}", missing)

    def _notice_fault(self) -> None:
        if not self.trial_seconds and self.report.fault:
            self.group.fail(self.fault())

    def device_bytes(self) -> int:
        return self.window.device_bytes()

    def suspend(self) -> None:
        self.window.suspend()

    def resume(self) -> None:
        self.window.resume()
        try:
            self.reset()
        except BaseException:
            self.window.suspend()
            raise

    def close(self) -> None:
        self.window.close()


def shared_workspace(group: Group) -> Workspace:
    """The one workspace that ipc, mnnvl and triton_rsag share."""
    return group.resource(
        Workspace, lambda: Workspace(group, VmmWindow(group, workspace_bytes(group)))
    )
