"""The kernels of the local steps of compositions."""

from dataclasses import replace

import torch
from torch import Tensor

from commkit.core.call import Call, KernelPart
from commkit.core.experts import MOST_SORTED_EXPERTS, Dispatched
from commkit.core.packing import row_bytes
from commkit.core.shapes import ceil_div
from commkit.core.tensors import address
from commkit.core.wire import BLOCK, WireStep, shard_bytes
from commkit.errors import UnsupportedError
from commkit.kernels.kernel import Kernel, Tiling
from commkit.kernels.plans import Filler, KernelSpec, Launch, Target

_TOPK_THREADS = 512


def _kernel(part: KernelPart, dtype: torch.dtype, tiling: Tiling) -> Kernel:
    return Kernel((part,), dtype, ranks=1, shards=1, tiling=tiling, boxes=1)


class _ByRows(KernelSpec):
    def extent(self, call: Call, kernel: Kernel) -> tuple[int, list[int]]:
        """The call's own matrix, whatever the kernel's elements are."""
        return call.columns, [call.numel]


class SortByExpertSpec(_ByRows):
    def kernel(self, largest: Call, protocol: str, target: Target) -> Kernel:
        constants = ("kParts", 2), ("kMostExperts", MOST_SORTED_EXPERTS)
        part = KernelPart("kernels/sort_by_expert", constants)
        return _kernel(part, torch.uint8, Tiling(512, 2, blocks_per_sm=2))

    def filler(self, launch: Launch) -> Filler:
        args = launch.args

        def fill(experts: range, plain: Dispatched, out: Dispatched) -> None:
            args.first_expert, args.experts = experts.start, len(experts)
            args.top_k, args.capacity = plain.expert_ids.shape[1], len(out.tensor)
            args.ids, args.weights = address(plain.expert_ids), address(plain.weights)
            args.sorted_ids, args.sorted_weights = address(out.expert_ids), address(out.weights)
            args.offsets, args.places = address(out.offsets), address(out._places)
            args.source[:] = address(plain.tensor), address(plain.scale)
            args.target[:] = address(out.tensor), address(out.scale)
            args.bytes[:] = [0 if x is None else row_bytes(x) for x in (plain.tensor, plain.scale)]

        return fill


class WeighExpertsSpec(KernelSpec):
    def kernel(self, largest: Call, protocol: str, target: Target) -> Kernel:
        tiling = Tiling(512, 2, blocks_per_sm=2)
        return _kernel(KernelPart("kernels/weigh_experts"), largest.dtype, tiling)

    def filler(self, launch: Launch) -> Filler:
        args = launch.args

        def fill(x: Tensor, weights: Tensor, places: Tensor, out: Tensor) -> None:
            args.input, args.weights, args.output = x.data_ptr(), weights.data_ptr(), out.data_ptr()
            args.places, args.top_k = places.data_ptr(), places.shape[1]

        return fill


class Int8WireSpec(KernelSpec):
    def __init__(self, from_wire: bool, to_wire: bool) -> None:
        self._constants = ("kFromWire", from_wire), ("kToWire", to_wire)

    def kernel(self, largest: Call, protocol: str, target: Target) -> Kernel:
        part = KernelPart("kernels/int8_wire", self._constants)
        return _kernel(part, largest.dtype, Tiling(256, 1, blocks_per_sm=8, streamed=True))

    def extent(self, call: Call, kernel: Kernel) -> tuple[int, list[int]]:
        """Its elements are the wire's blocks."""
        return kernel.row_elements // BLOCK, [call.rows * ceil_div(call.columns, BLOCK)]

    def filler(self, launch: Launch) -> Filler:
        args, call = launch.args, launch.call
        args.width = call.columns
        args.tensor_blocks = call.rows * ceil_div(call.columns, BLOCK)

        def fill(source: Tensor, target: Tensor, step: WireStep) -> None:
            args.source, args.target = source.data_ptr(), target.data_ptr()
            args.blocks, args.shard_blocks, args.addends = step
            args.shard_bytes = shard_bytes(step.shard_blocks)

        return fill


class TopkCandidatesSpec(KernelSpec):
    def kernel(self, largest: Call, protocol: str, target: Target) -> Kernel:
        if largest.columns > _TOPK_THREADS:
            raise UnsupportedError(f"its kernel takes a k of up to {_TOPK_THREADS}")
        tiling = Tiling(_TOPK_THREADS, 1, blocks_per_sm=2)
        kernel = _kernel(KernelPart("kernels/topk_candidates"), largest.dtype, tiling)
        return replace(kernel, ragged=True)  # the call does not say how wide the logits are

    def filler(self, launch: Launch) -> Filler:
        args, own = launch.args, launch.call.own
        args.start, args.width = own.vocab_start, own.vocab_width

        def fill(logits: Tensor, candidates: Tensor) -> None:
            args.input, args.candidates = logits.data_ptr(), candidates.data_ptr()

        return fill


class TopkMergeSpec(_ByRows):
    def kernel(self, largest: Call, protocol: str, target: Target) -> Kernel:
        tiling = Tiling(_TOPK_THREADS, 1, blocks_per_sm=2)
        return _kernel(KernelPart("kernels/topk_merge"), torch.float32, tiling)

    def filler(self, launch: Launch) -> Filler:
        args = launch.args
        args.lists = launch.call.ranks

        def fill(candidates: Tensor, values: Tensor, indices: Tensor, lse: Tensor) -> None:
            args.candidates, args.lse = candidates.data_ptr(), lse.data_ptr()
            args.values, args.indices = values.data_ptr(), indices.data_ptr()

        return fill
