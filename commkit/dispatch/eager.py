"""Runs calls. One that has come before costs a dictionary look-up, an allocation and a launch."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor
from torch.distributed import ProcessGroup

from commkit.call import Call
from commkit.config import log
from commkit.errors import MismatchError
from commkit.group.bootstrap import by_rank
from commkit.group.group import Group, Resource
from commkit.group.membership import GroupLike, identify, with_group
from commkit.selection.router import BackendLike, check_backend, router_of

if TYPE_CHECKING:
    from commkit.ops.base import Op

MAX_ROUTES = 8192  # token counts come in endless combinations


class _Route(NamedTuple):
    group: Group
    run: Callable[..., object]  # from the op's arguments to its result


routes: dict[object, _Route] = {}


class _HasRoutes(Resource):
    """Routes hold a group's memory and threads, so they go when it closes."""

    def close(self) -> None:
        routes.clear()

    abandon = close


def _group_key(group: object) -> object:
    """It keeps no ProcessGroup alive, and does not take (0.0, 1.0) for (0, 1)."""
    if isinstance(group, (tuple, list, range)):
        return *group, *map(type, group)
    if isinstance(group, (ProcessGroup, Group)):
        return id(group)
    raise TypeError


def run(op: "Op", group: GroupLike, backend: BackendLike, args: tuple[object, ...]) -> object:
    key: object
    try:
        key = op, group if group is None else _group_key(group), backend, op.key(*args)
        live, route = routes.get(key) or (None, None)
    except (AttributeError, RuntimeError, TypeError):  # unhashable, or as the checks will say
        key = live = None
    if live is None or live.failure or live.suspended:
        route = _route(op, group, backend, args, key)
    return route(*args)  # type: ignore[misc]


def _route(
    op: "Op", group: GroupLike, backend: BackendLike, args: tuple[object, ...], key: object
) -> Callable[..., object]:
    """Collective at a group's or a provider's first use."""
    member = identify(group)
    described, backend = op.describe(member.place, *args), check_backend(backend)

    def bind(live: Group) -> Callable[..., object]:
        router, call = router_of(live), op.in_group(described.call, live, *args)
        if live.config.check:
            _compare_calls(live, call, op.summary(call, *args), router.choose(call, backend).label)
        route = op.wrap(described, router.bind(call, backend), live.rank, *args)
        if log.isEnabledFor(logging.DEBUG):
            shapes = [list(x.shape) for x in args if isinstance(x, Tensor)]
            where, label = (
                f"{live.name}, rank {live.ranks[live.rank]}",
                router.choose(call, backend).label,
            )
            log.debug("%s: %s of %s, %s, runs on %s", where, op.name, shapes, call.dtype, label)
        if key is not None and not live.config.check:
            if len(routes) >= MAX_ROUTES:
                routes.clear()
            live.keep(_HasRoutes, _HasRoutes())
            routes[key] = _Route(live, route)
        return route

    return with_group(op.member(member, *args), described.device, bind)


def _compare_calls(group: Group, call: Call, summary: str, label: str) -> None:
    details = {
        "op": call.reduce_op != "SUM" and call.reduce_op,
        "counts": not call.is_even and list(call.counts),
        "widths": call.widths,
        "fusion": call.fusion,
    }
    shown = "".join(f", {name}={value}" for name, value in details.items() if value)
    calls = group.bootstrap.exchange(
        "a call", f"{call.op}({summary}, {call.dtype}{shown}) on {label}"
    )
    if len(set(calls)) > 1:
        raise MismatchError(
            f"ranks made different calls on {group.name}: {by_rank(calls, group.ranks)}"
        )
