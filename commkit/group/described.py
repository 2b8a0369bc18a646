"""Hosts that are described, not present, so that their routes can be seen anywhere."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from commkit.core.config import read_config
from commkit.errors import ConfigError
from commkit.group.bootstrap import Json
from commkit.group.group import Group
from commkit.group.resource import R
from commkit.group.topology import Member, Topology

# The names are the driver's, so that a tuning file from such a host applies.
_A100 = Member("", gpu="NVIDIA A100-SXM4-80GB", capability=80, sms=108)
_H100 = Member("", gpu="NVIDIA H100 80GB HBM3", capability=90, sms=132, nvswitch=True)
_GB200 = Member("", gpu="NVIDIA GB200", capability=100, sms=152, nvswitch=True, clique="rack")
_L40S = Member("", gpu="NVIDIA L40S", capability=89, sms=142)
_FIRST_FOUR = tuple(f"GPU-{index}" for index in range(4))
_RTX4090 = Member(
    "", gpu="NVIDIA GeForce RTX 4090", capability=89, sms=128, no_access_to=_FIRST_FOUR
)


def _hosts(hosts: int, gpus_each: int, gpu: Member) -> Topology:
    gpus = range(hosts * gpus_each)
    return Topology(tuple(replace(gpu, host=f"{i // gpus_each}", uuid=f"GPU-{i}") for i in gpus))


TOPOLOGIES = {
    **{f"{gpus}xH100-nvswitch": _hosts(1, gpus, _H100) for gpus in (2, 4, 8)},
    "4xA100-nvlink": _hosts(1, 4, replace(_A100, nvlink_to=_FIRST_FOUR)),
    **{f"{gpus}xL40S-pcie": _hosts(1, gpus, _L40S) for gpus in (2, 4, 8)},
    **{f"{gpus}xRTX4090-no-p2p": _hosts(1, gpus, _RTX4090) for gpus in (2, 4)},
    "2x8xH100-network": _hosts(2, 8, _H100),
    "GB200-nvl72": _hosts(18, 4, _GB200),
}


class DescribedGroup(Group):
    """Its first rank, among peers that answer as it does. It can be routed on, and runs nothing."""

    is_described = True

    def __init__(self, name: str, topology: Topology) -> None:
        self.name, self.topology, self.size = name, topology, topology.size
        self.rank, self.ranks, self.is_pair = 0, tuple(range(self.size)), False
        self.device, self._resources = torch.device("meta"), {}
        self.config = replace(read_config(), calibrate="off")

    def resource(self, key: object, make: Callable[[], R]) -> R:
        return self._resources.get(key) or self.keep(key, make())

    def agree(
        self,
        topic: str,
        settings: Mapping[str, object],
        own: object = None,
        error: str | None = None,
    ) -> list[Json]:
        if error:
            raise ConfigError(error)
        return [own] * self.size
