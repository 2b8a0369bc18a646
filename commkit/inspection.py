"""What commkit would do, and with which providers."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from commkit.api.describe import check_shape, describe, reduce_op_name, token_counts
from commkit.api.describe_fused import check_fusion, describe_qk_norm
from commkit.api.examples import fused_call
from commkit.call import Call, split_evenly
from commkit.config import OPS, did_you_mean
from commkit.fusion import FusionParams
from commkit.group.group import Group
from commkit.group.membership import GroupLike, current_world, identify, join, resolve_device
from commkit.selection.choice import Explanation
from commkit.selection.router import BackendLike, check_backend, router_of


def available_backends(
    group: GroupLike = None, *, device: torch.device | str | None = None
) -> list[str]:
    """The providers that can run on the group, or before `init_process_group` on this rank alone.

    Collective if it is the group's first use. `device` defaults to the current GPU, if any.
    """
    if group is not None or current_world() is not None:
        return router_of(join(identify(group), resolve_device(device))).available()
    alone = Group(dist.HashStore(), "this process", 0, (0,), resolve_device(device))
    try:
        return router_of(alone).available()
    finally:
        alone.close()


def explain(
    op: str,
    shape: Sequence[int],
    dtype: torch.dtype,
    group: GroupLike = None,
    *,
    backend: BackendLike = None,
    device: torch.device | str | None = None,
    dim: int = -1,
    reduce_op: Any = dist.ReduceOp.SUM,
    scattered_num_tokens: Sequence[int] | None = None,
    fusion_params: FusionParams | None = None,
) -> Explanation:
    """The route of `op` on a tensor of this shape. Printed, it says why each other one lost.

    Collective if it is the group's first use. For QK-norm, `shape` is (tokens, q width, k width).
    """
    op = getattr(op, "__name__", op)
    if op not in OPS:
        raise ValueError(
            f"op must be one of {', '.join(OPS)}, not {op!r}.{did_you_mean(str(op), OPS)}"
        )
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, not {dtype!r}")
    shape = check_shape(shape)
    member, backend = identify(group), check_backend(backend)
    details = (dim, reduce_op, scattered_num_tokens, fusion_params)
    call = call_of(op, shape, dtype, member.rank, len(member.ranks), *details)
    return router_of(join(member, resolve_device(device))).explain(call, backend)


def call_of(
    op: str,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    rank: int,
    ranks: int,
    dim: int = -1,
    reduce_op: Any = dist.ReduceOp.SUM,
    scattered_num_tokens: Sequence[int] | None = None,
    fusion_params: FusionParams | None = None,
) -> Call:
    if fusion_params is not None and not op.startswith("fused_"):
        raise ValueError(f"fusion_params has no meaning in {op}")
    if op == "fused_parallel_qknorm":
        call = _qk_norm_call(shape, dtype, ranks)
    elif fusion_params is not None and _fuses(op, fusion_params):
        gathers = op == "fused_all_gather"
        tokens = fusion_params.total_num_tokens or math.prod(shape[:-1]) * (ranks if gathers else 1)
        call = fused_call(op, fusion_params, tokens, shape[-1], dtype, ranks)
    else:
        op = "token_reduce_scatter" if op == "fused_reduce_scatter" else op.removeprefix("fused_")
        detail: Any = {"all_reduce": reduce_op_name(reduce_op), "all_gather": dim}.get(op, 0)
        if scattered_num_tokens is not None:
            detail = token_counts(scattered_num_tokens)
        elif op.startswith("token_") and shape:
            detail = split_evenly(shape[0] * (ranks if op == "token_all_gather" else 1), ranks)
        call = describe(op, shape, dtype, detail, rank, ranks)[0]
    return call


def _fuses(op: str, params: FusionParams) -> bool:
    check_fusion(op, params)
    return bool(params.fusion_op) or params.moe is not None


def _qk_norm_call(shape: tuple[int, ...], dtype: torch.dtype, ranks: int) -> Call:
    if len(shape) != 3:
        raise ValueError(f"shape must be (tokens, q width, k width), not {shape}")
    q, k = (torch.empty((shape[0], width), dtype=dtype, device="meta") for width in shape[1:])
    return describe_qk_norm(q, k, q.sum(0), k.sum(0), 0.0, ranks)
