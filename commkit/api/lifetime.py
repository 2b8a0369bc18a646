"""Setting groups up ahead of time, and giving their memory back."""

import atexit
import math
from collections.abc import Sequence

import torch

from commkit.backends.base import CommBackend
from commkit.backends.shm_memory import SharedMemory
from commkit.backends.windowed import why_no_peer_memory
from commkit.cases.examples import Query
from commkit.cases.problem import EXAMPLES
from commkit.core import spare_memory
from commkit.core.call import Call, Place
from commkit.core.checks import check_dtype, check_shape, whole_number
from commkit.core.tensors import CPU
from commkit.dispatch import eager
from commkit.fusions.params import FusionParams
from commkit.group.group import Group, refuse_during_capture
from commkit.group.membership import (
    GroupLike,
    abandon_all,
    close_groups,
    identify,
    live_groups,
    queues_of,
    resolve_device,
    with_group,
)
from commkit.memory.heap import Heap
from commkit.selection import registry
from commkit.selection.router import router_of
from commkit.selection.wire import on_its_wire


def register_backend(name: str, cls: type[CommBackend]) -> None:
    """Makes `cls()` available as `name`. Call it on every rank."""
    registry.add(registry.providers(), name, cls)
    eager.routes.clear()


def largest_calls(
    tokens: int, hidden: int, dtype: torch.dtype, ranks: int, fusions: Sequence[FusionParams]
) -> list[Call]:
    """What `prepare` and `commkit build` cover, with all smaller size classes."""
    place, query = Place(0, ranks), Query((tokens, hidden), dtype)
    return [call for each in EXAMPLES.values() for call in each.prepared(place, query, fusions)]


def prepare_calls(group: GroupLike, device: torch.device, calls: Sequence[Call]) -> None:
    def work(live: Group) -> None:
        router_of(live).prepare([*calls, *(on_its_wire(call, live) for call in calls)])
        live.bootstrap.exchange("the end of prepare")

    with_group(identify(group), device, work)


def prepare(
    group: GroupLike = None,
    *,
    max_tokens: int,
    hidden_size: int,
    dtype: torch.dtype,
    fusions: Sequence[FusionParams] = (),
) -> None:
    """Collective. Allocates and compiles all that calls on up to `max_tokens` rows will need.

    It covers the plain ops, `all_reduce_rms_norm` without a quantiser, and the fused ops of which
    `fusions` holds an example, whose tensors matter only for their dtypes. One eager call prepares
    any other op for all its smaller sizes. A graph can capture only what has been prepared.
    """
    max_tokens = whole_number("max_tokens", max_tokens)
    hidden_size = whole_number("hidden_size", hidden_size)
    for name, value in (("max_tokens", max_tokens), ("hidden_size", hidden_size)):
        if value < 1:
            raise ValueError(f"{name} must be positive, not {value}")
    check_dtype(dtype)
    if not isinstance(fusions, Sequence) or not all(isinstance(f, FusionParams) for f in fusions):
        raise TypeError("fusions must be a list or a tuple of FusionParams")
    calls = largest_calls(max_tokens, hidden_size, dtype, identify(group).place.size, fusions)
    prepare_calls(group, resolve_device(), calls)


def empty(shape: Sequence[int] | int, dtype: torch.dtype, group: GroupLike = None) -> torch.Tensor:
    """Collective. A tensor that peers reach directly; it is valid while it is referenced.

    All ranks give the same shape and dtype, and later pass the same parts of it to a call. Its
    memory is freed by a later `empty` once every rank has dropped it, or by `shutdown`. Where
    peers cannot reach it, on the CPU or across hosts, it is an ordinary tensor.
    """
    sizes = check_shape(shape)
    check_dtype(dtype)

    def allocate(live: Group) -> torch.Tensor:
        refuse_during_capture(live.device, "allocate")
        live.agree("commkit.empty", {"shape": list(sizes), "dtype": str(dtype)})
        nbytes = math.prod(sizes) * dtype.itemsize
        if not nbytes or why_no_peer_memory(live) or not router_of(live).availability.set_up("ipc"):
            return torch.empty(sizes, dtype=dtype, device=live.device)
        tensor = live.resource(Heap, lambda: Heap(live)).allocate(nbytes)
        live.in_use = True
        return tensor.view(dtype).view(sizes)

    return with_group(identify(group), resolve_device(), allocate)


def memory_usage(group: GroupLike = None) -> int:
    """The device bytes that commkit holds for `group`; without one, for all groups."""
    return sum(live.device_bytes() for live in live_groups(group))


def synchronize(group: GroupLike = None) -> None:
    """Waits for the device, and raises if an op on `group` has failed; without one, on any."""
    for queue in queues_of(group):
        queue.drain()
    for live in live_groups(group):
        live.wait_for_device()
        live.check_peers()
        if live.failure:
            live.require_healthy()


def barrier(group: GroupLike = None) -> None:
    """Returns once all ranks have come. It waits on the host, and not for any device."""
    with_group(identify(group), CPU, _meet)


def _meet(live: Group) -> None:
    live.tallies["barrier"].calls += 1
    if memory := live.find(SharedMemory):
        memory.barrier()
        return
    live.bootstrap.exchange("barrier")
    if len(live.topology.hosts) == 1:  # for the next
        router_of(live).availability.set_up("shm")
        live.in_use = True


def suspend() -> None:
    """Frees commkit's device memory, and keeps its addresses. No op may run until `resume`.

    Tensors from `empty` lose their values. It applies to all groups, and waits for no peer.
    """
    for queue in queues_of():
        queue.drain()
    for live in live_groups():
        live.suspend()


def resume() -> None:
    """Collective. Afterwards, graphs captured before `suspend` are valid again."""
    for live in live_groups():
        live.resume()


def shutdown(group: GroupLike = None) -> None:
    """Frees what commkit holds for `group`, or for all, without waiting for any peer."""
    close_groups(group)
    spare_memory.release()


atexit.register(abandon_all)
