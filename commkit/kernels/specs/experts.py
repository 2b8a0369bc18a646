"""The kernels of moe_dispatch and moe_combine. Their calls have `max_tokens` rows.

The tilings here were measured on one H200 under MPS. Among more ranks a tile waits longer for its
peers, so several waves get a "crowded" tiling, which has more blocks.
"""

import math
from ctypes import Structure
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from commkit.core.call import NO_QUANTISER, PACKET_BYTES, Call, KernelPart
from commkit.core.experts import token_packets
from commkit.core.packing import row_bytes
from commkit.core.shapes import ceil_div, round_up
from commkit.core.tensors import address
from commkit.errors import UnsupportedError
from commkit.fusions.operands import options_of
from commkit.kernels import tilings
from commkit.kernels.kernel import WARP, Kernel, Tiling
from commkit.kernels.plans import (
    Filler,
    KernelSpec,
    Launch,
    Target,
    require_tiling,
    with_escape_masks,
)
from commkit.kernels.specs.common import DIRECT

_TOKEN_PARTS = 4  # ids, weights, scale and row, as csrc/protocol/tokens.cuh sends them
_DIRECT_DISPATCH = Tiling(128, 2, blocks_per_sm=7, streamed=True)
_CROWDED_DISPATCH = dict.fromkeys((5, 6, 7, 8), Tiling(128, 2, blocks_per_sm=5, streamed=True))
_CROWDED_COMBINE = {
    **dict.fromkeys((3, 4), Tiling(128, 2, blocks_per_sm=4, streamed=True)),
    **dict.fromkeys((5, 6, 7, 8), Tiling(128, 1, blocks_per_sm=6, streamed=True)),
}


def _require_few_ranks(target: Target) -> None:
    if target.ranks > WARP:
        raise UnsupportedError(f"its kernel takes up to {WARP} ranks")


def _token_tiling(target: Target, tokens: int, packets: int, crowded: Tiling | None) -> Tiling:
    """The tiling for tokens of so many packets, each cut into tiles of its own."""
    choices = [held for held in tilings.packet_choices() if held < 2 * ceil_div(packets, 128)]
    if target.ranks <= 2 and len(choices) > 1:
        choices = choices[1:]
    tiling = tilings.flat_tiling(target.hardware, tokens * packets, choices, target.ranks)
    if crowded and not tiling.one_row and crowded.packets in choices:
        tiling = crowded
    return _evened(tiling, packets)


def _evened(tiling: Tiling, packets: int) -> Tiling:
    """The smallest tile that cuts a token into as few pieces.

    Ids and weights put most tokens just over a power of two, and a block may only ever get the
    last piece of its tokens.
    """
    share = ceil_div(packets, ceil_div(packets, tiling.row_packets))
    helds = range(1, tiling.packets + 1)
    shapes = [(max(2 * WARP, round_up(ceil_div(share, held), WARP)), held) for held in helds]
    fitting = [shape for shape in shapes if shape[0] <= tiling.threads]
    threads, held = min(fitting, key=math.prod)
    return replace(tiling, threads=threads, packets=held)


def _first_of_row(call: Call) -> int:
    """A row starts at a warp, whose stores then cover whole cache lines."""
    return round_up(call.widths[0] // call.pack, WARP)


def _pieces(call: Call, tiling: Tiling) -> int:
    return ceil_div(_first_of_row(call) + token_packets(call), tiling.row_packets)


def _set_destinations(args: Structure, received: Tensor, sent: Tensor) -> None:
    args.received, args.max_tokens = received.data_ptr(), received.shape[0]
    args.sent, args.tokens = sent.data_ptr(), sent.shape[0]


class MoeDispatchSpec(KernelSpec):
    def protocols(self, call: Call) -> tuple[str, ...]:
        return (DIRECT,)

    def kernel(self, largest: Call, protocol: str, target: Target) -> Kernel:
        _require_few_ranks(target)
        ranks = target.ranks
        packets = _first_of_row(largest) + token_packets(largest)
        quantiser = largest.fusion.quantiser if largest.fusion else NO_QUANTISER
        if quantiser.refusal:
            raise UnsupportedError(quantiser.refusal)
        if largest.fusion:  # a block quantises a whole row, and then sends it as one tile
            packets = max(packets, ceil_div(largest.columns, largest.pack))
            choices = tilings.packet_choices()
            found = tilings.row_tiling(
                target.hardware, largest.rows, packets, choices, may_cluster=False
            )
            tiling = require_tiling(found, largest)
        elif protocol == DIRECT:
            tiling = _evened(_DIRECT_DISPATCH, packets)
        else:
            tiling = _token_tiling(target, largest.rows, packets, _CROWDED_DISPATCH.get(ranks))
        constants = (
            ("kParts", _TOKEN_PARTS),
            ("kQuantises", bool(largest.fusion)),
            ("kPieces", _pieces(largest, tiling)),
            ("kMixedPackets", ceil_div(_first_of_row(largest), tiling.threads)),
        )
        if protocol == DIRECT:
            file, boxes = "kernels/moe_dispatch_direct", ranks
        else:
            file, boxes = "kernels/moe_dispatch", with_escape_masks(ranks * tiling.packets)
        parts = quantiser, KernelPart(file, constants)
        dtype = largest.dtype if largest.fusion else torch.uint8
        return Kernel(parts, dtype, ranks, shards=1, tiling=tiling, boxes=boxes)

    def extent(self, call: Call, kernel: Kernel) -> tuple[int, list[int]]:
        return call.columns, [call.numel * _pieces(call, kernel.tiling)]

    def filler(self, launch: Launch) -> Filler:
        call, args, rank = launch.call, launch.args, launch.rank
        quant = options_of(call).quant
        parts = args.part[:]
        _, _, scale_part, row_part = parts
        args.experts = call.shared.num_experts
        if quant:
            quant.set_arguments(args, call.rows, call.columns)

        def fill(*operands: Any) -> None:
            sources, targets = operands[:_TOKEN_PARTS], operands[_TOKEN_PARTS:-2]
            ids, _, scale, x = sources
            first = 0
            for part, source, target in zip(parts, sources, targets, strict=True):
                width = 0 if target is None else row_bytes(target)
                part.source, part.target[0] = address(source), address(target)
                part.first, part.bytes = first, width
                first += ceil_div(width, PACKET_BYTES)
            row_part.first = _first_of_row(call)
            args.top_k, args.id_words = ids.shape[1], ids.itemsize // 4
            _set_destinations(args, *operands[-2:])
            if quant:  # it is written to this rank's own rows of the result, and sent from there
                for part in (scale_part, row_part):
                    part.source = part.target[0] + rank * call.rows * part.bytes
                args.input, args.quant = address(x), row_part.source
                if "scale" in quant.outputs:
                    args.scale = scale_part.source
                if hasattr(args, "given_scale"):
                    args.given_scale = address(scale)
            if launch.kernel.is_direct:
                used = [part for part, y in zip(parts, targets, strict=True) if y is not None]
                addresses = launch.locate(*[y for y in targets if y is not None])
                for part, by_rank in zip(used, addresses, strict=True):
                    part.target[:] = by_rank[rank:] + by_rank[:rank]

        return fill


class MoeCombineSpec(KernelSpec):
    def protocols(self, call: Call) -> tuple[str, ...]:
        return (DIRECT,)

    def kernel(self, largest: Call, protocol: str, target: Target) -> Kernel:
        _require_few_ranks(target)
        ranks, packets = target.ranks, ceil_div(largest.columns, largest.pack)
        if protocol == DIRECT:
            held = max(1, min(ceil_div(packets, 128), 8 // ranks))
            tiling = Tiling(128, held, blocks_per_sm=7 if ranks <= 8 else 4, streamed=True)
            file, boxes = "kernels/moe_combine_direct", ranks
        else:
            tiling = _token_tiling(target, largest.rows, packets, _CROWDED_COMBINE.get(ranks))
            file, boxes = "kernels/moe_combine", ranks * tiling.packets
        own = KernelPart(file, (("kPieces", ceil_div(packets, tiling.row_packets)),))
        return Kernel((own,), largest.dtype, ranks, shards=1, tiling=tiling, boxes=boxes)

    def extent(self, call: Call, kernel: Kernel) -> tuple[int, list[int]]:
        return kernel.row_elements, [call.rows * round_up(call.columns, kernel.row_elements)]

    def filler(self, launch: Launch) -> Filler:
        args = launch.args
        args.width = launch.call.columns

        def fill(x: Tensor, received: Tensor, sent: Tensor, out: Tensor) -> None:
            _set_destinations(args, received, sent)
            args.output = out.data_ptr()
            if launch.kernel.is_direct:
                (args.inputs[:],) = launch.locate(x)
            else:
                args.input = x.data_ptr()

        return fill
