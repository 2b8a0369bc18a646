"""The kernel of fused_parallel_qknorm, whole or as two passes around another all-reduce."""

from torch import Tensor

from commkit.core.call import Call, KernelPart
from commkit.core.shapes import ceil_div
from commkit.core.tensors import address
from commkit.kernels import tilings
from commkit.kernels.kernel import WARP, Kernel
from commkit.kernels.plans import Filler, KernelSpec, Launch, Target, require_tiling

_PASSES = {"measure": 1, "apply": 2}  # 0 is the whole op


class QkNormSpec(KernelSpec):
    def kernel(self, largest: Call, protocol: str, target: Target) -> Kernel:
        pieces = sum(ceil_div(width, WARP * largest.pack) for width in largest.widths)
        tiling = tilings.qk_tiling(target.hardware, largest.rows, pieces, target.ranks)
        tiling = require_tiling(tiling, largest)
        constants = ("kPass", _PASSES.get(protocol, 0)), ("kWideWeights", largest.wide_weights)
        parts = (KernelPart("kernels/qk_norm", constants),)
        return Kernel(parts, largest.dtype, target.ranks, shards=1, tiling=tiling, boxes=1)

    def extent(self, call: Call, kernel: Kernel) -> tuple[int, list[int]]:
        return kernel.tiling.tokens, [call.rows]  # its elements are tokens

    def filler(self, launch: Launch) -> Filler:
        """The kernel works in place on the outputs. Its passes also take each token's `sums`."""
        call, args = launch.call, launch.args
        args.q_width, args.k_width = call.widths
        args.inverse_q_width = 1 / (args.q_width * call.ranks)
        args.inverse_k_width = 1 / (args.k_width * call.ranks)
        args.eps = call.shared.eps

        def fill(
            q: Tensor,
            k: Tensor,
            q_weight: Tensor,
            k_weight: Tensor,
            q_out: Tensor,
            k_out: Tensor,
            sums: Tensor | None = None,
        ) -> None:
            if q_out is not q:
                q_out.copy_(q)
            if k_out is not k:
                k_out.copy_(k)
            args.q, args.q_stride = q_out.data_ptr(), q_out.stride(0)
            args.k, args.k_stride = k_out.data_ptr(), k_out.stride(0)
            args.q_weight, args.k_weight = q_weight.data_ptr(), k_weight.data_ptr()
            args.sums = address(sums)

        return fill
