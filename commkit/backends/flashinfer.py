"""A thin adapter to FlashInfer's `allreduce_fusion`. It runs only when named."""

import ast
import importlib.util

import torch
from torch import Tensor

from commkit.backends.built_in import Admission, BuiltIn, Policy
from commkit.backends.self_test import check_known_answer, known_call
from commkit.backends.windowed import why_no_peer_memory
from commkit.core.call import FLOATS, NO_QUANTISER, NO_SOURCE, PACKET_BYTES, Call, Runner
from commkit.core.config import log
from commkit.errors import UnsupportedError
from commkit.fusions.operands import as_arguments
from commkit.fusions.params import FusedOutput, FusionParams
from commkit.fusions.quantisers import FP8Static
from commkit.fusions.sources import MoeFinalize, MoeReduce
from commkit.group.group import Group
from commkit.group.resource import Resource

_MAX_LAMPORT_BYTES = 2**31 - 2**21
_MAX_ROW_PACKETS = 1024
_OPS = ("all_reduce", "fused_all_reduce")
_NORM_PATTERNS = {
    "quant/none": "kARResidualRMSNorm",
    "quant/fp8_static": "kARResidualRMSNormOutFP8Quant",
    "quant/fp8_per_token": "kARResidualRMSNormOutDynamicFP8Quant",
}


class _Rendezvous:
    """What FlashInfer asks of a communicator, over the group's store."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def Get_rank(self) -> int:
        return self._group.rank

    def Get_size(self) -> int:
        return self._group.size

    def allgather(self, data: object) -> list[object]:
        posts = self._group.bootstrap.exchange("FlashInfer's set-up", repr(data))
        return [ast.literal_eval(post) for post in posts]  # it sends bytes, which JSON lacks

    def bcast(self, data: object, root: int) -> object:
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


class FlashInferBackend(BuiltIn):
    name = "flashinfer"
    algorithms = ("one_shot", "two_shot")

    def policy(self, group: Group) -> Policy:
        return Policy(Admission.WHEN_NAMED)

    def why_unavailable(self, group: Group) -> str | None:
        if reason := why_no_peer_memory(group):
            return reason
        if group.size not in (2, 4, 8) or group.topology.capability < 90:
            return "it takes 2, 4 or 8 ranks on sm_90 or later"
        return None if importlib.util.find_spec("flashinfer") else "install commkit[flashinfer]"

    def why_unsupported(self, call: Call, algorithm: str, group: Group) -> str | None:
        fusion = call.fusion
        if call.op not in _OPS or call.dtype not in FLOATS or call.reduce_op != "SUM":
            return "it serves all-reduce sums of fp16, bf16 and fp32"
        packets, spare = divmod(_width(call) * call.dtype.itemsize, PACKET_BYTES)
        if spare or packets > _MAX_ROW_PACKETS or 2 * call.nbytes * group.size > _MAX_LAMPORT_BYTES:
            return "its rows are whole 16-byte packets, at most 1,024, and its buffer is limited"
        if algorithm == "two_shot" and call.numel // _width(call) <= group.size:
            return "its two-shot needs more tokens than ranks"
        if fusion is None:
            return None
        # Its FP4 is zeros below sm_100, and its group scales have another format.
        is_norm = fusion.epilogue == "rms_norm" and not (fusion.sharded or call.wide_weights)
        if not is_norm or fusion.quantiser.path not in _NORM_PATTERNS:
            return "it has no such pattern"
        is_usual = fusion.quantiser == NO_QUANTISER and call.dtype != torch.float32
        if fusion.source != NO_SOURCE and not (is_usual and algorithm == "one_shot"):
            return "its MoE patterns are one-shot, on 16-bit floats, without FP8"
        return None

    def is_exact(self, call: Call, algorithm: str) -> bool:
        return False

    def set_up(self, group: Group) -> None:
        log.warning(
            "starting FlashInfer: it first compiles for minutes, and its waits have no deadline"
        )
        group.bootstrap.vote(
            "importing FlashInfer", lambda: importlib.import_module("flashinfer.comm")
        )
        runner = self.bind(known_call(group.size), "one_shot", group)
        check_known_answer(group, lambda: [runner])

    def bind(self, call: Call, algorithm: str, group: Group) -> Runner:
        from flashinfer import comm

        # Graphs hold a workspace's addresses, so a larger call gets another and none is replaced.
        elements = max(1 << 20, 1 << (call.numel - 1).bit_length())
        patterns = comm.AllReduceFusionPattern
        key = (self.name, elements, call.dtype.itemsize)
        workspace = group.resource(key, lambda: _Workspace(group, elements, call.dtype)).theirs
        options = {"use_oneshot": algorithm == "one_shot", "fp32_acc": True}
        width = _width(call)

        def plain(x: Tensor, out: Tensor) -> None:
            rows, output = x.view(-1, width), out.view(-1, width)
            comm.allreduce_fusion(rows, workspace, patterns.kAllReduce, output=output, **options)

        def fused(*operands: Tensor | None) -> None:
            x, params, out = as_arguments(call, operands)
            assert call.fusion and out.residual is not None
            pattern, source, more = _source(x, params, out)
            comm.allreduce_fusion(
                source,
                workspace,
                getattr(patterns, pattern or _NORM_PATTERNS[call.fusion.quantiser.path]),
                residual_in=torch.zeros_like(out.residual)
                if params.residual is None
                else params.residual,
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
) -> tuple[str, Tensor | None, dict[str, object]]:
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
