"""Checks the arguments of the fused ops, and allocates their results. Nothing here sends."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from commkit.api.describe import Shape, check_tensor
from commkit.call import (
    FLOATS,
    NVFP4_BLOCK,
    SCALE_TILE_ROWS,
    Call,
    FusionSpec,
    Kind,
    MoeSpec,
    QuantSpec,
    round_up,
    split_evenly,
)
from commkit.fusion import (
    NVFP4,
    FP8PerGroup,
    FP8PerToken,
    FP8Static,
    FusedOutput,
    FusionOp,
    FusionParams,
    MoeFinalize,
    MoeReduce,
)
from commkit.numerics import E4M3, column_major_scales

MAX_HIDDEN = 1 << 24

_DTYPES = (*FLOATS, torch.float64)
_INTEGERS = (Integral, np.bool_, torch.SymInt)
_OPS = {
    "fused_all_reduce": (Kind.REDUCE, FusionOp.RESIDUAL_RMS_NORM),
    "fused_reduce_scatter": (Kind.SCATTER, FusionOp.RS_RESIDUAL_RMS_NORM),
    "fused_all_gather": (Kind.GATHER, FusionOp.AG_DUAL_RMS_NORM),
}
_NORM = {"norm_weight", "eps", "weight_bias", "quant", "keep_norm", "total_num_tokens"}
_RESIDUAL = _NORM | {"residual", "add_in", "moe", "keep_reduced", "residual_reduce_scattered"}
_USED = {
    FusionOp.NONE: {"moe"},
    FusionOp.RESIDUAL_RMS_NORM: _RESIDUAL,
    FusionOp.RS_RESIDUAL_RMS_NORM: _RESIDUAL,
    FusionOp.AG_DUAL_RMS_NORM: _NORM | {"norm_weight_2", "eps_2"},
}
_UNUSED = {
    int(op): [(f.name, f.default) for f in fields(FusionParams)[1:] if f.name not in used]
    for op, used in _USED.items()
}


@dataclass(frozen=True)
class FusedCall:
    call: Call
    like: Tensor  # has the results' dtype and device
    all_rows: Shape  # the leading sizes of a tensor with every row
    own_rows: Shape  # and of the residual


def fusion_number(params: FusionParams) -> int:
    """Dynamo makes some integers symbolic, and then miscompares them with enumerations."""
    given = params.fusion_op
    try:
        return operator.index(given.value if isinstance(given, FusionOp) else given)
    except TypeError:
        raise TypeError(f"fusion_op must be a FusionOp, not {given!r}") from None


def check_rank(given: object, own: int) -> None:
    if given != own:
        raise ValueError(f"rank must be the caller's rank within the group, {own}, not {given!r}")


def check_fusion(op: str, params: object) -> None:
    """What can be checked without tensors."""
    if not isinstance(params, FusionParams):
        raise TypeError(f"fusion_params must be a FusionParams, not {type(params).__name__}")
    kind, own = _OPS[op]
    given, fusion_op = params.fusion_op, fusion_number(params)
    if fusion_op not in (0, operator.index(own.value)):
        shown = given.name if isinstance(given, FusionOp) else fusion_op
        raise ValueError(f"{op} takes fusion_op NONE or {own.name}, not {shown}")
    for name, default in _UNUSED[fusion_op]:
        value = getattr(params, name)
        if value is not default and (default is None or value != default):
            raise ValueError(
                f"{name} has no meaning with fusion_op {FusionOp(params.fusion_op).name}"
            )
    if params.moe is not None and kind == Kind.GATHER:
        raise ValueError(f"moe has no meaning in {op}")


def check_number(name: str, value: object, least: float = -math.inf) -> None:
    if not isinstance(value, float | Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not (math.isfinite(value) and float(value) >= least):
        raise ValueError(f"{name} must be finite{' and not negative' * (least == 0)}, not {value}")


def _check_integers(record: Any, prefix: str = "") -> None:
    """Counts and flags decide the route, and nothing may wait for a device to learn them."""
    for field in fields(record):
        value = getattr(record, field.name)
        if isinstance(field.default, int) and not isinstance(value, _INTEGERS):
            kind = "a bool" if isinstance(field.default, bool) else "an integer"
            raise TypeError(f"{prefix}{field.name} must be {kind}, not {type(value).__name__}")


def _check_width(name: str, width: int) -> None:
    if not 0 < width <= MAX_HIDDEN:
        raise ValueError(f"{name} must have 1 to {MAX_HIDDEN} columns, not {width}")


def _source(x: Tensor | None, params: FusionParams) -> tuple[Tensor, Shape, MoeSpec | None]:
    moe = params.moe
    if moe is None:
        x = check_tensor("tensor", x, dtypes=_DTYPES)
        return x, tuple(x.shape), None
    if isinstance(moe, MoeReduce):
        like = check_tensor("moe.expert_outputs", moe.expert_outputs, shape="ETH", dtypes=_DTYPES)
        check_tensor(
            "moe.scales", moe.scales, shape=like.shape[:2], dtypes=FLOATS, device=like.device
        )
        shape, spec = tuple(like.shape[1:]), MoeSpec("moe_reduce", moe.scales.dtype)
    elif isinstance(moe, MoeFinalize):
        like = check_tensor("moe.expert_rows", moe.expert_rows, shape="NH", dtypes=_DTYPES)
        integers, device = (torch.int32, torch.int64), like.device
        check_tensor("moe.indices", moe.indices, shape="TK", dtypes=integers, device=device)
        check_tensor(
            "moe.weights", moe.weights, shape=moe.indices.shape, dtypes=FLOATS, device=device
        )
        check_number("moe.routed_scale", moe.routed_scale)
        shape = (moe.indices.shape[0], like.shape[1])
        spec = MoeSpec("moe_finalize", moe.weights.dtype, moe.indices.dtype)
    else:
        raise TypeError(f"moe must be a MoeReduce or a MoeFinalize, not {type(moe).__name__}")
    if x is not None:
        check_tensor("tensor", x, shape=shape, dtypes=(like.dtype,), device=like.device)
    return like, shape, spec


def _check_scale(name: str, scale: object, device: torch.device) -> None:
    if not isinstance(scale, Tensor):
        check_number(name, scale)
    elif check_tensor(name, scale, dtypes=_DTYPES, device=device).numel() != 1:
        raise ValueError(f"{name} must have one element, not shape {list(scale.shape)}")


def _quantiser(quant: object, width: int, device: torch.device) -> QuantSpec | None:
    if quant is None:
        return None
    if isinstance(quant, FP8Static):
        _check_scale("quant.scale", quant.scale, device)
        return QuantSpec("fp8_static")
    if isinstance(quant, FP8PerToken):
        return QuantSpec("fp8_per_token")
    if isinstance(quant, FP8PerGroup):
        _check_integers(quant, "quant.")
        size = int(quant.group_size)
        if size < 1 or width % size:
            raise ValueError(
                f"quant.group_size must divide the hidden size {width}, and is {size!r}"
            )
        return QuantSpec("fp8_per_group", size, bool(quant.power_of_two), bool(quant.column_major))
    if not isinstance(quant, NVFP4):
        raise TypeError(
            f"quant must be FP8Static, FP8PerToken, FP8PerGroup or NVFP4, not {quant!r}"
        )
    _check_scale("quant.global_scale", quant.global_scale, device)
    if quant.layout not in SCALE_TILE_ROWS:
        raise ValueError(f"quant.layout must be a ScaleLayout, not {quant.layout!r}")
    if width % NVFP4_BLOCK:
        raise ValueError(
            f"quant: NVFP4's block of {NVFP4_BLOCK} must divide the hidden size {width}"
        )
    return QuantSpec("nvfp4", scale_rows=SCALE_TILE_ROWS[quant.layout])


def describe_fused(
    op: str, x: Tensor | None, params: FusionParams, rank: int, ranks: int
) -> FusedCall:
    _check_integers(params)
    kind, fusion_op = _OPS[op][0], FusionOp(params.fusion_op)
    like, shape, moe = _source(x, params)
    sharded = kind == Kind.REDUCE and bool(params.residual_reduce_scattered)
    split = sharded or kind != Kind.REDUCE
    if not shape or (split and len(shape) != 2):
        raise ValueError(f"tensor must have shape [T, H], not {list(shape)}")
    all_rows, columns = shape[:-1], shape[-1]
    _check_width("tensor", columns)
    if kind == Kind.GATHER:
        all_rows = (params.total_num_tokens,)
    rows = math.prod(all_rows)
    counts = split_evenly(rows, ranks) if split else ()
    own_rows = (counts[rank],) if split else all_rows
    if rows < 0 or (kind == Kind.GATHER and shape[0] != counts[rank]):
        raise ValueError(
            f"total_num_tokens={rows} gives rank {rank} {counts[rank]} rows, "
            f"but tensor has {shape[0]}"
        )
    if params.total_num_tokens and params.total_num_tokens != rows:
        raise ValueError(
            f"total_num_tokens is {params.total_num_tokens}, but tensor has {rows} rows"
        )

    def check(name: str, expected: Sequence[int | str]) -> Tensor:
        value = getattr(params, name)
        return check_tensor(name, value, shape=expected, dtypes=(like.dtype,), device=like.device)

    widths: tuple[int, ...] = ()
    if kind == Kind.GATHER:
        widths = (check("norm_weight", "Q").shape[0], check("norm_weight_2", ["KV"]).shape[0])
        if min(widths) < 1 or sum(widths) > columns:
            raise ValueError(
                f"norm_weight and norm_weight_2 have widths {widths}: each must be positive, and "
                f"together at most the tensor's {columns}"
            )
    elif fusion_op:
        check("norm_weight", (columns,))
        if params.residual is not None or params.add_in is None:
            check("residual", (*own_rows, columns))
        if params.add_in is not None:
            whole = sharded and getattr(params.add_in, "shape", ())[:1] != own_rows
            check("add_in", (*(all_rows if whole else own_rows), columns))
    check_number("eps", params.eps, 0)
    check_number("eps_2", params.eps_2, 0)
    check_number("weight_bias", params.weight_bias)

    quant = _quantiser(params.quant, widths[0] if widths else columns, like.device)
    fusion = FusionSpec(fusion_op, quant, moe, sharded, sharded and bool(params.keep_reduced))
    call = Call(op, kind, like.dtype, rows, columns, counts, widths=widths, fusion=fusion)
    return FusedCall(call, like, all_rows, own_rows)


def allocate(fused: FusedCall, params: FusionParams) -> FusedOutput:
    call, like, out = fused.call, fused.like, FusedOutput()
    assert call.fusion
    leading = fused.own_rows if call.kind == Kind.SCATTER else fused.all_rows
    width = call.widths[0] if call.widths else call.columns
    if params.keep_reduced or not call.fusion.op:
        out.reduced = like.new_empty((*leading, call.columns))
    if not call.fusion.op:
        return out
    if call.kind == Kind.GATHER:
        out.gathered = like.new_empty((*leading, call.columns))
        out.norm_2 = like.new_empty((*leading, call.widths[1]))
    else:
        out.residual = like.new_empty((*fused.own_rows, call.columns))
    quant, rows = call.fusion.quant, math.prod(leading)
    if params.keep_norm or not quant:
        out.norm = like.new_empty((*leading, width))
    if quant and quant.name == "nvfp4":
        blocks = round_up(width // NVFP4_BLOCK, 1 if quant.scale_rows == 1 else 4)
        out.quant = like.new_empty((*leading, width // 2), dtype=torch.uint8)
        out.scale = like.new_empty((round_up(rows, quant.scale_rows) * blocks,), dtype=E4M3)
    elif quant:
        out.quant = like.new_empty((*leading, width), dtype=E4M3)
        groups = width // quant.group_size if quant.group_size else 1
        if quant.column_major:
            out.scale = column_major_scales(rows, groups, like)
        elif quant.name != "fp8_static":
            out.scale = like.new_empty((rows, groups), dtype=torch.float32)
    return out


def describe_qk_norm(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, ranks: int
) -> Call:
    check_tensor("q", q, shape="TQ", dtypes=_DTYPES)
    dtypes, device = (q.dtype,), q.device
    check_tensor("k", k, shape=(q.shape[0], "K"), dtypes=dtypes, device=device)
    for name, x, weight in (("q", q, q_weight), ("k", k, k_weight)):
        _check_width(name, x.shape[1])
        check_tensor(f"{name}_weight", weight, shape=x.shape[1:], dtypes=dtypes, device=device)
    check_number("eps", eps, 0)
    rows, widths = q.shape[0], (q.shape[1], k.shape[1])
    op = "fused_parallel_qknorm"
    return Call(op, Kind.QK_NORM, q.dtype, rows, sum(widths), (rows,) * ranks, widths=widths)
