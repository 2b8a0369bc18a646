"""The kernels of merge_attention and sharded_argmax."""

from torch import Tensor

from commkit.core.call import Call, KernelPart
from commkit.core.shapes import ceil_div, round_up
from commkit.errors import UnsupportedError
from commkit.kernels import tilings
from commkit.kernels.kernel import WARP, Kernel, Tiling
from commkit.kernels.plans import Filler, KernelSpec, Launch, Target

_MAX_RANKS = 8  # a thread of the merge holds every rank's packet
_MAX_THREADS = 1 << 31  # and counts in 32 bits
_LEAST_SPAN = 8  # a thread for each rank, and a cache line of packets


def _span(head_packets: int, held: int) -> int:
    """The neighbouring threads that share a head's weights."""
    return min(WARP, max(_LEAST_SPAN, 1 << (ceil_div(head_packets, held) - 1).bit_length()))


def _threads(call: Call, held: int) -> int:
    """The threads that the output takes, if each holds so many packets."""
    size, own = call.widths
    packets = size // call.pack
    return call.rows * own // size * round_up(ceil_div(packets, held), _span(packets, held))


class MergeAttentionSpec(KernelSpec):
    def kernel(self, largest: Call, protocol: str, target: Target) -> Kernel:
        if largest.is_ragged:
            raise UnsupportedError(f"a head of {largest.widths[0]} ends inside a packet")
        ranks, (size, own), threads = target.ranks, largest.widths, _threads(largest, 1)
        if ranks > _MAX_RANKS or threads > _MAX_THREADS:
            raise UnsupportedError(f"its kernel takes up to {_MAX_RANKS} ranks and 2**31 packets")
        packets = size // largest.pack
        most = max(1, min(packets // _LEAST_SPAN, _MAX_RANKS // ranks))
        choices = [held for held in tilings.packet_choices() if held <= most]
        tiling = tilings.flat_tiling(target.hardware, threads, choices, ranks)
        constants = {
            "kHeads": largest.columns // size,
            "kOwnHeads": own // size,
            "kHeadPackets": packets,
            "kSpan": _span(packets, tiling.packets),
        }
        parts = (KernelPart("kernels/merge_attention", tuple(constants.items())),)
        return Kernel(parts, largest.dtype, ranks, 1, tiling, ranks * tiling.packets + 1)

    def extent(self, call: Call, kernel: Kernel) -> tuple[int, list[int]]:
        return kernel.tiling.threads, [_threads(call, kernel.tiling.packets)]

    def filler(self, launch: Launch) -> Filler:
        args = launch.args

        def fill(x: Tensor, lse: Tensor, out: Tensor, lse_out: Tensor) -> None:
            args.input, args.lse = x.data_ptr(), lse.data_ptr()
            args.output, args.lse_out = out.data_ptr(), lse_out.data_ptr()

        return fill


class ShardedArgmaxSpec(KernelSpec):
    def kernel(self, largest: Call, protocol: str, target: Target) -> Kernel:
        parts = (KernelPart("kernels/sharded_argmax"),)
        tiling = Tiling(1024, 1, one_row=True)
        return Kernel(parts, largest.dtype, target.ranks, shards=1, tiling=tiling, boxes=1)

    def filler(self, launch: Launch) -> Filler:
        args, own = launch.args, launch.call.own
        args.start, args.width = own.vocab_start, own.vocab_width

        def fill(logits: Tensor, values: Tensor, indices: Tensor) -> None:
            args.input = logits.data_ptr()
            args.values, args.indices = values.data_ptr(), indices.data_ptr()

        return fill
