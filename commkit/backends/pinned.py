"""CUDA tensors among the ranks of one host, through pinned host memory. It needs no peer access."""

from commkit.backends import cost
from commkit.backends.built_in import Admission, BuiltIn, Policy
from commkit.backends.copy_engines import CopyEngines
from commkit.backends.self_test import check_mixed_calls
from commkit.backends.windowed import why_not_on_one_host
from commkit.core.call import Binder, Call, Runner
from commkit.core.size_classes import size_class
from commkit.group.group import Group
from commkit.kernels.copies import COPIED_OPS, piece_counts
from commkit.kernels.launcher import launcher_of, why_no_kernels
from commkit.kernels.plans import Plan, why_no_float_sum
from commkit.kernels.specs import pinned
from commkit.memory.pinned import pinned_workspace

COPIES = "copies"
# Fitted with ranks on one H100 over PCIe 5.
_TRIPS_PER_EPOCH = 3
_KERNEL_EFFICIENCY = 0.75
_ROUND_US = 10.0


def _bytes_down_or_up(call: Call, algorithm: str) -> float:
    """Whichever is more, for the rank with the most. The link carries both at once."""
    peers = call.ranks - 1
    if call.op in ("all_reduce", "fused_all_reduce"):
        return call.nbytes * (2 * peers / call.ranks if algorithm == "two_shot" else peers)
    sizes = pinned.shard_bytes(call)
    return peers * max(sizes) if call.adds else call.nbytes - min(sizes)


class PinnedBackend(BuiltIn):
    name = "pinned"
    algorithms = (*pinned.PROTOCOLS, COPIES)
    checks_calls = True

    def policy(self, group: Group) -> Policy:
        if group.topology.crosses_host_memory:
            return Policy(Admission.AUTOMATIC)
        is_on_pcie = group.topology.link == "pcie"
        admission = Admission.ONCE_MEASURED if is_on_pcie else Admission.WHEN_NAMED
        return Policy(admission, "the GPUs have peer access")

    def why_unavailable(self, group: Group) -> str | None:
        if group.size == 1:
            return "it takes two or more ranks"
        return why_not_on_one_host(group) or why_no_kernels(group)

    def _plan(self, call: Call, algorithm: str, group: Group) -> Plan | str:
        return pinned.plan_or_refusal(size_class(call), algorithm, launcher_of(group).target)

    def why_unsupported(self, call: Call, algorithm: str, group: Group) -> str | None:
        if algorithm != COPIES:
            plan = self._plan(call, algorithm, group)
            return plan if isinstance(plan, str) else None
        if call.op not in COPIED_OPS or call.has_splits:
            return f"its copies have no {call.op} of their own"
        return why_no_float_sum(call)

    def estimate_us(self, call: Call, algorithm: str, group: Group) -> float | None:
        link = cost.host_link_of(group.topology)
        if algorithm == COPIES:
            counts = piece_counts(call)
            moved = _bytes_down_or_up(call, "two_shot") * (1 + 1 / sum(counts))
            return cost.transfer_us(link, 0, moved) + (sum(counts) + len(counts)) * _ROUND_US
        plan = self._plan(call, algorithm, group)
        assert isinstance(plan, Plan), plan
        epochs = 2 if plan.kernel.entry.startswith("commkit_pinned_two_shot") else 1
        is_one_trip = plan.kernel.entry.startswith("commkit_pinned_one_trip")
        trips = 1 if is_one_trip else epochs * _TRIPS_PER_EPOCH
        return cost.transfer_us(link, trips, _bytes_down_or_up(call, algorithm), _KERNEL_EFFICIENCY)

    def set_up(self, group: Group) -> None:
        """The long test would show a flag that can arrive before its data."""
        workspace = pinned_workspace(group)
        group.resource(CopyEngines, lambda: CopyEngines(group))
        check_mixed_calls(group, self, workspace)

    def bind(self, call: Call, algorithm: str, group: Group) -> Runner:
        return self.binder(call, algorithm, group)(call)

    def binder(self, call: Call, algorithm: str, group: Group) -> Binder:
        if algorithm == COPIES:
            return group.resource(CopyEngines, lambda: CopyEngines(group)).bind
        plan = self._plan(call, algorithm, group)
        assert isinstance(plan, Plan), plan
        return launcher_of(group).binder(plan, pinned_workspace(group))
