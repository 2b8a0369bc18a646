"""A launch's parameter block: the mirror of csrc/core/arguments.cuh."""

import ctypes
from ctypes import c_float, c_uint32, c_uint64
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import Tensor

from commkit.call import Kind
from commkit.config import OPS
from commkit.fusion import NVFP4, FP8Static, FusedOutput, FusionParams, MoeReduce
from commkit.kernels.plans import Plan


@dataclass(frozen=True)
class WindowView:
    """One rank's view of a window."""

    rank: int = 0
    addresses: tuple[int, ...] = (0,)
    multicast: int = 0
    report: int = 0
    timeout_ticks: int = 0


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Shard(ctypes.Structure):
    _fields_ = _fields(c_uint64, "begin end first_row input output")


@cache
def _structure(ranks: int, shards: int) -> type[ctypes.Structure]:
    class Arguments(ctypes.Structure):
        _fields_ = (
            *_fields(c_uint64, "input output"),
            *_fields(c_uint32, "rows columns"),
            ("run", c_uint64),
            *_fields(c_uint32, "rank launch_id op timeout_ticks"),
            *_fields(c_uint32, "controls mailboxes slot_bytes tiles_per_epoch"),
            ("window", c_uint64 * ranks),
            *_fields(c_uint64, "multicast report"),
            ("shard", _Shard * shards),
            *_fields(c_uint64, "residual add_in weight weight_2 residual_out norm norm_2"),
            *_fields(c_uint64, "quant scale given_scale experts expert_weights expert_indices"),
            *_fields(c_uint64, "stride stride_2"),
            *_fields(c_uint32, "width width_2 terms expert_rows quant_rows"),
            *_fields(c_float, "inverse_width inverse_width_2 eps eps_2"),
            *_fields(c_float, "weight_bias routed_scale given_scale_value"),
        )

    return Arguments


def fixed_arguments(plan: Plan, view: WindowView) -> Any:
    """Everything but the tensors, which the set_* functions fill in before each launch."""
    kernel, call, pool = plan.kernel, plan.call, plan.pool
    args = _structure(kernel.ranks, kernel.shards)()
    args.rows, args.columns, args.run = plan.rows, plan.columns, plan.run
    args.rank, args.op, args.timeout_ticks = view.rank, OPS.index(call.op), view.timeout_ticks
    args.controls, args.mailboxes, args.slot_bytes = pool.controls, pool.mailboxes, pool.slot_bytes
    args.tiles_per_epoch = plan.tiles_per_epoch
    args.window[:] = view.addresses[view.rank :] + view.addresses[: view.rank]
    args.multicast, args.report = view.multicast, view.report
    first = 0 if kernel.name == "direct" else view.rank % kernel.shards
    for j, shard in enumerate(plan.shards[first:] + plan.shards[:first]):
        args.shard[j] = _Shard(shard.begin, shard.end, shard.first_row)

    args.width, args.width_2 = call.widths or (call.columns, 1)
    spread = len(call.counts) if call.kind == Kind.QK_NORM else 1
    args.inverse_width = 1 / max(1, args.width * spread)
    args.inverse_width_2 = 1 / max(1, args.width_2 * spread)
    args.quant_rows = call.counts[view.rank] if call.kind == Kind.SCATTER else call.rows
    return args


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def set_plain(args: Any, x: Tensor, out: Tensor) -> None:
    args.input, args.output = x.data_ptr(), out.data_ptr()


def set_direct(args: Any, inputs: list[int], outputs: list[int], identity: int) -> None:
    args.output, args.run = outputs[args.rank], identity
    for shard, source, target in zip(args.shard, inputs, outputs, strict=True):
        shard.input, shard.output = source, target


def set_fused(args: Any, x: Tensor | None, params: FusionParams, out: FusedOutput) -> None:
    args.input = _address(x)
    args.output = _address(out.reduced) or _address(out.gathered)
    args.residual, args.add_in = _address(params.residual), _address(params.add_in)
    args.weight, args.weight_2 = _address(params.norm_weight), _address(params.norm_weight_2)
    args.residual_out, args.norm = _address(out.residual), _address(out.norm)
    args.norm_2 = _address(out.norm_2)
    args.eps, args.eps_2, args.weight_bias = params.eps, params.eps_2, params.weight_bias

    args.quant, args.scale = _address(out.quant), _address(out.scale)
    if isinstance(quant := params.quant, (FP8Static, NVFP4)):
        scale = quant.scale if isinstance(quant, FP8Static) else quant.global_scale
        if isinstance(scale, Tensor):
            args.given_scale = scale.data_ptr()
        else:
            args.given_scale, args.given_scale_value = 0, scale

    if isinstance(moe := params.moe, MoeReduce):
        args.experts, args.expert_weights = moe.expert_outputs.data_ptr(), moe.scales.data_ptr()
        args.terms, args.expert_rows = moe.scales.shape
        args.routed_scale = 1.0
    elif moe is not None:
        args.experts, args.expert_weights = moe.expert_rows.data_ptr(), moe.weights.data_ptr()
        args.expert_indices, args.routed_scale = moe.indices.data_ptr(), moe.routed_scale
        args.terms, args.expert_rows = moe.indices.shape[1], moe.expert_rows.shape[0]


def set_qk_norm(
    args: Any,
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    eps: float,
    sums: Tensor | None = None,
) -> None:
    args.input = args.output = _address(sums)
    args.norm, args.stride, args.weight = q.data_ptr(), q.stride(0), q_weight.data_ptr()
    args.norm_2, args.stride_2, args.weight_2 = k.data_ptr(), k.stride(0), k_weight.data_ptr()
    args.eps = eps


def setter_for(plan: Plan) -> Any:
    if plan.call.kind == Kind.QK_NORM:
        return set_qk_norm
    return set_fused if plan.call.fusion else set_plain
