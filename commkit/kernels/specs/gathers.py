"""The kernels of the gathers and of broadcast."""

import struct

import torch
from torch import Tensor

from commkit.core.call import PACKET_BYTES, Call, KernelPart
from commkit.core.shapes import ceil_div, round_up
from commkit.errors import UnsupportedError
from commkit.kernels import tilings
from commkit.kernels.kernel import Kernel
from commkit.kernels.plans import (
    Filler,
    KernelSpec,
    Launch,
    Target,
    pipeline,
    ring_order,
    with_escape_masks,
)
from commkit.kernels.specs.common import DIRECT, direct_tiling, input_and_output, moving_kernel

_DIRECT = KernelPart("kernels/all_gather_direct")
_MAX_ENTRIES = 120  # a tensor takes 24 bytes of a kernel's 4 KiB of arguments, and a rank 32


class GatherSpec(KernelSpec):
    def kernel(self, largest: Call, protocol: str, target: Target) -> Kernel:
        if largest.stripe:
            interleaved = target.transport, KernelPart("kernels/all_gather_interleaved")
            return moving_kernel(interleaved, largest, target, shards=1)
        parts = pipeline(largest, target, KernelPart("kernels/all_gather"))
        return moving_kernel(parts, largest, target, shards=target.ranks)

    def extent(self, call: Call, kernel: Kernel) -> tuple[int, list[int]]:
        columns, sizes = super().extent(call, kernel)
        return columns, [sizes[0] // call.ranks] if call.stripe else sizes

    def filler(self, launch: Launch) -> Filler:
        if launch.call.stripe:
            launch.args.run = launch.call.stripe * launch.call.dtype.itemsize
        return input_and_output(launch.args)


class TokenGatherSpec(GatherSpec):
    def protocols(self, call: Call) -> tuple[str, ...]:
        return (DIRECT,)

    def kernel(self, largest: Call, protocol: str, target: Target) -> Kernel:
        if protocol != DIRECT:
            return super().kernel(largest, protocol, target)
        ranks = target.ranks
        return Kernel(
            (_DIRECT,), torch.uint8, ranks, shards=ranks, tiling=direct_tiling(4), boxes=ranks
        )

    def filler(self, launch: Launch) -> Filler:
        args = launch.args

        def fill_direct(x: Tensor, out: Tensor) -> None:
            args.input = x.data_ptr()
            (args.outputs[:],) = launch.locate(out)

        return fill_direct if launch.kernel.is_direct else input_and_output(args)


class TupleGatherSpec(KernelSpec):
    def kernel(self, largest: Call, protocol: str, target: Target) -> Kernel:
        ranks, count = target.ranks, len(largest.widths)
        if count + ranks > _MAX_ENTRIES:
            raise UnsupportedError(f"{count} tensors on {ranks} ranks are too many for one launch")
        if max(largest.rows, largest.columns) >> 32:
            raise UnsupportedError("its kernel counts rows, and the bytes of one, in 32 bits")
        packets = ceil_div(max(largest.sizes()), PACKET_BYTES)
        tiling = tilings.flat_tiling(target.hardware, packets, tilings.packet_choices(), ranks)
        parts = target.transport, KernelPart("kernels/all_gather_tuple", (("kParts", count),))
        boxes = with_escape_masks(ranks * tiling.packets)
        return Kernel(parts, torch.uint8, ranks, 1, tiling, boxes)

    def extent(self, call: Call, kernel: Kernel) -> tuple[int, list[int]]:
        longest, tile = max(call.counts), kernel.row_elements
        return tile, [sum([round_up(longest * width, tile) for width in call.widths])]

    def filler(self, launch: Launch) -> Filler:
        """The arguments start with the inputs, the outputs and the widths, and then the shards."""
        call, args = launch.call, launch.args
        pointers = struct.Struct(f"{2 * len(call.widths)}Q")
        sizes = *call.widths, max(call.counts), *ring_order(call.counts, 1, launch.rank)
        struct.pack_into(f"{len(sizes)}Q", args, pointers.size, *sizes)
        return lambda *operands: pointers.pack_into(args, 0, *map(Tensor.data_ptr, operands))


class BroadcastSpec(KernelSpec):
    def kernel(self, largest: Call, protocol: str, target: Target) -> Kernel:
        packets = ceil_div(largest.nbytes, PACKET_BYTES)
        tiling = tilings.flat_tiling(target.hardware, packets, tilings.packet_choices(), fan=2)
        parts = target.transport, KernelPart("kernels/broadcast")
        boxes = with_escape_masks(tiling.packets)
        return Kernel(parts, torch.uint8, target.ranks, shards=1, tiling=tiling, boxes=boxes)

    def filler(self, launch: Launch) -> Filler:
        launch.args.root = launch.call.shared.root
        return input_and_output(launch.args)
