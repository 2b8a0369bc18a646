"""Runs calls. One that has come before costs a dictionary look-up, an allocation and a launch."""

import logging
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from torch.distributed import ProcessGroup

from commkit.call import Call, Place, Runner, Shape
from commkit.config import log
from commkit.errors import MismatchError
from commkit.group.bootstrap import by_rank
from commkit.group.group import Group, Resource
from commkit.group.membership import GroupLike, identify, with_group
from commkit.selection.router import BackendLike, check_backend, router_of

if TYPE_CHECKING:
    from commkit.ops.base import Described, Op

# Token counts come in endless combinations.
MAX_ROUTES, MAX_SIZES = 8192, 2048  # in all, and of a route that takes any size

Args = tuple[object, ...]
Bind = Callable[[Call, Iterable[Shape | None]], Runner]  # the caller's shapes are for the log
Route = Callable[..., object]  # from an op's arguments to its result
Key = tuple["Op", object, BackendLike, object]  # the group's key, and last the op's own


class _InUse(NamedTuple):
    """What an op's calls on one group and backend share."""

    place: Place
    group: Group
    bind: Bind


routes: dict[Key, tuple[Group, Route]] = {}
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


def _route(op: "Op", group: GroupLike, backend: BackendLike, args: Args, key: Key | None) -> Route:
    """Collective at a group's or a provider's first use."""
    if key and (known := _in_use.get(key[:3])):
        live = known.group
        if not (live.failure or live.suspended):
            described = op.describe(known.place, *args)
            if described.device == live.device:
                return _keep(key, live, _bind(op, known, described, args))
    member = identify(group)
    described, backend = op.describe(member.place, *args), check_backend(backend)
    runs_on = op.member(member, *args)

    def first(live: Group) -> Route:
        router = router_of(live)

        def bind(call: Call, shapes: Iterable[Shape | None]) -> Runner:
            run = router.bind(call, backend)
            if log.isEnabledFor(logging.DEBUG):
                _log_route(op, live, call, shapes, router.choose(call, backend).label)
            return run

        if live.config.check:
            call = op.in_group(described.call, live, *args)
            _compare_calls(live, call, op.summary(call, *args), router.choose(call, backend).label)
        route = _bind(op, known := _InUse(member.place, live, bind), described, args)
        if key is None or live.config.check or not live.in_use:  # a set-up needs with_group
            return route
        live.keep(_HasRoutes, _HasRoutes())
        if runs_on is member:
            _in_use[key[:3]] = known
        return _keep(key, live, route)

    return with_group(runs_on, described.device, first)


def _bind(op: "Op", known: _InUse, described: "Described", args: Args) -> Route:
    call = op.in_group(described.call, known.group, *args)
    if call is not described.call:
        described = described._replace(call=call)
    return op.route(described, known.bind, known.place, *args)


def _keep(key: Key, group: Group, route: Route) -> Route:
    if len(routes) >= MAX_ROUTES:
        forget_routes()
    routes[key] = group, route
    return route


def _log_route(
    op: "Op", group: Group, call: Call, shapes: Iterable[Shape | None], label: str
) -> None:
    where = f"{group.name}, rank {group.ranks[group.rank]}"
    shown = [list(shape) for shape in shapes if shape is not None]
    log.debug("%s: %s of %s, %s, runs on %s", where, op.name, shown, call.dtype, label)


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
