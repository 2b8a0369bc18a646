"""Setting groups up ahead of time, and giving their memory back."""

import atexit
import math
from collections.abc import Sequence

import torch

from commkit.api import examples, routes, traced
from commkit.api.describe import check_shape, whole_number
from commkit.backends.windowed import why_no_peer_memory
from commkit.call import Call
from commkit.fusion import FusionParams
from commkit.group.group import refuse_during_capture
from commkit.group.membership import (
    GroupLike,
    abandon_all,
    close_groups,
    identify,
    join,
    live_groups,
    resolve_device,
)
from commkit.memory.heap import Heap
from commkit.selection.router import router_of


def prepare(
    group: GroupLike = None,
    *,
    max_tokens: int,
    hidden_size: int,
    dtype: torch.dtype,
    fusions: Sequence[FusionParams] = (),
) -> None:
    """Collective. Allocates and compiles all that calls on up to `max_tokens` rows will need.

    It covers the plain ops, and the fused ops of which `fusions` holds an example.
    """
    max_tokens = whole_number("max_tokens", max_tokens)
    hidden_size = whole_number("hidden_size", hidden_size)
    for name, value in (("max_tokens", max_tokens), ("hidden_size", hidden_size)):
        if value < 1:
            raise ValueError(f"{name} must be positive, not {value}")
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, not {dtype!r}")
    if not isinstance(fusions, Sequence) or not all(isinstance(f, FusionParams) for f in fusions):
        raise TypeError("fusions must be a list or a tuple of FusionParams")
    member = identify(group)

    def calls_on(tokens: int) -> list[Call]:
        sizes = (tokens, hidden_size, dtype, len(member.ranks))
        fused = [examples.fused_call(op, f, *sizes) for f in fusions for op in examples.ops_with(f)]
        return examples.plain_calls(*sizes) + fused

    calls_on(max_tokens)  # a bad example raises before anything is sent
    live = join(member, resolve_device())
    live.require_healthy()
    router, last_tokens, last_labels = router_of(live), 0, list[str]()
    for tokens in examples.token_steps(max_tokens):
        labels = [router.choose(call)[0].label for call in calls_on(tokens)]
        # Next to a change of route, a kernel may serve very few counts.
        for count in range(tokens if labels == last_labels else last_tokens + 1, tokens + 1):
            for call in calls_on(count):
                router.bind(call)
        last_tokens, last_labels = tokens, labels
    live.bootstrap.exchange("the end of prepare")


def empty(shape: Sequence[int] | int, dtype: torch.dtype, group: GroupLike = None) -> torch.Tensor:
    """Collective. A tensor that peers reach directly; it lives until `shutdown`.

    Where they cannot, on the CPU or across hosts, it is an ordinary tensor.
    """
    sizes = check_shape(shape)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, not {dtype!r}")
    live = join(identify(group), resolve_device())
    live.require_healthy()
    refuse_during_capture(live.device, "allocate")
    live.agree("commkit.empty", {"shape": list(sizes), "dtype": str(dtype)})
    nbytes = math.prod(sizes) * dtype.itemsize
    if not nbytes or why_no_peer_memory(live) or not router_of(live).set_up("ipc"):
        return torch.empty(sizes, dtype=dtype, device=live.device)
    return live.resource(Heap, lambda: Heap(live)).allocate(nbytes).view(dtype).view(sizes)


def memory_usage(group: GroupLike = None) -> int:
    """The device bytes that commkit holds for `group`; without one, for all groups."""
    return sum(live.device_bytes() for live in live_groups(group))


def synchronize(group: GroupLike = None) -> None:
    """Waits for the device, and raises if an op on `group` has failed; without one, on any."""
    for live in live_groups(group):
        live.wait_for_device()
        if live.failure:
            live.require_healthy()


def suspend() -> None:
    """Frees commkit's device memory, and keeps its addresses. No op may run until `resume`."""
    for live in live_groups():
        live.suspend()


def resume() -> None:
    """Collective. Afterwards, graphs captured before `suspend` are valid again."""
    for live in live_groups():
        live.resume()


def shutdown() -> None:
    """Frees everything, without waiting for any peer. A later call starts afresh."""
    routes.forget_routes()
    close_groups()


@atexit.register
def _before_exit() -> None:
    """A ProcessGroup that the program has destroyed keeps its threads while we refer to it."""
    routes.forget_routes()
    traced.forget_objects()
    abandon_all()
