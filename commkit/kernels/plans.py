"""From a call to a launch, as pure functions. The driver and the simulator run the same plans."""

import ctypes
import struct
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from ctypes import Structure
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol

from torch import Tensor

from commkit.core.call import FLOATS, NO_QUANTISER, NO_SOURCE, Call, KernelPart, Origin
from commkit.core.catalog import CATALOG
from commkit.core.config import Config
from commkit.core.shapes import ceil_div
from commkit.errors import UnsupportedError
from commkit.kernels.arguments import structure_of
from commkit.kernels.kernel import Kernel, Tiling
from commkit.kernels.tilings import Hardware, blocks_for
from commkit.memory.layout import Pool, lay_out
from commkit.memory.workspace import whole_pages

_NO_POOL = Pool(channels=1 << 20, slot_bytes=0, controls=0, mailboxes=0)
# An epoch costs a fence, and more tiles to an epoch cost cache. Measured on an H100 under MPS.
_EPOCH_BYTES = 32 << 10
_EARLY_THREADS_PER_SM = 256  # beside more, the next kernel's waiting blocks only take up SMs
# A few SMs fill PCIe, and more writers slow it down. A guess from published reports.
_PCIE_BLOCKS = 16


class Target(NamedTuple):
    """A group as its kernels see it."""

    ranks: int
    hardware: Hardware
    workspace_bytes: int = 0  # none for kernels that exchange nothing
    multicast: bool = False
    paced: bool = False  # a block sends to one peer at a time

    @classmethod
    def of(cls, config: Config, ranks: int, sms: int, capability: int, link: str) -> "Target":
        """A launch leaves an SM's worth of room. Else two groups' kernels could each fill the GPU
        of another rank, and wait for each other.
        """
        nbytes = whole_pages(config.workspace_mb)
        hardware = Hardware.under(config, sms if link == "shared" else max(1, sms - 1), capability)
        hardware = hardware._replace(channels=lay_out(nbytes, ranks).pools[0].channels)
        if link == "pcie":
            hardware = hardware._replace(sms=min(hardware.sms, _PCIE_BLOCKS), strict=True)
        return cls(ranks, hardware, nbytes, paced=link == "pcie" and ranks > 2)

    @property
    def transport(self) -> KernelPart:
        return KernelPart("transport/multicast" if self.multicast else "transport/unicast")


class WindowView(NamedTuple):
    """One rank's view of a window."""

    rank: int = 0
    addresses: tuple[int, ...] = (0,)
    multicast: int = 0
    report: int = 0
    timeout_ticks: int = 0
    state: int = 0


# Puts a runner's operands into the kernel's arguments, before each launch.
Filler = Callable[..., None]


class Heaps(Protocol):
    """Finds tensors from `commkit.empty` on the other ranks."""

    def locate(self, *tensors: Tensor) -> tuple[int, list[list[int]]]:
        """A hash of where the tensors lie, and each one's address on every rank."""


class Launch(NamedTuple):
    """The launches of one call on one rank."""

    call: Call
    kernel: Kernel
    args: Structure
    rank: int
    heap: Heaps | None  # for a direct kernel

    def locate(self, *tensors: Tensor) -> list[list[int]]:
        """Each tensor's address on every rank. The kernel checks that all ranks mean the same."""
        assert self.heap
        self.args.identity, addresses = self.heap.locate(*tensors)
        return addresses


class Launching(ABC):
    """What a kernel is given."""

    def extent(self, call: Call, kernel: Kernel) -> tuple[int, list[int]]:
        """The kernel's elements in a row, and in each shard."""
        width = call.columns * call.dtype.itemsize // kernel.dtype.itemsize
        row = call.columns if call.traits.needs_rows else kernel.row_elements
        rows = call.counts if kernel.shards > 1 else (call.rows,)
        return row, [count * width for count in rows]

    @abstractmethod
    def filler(self, launch: Launch) -> Filler:
        """Sets the arguments that the call's launches share, and returns what sets the rest."""


class KernelSpec(Launching):
    """The kernels of one op, and which serves a size class."""

    def protocols(self, call: Call) -> tuple[str, ...]:
        """The algorithms that have a kernel of their own. All other names share one."""
        return ()

    @abstractmethod
    def kernel(self, largest: Call, protocol: str, target: Target) -> Kernel:
        """The kernel of a size class. UnsupportedError says why there is none."""


@dataclass(frozen=True, eq=False)
class Plan:
    """What all calls of a size class share."""

    spec: Launching
    kernel: Kernel
    pool: Pool
    most_blocks: int
    hardware: Hardware

    @property
    def tiles_per_epoch(self) -> int:
        if self.kernel.staged:
            return 2 * self.pool.slot_bytes // self.kernel.tile_bytes
        return max(1, min(self.pool.slot_bytes, _EPOCH_BYTES) // self.kernel.tile_bytes)

    def arguments(self, view: WindowView) -> ctypes.Structure:
        """All that depends on neither the sizes nor the tensors."""
        args, pool = structure_of(self.kernel)(), self.pool
        args.rank = view.rank
        args.controls, args.mailboxes = pool.controls, pool.mailboxes
        args.slot_bytes, args.tiles_per_epoch = pool.slot_bytes, self.tiles_per_epoch
        args.window[:] = view.addresses[view.rank :] + view.addresses[: view.rank]
        args.multicast, args.report = view.multicast, view.report
        args.timeout_ticks, args.state = view.timeout_ticks, view.state
        return args

    @cached_property
    def _matrix(self) -> tuple[struct.Struct, int]:
        """Its fields, and its place in the arguments."""
        return struct.Struct(f"II{3 * self.kernel.shards}Q"), structure_of(self.kernel).rows.offset

    @cached_property
    def _salt(self) -> int:
        """Tells kernels apart, so that one call on two algorithms is a mismatch too."""
        return zlib.crc32(self.kernel.source.encode())

    def set_origin(self, args: ctypes.Structure, origin: Origin) -> None:
        args.op, args.call = CATALOG[origin.op].id, origin.kernel_hash(self._salt)

    def set_sizes(self, args: ctypes.Structure, call: Call) -> int:
        """Returns the blocks to launch."""
        kernel, most = self.kernel, self.most_blocks
        matrix, offset = self._matrix
        columns, sizes = self.spec.extent(call, kernel)
        rows = ceil_div(max(sizes), columns)
        matrix.pack_into(args, offset, rows, columns, *ring_order(sizes, columns, args.rank))
        blocks = most if kernel.fixed_grid else blocks_for(rows, most) * kernel.tiling.cluster
        asked = call.own.early_signal
        if self.hardware.may_signal and (self.hardware.signals_early if asked is None else asked):
            is_small = blocks * kernel.tiling.threads <= self.hardware.sms * _EARLY_THREADS_PER_SM
            args.signals_early = kernel.tiling.one_row and is_small
        return blocks


def ring_order(sizes: Sequence[int], columns: int, rank: int) -> list[int]:
    """The fields of each Shard, starting with this rank's."""
    if len(sizes) == 1:
        return [0, sizes[0], 0]
    edges: list[int] = []
    end = 0
    for size in sizes:
        begin, end = end, end + size
        edges += begin, end, begin // columns
    return edges[3 * rank :] + edges[: 3 * rank]


def why_no_float_sum(call: Call) -> str | None:
    if call.reduce_op != "SUM":
        return f"it only sums, and the call asks for {call.reduce_op}"
    if (call.adds or call.fusion) and call.dtype not in FLOATS:
        return f"it computes on fp16, bf16 and fp32, not {call.dtype}"
    return None


def fit(largest: Call, spec: KernelSpec, kernel: Kernel, target: Target) -> Plan:
    """Finds the kernel its channels."""
    pool: Pool | None = _NO_POOL
    if target.workspace_bytes:
        layout = lay_out(target.workspace_bytes, target.ranks)
        pool = layout.pool_for(kernel.tile_bytes, kernel.staged)
    if pool is None:
        raise UnsupportedError(f"a tile of {kernel.tile_bytes} bytes does not fit a channel")
    tiling = kernel.tiling
    columns, sizes = spec.extent(largest, kernel)
    rows = ceil_div(max(sizes), columns)
    if kernel.few_blocks:
        pool = pool.merged(kernel.few_blocks)
    most = target.hardware.most_blocks(tiling.blocks_per_sm, pool.channels)
    if tiling.cluster > 1 and rows * tiling.cluster > most:
        raise UnsupportedError("the workspace has too few channels for a cluster a row")
    tiling = replace(tiling, one_row=tiling.one_row and rows <= most)
    kernel = replace(
        kernel, tiling=tiling, ragged=kernel.ragged or largest.is_ragged, paced=target.paced
    )
    return Plan(spec, kernel, pool, most, target.hardware)


def pipeline(call: Call, target: Target, *exchange: KernelPart) -> tuple[KernelPart, ...]:
    """The parts of a kernel that runs the call's fusion around `exchange`, its own file last."""
    source, epilogue, quantiser = NO_SOURCE, "store", NO_QUANTISER
    if fusion := call.fusion:
        source, epilogue, quantiser = fusion.source, fusion.epilogue, fusion.quantiser
    if refusal := source.refusal or quantiser.refusal:
        raise UnsupportedError(refusal)
    if any(width % call.pack for width in call.widths):
        raise UnsupportedError(f"norms of widths {call.widths} end inside a packet")
    last = KernelPart(f"epilogue/{epilogue}", (("kWideWeights", call.wide_weights),))
    return target.transport, source, quantiser, last, *exchange


def require_tiling(tiling: Tiling | None, call: Call) -> Tiling:
    if tiling is None:
        raise UnsupportedError(f"a row of {call.columns} does not fit one block")
    return tiling


def with_escape_masks(boxes: int) -> int:
    """The mailboxes of a tile that keeps every bit; see csrc/transport/mailbox.cuh."""
    return boxes + ceil_div(boxes, 4)
