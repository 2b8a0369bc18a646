"""Runs calls. One that has come before costs a dictionary look-up, an allocation and a launch."""

import contextlib
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from commkit.api.dense import as_matrix, dense, dense_params, has_dense_rows, is_dense, overlap
from commkit.api.describe import Shape, check_output, check_tensor, describe
from commkit.api.describe_fused import allocate, describe_fused, describe_qk_norm
from commkit.api.signature import signature
from commkit.call import Call, Runner
from commkit.errors import MismatchError
from commkit.fusion import FusedOutput, FusionParams
from commkit.group.group import Group
from commkit.group.meeting import by_rank
from commkit.group.membership import GroupLike, Membership, current_world, identify, join
from commkit.memory.heap import Heap
from commkit.selection.router import BackendLike, check_backend, router_of

_MAX_ROUTES = 8192  # token counts come in endless combinations


@dataclass(slots=True)
class _Route:
    group: Group
    world: object
    run: Runner
    shape: Shape | None = None  # of the result; None if it is the input's

    def is_current(self) -> bool:
        group = self.group
        return group.failure is None and not group.suspended and self.world is current_world()


_routes: dict[object, _Route] = {}


def forget_routes() -> None:
    _routes.clear()


def _known(key: object) -> _Route | None:
    try:
        route = _routes.get(key)
    except TypeError:  # a list as the group, or a bad argument that the checks will name
        return None
    return route if route is not None and route.is_current() else None


def _remember(key: object, route: _Route) -> _Route:
    if len(_routes) >= _MAX_ROUTES:
        _routes.clear()
    if not route.group.config.check:
        with contextlib.suppress(TypeError):  # a caller's backend object need not be hashable
            _routes[key] = route
    return route


def _bind(
    key: object, call: Call, member: Membership, like: Tensor, backend: BackendLike
) -> _Route:
    backend = check_backend(backend)
    group = join(member, like.device)
    group.require_healthy()
    router = router_of(group)
    if group.config.check:
        _compare_calls(group, call, like, router.choose(call, backend)[0].label)
    return _remember(key, _Route(group, current_world(), router.bind(call, backend)))


def _compare_calls(group: Group, call: Call, like: Tensor, label: str) -> None:
    if call.fusion or call.widths:
        shape = [call.rows, call.columns]
    else:
        shape = [call.rows, *like.shape[1:]] if call.op == "token_all_gather" else list(like.shape)
    details = {
        "op": call.reduce_op != "SUM" and call.reduce_op,
        "dim": call.dim,
        "counts": not call.is_even and list(call.counts),
        "widths": call.widths,
        "fusion": call.fusion,
    }
    shown = "".join(f", {name}={value}" for name, value in details.items() if value)
    calls = group.meeting.exchange("a call", f"{call.op}({shape}, {call.dtype}{shown}) on {label}")
    if len(set(calls)) > 1:
        raise MismatchError(
            f"ranks made different calls on {group.name}: {by_rank(calls, group.ranks)}"
        )


def _hashable(group: GroupLike, member: Membership) -> object:
    return group if group is None or type(group) is tuple else member.identity


def collective(
    op: str, x: Tensor, group: GroupLike, backend: BackendLike, detail: Any, out: Tensor | None
) -> Tensor:
    key = (
        (op, x.shape, x.dtype, x.device, group, backend, detail) if isinstance(x, Tensor) else None
    )
    route = _known(key)
    if route is None or out is not None:
        route = _route_plain(route, op, x, group, backend, detail, out)
    x = dense(x)
    if out is None:
        out = torch.empty_like(x) if route.shape is None else x.new_empty(route.shape)
        route.run(x, out)
        return out

    target = out.detach() if out.requires_grad else out
    if not is_dense(target):
        route.run(x, staged := x.new_empty(out.shape))
        target.copy_(staged)
    elif overlap(x, target) and not (op == "all_reduce" and x.data_ptr() == target.data_ptr()):
        route.run(x.clone(), target)
    else:
        route.run(x, target)
    return out


def _is_direct(group: Group, x: Tensor, out: Tensor) -> bool:
    heap = group.find(Heap)
    if heap is None or not all(is_dense(t) and heap.locate(t.data_ptr()) for t in (x, out)):
        return False
    return x.data_ptr() == out.data_ptr() or not overlap(x, out)


def _route_plain(
    known: _Route | None,
    op: str,
    x: Tensor,
    group: GroupLike,
    backend: BackendLike,
    detail: Any,
    out: Tensor | None,
) -> _Route:
    if known and op == "all_reduce" and known.group.find(Heap) is None:
        check_output(op, out, x.shape, x, known.group.size)
        return known
    check_tensor("input" if op.endswith(("_single", "_tensor")) else "tensor", x)
    member = identify(group)
    call, shape = describe(op, tuple(x.shape), x.dtype, detail, member.rank, len(member.ranks))
    check_backend(backend)
    key: tuple[object, ...] = (
        op,
        x.shape,
        x.dtype,
        x.device,
        _hashable(group, member),
        backend,
        detail,
    )
    if out is not None:
        check_output(op, out, shape, x, len(member.ranks))
        if op == "all_reduce" and _is_direct(join(member, x.device), x, out):
            key, call = (*key, "direct"), replace(call, direct=True)
    route = _known(key) or _bind(key, call, member, x, backend)
    route.shape = None if shape == x.shape else shape
    return route


def _route(call: Call, member: Membership, like: Tensor, backend: BackendLike) -> _Route:
    key = (call, member.identity, like.device, backend)
    return _known(key) or _bind(key, call, member, like, backend)


def fused(
    op: str, x: Tensor | None, member: Membership, backend: BackendLike, params: FusionParams
) -> FusedOutput:
    key = (op, member.identity, backend, signature(x), signature(params))
    route = _known(key) or _remember(key, _route_fused(op, x, member, backend, params))
    return route.run(x, params)  # type: ignore[no-any-return]


def _route_fused(
    op: str, x: Tensor | None, member: Membership, backend: BackendLike, params: FusionParams
) -> _Route:
    """A route from the caller's arguments to the results, for all of this signature."""
    described = describe_fused(op, x, params, member.rank, len(member.ranks))
    call, like, own_rows = described.call, described.like, None
    route = _route(call, member, like, backend)
    described = replace(described, like=torch.empty(0, dtype=like.dtype, device=like.device))
    if call.counts and params.add_in is not None and len(params.add_in) != call.counts[member.rank]:
        own_rows = slice(sum(call.counts[: member.rank]), sum(call.counts[: member.rank + 1]))

    def as_given(x: Tensor | None, params: FusionParams) -> FusedOutput:
        route.run(x, params, out := allocate(described, params))
        return out

    def adapted(x: Tensor | None, params: FusionParams) -> FusedOutput:
        out = allocate(described, params)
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
    member: Membership,
    eps: float,
    backend: BackendLike,
) -> None:
    key = (member.identity, backend, *map(signature, (q, k, q_weight, k_weight, eps)))
    if (route := _known(key)) is None:
        call = describe_qk_norm(q, k, q_weight, k_weight, eps, len(member.ranks))
        route = _remember(key, _route(call, member, q, backend))
    q, k = q.detach() if q.requires_grad else q, k.detach() if k.requires_grad else k
    dense_q, dense_k = q if has_dense_rows(q) else dense(q), k if has_dense_rows(k) else dense(k)
    route.run(dense_q, dense_k, dense(q_weight), dense(k_weight), eps)
    if dense_q is not q:
        q.copy_(dense_q)
    if dense_k is not k:
        k.copy_(dense_k)
