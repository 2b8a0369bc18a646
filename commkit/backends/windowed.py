"""What the providers share that run commkit's CUDA kernels on a window."""

from commkit.backends import cost
from commkit.backends.built_in import Admission, BuiltIn, Policy, unless_peer_access_is_off
from commkit.backends.self_test import check_known_answer, known_call
from commkit.core.call import Binder, Call, Runner
from commkit.core.cuda import NEEDS_CUDA
from commkit.core.op import traffic_of
from commkit.core.size_classes import size_class
from commkit.core.wire import as_it_travels
from commkit.group.group import Group
from commkit.kernels import plans, specs
from commkit.kernels.launcher import launcher_of
from commkit.kernels.specs import protocols_of
from commkit.memory.workspace import Workspace, shared_workspace

MAX_RANKS_ON_HOST = 8
# These and the efficiencies on a shared GPU were fitted on one H200 under MPS.
_STAGED_TRIPS_PER_BARRIER, _STAGED_TRIPS_PER_RANK, _DIRECT_TRIPS = 3.5, 0.7, 8
_SHARED_ONE_SHOT_TRIPS = 0.5  # it then wins up to 200 KB among 4 ranks, and 30 KB among 8
# The share of a link's rate that each algorithm reaches; "" stands for all other kernels.
_ON_NVLINK = {"one_shot": 0.87, "staged": 1.11, "direct": 1.15, "": 1}  # gives SGLang's crossovers
_EFFICIENCIES: dict[str, dict[str, float]] = {
    "nvswitch": _ON_NVLINK,
    "nvlink": _ON_NVLINK,
    "network": _ON_NVLINK,
    # Where memory is the link, these two also gain from writing less of it.
    "shared": {"one_shot": 1, "staged": 2, "direct": 3, "": 1},
    # NCCL's ring is reported to win from a few hundred KB. These two read from all peers at once.
    "pcie": {"one_shot": 0.6, "staged": 0.25, "direct": 0.25, "": 0.5},
}


def why_not_on_one_host(group: Group) -> str | None:
    topology = group.topology
    if not topology.on_gpu:
        return NEEDS_CUDA
    if len(topology.hosts) > 1:
        return f"it works within one host, and the group spans {len(topology.hosts)}"
    if topology.size > MAX_RANKS_ON_HOST:
        return f"it takes up to {MAX_RANKS_ON_HOST} ranks, not {topology.size}"
    return None


def why_no_peer_memory(group: Group) -> str | None:
    if reason := why_not_on_one_host(group):
        return reason
    if not group.topology.peer_access:
        return "some GPUs have no peer access; see `nvidia-smi topo -p2p w`, and ACS or the IOMMU"
    return None


class WindowedBackend(BuiltIn):
    """It runs each op that has a kernel."""

    algorithms: tuple[str, ...] = ("one_shot", "two_shot")
    checks_calls = True
    quantises_the_wire = True
    multicast = False

    def policy(self, group: Group) -> Policy:
        return unless_peer_access_is_off(group, Admission.AUTOMATIC)

    def workspace(self, group: Group) -> Workspace:
        return shared_workspace(group)

    def protocol(self, algorithm: str) -> str:
        return algorithm

    def plan(self, call: Call, algorithm: str, target: plans.Target) -> plans.Plan | str:
        """The plan of the call's size class, or why there is none."""
        if algorithm == "direct" and not call.direct:
            return "it takes calls on tensors from commkit.empty; docs/api.md says which"
        target = target._replace(multicast=True) if self.multicast else target
        largest = size_class(call)
        plan = specs.plan_or_refusal(largest, self.protocol(algorithm), target)
        if call.fusion and isinstance(plan, plans.Plan):
            rows = max(largest.counts, default=largest.rows)
            if plan.pool.channels < min(rows, target.hardware.sms // 2):
                return f"its tiles fit {plan.pool.channels} channels, and most SMs would idle"
        return plan

    def why_unsupported(self, call: Call, algorithm: str, group: Group) -> str | None:
        plan = self.plan(call, algorithm, launcher_of(group).target)
        return plan if isinstance(plan, str) else None

    def estimate_us(self, call: Call, algorithm: str, group: Group) -> float | None:
        link = cost.link_of(group.topology)
        trips, sent, _ = traffic_of(call)
        own = algorithm if algorithm in protocols_of(call) else ""
        efficiencies = _EFFICIENCIES[group.topology.link]
        if own == "direct":
            has_short_fences = group.topology.link == "shared" and group.size == 2
            waits = _DIRECT_TRIPS / 2 if has_short_fences else _DIRECT_TRIPS
            return cost.transfer_us(link, waits, sent, efficiencies[own])
        if own == "staged":
            waits = trips * _STAGED_TRIPS_PER_BARRIER + group.size * _STAGED_TRIPS_PER_RANK
            return cost.transfer_us(link, waits, sent, efficiencies[own])
        if own == "one_shot":
            sent = as_it_travels(call).nbytes * (group.size - 1)
            waits = _SHARED_ONE_SHOT_TRIPS if group.topology.link == "shared" else 1
            return cost.transfer_us(link, waits, sent, efficiencies[own])
        return cost.transfer_us(link, trips, sent, efficiencies[""])

    def set_up(self, group: Group) -> None:
        call, workspace = known_call(group.size), self.workspace(group)
        both = "one_shot", "two_shot"
        check_known_answer(
            group, lambda: [self.bind(call, name, group) for name in both], workspace
        )

    def bind(self, call: Call, algorithm: str, group: Group) -> Runner:
        binder = self.binder(call, algorithm, group)
        assert binder
        return binder(call)

    def binder(self, call: Call, algorithm: str, group: Group) -> Binder | None:
        launcher = launcher_of(group)
        plan = self.plan(call, algorithm, launcher.target)
        assert isinstance(plan, plans.Plan), plan
        return launcher.binder(plan, self.workspace(group))
