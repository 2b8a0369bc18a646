"""NCCL: the provider for everything that commkit's kernels cannot reach."""

import time

import torch
import torch.distributed as dist
from torch import Tensor

from commkit.backends import cost
from commkit.backends.distributed import DistributedBackend
from commkit.core.call import Call, Runner
from commkit.core.op import traffic_of
from commkit.core.signature import origin_of
from commkit.errors import CommTimeoutError
from commkit.group.communicators import NcclCommunicator, why_no_nccl
from commkit.group.failures import heard
from commkit.group.group import Group, is_capturing

_BASE_US = 8.0  # with a ring's trips, the published 15 to 18 us on 8 Hopper GPUs
_EFFICIENCY, _TRIPS_PER_PEER = 0.95, 0.2  # estimates
_THROUGH_HOST_MEMORY = 0.65  # its efficiency there, measured with ranks on one GPU


class NcclBackend(DistributedBackend):
    name = "nccl"
    native_scatter = True

    def why_unavailable(self, group: Group) -> str | None:
        return why_no_nccl(group)

    def estimate_us(self, call: Call, algorithm: str, group: Group) -> float | None:
        topology, link = group.topology, cost.link_of(group.topology)
        sent = traffic_of(call).sent
        efficiency = _EFFICIENCY
        if topology.crosses_host_memory:
            link, efficiency = cost.host_link_of(topology), _THROUGH_HOST_MEMORY
        if topology.link != "shared" and not call.counts:
            sent = min(sent, 2 * call.nbytes)  # a ring passes a broadcast on
        if topology.link == "network" and call.traits.takes_uneven_rows:
            # Uneven rows go to each peer apart, and a size class does not say if they are even.
            remote = group.size - len(topology.hosts[0])
            trips: float = 2 + remote * _TRIPS_PER_PEER
            sent = max(call.sizes()) * call.dtype.itemsize * remote
        elif topology.link == "network":
            trips = 2 * (len(topology.hosts) - 1).bit_length()
            hops_inside = 2 * (len(topology.hosts[0]) - 1)
            trips += hops_inside * cost.LINKS["nvswitch"].trip_us / link.trip_us
            # Its rings cross between hosts on every GPU's adapter at once.
            rate = min(
                len(topology.hosts[0]) * link.bytes_per_us, cost.LINKS["nvswitch"].bytes_per_us
            )
            link = cost.Link(link.trip_us, rate)
        else:
            trips = min(group.size - 1, 16)
        wire = cost.transfer_us(link, trips, sent, efficiency)
        return _BASE_US + wire + self.ordering_us(call, algorithm, group)

    def communicator(self, group: Group) -> NcclCommunicator:
        return NcclCommunicator.of(group)

    def set_up(self, group: Group) -> None:
        communicator = self.communicator(group)
        communicator.entered = time.monotonic(), "set-up"
        try:
            group.bootstrap.vote("NCCL's first collective", communicator.connect_all)
        finally:
            communicator.entered = None

    def guarded(self, run: Runner, call: Call, group: Group) -> Runner:
        communicator, origin = self.communicator(group), origin_of(call)

        def watched(*operands: Tensor) -> None:
            communicator.entered = time.monotonic(), origin
            try:
                run(*operands)
            except dist.DistBackendError as error:
                message = f"{group.name}: {origin} on NCCL lost a peer: {error}"
                raise heard(group.fail(CommTimeoutError(message))) from error
            finally:
                communicator.entered = None
            if not is_capturing(group.device):
                communicator.pending.append(
                    (torch.cuda.current_stream(group.device).record_event(), origin)
                )

        return watched
