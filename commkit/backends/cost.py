"""The latency-plus-bandwidth model behind automatic selection.

The NVSwitch figures are published ones for 8 Hopper GPUs, the shared GPU's are measured, and the
rest are estimates from link rates. `commkit tune` replaces them all with measurements.
"""

from dataclasses import dataclass

from commkit.core.call import Call
from commkit.group.topology import Topology

LAUNCH_US = 2.5  # about one short kernel in a graph, on an H100
_MEMORY_BYTES_PER_US = 2.5e6  # a little under the 3 TB/s of a copy there


@dataclass(frozen=True)
class Link:
    trip_us: float
    bytes_per_us: float  # that one rank can send


LINKS = {
    "nvswitch": Link(0.8, 370e3),
    "nvlink": Link(0.8, 230e3),
    "pcie": Link(2.0, 20e3),
    "network": Link(5.0, 45e3),
    "shared": Link(0.7, 1200e3),  # for all ranks together
    "cpu": Link(100.0, 1e3),
}


_SHARED_HOST_LINK = Link(1.5, 50e3)  # PCIe 5, for all ranks of one GPU together


def host_link_of(topology: Topology) -> Link:
    """Between one rank and host memory, in each direction."""
    if topology.link == "shared":
        return Link(_SHARED_HOST_LINK.trip_us, _SHARED_HOST_LINK.bytes_per_us / topology.size)
    return LINKS["pcie"]


def link_of(topology: Topology) -> Link:
    link = LINKS[topology.link]
    if topology.link == "shared":
        return Link(link.trip_us, link.bytes_per_us / topology.size)
    return link


def transfer_us(link: Link, trips: float, sent_bytes: float, efficiency: float = 1.0) -> float:
    return LAUNCH_US + trips * link.trip_us + sent_bytes / (link.bytes_per_us * efficiency)


def local_pass_us(call: Call) -> float:
    """One more kernel that reads and writes the message."""
    return LAUNCH_US + 2 * call.nbytes / _MEMORY_BYTES_PER_US
