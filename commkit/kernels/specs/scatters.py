"""The kernels of the reduce-scatters and of all-to-all."""

import struct
from functools import partial

import torch
from torch import Tensor

from commkit.core.call import Call, KernelPart
from commkit.core.shapes import ceil_div
from commkit.kernels.kernel import Kernel, Tiling
from commkit.kernels.plans import (
    Filler,
    KernelSpec,
    Launch,
    Target,
    pipeline,
    ring_order,
    with_escape_masks,
)
from commkit.kernels.specs.common import (
    DIRECT,
    direct_tiling,
    input_and_output,
    moving_kernel,
    shard_tiling,
)

_DIRECT = KernelPart("kernels/reduce_scatter_direct")


class ScatterSpec(KernelSpec):
    def kernel(self, largest: Call, protocol: str, target: Target) -> Kernel:
        parts = pipeline(largest, target, KernelPart("kernels/reduce_scatter"))
        tiling, ranks = shard_tiling(largest, target), target.ranks
        return Kernel(
            parts, largest.dtype, ranks, shards=ranks, tiling=tiling, boxes=ranks * tiling.packets
        )

    def filler(self, launch: Launch) -> Filler:
        return input_and_output(launch.args)


class TokenScatterSpec(ScatterSpec):
    def protocols(self, call: Call) -> tuple[str, ...]:
        return (DIRECT,)

    def kernel(self, largest: Call, protocol: str, target: Target) -> Kernel:
        if protocol != DIRECT:
            return super().kernel(largest, protocol, target)
        ranks = target.ranks
        tiling = direct_tiling(8 // ranks)
        return Kernel((_DIRECT,), largest.dtype, ranks, shards=ranks, tiling=tiling, boxes=ranks)

    def filler(self, launch: Launch) -> Filler:
        args = launch.args

        def fill_direct(x: Tensor, out: Tensor) -> None:
            (args.inputs[:],) = launch.locate(x)
            args.output = out.data_ptr()

        return fill_direct if launch.kernel.is_direct else input_and_output(args)


class AllToAllSpec(KernelSpec):
    def protocols(self, call: Call) -> tuple[str, ...]:
        return () if call.has_splits else ("staged",)

    def kernel(self, largest: Call, protocol: str, target: Target) -> Kernel:
        ranks = target.ranks
        held = max(1, 8 // ranks)
        kernel = partial(Kernel, dtype=torch.uint8, ranks=ranks, shards=ranks)
        if largest.has_splits:
            tiling = Tiling(128 if ranks <= 8 else 32, held, blocks_per_sm=2, streamed=True)
            parts = target.transport, KernelPart("kernels/all_to_all_uneven")
            boxes = with_escape_masks(ranks * held)
            return kernel(parts, tiling=tiling, boxes=boxes, fixed_grid=True)
        if protocol == "staged":
            tiling = Tiling(128, held, blocks_per_sm=4, streamed=True)
            staged = (KernelPart("kernels/all_to_all_staged"),)
            return kernel(staged, tiling=tiling, boxes=ranks * held, staged=True)
        parts = target.transport, KernelPart("kernels/all_to_all")
        return moving_kernel(parts, largest, target, shards=ranks)

    def extent(self, call: Call, kernel: Kernel) -> tuple[int, list[int]]:
        sent, _ = call.trades()
        return kernel.row_elements, [size * call.dtype.itemsize for size in sent]

    def filler(self, launch: Launch) -> Filler:
        call, args = launch.call, launch.args
        if call.has_splits:
            _, received = call.trades()
            sizes = [size * call.dtype.itemsize for size in received]
            columns = launch.kernel.row_elements
            edges = ring_order(sizes, columns, launch.rank)
            struct.pack_into(f"{len(edges)}Q", args.received, 0, *edges)
            args.rows = max(args.rows, ceil_div(max(sizes), columns))
        return input_and_output(args)
