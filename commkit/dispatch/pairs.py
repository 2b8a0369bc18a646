"""Sets two ranks up for sends in both directions at once.

A set-up loads kernels, and CUDA may wait for running ones before it does. A receive that waits for
the answer to a first send would so keep that send from being set up.
"""

import threading
from collections import defaultdict
from collections.abc import Hashable

import torch

from commkit.core.call import PACKET_BYTES, Call
from commkit.group.group import Group
from commkit.group.membership import Membership, find_group, with_group
from commkit.selection.router import router_of

_locks: defaultdict[Hashable, threading.Lock] = defaultdict(threading.Lock)
_ALIGNED_BYTES, _RAGGED_BYTES = PACKET_BYTES, 1  # every dtype is sent by the kernels of these two


def _prepare(group: Group) -> None:
    sizes = _ALIGNED_BYTES, _RAGGED_BYTES
    router_of(group).prepare_like([Call("broadcast", torch.uint8, 2, 1, size) for size in sizes])
    group.in_use = True


def connect(member: Membership, pair: tuple[int, int], device: torch.device) -> None:
    """Collective between the two. Each direction's queue may call it from its own thread."""
    low, high = sorted(pair)
    with _locks[member.ranks[low], member.ranks[high], member.identity]:
        for direction in (member.of_pair(low, high), member.of_pair(high, low)):
            known = find_group(direction, device)
            if known is None or not known.in_use:
                with_group(direction, device, _prepare, takes_turn=False)
