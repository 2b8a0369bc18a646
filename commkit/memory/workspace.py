"""A window made ready for kernels, and watched for what they report."""

import ctypes
import itertools
import math
import time
from functools import partial
from typing import Any

import torch

from commkit.core import cuda, torch_private
from commkit.core.call import PACKET_BYTES, Origin
from commkit.core.catalog import OP_NAMES
from commkit.errors import CommError
from commkit.group.group import Group
from commkit.group.resource import Resource
from commkit.memory.layout import POOLS, Layout, calls_offset, lay_out
from commkit.memory.reports import MISMATCH, MOST_RANKS, Report, Reporter, differing_calls
from commkit.memory.vmm import VmmWindow
from commkit.memory.window import Window

DISTANCES = 64  # in the header: the packets from our window to each of 8 ranks', for Triton
_TICK_SECONDS = 2**20 / 1e9  # the unit in which kernels count time
_COPY_SECONDS = 0.1  # for which a look at the device waits; it takes microseconds unless held up


class Header(ctypes.Structure):
    """The start of csrc/core/control.cuh's."""

    _fields_ = (
        ("fault", ctypes.c_uint32),
        ("reported", ctypes.c_uint32),
        ("launches", ctypes.c_uint32),
        ("launch_id", ctypes.c_uint32),
        ("missing", ctypes.c_uint32 * 3),
    )


class _HostWords(ctypes.Structure):
    """The pinned memory: the kernels' report, and room for copies from the window."""

    _fields_ = (
        ("report", Report),
        ("header", Header),
        ("called", ctypes.c_uint32 * MOST_RANKS * (2 * POOLS)),
    )


def whole_pages(megabytes: int) -> int:
    return megabytes // 2 * 2 << 20  # the driver allocates in units of 2 MiB


def workspace_bytes(group: Group) -> int:
    return whole_pages(group.config.workspace_mb)


class Workspace(Resource):
    """Constructing, resetting and resuming are collective."""

    def __init__(self, group: Group, window: Window) -> None:
        self.group, self.window = group, window

        self.reporter = Reporter(group)
        # Set during a self-test, whose fault rejects a provider and spares the group.
        self.trial_seconds: float | None = None
        self.launch_ids, self._captured = itertools.count(2, 2), itertools.count(1, 2)
        self._replayed = self._replayed_on_device = 0
        self._copy_stream: object = None
        words = ctypes.sizeof(_HostWords) // 4
        pin = partial(torch.zeros, words, dtype=torch.int32, device="cpu", pin_memory=True)
        try:
            self.report_words = group.bootstrap.vote("pinning host memory", pin)
            self._host = _HostWords.from_address(self.report_words.data_ptr())
            self.report: Report = self._host.report
            self.reset()
        except BaseException:
            window.close()
            raise
        group.watchdog.watch(self._read_report)

    @property
    def layout(self) -> Layout:
        return lay_out(workspace_bytes(self.group), self.group.size)

    @property
    def state(self) -> int:
        """The address of the header that counts this rank's launches."""
        return self.window.addresses[self.group.rank]

    def clear(self) -> None:
        """Puts this rank's memory as kernels first expect it, on the current stream."""
        own = self.state
        memory = cuda.as_tensor(own, self.window.nbytes, self.group.device)
        memory[: self.layout.mailboxes].zero_()
        memory[self.layout.mailboxes :].fill_(0xFF)
        distances = [(address - own) // PACKET_BYTES for address in self.window.addresses[:8]]
        table = memory[DISTANCES:].view(torch.int64)[: len(distances)]
        table.copy_(torch.tensor(distances, device="cpu"))

    def reset(self) -> None:
        def fill() -> None:
            self.clear()
            # Not the whole device, where a receive may be waiting for what this set-up leads to.
            torch.cuda.current_stream(self.group.device).synchronize()
            ctypes.memset(ctypes.addressof(self.report), 0, Report.waited_ns.offset)

        self.launch_ids, self._replayed_on_device = itertools.count(2, 2), 0
        self.group.bootstrap.vote("clearing the workspace", fill)

    @property
    def timeout_seconds(self) -> float:
        return self.trial_seconds or self.group.config.timeout

    @property
    def timeout_ticks(self) -> int:
        """The deadline as kernels count it, with an error of up to two."""
        return math.ceil(self.timeout_seconds / _TICK_SECONDS) + 2

    @property
    def view(self) -> tuple[int, tuple[int, ...], int, int, int, int]:
        """The fields of a WindowView."""
        window, report = self.window, ctypes.addressof(self.report)
        return (
            self.group.rank,
            tuple(window.addresses),
            window.multicast,
            report,
            self.timeout_ticks,
            self.state,
        )

    def next_launch_id(self, stream: int, call_hash: int, origin: Origin) -> int:
        """Tells launches apart. Eager ones count in twos, so the device sees one overtake."""
        if not (stream and torch_private.is_capturing()):  # no graph captures the default stream
            return next(self.launch_ids) & 0xFFFFFFFF
        self.reporter.captured[call_hash] = origin
        return next(self._captured) & 0xFFFFFFFF

    def raise_fault(self) -> None:
        if not self.trial_seconds:
            self._read_report()
            self.group.require_healthy()

    def _read_report(self) -> None:
        group, report = self.group, self.report
        if self.trial_seconds or group.failure:
            return
        sequence, ticks = divmod(report.stall, 1 << 32)
        if ticks:
            what = self.reporter.origin(report.stalled_call) or OP_NAMES[report.stalled_op]
            late = list(itertools.compress(group.ranks, report.is_late))
            group.stalls.notice((id(self), sequence), ticks * _TICK_SECONDS, what, late)
        if report.fault:
            group.fail(self.reporter.error(report), spoils_results=True)

    def check_peers(self) -> None:
        """Finds a fault that no kernel of this rank has met, because it only sent."""
        group, header, called = self.group, self._host.header, self._host.called
        spans = [(header, 0, ctypes.sizeof(header))]
        for index, pool in enumerate((*self.layout.pools, self.layout.staging)):
            for parity in range(2):
                offset = pool.controls + calls_offset(group.size) + 4 * parity * group.size
                spans.append((called[2 * index + parity], offset, 4 * group.size))
        if group.failure or not self._copy_to_host(spans):
            return
        fault = header.fault
        if not fault and differing_calls(called, group.rank, group.size):
            fault = MISMATCH | group.rank << 8
        if fault:
            group.fail(self.reporter.error_of(group.name, fault, header.missing, called))

    def replayed(self) -> int:
        """Eager launches count in twos and in 32 bits, so the difference is known to 31."""
        header = self._host.header
        if self._copy_to_host([(header, 0, ctypes.sizeof(header))]):
            on_device = header.launches - header.launch_id // 2
            # A launch stores its two counters apart, so a copy can be one off.
            change = (on_device - self._replayed_on_device + 1) % (1 << 31) - 1
            self._replayed += change
            self._replayed_on_device = on_device
        return max(0, self._replayed)

    def _copy_to_host(self, spans: list[tuple[Any, int, int]]) -> bool:
        """Copies parts of the window beside running kernels. Returns whether they have arrived."""
        if not self.window.is_mapped:
            return False
        own, deadline = self.state, time.monotonic() + _COPY_SECONDS
        with cuda.context(self.group.device), cuda.beside_captures():
            self._copy_stream = self._copy_stream or cuda.new_stream()
            for target, offset, nbytes in spans:
                cuda.call(
                    "cuMemcpyDtoHAsync",
                    ctypes.addressof(target),
                    own + offset,
                    nbytes,
                    self._copy_stream,
                )
            while not cuda.is_idle(self._copy_stream):
                if time.monotonic() > deadline:
                    return False
        return True

    def waits(self) -> list[tuple[int, float]]:
        return [
            (rank, ns / 1e9)
            for rank, ns in zip(self.group.ranks, self.report.waited_ns, strict=False)
        ]

    def cancel(self, error: CommError) -> None:
        self.report.cancelled = True

    def device_bytes(self) -> int:
        return self.window.device_bytes()

    def suspend(self) -> None:
        self.replayed()  # the counters go with the memory
        self.window.suspend()

    def resume(self) -> None:
        self.window.resume()
        try:
            self.reset()
        except BaseException:
            self.window.suspend()
            raise

    def close(self) -> None:
        if self._copy_stream:
            with cuda.context(self.group.device):
                cuda.call("cuStreamDestroy", self._copy_stream)
        self.window.close()


def shared_workspace(group: Group) -> Workspace:
    """The one workspace that ipc, mnnvl and triton_rsag share."""
    return group.resource(
        Workspace, lambda: Workspace(group, VmmWindow(group, workspace_bytes(group)))
    )
