"""What calibration and `tune` share, so that neither makes a host slower than the model would."""

import os
import time
from collections.abc import Mapping
from typing import NamedTuple

from commkit.group.group import Group

_SPIN_SECONDS = 0.03
_LEAST_SHARE = 0.75  # of the time that an idle host would give a rank


class Rounds(NamedTuple):
    """One route's microseconds in its best round and in its worst."""

    best: float
    worst: float


def fair_times(rounds: Mapping[str, Rounds], modelled: str) -> dict[str, float]:
    """Each route's time. To beat the model's choice, a route must do so in its worst round."""
    bar = rounds[modelled].best if modelled in rounds else 0.0
    return {label: each.worst if each.best < bar else each.best for label, each in rounds.items()}


def is_busy(group: Group) -> bool:
    """Collective. Whether other work takes the cores that a group of CPU tensors runs on."""
    if group.topology.on_gpu:
        return False
    cores = group.bootstrap.exchange("the ranks' cores", sorted(os.sched_getaffinity(0)))
    neighbours = next(host for host in group.topology.hosts if group.rank in host)
    idle_share = min(
        1.0, len({core for rank in neighbours for core in cores[rank]}) / len(neighbours)
    )
    began, used = time.monotonic(), time.thread_time()
    while time.monotonic() - began < _SPIN_SECONDS:
        pass
    share = (time.thread_time() - used) / (time.monotonic() - began)
    return any(group.bootstrap.exchange("the host's load", share < _LEAST_SHARE * idle_share))
