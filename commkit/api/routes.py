"""Routes that calls have taken, kept so that the same call need not be checked or chosen again."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor
from torch.distributed import ProcessGroup

from commkit.api.describe import Shape
from commkit.call import Call, Runner
from commkit.errors import MismatchError
from commkit.group.bootstrap import by_rank
from commkit.group.group import Group
from commkit.group.membership import GroupLike, Membership, current_world, join
from commkit.selection.router import BackendLike, check_backend, router_of

_MAX_ROUTES = 8192  # token counts come in endless combinations


@dataclass(slots=True)
class Route:
    group: Group
    world: object
    run: Runner


@dataclass(slots=True)
class PlainRoute(Route):
    """Of an op with one result."""

    shape: Shape
    new_result: Callable[[], Tensor]


R = TypeVar("R", bound=Route)


class Routes(dict[object, R]):
    def known(self, key: object) -> R | None:
        """The route of that key, if its group can still serve."""
        try:
            route = self[key]
        except (KeyError, TypeError):  # a list as the group, or an argument that checks will name
            return None
        group = route.group
        if group.failure is None and not group.suspended and route.world is current_world():
            return route
        return None

    def remember(self, key: object, route: R) -> R:
        if len(self) >= _MAX_ROUTES:
            self.clear()
        if not route.group.config.check:
            with contextlib.suppress(TypeError):  # a caller's backend object need not be hashable
                self[key] = route
        return route


plain_routes, fused_routes = Routes[PlainRoute](), Routes[Route]()


def forget_routes() -> None:
    plain_routes.clear()
    fused_routes.clear()


def group_key(group: GroupLike, member: Membership) -> object:
    """The argument itself where it cannot change, so that the next call finds it at once."""
    return group if isinstance(group, tuple | ProcessGroup | None) else member.identity


def bind(call: Call, member: Membership, like: Tensor, backend: BackendLike) -> Route:
    """Collective at a group's or a provider's first use."""
    backend = check_backend(backend)
    group = join(member, like.device)
    group.require_healthy()
    router = router_of(group)
    if group.config.check:
        _compare_calls(group, call, like, router.choose(call, backend)[0].label)
    return Route(group, current_world(), router.bind(call, backend))


def route_of(call: Call, member: Membership, like: Tensor, backend: BackendLike) -> Route:
    key = (call, member.identity, like.device, backend)
    return fused_routes.known(key) or fused_routes.remember(key, bind(call, member, like, backend))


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
    calls = group.bootstrap.exchange(
        "a call", f"{call.op}({shape}, {call.dtype}{shown}) on {label}"
    )
    if len(set(calls)) > 1:
        raise MismatchError(
            f"ranks made different calls on {group.name}: {by_rank(calls, group.ranks)}"
        )
