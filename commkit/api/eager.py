"""Runs calls. One that has come before costs a dictionary look-up, an allocation and a launch."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from commkit.api.dense import (
    as_matrix,
    dense,
    dense_params,
    has_dense_rows,
    is_dense,
    overlap,
    require_writable,
)
from commkit.api.describe import check_output, check_tensor, describe
from commkit.api.describe_fused import (
    allocate,
    check_fusion,
    check_rank,
    describe_fused,
    describe_qk_norm,
)
from commkit.api.results import allocator, fused_allocator
from commkit.api.routes import (
    PlainRoute,
    Route,
    bind,
    fused_routes,
    group_key,
    plain_routes,
    route_of,
)
from commkit.api.signature import signature
from commkit.fusion import FusedOutput, FusionParams
from commkit.group.group import Group
from commkit.group.membership import GroupLike, Membership, identify, join
from commkit.memory.heap import Heap
from commkit.selection.router import BackendLike, check_backend

_DIRECT = "direct"


def rank_and_size(group: GroupLike) -> tuple[int, int]:
    member = identify(group)
    return member.rank, len(member.ranks)


def collective(
    op: str, x: Tensor, group: GroupLike, backend: BackendLike, detail: Any, out: Tensor | None
) -> Tensor:
    try:
        key: object = (group, op, x.shape, x.dtype, x.device, backend, detail)
    except (AttributeError, RuntimeError):  # no ordinary tensor, as the checks will say
        key = None
    route = plain_routes.known(key) if out is None else _known_into(key, op, x, out)
    route = route or _route_plain(op, x, group, backend, detail, out)
    x = dense(x)
    if out is None:
        route.run(x, out := route.new_result())
        return out

    require_writable("the output", out)
    target = out.detach() if out.requires_grad else out
    if not is_dense(target):
        route.run(x, staged := route.new_result())
        target.copy_(staged)
    elif overlap(x, target) and not (op == "all_reduce" and x.data_ptr() == target.data_ptr()):
        route.run(x.clone(), target)
    else:
        route.run(x, target)
    return out


def _is_direct(op: str, group: Group, x: Tensor, out: Tensor) -> bool:
    if op != "all_reduce" or (heap := group.find(Heap)) is None:
        return False
    if not all(is_dense(t) and heap.locate(t.data_ptr()) for t in (x, out)):
        return False
    return x.data_ptr() == out.data_ptr() or not overlap(x, out)


def _known_into(key: object, op: str, x: Tensor, out: Tensor) -> PlainRoute | None:
    """`out` is not part of the key, so it is checked on every call."""
    staged = plain_routes.known(key)
    if (either := staged or plain_routes.known((key, _DIRECT))) is None:
        return None
    check_output(op, out, either.shape, x, either.group.size)
    return plain_routes.known((key, _DIRECT)) if _is_direct(op, either.group, x, out) else staged


def _route_plain(
    op: str, x: Tensor, group: GroupLike, backend: BackendLike, detail: Any, out: Tensor | None
) -> PlainRoute:
    check_tensor("input" if op.endswith(("_single", "_tensor")) else "tensor", x)
    member = identify(group)
    call, shape = describe(op, tuple(x.shape), x.dtype, detail, member.rank, len(member.ranks))
    check_backend(backend)
    key: object = (group_key(group, member), op, x.shape, x.dtype, x.device, backend, detail)
    if out is not None:
        check_output(op, out, shape, x, len(member.ranks))
        if _is_direct(op, join(member, x.device), x, out):
            key, call = (key, _DIRECT), replace(call, direct=True)
    if known := plain_routes.known(key):
        return known
    route = bind(call, member, x, backend)
    new_result = allocator(torch.empty(shape, dtype=x.dtype, device="meta"), x.device)
    return plain_routes.remember(
        key, PlainRoute(route.group, route.world, route.run, shape, new_result)
    )


def fused(
    op: str,
    x: Tensor | None,
    rank: int,
    group: GroupLike,
    backend: BackendLike,
    params: FusionParams,
) -> FusedOutput:
    arguments = (op, backend, signature(x), signature(params))
    route = fused_routes.known((group, arguments))
    if route is None or rank != route.group.rank:
        member = identify(group)
        check_rank(rank, member.rank)
        check_fusion(op, params)
        key = (group_key(group, member), arguments)
        route = fused_routes.known(key) or fused_routes.remember(
            key, _route_fused(op, x, member, backend, params)
        )
    return route.run(x, params)  # type: ignore[no-any-return]


def _route_fused(
    op: str, x: Tensor | None, member: Membership, backend: BackendLike, params: FusionParams
) -> Route:
    """A route from the caller's arguments to the results, for all of this signature."""
    described = describe_fused(op, x, params, member.rank, len(member.ranks))
    call, like, own_rows = described.call, described.like, None
    route = route_of(call, member, like, backend)
    new_results = fused_allocator(allocate(described, params), like.device)
    if call.counts and params.add_in is not None and len(params.add_in) != call.counts[member.rank]:
        own_rows = slice(sum(call.counts[: member.rank]), sum(call.counts[: member.rank + 1]))

    def as_given(x: Tensor | None, params: FusionParams) -> FusedOutput:
        route.run(x, params, out := new_results())
        return out

    def adapted(x: Tensor | None, params: FusionParams) -> FusedOutput:
        out = new_results()
        flat = {name: as_matrix(x) for name, x in vars(out).items() if name != "scale"}
        source = x if x is None else as_matrix(dense(x))
        route.run(source, dense_params(params, own_rows), replace(out, **flat))
        return out

    fits = len(described.all_rows) == 1 and (x is None or dense(x) is x)
    return replace(
        route, run=as_given if fits and dense_params(params, own_rows) is params else adapted
    )


def qk_norm(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    group: GroupLike,
    eps: float,
    backend: BackendLike,
) -> None:
    arguments = (backend, *map(signature, (q, k, q_weight, k_weight, eps)))
    if (route := fused_routes.known((group, arguments))) is None:
        member = identify(group)
        key = (group_key(group, member), arguments)
        if (route := fused_routes.known(key)) is None:
            call = describe_qk_norm(q, k, q_weight, k_weight, eps, len(member.ranks))
            route = fused_routes.remember(key, route_of(call, member, q, backend))
    require_writable("q", q)
    require_writable("k", k)
    q, k = q.detach() if q.requires_grad else q, k.detach() if k.requires_grad else k
    dense_q, dense_k = q if has_dense_rows(q) else dense(q), k if has_dense_rows(k) else dense(k)
    route.run(dense_q, dense_k, dense(q_weight), dense(k_weight), eps)
    if dense_q is not q:
        q.copy_(dense_q)
    if dense_k is not k:
        k.copy_(dense_k)
