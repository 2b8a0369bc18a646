"""Runs calls. One that has come before costs a dictionary look-up, an allocation and a launch."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor
from torch.distributed import ProcessGroup

from commkit.call import Call, Place, Runner
from commkit.config import log
from commkit.errors import MismatchError
from commkit.group.bootstrap import by_rank
from commkit.group.group import Group, Resource
from commkit.group.membership import GroupLike, identify, with_group
from commkit.selection.router import BackendLike, check_backend, router_of

if TYPE_CHECKING:
    from commkit.ops.base import Described, Op

MAX_ROUTES = 8192  # token counts come in endless combinations


Args = tuple[object, ...]
Bind = Callable[[Call, Args], Runner]  # the arguments are for the log
Key = tuple["Op", object, BackendLike, object]  # the group's key, and last the op's own


class _InUse(NamedTuple):
    """What an op's calls on one group and backend share."""

    place: Place
    group: Group
    bind: Bind


routes: dict[Key, tuple[Group, Callable[..., object]]] = {}  # from an op's arguments to its result
_in_use: dict[object, _InUse] = {}


def forget_routes() -> None:
    routes.clear()
    _in_use.clear()


class _HasRoutes(Resource):
    """Routes hold a group's memory and threads, so they go when it closes."""

    close = abandon = staticmethod(forget_routes)


def _group_key(group: object) -> object:
    """It keeps no ProcessGroup alive, and does not take (0.0, 1.0) for (0, 1)."""
    if isinstance(group, (tuple, list, range)):
        return *group, *map(type, group)
    if isinstance(group, (ProcessGroup, Group)):
        return id(group)
    raise TypeError


def run(op: "Op", group: GroupLike, backend: BackendLike, args: Args) -> object:
    key: Key | None
    try:
        key = op, group if group is None else _group_key(group), backend, op.key(*args)
        live, route = routes.get(key) or (None, None)
    except (AttributeError, RuntimeError, TypeError):  # unhashable, or as the checks will say
        key = live = None
    if live is None or live.failure or live.suspended:
        route = _route(op, group, backend, args, key)
    return route(*args)  # type: ignore[misc]


def _route(
    op: "Op", group: GroupLike, backend: BackendLike, args: Args, key: Key | None
) -> Callable[..., object]:
    """Collective at a group's or a provider's first use."""
    if key and (known := _in_use.get(key[:3])):
        place, live, bind = known
        if not (live.failure or live.suspended):
            described = op.describe(place, *args)
            if described.device == live.device:
                return _bind(op, live, bind, described, args, key)
    member = identify(group)
    described, backend = op.describe(member.place, *args), check_backend(backend)
    runs_on = op.member(member, *args)

    def first(live: Group) -> Callable[..., object]:
        router = router_of(live)

        def bind(call: Call, args: Args) -> Runner:
            run = router.bind(call, backend)
            if log.isEnabledFor(logging.DEBUG):
                _log_route(op, live, call, args, router.choose(call, backend).label)
            return run

        if live.config.check:
            call = op.in_group(described.call, live, *args)
            _compare_calls(live, call, op.summary(call, *args), router.choose(call, backend).label)
        route = _bind(op, live, bind, described, args, None if live.config.check else key)
        live.keep(_HasRoutes, _HasRoutes())
        if key and runs_on is member and live.in_use and not live.config.check:
            _in_use[key[:3]] = _InUse(member.place, live, bind)
        return route

    return with_group(runs_on, described.device, first)


def _bind(
    op: "Op", live: Group, bind: Bind, described: "Described", args: Args, key: Key | None
) -> Callable[..., object]:
    call = op.in_group(described.call, live, *args)
    if call is not described.call:
        described = described._replace(call=call)
    route = op.route(described, bind, live.rank, *args)
    if key is not None:
        if len(routes) >= MAX_ROUTES:
            forget_routes()
        routes[key] = live, route
    return route


def _log_route(op: "Op", group: Group, call: Call, args: Args, label: str) -> None:
    where = f"{group.name}, rank {group.ranks[group.rank]}"
    shapes = [list(x.shape) for x in args if isinstance(x, Tensor)]
    log.debug("%s: %s of %s, %s, runs on %s", where, op.name, shapes, call.dtype, label)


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
