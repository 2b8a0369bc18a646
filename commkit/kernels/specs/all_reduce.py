"""The kernels of all_reduce, which also carry its fusions."""

from functools import partial

from torch import Tensor

from commkit.core.call import NO_QUANTISER, Call, KernelPart
from commkit.core.shapes import ceil_div, round_up
from commkit.errors import UnsupportedError
from commkit.fusions.epilogues import EPILOGUES
from commkit.kernels import tilings
from commkit.kernels.kernel import WARP, Kernel, Tiling
from commkit.kernels.plans import Filler, KernelSpec, Launch, Target, fit, pipeline, require_tiling
from commkit.kernels.specs.common import DIRECT, direct_tiling, input_and_output
from commkit.memory.layout import lay_out

_DIRECT = KernelPart("kernels/all_reduce_direct")
_IN_SWITCH = KernelPart("kernels/all_reduce_in_switch")
# SGLang found 128 / W blocks best on 8 GPUs. Larger groups keep 16, which also do the copying.
_IN_SWITCH_BLOCKS = 128
_FEWEST_IN_SWITCH_BLOCKS = 16
_MOST_SPARSE_ROWS = 80  # the most with which it was measured, on a shared GPU


class AllReduceSpec(KernelSpec):
    def protocols(self, call: Call) -> tuple[str, ...]:
        return "one_shot", "two_shot", "staged", DIRECT

    def kernel(self, largest: Call, protocol: str, target: Target) -> Kernel:
        ranks = target.ranks
        if protocol == DIRECT:
            tiling = direct_tiling(8 // ranks)
            return Kernel(
                (_DIRECT,), largest.dtype, ranks, shards=ranks, tiling=tiling, boxes=ranks
            )
        if protocol == "in_switch":
            return _in_switch_kernel(largest, ranks)
        choices = _packet_choices(largest, protocol, target)
        if largest.fusion:
            return self._row_kernel(largest, protocol, target, choices)
        fan = {"one_shot": ranks, "two_shot": 2, "staged": 1}[protocol]
        packets = ceil_div(largest.numel, largest.pack)
        tiling = tilings.flat_tiling(target.hardware, packets, choices, fan)
        return _kernel(largest, protocol, target, tiling)

    def _row_kernel(self, call: Call, protocol: str, target: Target, choices: list[int]) -> Kernel:
        """A kernel with a cluster for each row where that fits, and otherwise a block."""
        packets = ceil_div(call.columns, call.pack)
        row_tiling = partial(tilings.row_tiling, target.hardware, call.rows, packets, choices)
        may_cluster = fits_a_cluster(call) and protocol != "staged"
        try:
            kernel = _kernel(call, protocol, target, row_tiling(may_cluster=may_cluster))
            return fit(call, self, kernel, target).kernel
        except UnsupportedError:
            return _kernel(call, protocol, target, row_tiling(may_cluster=False))

    def extent(self, call: Call, kernel: Kernel) -> tuple[int, list[int]]:
        if not kernel.is_direct:
            return super().extent(call, kernel)
        size = round_up(ceil_div(call.numel, call.ranks), WARP * call.pack)
        sizes = [min(size, max(0, call.numel - rank * size)) for rank in range(call.ranks)]
        return kernel.row_elements, sizes

    def filler(self, launch: Launch) -> Filler:
        args = launch.args

        def fill_direct(x: Tensor, out: Tensor) -> None:
            args.inputs[:], args.outputs[:] = launch.locate(x, out)

        return fill_direct if launch.kernel.is_direct else input_and_output(args)


def fits_a_cluster(call: Call) -> bool:
    """A cluster has room for two reductions, and a quantiser may take one."""
    assert call.fusion
    reductions = EPILOGUES[call.fusion.epilogue].norms
    if call.fusion.quantiser != NO_QUANTISER:
        reductions += 1
    return reductions <= 2 and not call.widths


def _packet_choices(call: Call, protocol: str, target: Target) -> list[int]:
    """Two-shot on fewer packets than ranks leaves mailboxes unused, so it needs larger channels."""
    if protocol not in ("two_shot", "staged"):
        return tilings.packet_choices()
    most = min(_MOST_SPARSE_ROWS, lay_out(target.workspace_bytes, target.ranks).pools[1].channels)
    may_be_sparse = protocol == "two_shot" and (not call.fusion or call.rows <= most)
    return tilings.packet_choices(1 if may_be_sparse else target.ranks, target.ranks)


def _in_switch_kernel(call: Call, ranks: int) -> Kernel:
    if call.fusion:
        raise UnsupportedError("its few blocks would be slow to norm")
    blocks = max(_FEWEST_IN_SWITCH_BLOCKS, _IN_SWITCH_BLOCKS // ranks)
    tiling = tilings.in_switch_tiling(ceil_div(call.numel, call.pack), blocks)
    return Kernel(
        (_IN_SWITCH,),
        call.dtype,
        ranks,
        shards=1,
        tiling=tiling,
        boxes=tiling.packets,
        staged=True,
        few_blocks=blocks,
    )


def _kernel(call: Call, protocol: str, target: Target, tiling: Tiling | None) -> Kernel:
    tiling = require_tiling(tiling, call)
    ranks, held = target.ranks, tiling.packets
    boxes = {
        "one_shot": held * ranks,
        "two_shot": held + round_up(held, ranks),
        "staged": held,
        "none": 2 * held,
    }[protocol]
    staged = protocol == "staged"
    files = (
        ["kernels/all_reduce_staged"] if staged else [f"protocol/{protocol}", "kernels/all_reduce"]
    )
    parts = pipeline(call, target, *map(KernelPart, files))
    return Kernel(parts, call.dtype, ranks, shards=1, tiling=tiling, boxes=boxes, staged=staged)
