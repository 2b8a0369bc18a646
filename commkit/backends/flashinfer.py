"""A thin adapter to FlashInfer's `allreduce_fusion`. It runs only when named."""

import ast
import importlib.util
from typing import Any

import torch
from torch import Tensor

from commkit.backends.base import CommBackend
from commkit.backends.self_test import KNOWN_CALL, check_known_answer
from commkit.backends.windowed import why_no_peer_memory
from commkit.call import FLOATS, Call, Kind, Runner
from commkit.config import log
from commkit.errors import UnsupportedError
from commkit.fusion import FP8Static, FusedOutput, FusionOp, FusionParams, MoeFinalize, MoeReduce
from commkit.group.group import Group, Resource
from commkit.kernels.kernel import PACKET_BYTES

_MAX_LAMPORT_BYTES = 2**31 - 2**21
_MAX_ROW_PACKETS = 1024
_NORM_PATTERNS = {
    None: "kARResidualRMSNorm",
    "fp8_static": "kARResidualRMSNormOutFP8Quant",
    "fp8_per_token": "kARResidualRMSNormOutDynamicFP8Quant",
}


class _Rendezvous:
    """What FlashInfer asks of a communicator, over the group's store."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def Get_rank(self) -> int:
        return self._group.rank

    def Get_size(self) -> int:
        return self._group.size

    def allgather(self, data: Any) -> list[Any]:
        posts = self._group.bootstrap.exchange("FlashInfer's set-up", repr(data))
        return [ast.literal_eval(post) for post in posts]  # it sends bytes, which JSON lacks

    def bcast(self, data: Any, root: int) -> Any:
        return self.allgather(data)[root]

    def barrier(self) -> None:
        self.allgather(None)


class _Workspace(Resource):
    def __init__(self, group: Group, elements: int, dtype: torch.dtype) -> None:
        from flashinfer import comm

        self._nbytes = 4 * group.size * elements * dtype.itemsize
        self._group = group
        with torch.cuda.device(group.device):
            self.theirs = comm.create_allreduce_fusion_workspace(
                "trtllm",
                group.size,
                group.rank,
                1,
                elements,
                dtype,
                comm_backend=_Rendezvous(group),
            )

    def device_bytes(self) -> int:
        return 0 if self._group.suspended else self._nbytes

    def suspend(self) -> None:
        self.theirs.checkpoint_prepare()

    def resume(self) -> None:
        self.theirs.checkpoint_restore(_Rendezvous(self._group))

    def close(self) -> None:
        from flashinfer import comm

        comm.trtllm_destroy_ipc_workspace_for_all_reduce_fusion(self.theirs.ipc_handles)
        self.theirs.destroy()


def _width(call: Call) -> int:
    """A plain all-reduce has no rows, and FlashInfer wants some."""
    if call.fusion:
        return call.columns
    pack = PACKET_BYTES // call.dtype.itemsize
    widths = range(_MAX_ROW_PACKETS * pack, 0, -pack)
    return next((width for width in widths if call.numel % width == 0), 1)


class FlashInferBackend(CommBackend):
    name = "flashinfer"
    algorithms = ("one_shot", "two_shot")

    def why_unavailable(self, group: Group) -> str | None:
        if reason := why_no_peer_memory(group):
            return reason
        if group.size not in (2, 4, 8) or group.topology.capability < 90:
            return "it takes 2, 4 or 8 ranks on sm_90 or later"
        return None if importlib.util.find_spec("flashinfer") else "install commkit[flashinfer]"

    def why_unsupported(self, call: Call, algorithm: str, group: Group) -> str | None:
        fusion = call.fusion
        if call.kind != Kind.REDUCE or call.dtype not in FLOATS or call.reduce_op != "SUM":
            return "it serves all-reduce sums of fp16, bf16 and fp32"
        packets, spare = divmod(_width(call) * call.dtype.itemsize, PACKET_BYTES)
        if spare or packets > _MAX_ROW_PACKETS or 2 * call.nbytes * group.size > _MAX_LAMPORT_BYTES:
            return "its rows are whole 16-byte packets, at most 1,024, and its buffer is limited"
        if algorithm == "two_shot" and call.numel // _width(call) <= group.size:
            return "its two-shot needs more tokens than ranks"
        if fusion is None:
            return None
        # Its FP4 is zeros below sm_100, and its group scales have another format.
        quant = fusion.quant.name if fusion.quant else None
        if fusion.op != FusionOp.RESIDUAL_RMS_NORM or fusion.sharded or quant not in _NORM_PATTERNS:
            return "it has no such pattern"
        if fusion.moe and (quant or algorithm == "two_shot" or call.dtype == torch.float32):
            return "its MoE patterns are one-shot, on 16-bit floats, without FP8"
        return None

    def set_up(self, group: Group) -> None:
        log.warning(
            "starting FlashInfer: it first compiles for minutes, and its waits have no deadline"
        )
        group.bootstrap.vote(
            "importing FlashInfer", lambda: importlib.import_module("flashinfer.comm")
        )
        runner = self.bind(KNOWN_CALL, "one_shot", group)
        check_known_answer(group, lambda: [runner])

    def bind(self, call: Call, algorithm: str, group: Group) -> Runner:
        from flashinfer import comm

        # Graphs hold a workspace's addresses, so a larger call gets another and none is replaced.
        elements, patterns = (
            max(1 << 20, 1 << (call.numel - 1).bit_length()),
            comm.AllReduceFusionPattern,
        )
        key = (self.name, elements, call.dtype.itemsize)
        workspace = group.resource(key, lambda: _Workspace(group, elements, call.dtype)).theirs
        options = {"use_oneshot": algorithm == "one_shot", "fp32_acc": True}
        width = _width(call)

        def plain(x: Tensor, out: Tensor) -> None:
            rows, output = x.view(-1, width), out.view(-1, width)
            comm.allreduce_fusion(rows, workspace, patterns.kAllReduce, output=output, **options)

        def fused(x: Tensor | None, params: FusionParams, out: FusedOutput) -> None:
            assert call.fusion and out.residual is not None
            quant = call.fusion.quant
            pattern, source, more = _source(x, params, out)
            comm.allreduce_fusion(
                source,
                workspace,
                getattr(patterns, pattern or _NORM_PATTERNS[quant.name if quant else None]),
                residual_in=params.residual,
                residual_out=out.residual,
                norm_out=torch.empty_like(out.residual) if out.norm is None else out.norm,
                quant_out=out.quant,
                scale_out=out.scale,
                rms_gamma=params.norm_weight,
                rms_eps=params.eps,
                weight_bias=params.weight_bias,
                **options,
                **more,
            )

        return fused if call.fusion else plain


def _source(
    x: Tensor | None, params: FusionParams, out: FusedOutput
) -> tuple[str, Any, dict[str, Any]]:
    """The MoE pattern if any, the input, and the further arguments."""
    moe, quant = params.moe, params.quant
    if params.add_in is not None or (params.keep_reduced and not isinstance(moe, MoeReduce)):
        raise UnsupportedError("flashinfer has no add_in, and keeps `reduced` only with MoeReduce")
    if isinstance(moe, MoeReduce):
        x = moe.expert_outputs.new_zeros(moe.expert_outputs.shape[1:]) if x is None else x
        return (
            "kMoEReductionARResidualRMSNorm",
            x,
            {
                "moe_reduction_device_num_experts": len(moe.scales),
                "moe_reduction_scale_input": moe.scales.float(),
                "moe_reduction_active_experts_token_input": moe.expert_outputs,
                "moe_reduction_token_input": x,
                "output": out.reduced,
            },
        )
    if isinstance(moe, MoeFinalize):
        if moe.routed_scale != 1 or moe.weights.dtype != moe.expert_rows.dtype:
            raise UnsupportedError("flashinfer takes routed_scale=1 and weights of the rows' dtype")
        return (
            "kMoEFinalizeARResidualRMSNorm",
            moe.expert_rows,
            {
                "expanded_idx_to_permuted_idx": moe.indices.int(),
                "expert_scale_factor": moe.weights,
                "shared_expert_output": x,
            },
        )
    if isinstance(quant, FP8Static) and x is not None:
        given = quant.scale
        scale = given if isinstance(given, Tensor) else x.new_full((1,), given, dtype=torch.float32)
        return "", x, {"scale_factor": scale.view(1)}
    return "", x, {}
