"""What commkit would do, and with which providers."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from commkit.call import OPS
from commkit.checks import check_dtype, check_shape, row_counts, whole_number
from commkit.config import did_you_mean
from commkit.fusions.params import FusionParams
from commkit.group.group import Group
from commkit.group.membership import GroupLike, current_world, identify, resolve_device, with_group
from commkit.numerics import reduce_op_name
from commkit.ops.base import Question
from commkit.selection.choice import Explanation
from commkit.selection.router import BackendLike, check_backend, router_of


def available_backends(
    group: GroupLike = None, *, device: torch.device | str | None = None
) -> list[str]:
    """The providers that can run on the group, or before `init_process_group` on this rank alone.

    Collective if it is the group's first use. `device` defaults to the current GPU, if any.
    """
    if group is not None or current_world() is not None:
        return with_group(
            identify(group), resolve_device(device), lambda g: router_of(g).available()
        )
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
    dim: int | None = None,
    reduce_op: dist.ReduceOp | dist.ReduceOp.RedOpType = dist.ReduceOp.SUM,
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
    check_dtype(dtype)
    counts = None if scattered_num_tokens is None else row_counts(scattered_num_tokens)
    details = dim if dim is None else whole_number("dim", dim), reduce_op_name(reduce_op), counts
    member, backend = identify(group), check_backend(backend)
    call = OPS[op].explained(
        member.place, Question(check_shape(shape), dtype, *details, fusion_params)
    )
    return with_group(member, resolve_device(device), lambda g: router_of(g).explain(call, backend))
