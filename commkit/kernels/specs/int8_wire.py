"""The all-reduce kernels that quantise as they send, and what `pinned`'s share with them."""

from commkit.core.call import PACKET_BYTES, Call, KernelPart
from commkit.core.shapes import ceil_div
from commkit.core.wire import BLOCK
from commkit.errors import UnsupportedError
from commkit.kernels import tilings
from commkit.kernels.kernel import Kernel, Tiling
from commkit.kernels.plans import Filler, KernelSpec, Launch, Target, pipeline, require_tiling
from commkit.kernels.specs.common import input_and_output

INT8 = KernelPart("wire/int8")


def coded_boxes(call: Call, tiling: Tiling) -> int:
    """As csrc/wire/int8.cuh lays a thread's codes and scales out."""
    return ceil_div(tiling.packets * call.pack, PACKET_BYTES) + ceil_div(tiling.packets, 4)


def takes_two_shots(protocol: str, ranks: int) -> bool:
    """A sum of two ranks is not quantised again, so it cannot travel."""
    return protocol == "two_shot" and ranks > 2


class Int8Spec(KernelSpec):
    def tiling(self, call: Call, target: Target, flat: Tiling) -> Tiling:
        """A plain sum is cut as `flat` says. A thread's codes fill at least a packet."""
        if call.fusion and call.fusion.sharded:
            raise UnsupportedError("it has no kernel that norms between the two halves")
        if not call.fusion and call.columns % BLOCK:
            raise UnsupportedError("its kernel takes rows of whole blocks")
        if not call.fusion:
            return flat
        choices = tilings.packet_choices(PACKET_BYTES // call.pack)
        packets = ceil_div(call.columns, call.pack)
        return require_tiling(
            tilings.row_tiling(target.hardware, call.rows, packets, choices, False), call
        )

    def extent(self, call: Call, kernel: Kernel) -> tuple[int, list[int]]:
        return kernel.row_elements, [call.numel]

    def filler(self, launch: Launch) -> Filler:
        return input_and_output(launch.args)


class Int8AllReduceSpec(Int8Spec):
    def protocols(self, call: Call) -> tuple[str, ...]:
        return "one_shot", "two_shot"

    def kernel(self, largest: Call, protocol: str, target: Target) -> Kernel:
        if protocol not in self.protocols(largest) or target.multicast:
            raise UnsupportedError("it carries an int8 wire as bytes")
        ranks, is_two_shot = target.ranks, takes_two_shots(protocol, target.ranks)
        tiling = self.tiling(largest, target, Tiling(128, 4, blocks_per_sm=3))
        exchange = KernelPart("protocol/int8", (("kTwoShot", is_two_shot),))
        parts = pipeline(largest, target, exchange, KernelPart("kernels/all_reduce"))
        boxes = coded_boxes(largest, tiling) * (ranks + 1 if is_two_shot else ranks)
        return Kernel(parts, largest.dtype, ranks, shards=1, tiling=tiling, boxes=boxes)
