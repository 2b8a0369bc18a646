"""commkit's kernels on a multicast window, within a host or across one NVLink domain."""

from commkit.backends import cost
from commkit.backends.built_in import Admission, Policy, unless_peer_access_is_off
from commkit.backends.self_test import check_mixed_calls
from commkit.backends.windowed import WindowedBackend
from commkit.core import cuda
from commkit.core.call import Call
from commkit.core.op import traffic_of
from commkit.group.group import Group
from commkit.kernels.launcher import why_no_kernels
from commkit.kernels.specs import protocols_of
from commkit.memory.vmm import VmmWindow

MAX_RANKS = 72
# Fitted to TokenWeave's published 20, 44 and 136 us for 2, 8 and 32 MiB on 8 H100.
_IN_SWITCH_TRIPS, _IN_SWITCH_EFFICIENCY = 12, 0.825
_STORE_US = 0.02  # an estimate for issuing one more store in each thread


class MnnvlBackend(WindowedBackend):
    name = "mnnvl"
    multicast = True

    def policy(self, group: Group) -> Policy:
        """It has never run on the hardware that it is for."""
        if variable := group.topology.multicast_off_by:
            return Policy(Admission.WHEN_NAMED, f"{variable} is set")
        return unless_peer_access_is_off(group, Admission.ONCE_MEASURED)

    def why_unavailable(self, group: Group) -> str | None:
        topology = group.topology
        if reason := why_no_kernels(group):
            return reason
        if topology.capability < 90 or not (
            group.is_described or cuda.attribute("MULTICAST_SUPPORTED", group.device)
        ):
            return "the GPU reports no multicast support, which needs NVSwitch and sm_90 or later"
        if topology.ranks_per_gpu > 1 or topology.size < 2:
            return "a multicast object needs two or more ranks with a GPU each"
        if topology.link != "nvswitch":
            return "the GPUs are not in one NVSwitch domain; see the fabric in `nvidia-smi -q`"
        if topology.size > MAX_RANKS:
            return f"it takes up to {MAX_RANKS} ranks, not {topology.size}"
        return None

    def protocol(self, algorithm: str) -> str:
        return "in_switch" if algorithm == "two_shot" else algorithm

    def is_exact(self, call: Call, algorithm: str) -> bool:
        return algorithm == "one_shot" or "two_shot" not in protocols_of(call)

    def estimate_us(self, call: Call, algorithm: str, group: Group) -> float | None:
        link, ranks = cost.link_of(group.topology), group.size
        if not self.is_exact(call, algorithm):  # meet, read through the switch, broadcast
            return cost.transfer_us(
                link, _IN_SWITCH_TRIPS, call.nbytes * (1 + 1 / ranks), _IN_SWITCH_EFFICIENCY
            )
        # A rank sends once but still receives from all, itself too. What it saves is stores.
        trips, received, fans_out = traffic_of(call)
        if "one_shot" in protocols_of(call):
            trips, received = 1, call.nbytes * ranks
        saved_us = _STORE_US * (ranks - 3 if fans_out else -1)
        return cost.transfer_us(link, trips, received) - saved_us

    def set_up(self, group: Group) -> None:
        window = self.workspace(group).window
        assert isinstance(window, VmmWindow)
        window.bind_multicast()
        super().set_up(group)
        check_mixed_calls(group, self, self.workspace(group))
