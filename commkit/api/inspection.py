"""What commkit would do, and with which providers."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from commkit.backends.base import BackendLike
from commkit.cases.examples import Query
from commkit.cases.problem import EXAMPLES
from commkit.core.catalog import CATALOG
from commkit.core.checks import check_dtype, check_shape, row_counts, whole_number
from commkit.core.config import did_you_mean
from commkit.core.numerics import reduce_op_name
from commkit.fusions.params import FusionParams
from commkit.group.group import Group
from commkit.group.membership import GroupLike, current_world, identify, resolve_device, with_group
from commkit.selection.choice import Explanation
from commkit.selection.registry import parse_backend
from commkit.selection.router import router_of
from commkit.selection.wire import on_its_wire


def available_backends(
    group: GroupLike = None, *, device: torch.device | str | None = None
) -> list[str]:
    """The providers that can run on the group, or before `init_process_group` on this rank alone.

    Collective if it is the group's first use. `device` defaults to the current GPU, if any.
    """
    if group is not None or current_world() is not None:
        return with_group(
            identify(group), resolve_device(device), lambda g: router_of(g).availability.usable()
        )
    alone = Group(dist.HashStore(), "this process", 0, (0,), resolve_device(device))
    try:
        return router_of(alone).availability.usable()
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
    if op not in CATALOG:
        hint = did_you_mean(str(op), CATALOG)
        raise ValueError(f"op must be one of {', '.join(CATALOG)}, not {op!r}.{hint}")
    check_dtype(dtype)
    query = Query(
        check_shape(shape),
        dtype,
        dim=None if dim is None else whole_number("dim", dim),
        reduce_op=reduce_op_name(reduce_op),
        counts=None if scattered_num_tokens is None else row_counts(scattered_num_tokens),
        params=fusion_params,
    )
    member, backend = identify(group), parse_backend(backend)
    call = EXAMPLES[op].explained(member.place, query)

    def work(live: Group) -> Explanation:
        return router_of(live).explain(on_its_wire(call, live), backend)

    return with_group(member, resolve_device(device), work)
