"""From a caller's `group` argument to the Group that serves it."""

import contextlib
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from commkit.errors import CommError
from commkit.group.group import Group

GroupLike = Sequence[int] | dist.ProcessGroup | Group | None

_groups: dict[tuple[object, str], Group] = {}  # in order of set-up, which all members share
_world: dist.ProcessGroup | None = None
_abandoned: list[Group] = []  # still referenced, since kernels may be running on their memory


@dataclass(frozen=True)
class Membership:
    identity: object  # a tuple of global ranks, or a ProcessGroup
    rank: int
    ranks: tuple[int, ...]  # global ones, or 0 to W - 1 for a ProcessGroup that has none


def current_world() -> dist.ProcessGroup | None:
    return c10d._world._default_pg  # type: ignore[no-any-return]


def identify(group: GroupLike) -> Membership:
    """Checks the argument. Nothing is sent."""
    if isinstance(group, Group):
        return Membership(group, group.rank, group.ranks)
    world = current_world()
    if isinstance(group, dist.ProcessGroup) and group is not world:
        known = c10d._world.pg_group_ranks.get(group)
        return Membership(group, group.rank(), tuple(known or range(group.size())))
    if world is None:
        raise CommError("call torch.distributed.init_process_group() before using commkit")
    if group is None or group is world:
        everyone = tuple(range(world.size()))
        return Membership(everyone, world.rank(), everyone)
    if isinstance(group, set | frozenset | dict):
        raise TypeError(f"group must be in rank order, not a {type(group).__name__}")
    try:
        ranks = tuple(operator.index(rank) for rank in group)  # type: ignore[union-attr]
    except TypeError:
        raise TypeError(
            "group must be a tuple of global ranks, a ProcessGroup that this rank belongs to, "
            f"or None, not {group!r}"
        ) from None
    if len(set(ranks)) != len(ranks) or not all(0 <= rank < world.size() for rank in ranks):
        raise ValueError(f"group must list distinct ranks below {world.size()}, not {ranks}")
    if world.rank() not in ranks:
        raise ValueError(f"group {ranks} does not include this rank, {world.rank()}")
    return Membership(ranks, ranks.index(world.rank()), ranks)


def join(member: Membership, device: torch.device) -> Group:
    """The group for tensors on `device`; collective the first time."""
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"tensor must be on the CPU or a CUDA device, not on {device}")
    if _abandoned:
        raise CommError("commkit has closed, as the process is exiting")
    if isinstance(member.identity, Group) and member.identity.device == device:
        return member.identity
    _forget_destroyed_world()
    key = member.identity, device.type
    if key not in _groups:
        if isinstance(member.identity, dist.ProcessGroup):
            store, name = member.identity.get_group_store(), f"process group {member.ranks}"
        elif isinstance(member.identity, Group):
            store, name = member.identity.bootstrap.store, member.identity.name
        else:
            store, name = c10d._get_default_store(), f"group {member.ranks}"
        _groups[key] = Group(store, name, member.rank, member.ranks, device)
    group = _groups[key]
    if group.device != device:
        raise ValueError(f"tensor is on {device}, but {group.name} was set up on {group.device}")
    return group


def live_groups(group: GroupLike = None) -> list[Group]:
    """Those set up for `group` so far; for None, all of this process."""
    _forget_destroyed_world()
    identity = None if group is None else identify(group).identity
    return [live for (key, _), live in _groups.items() if identity in (None, key, live)]


def resolve_device(device: torch.device | str | None = None) -> torch.device:
    """With its index. The default is the current GPU, where there is one."""
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def close_groups(identity: object = None) -> None:
    """Those of one identity, or all. One that fails to close does not keep the others open."""
    with contextlib.ExitStack() as last_first:
        for key in [key for key in _groups if identity in (None, key[0])]:
            group = _groups.pop(key)
            last_first.callback(group.close)
            last_first.callback(group.wait_for_device)


def forget(group: Group) -> None:
    for key in [key for key, live in _groups.items() if live is group]:
        _groups.pop(key).close()


def abandon_all() -> None:
    """At exit: no thread may be inside a library while Python unloads it."""
    global _world
    _world = None
    for key in list(_groups):
        _abandoned.append(group := _groups.pop(key))
        group.abandon()


def _forget_destroyed_world() -> None:
    global _world
    if _world is not current_world():
        if _world is not None:
            close_groups()
        _world = current_world()
