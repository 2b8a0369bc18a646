"""Runs calls. One that has come before costs a dictionary look-up, an allocation and a launch.

A new size is checked and bound anew. In a known size class that sends nothing and compiles nothing,
so ranks may forget routes at different times, and a graph capture may meet a new one.
"""

import itertools
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from commkit.backends.base import BackendLike
from commkit.core.caches import BoundedDict
from commkit.core.call import PACKET_BYTES, Runner
from commkit.core.op import DryRun, Inputs, Op, Options
from commkit.core.signature import origin_for
from commkit.core.tensors import overlap
from commkit.core.torch_private import is_profiling
from commkit.dispatch.observers import observed
from commkit.dispatch.pairs import connect
from commkit.dispatch.staging import Staging, check_outs
from commkit.group.group import Group, Tally
from commkit.group.membership import GroupLike, group_of_mesh, identify, with_group
from commkit.group.resource import Resource
from commkit.group.stalls import setting_up_for
from commkit.memory.heap import HEAPS, Heap, heap_holding
from commkit.selection.registry import parse_backend
from commkit.selection.router import router_of
from commkit.selection.wire import on_its_wire

_MAX_ROUTES = 4096


class Route(NamedTuple):
    """All that is kept of a call."""

    group: Group
    staging: Staging
    runner: Runner
    tally: Tally  # counted here, since a wrapper would cost every call more
    nbytes: int


routes: BoundedDict[Hashable, Route] = BoundedDict(_MAX_ROUTES)


class _HasRoutes(Resource):
    """Routes hold a group's memory and threads, so they go when it closes."""

    def close(self) -> None:
        routes.clear()

    abandon = close


def run(
    op: Op[Options],
    group: GroupLike,
    backend: BackendLike,
    inputs: Inputs,
    outs: Inputs,
    options: Options,
) -> list[Any]:
    key: Hashable
    try:
        where = group if group is None else _group_key(group)
        parts: list[object] = [op, where, backend, options, is_profiling()]
        for x in inputs + outs:
            if x is None:
                parts.append(None)
                continue
            address = x.data_ptr()
            parts += (  # all that decides a tensor's checks and copies
                x.shape,
                x.is_contiguous() or x.stride(),
                x.dtype,
                x.get_device(),
                x.requires_grad,
                x.is_neg(),
                x.is_conj(),
                address % PACKET_BYTES if address else None,
            )
        if HEAPS:
            parts.append(_heap_of(op, inputs, outs, options))
        key = tuple(parts)
        route = routes.get(key)
    except (AttributeError, RuntimeError, TypeError):  # unhashable, or as the checks will say
        key = route = None
    if route is None or route.group.failure or route.group.suspended:
        if isinstance(group, DryRun):
            return _dry_run(op, group, inputs, outs, options)
        route = _resolve(op, group, backend, inputs, outs, options)
        _keep(key, route)
    live, staging, runner, tally, nbytes = route
    if live.queue.is_used:
        live.queue.take_turn(live.device)
        live.require_healthy()
    tally.calls += 1
    tally.bytes += nbytes
    return staging.run(runner, inputs, outs)


def _group_key(group: object) -> Hashable:
    """A key that keeps no ProcessGroup alive, and does not take (0.0, 1.0) for (0, 1)."""
    if isinstance(group, (ProcessGroup, Group)):
        return id(group)
    if isinstance(group, (tuple, list, range)):
        return *group, *map(type, group)
    if isinstance(group, DeviceMesh):
        return id(group_of_mesh(group))
    raise TypeError("no key can stand for this group")


def _heap_of(op: Op[Options], inputs: Inputs, outs: Inputs, options: Options) -> Heap | None:
    """The heap that holds all that peers would reach, if no copy must stand for any of it."""
    tensors = op.direct_operands(inputs, outs, options)
    heap = heap_holding(tensors)
    for a, b in itertools.combinations(tensors, 2) if heap else ():
        if a.data_ptr() != b.data_ptr() and overlap(a, b):
            return None
    return heap


def _resolve(
    op: Op[Options],
    group: GroupLike,
    backend: BackendLike,
    inputs: Inputs,
    outs: Inputs,
    options: Options,
) -> Route:
    """Makes every check, and binds a runner. Collective at a group's or a provider's first use."""
    member = identify(group)
    call, outputs = op.describe(member.place, inputs, options)
    device = op.first_tensor(inputs, (None,) * len(outs)).device
    check_outs(op, outputs, outs, device)
    backend = parse_backend(backend)
    origin = origin_for(call, op.name, op.function)
    is_our_own = isinstance(group, Group)  # only commkit's tests and providers have one to call on

    def bind(live: Group) -> Route:
        heap = live.find(Heap)
        is_direct = heap is not None and heap is _heap_of(op, inputs, outs, options)
        direct = op.direct_operands(inputs, outs, options) if is_direct else ()
        staging = Staging(op, outputs, inputs, outs, device, direct)
        routed = call._replace(direct=is_direct, origin=origin)
        routed = on_its_wire(routed, live, follows_variable=not is_our_own)
        router = router_of(live)
        runner = router.bind(routed, backend)
        runner = observed(runner, op, routed, live, lambda: router.choose(routed, backend).label)
        tally = Tally() if is_our_own else live.tallies[op.function]
        return Route(live, staging, runner, tally, op.first_tensor(inputs, outs).nbytes)

    before = setting_up_for.set(origin)
    try:
        if pair := op.pair(member.place, options):
            if backend is None and device.type == "cuda":
                connect(member, pair, device)
            member = member.of_pair(*pair)
        return with_group(member, device, bind)
    finally:
        setting_up_for.reset(before)


def _keep(key: Hashable, route: Route) -> None:
    if key is None:
        return
    if not route.group.find(_HasRoutes):
        route.group.keep(_HasRoutes, _HasRoutes())
    routes.keep(key, route)


def _dry_run(
    op: Op[Options], group: DryRun, inputs: Inputs, outs: Inputs, options: Options
) -> list[Any]:
    group.call, outputs = op.describe(group.place, inputs, options)
    device = op.first_tensor(inputs, (None,) * len(outs)).device
    check_outs(op, outputs, outs, device)
    if group.runner:
        return Staging(op, outputs, inputs, outs, device).run(group.runner, inputs, outs)
    return [
        None if y is None else torch.empty(y.shape, dtype=y.dtype, device="meta") for y in outputs
    ]
