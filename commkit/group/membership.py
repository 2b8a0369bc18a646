"""From a caller's `group` argument to the Group that serves it."""

import contextlib
import operator
import os
import secrets
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from commkit.core import torch_private
from commkit.core.call import Place
from commkit.core.config import DEFAULT_TIMEOUT
from commkit.errors import CommError, CommTimeoutError, ConfigError, MismatchError
from commkit.group.bootstrap import Restarted
from commkit.group.failures import end_if_any_is_unheard, is_unheard
from commkit.group.group import Group, is_capturing
from commkit.group.queue import CallQueue

T = TypeVar("T")
GroupLike = Sequence[int] | dist.ProcessGroup | DeviceMesh | Group | None
_UNFINISHED = (CommTimeoutError, ConfigError, MismatchError, Restarted)


_CLOSING_SECONDS = 1.0  # for which a group that goes away lets its queued calls run on


class TimedProcessGroup(dist.ProcessGroup):
    """One whose `timeout=` is also the deadline of commkit's calls on it."""

    deadline: float


class Membership(NamedTuple):
    identity: object  # a tuple of global ranks, the id of a ProcessGroup, or a Group
    place: Place
    ranks: tuple[int, ...]  # global ones, or 0 to W - 1 for a ProcessGroup that has none
    owner: dist.ProcessGroup | Group  # whose store it meets on, and whose end it shares
    pair: tuple[int, ...] = ()  # for a pair, its sender and its receiver within the group

    def of_pair(self, sender: int, receiver: int) -> "Membership":
        """A group of two of the members, which they alone set up."""
        place, ranks = Place(int(self.place.rank == receiver), 2), self.ranks
        return Membership(
            self.identity, place, (ranks[sender], ranks[receiver]), self.owner, (sender, receiver)
        )


_Key = tuple[object, str, int, tuple[int, ...]]  # identity, device type, the owner's id, and pair
world_tag = ""  # changes when a ProcessGroup is destroyed, for compiled graphs to guard on
_groups: dict[_Key, Group] = {}  # in order of set-up, which all members share
_queues: dict[tuple[object, int, tuple[int, ...]], CallQueue] = {}  # the same, on any device
_watched: set[int] = set()  # the ids of ProcessGroups
_orphans: list[Group] = []  # their ProcessGroup is gone, and they wait for a safe moment to close
_inherited: list[Group] = []  # never dropped: a destructor would wait for the parent's threads
_abandoned: list[Group] = []  # still referenced, since kernels may be running on their memory


def current_world() -> dist.ProcessGroup | None:
    return dist.group.WORLD


def group_of_mesh(mesh: DeviceMesh) -> dist.ProcessGroup:
    if mesh.ndim != 1:
        raise TypeError(
            f"group must be a DeviceMesh of one dimension, such as mesh['tp'], not of {mesh.ndim}"
        )
    return mesh.get_group()


def identify(group: GroupLike) -> Membership:
    """Checks the argument. Nothing is sent."""
    if isinstance(group, DeviceMesh):
        group = group_of_mesh(group)
    if isinstance(group, Group):
        return Membership(group, Place(group.rank, group.size), group.ranks, group)
    world = current_world()
    if group is not None and group is not world and isinstance(group, dist.ProcessGroup):
        known = torch_private.global_ranks(group) or tuple(range(group.size()))
        return Membership(id(group), Place(group.rank(), len(known)), known, group)
    if world is None:
        raise CommError("call torch.distributed.init_process_group() before using commkit")
    if group is None or group is world:
        everyone = tuple(range(world.size()))
        return Membership(everyone, Place(world.rank(), len(everyone)), everyone, world)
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
    return Membership(ranks, Place(ranks.index(world.rank()), len(ranks)), ranks, world)


def _key(member: Membership, device: torch.device) -> _Key:
    return member.identity, device.type, id(member.owner), member.pair


def queue_of(member: Membership) -> CallQueue:
    """The queue outlives a `shutdown`, and goes with the ProcessGroup."""
    if isinstance(member.owner, Group):
        if not member.pair:
            return member.owner.queue
    else:
        _watch(member.owner)
    key = member.identity, id(member.owner), member.pair
    return _queues.get(key) or _queues.setdefault(key, CallQueue())


def queues_of(group: GroupLike = None) -> list[CallQueue]:
    """The queues of `group` and of its pairs; for None, all of this process."""
    identity = None if group is None else identify(group).identity
    return [queue for key, queue in list(_queues.items()) if identity in (None, key[0])]


def find_group(member: Membership, device: torch.device) -> Group | None:
    return _groups.get(_key(member, device))


def join(member: Membership, device: torch.device) -> Group:
    """The group for tensors on `device`; collective the first time."""
    owner, key = member.owner, _key(member, device)
    group = _groups.get(key)
    if group is None:
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"tensor must be on the CPU or a CUDA device, not on {device}")
        if _abandoned:
            raise CommError("commkit has closed, as the process is exiting")
        if isinstance(owner, Group) and owner.device == device and not member.pair:
            return owner
        _close_orphans()
        store: dist.Store
        if isinstance(owner, Group):
            store, name, timeout = owner.bootstrap.store, owner.name, owner.config.timeout
        else:
            timeout = owner.deadline if isinstance(owner, TimedProcessGroup) else DEFAULT_TIMEOUT
            kind = "group" if isinstance(member.identity, tuple) else "process group"
            store, name = owner.get_group_store(), f"{kind} {member.ranks}"
        if member.pair:  # tuples of ranks share the world's store, so the name tells them apart
            within = member.identity if isinstance(member.identity, tuple) else "its group"
            name = f"pair {member.ranks} of {within}"
        group = Group(
            store, name, member.place.rank, member.ranks, device, queue_of(member), timeout
        )
        if member.pair:
            group.become_a_pair()
        _groups[key] = group
    if group.device != device:
        raise ValueError(f"tensor is on {device}, but {group.name} was set up on {group.device}")
    return group


def with_group(
    member: Membership, device: torch.device, work: Callable[[Group], T], takes_turn: bool = True
) -> T:
    """Does `work` on the group. One whose first set-up did not finish leaves nothing behind."""
    queue = queue_of(member)
    if takes_turn and queue.is_used:
        queue.take_turn(device)
    while True:
        group = join(member, device)
        group.require_healthy()
        try:
            return work(group)
        except BaseException as error:
            is_unfinished = isinstance(error, _UNFINISHED) or not isinstance(error, Exception)
            keys = [key for key, live in list(_groups.items()) if live is group]
            if group.in_use or not (is_unfinished and keys):
                raise
            _close(keys)
            if not isinstance(error, Restarted):  # if it is, that rank now waits for us
                raise


def live_groups(group: GroupLike = None) -> list[Group]:
    """Those set up for `group` so far; for None, all of this process."""
    _close_orphans()
    identity = None if group is None else identify(group).identity
    return [live for key, live in list(_groups.items()) if identity in (None, key[0], live)]


def resolve_device(device: torch.device | str | None = None) -> torch.device:
    """With its index. The default is the current GPU, where there is one."""
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def close_groups(group: GroupLike = None) -> None:
    """Calls that are still queued fail, as no peer is waited for."""
    for queue in queues_of(group):
        queue.drain(_CLOSING_SECONDS)
        queue.fail_pending(CommError("commkit was shut down with this call pending"))
    chosen = live_groups(group)
    _close([key for key, live in _groups.items() if live in chosen])
    for live in chosen:
        if is_unheard(live.failure):
            live.require_healthy()


def _close(keys: list[_Key]) -> None:
    """Last first. One that fails to close does not keep the others open."""
    with contextlib.ExitStack() as closing:
        for key in keys:
            closing.callback(_groups.pop(key).close)


def watch_world() -> None:
    world = current_world()
    if world is not None:
        _watch(world)


def _watch(owner: dist.ProcessGroup) -> None:
    """A group outside torch's registry is never destroyed, so its last reference counts."""
    owner_id = id(owner)
    if owner_id not in _watched:
        _watched.add(owner_id)
        if torch_private.global_ranks(owner):
            torch_private.on_destroy(owner, partial(_orphan, owner_id, True))
        else:  # the garbage collector may run anywhere, so closing waits for the next call
            weakref.finalize(owner, partial(_orphan, owner_id, False)).atexit = False


def _orphan(owner_id: int, close_now: bool) -> None:
    global world_tag
    _watched.discard(owner_id)
    world_tag = secrets.token_hex(4)
    for queue_key in [key for key in list(_queues) if key[1] == owner_id]:
        _queues.pop(queue_key).close(_CLOSING_SECONDS if close_now else 0.0)
    for key in [key for key in list(_groups) if key[2] == owner_id]:
        group = _groups.pop(key)
        _orphans.append(group)
        group.failure = group.failure or CommError(f"{group.name} was destroyed")
    if close_now:
        _close_orphans()


def _close_orphans() -> None:
    while _orphans and not is_capturing(_orphans[-1].device):
        _orphans.pop().close()


def abandon_all() -> None:
    """At exit: no thread may be inside a library while Python unloads it."""
    for queue in list(_queues.values()):
        queue.close(_CLOSING_SECONDS)
    _abandoned.extend([*_groups.values(), *_orphans])
    _groups.clear()
    _orphans.clear()
    for group in _abandoned:
        group.abandon()
    end_if_any_is_unheard()


def _after_fork() -> None:
    for queue in _queues.values():
        queue.after_fork()
    for group in (*_groups.values(), *_orphans):
        group.after_fork()
        _inherited.append(group)


os.register_at_fork(after_in_child=_after_fork)
