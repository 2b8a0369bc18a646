"""What the specs of several ops share."""

from ctypes import Structure

import torch
from torch import Tensor

from commkit.core.call import PACKET_BYTES, Call, KernelPart
from commkit.core.shapes import ceil_div
from commkit.kernels import tilings
from commkit.kernels.kernel import Kernel, Tiling
from commkit.kernels.plans import Filler, Target, require_tiling, with_escape_masks

DIRECT = "direct"  # the protocol whose kernels reach their peers' tensors from commkit.empty


def direct_tiling(packets: int) -> Tiling:
    return Tiling(256, max(1, packets), blocks_per_sm=3)


def input_and_output(args: Structure) -> Filler:
    def fill(x: Tensor, out: Tensor) -> None:
        args.input = x.data_ptr()
        args.output = out.data_ptr()

    return fill


def shard_tiling(call: Call, target: Target) -> Tiling:
    """The tiling of a kernel whose tile is one row of every rank's shard."""
    longest, choices = max(call.counts), tilings.packet_choices()
    if not call.traits.needs_rows:
        packets = ceil_div(longest * call.columns * call.dtype.itemsize, PACKET_BYTES)
        return tilings.flat_tiling(target.hardware, packets, choices, target.ranks)
    packets = ceil_div(call.columns, call.pack)
    tiling = tilings.row_tiling(target.hardware, longest, packets, choices, may_cluster=False)
    return require_tiling(tiling, call)


def moving_kernel(parts: tuple[KernelPart, ...], call: Call, target: Target, shards: int) -> Kernel:
    """A kernel that receives a shard from each rank, and keeps every bit."""
    tiling = shard_tiling(call, target)
    dtype = call.dtype if call.fusion else torch.uint8
    boxes = with_escape_masks(target.ranks * tiling.packets)
    return Kernel(parts, dtype, target.ranks, shards=shards, tiling=tiling, boxes=boxes)
