"""What the providers share that run commkit's CUDA kernels on a window."""

from typing import Any

from torch import Tensor

from commkit.backends import cost
from commkit.backends.base import CommBackend
from commkit.backends.self_test import KNOWN_CALL, check_known_answer
from commkit.call import FLOATS, Call, Kind, Runner
from commkit.errors import UnsupportedError
from commkit.group.group import Group
from commkit.kernels import compiler, launcher, plans
from commkit.kernels.arguments import set_direct
from commkit.memory.heap import Heap
from commkit.memory.layout import lay_out
from commkit.memory.workspace import Workspace, shared_workspace, workspace_bytes

MAX_RANKS_ON_HOST = 8
_STAGED_TRIPS_PER_BARRIER, _STAGED_TRIPS_PER_RANK = 3.5, 0.7  # fitted on a shared GPU
NEEDS_CUDA = "it needs CUDA tensors, and this group has none"


def why_no_kernels(group: Group) -> str | None:
    if not group.topology.on_gpu:
        return NEEDS_CUDA
    if group.topology.capability < compiler.MIN_CAPABILITY:
        return f"it needs sm_80 or later, and the group has sm_{group.topology.capability}"
    return compiler.why_no_compiler()


def why_no_peer_memory(group: Group) -> str | None:
    topology = group.topology
    if not topology.on_gpu:
        return NEEDS_CUDA
    if len(topology.hosts) > 1:
        return f"it works within one host, and the group spans {len(topology.hosts)}"
    if topology.size > MAX_RANKS_ON_HOST:
        return f"it takes up to {MAX_RANKS_ON_HOST} ranks, not {topology.size}"
    if not topology.peer_access:
        return "some GPUs have no peer access; see `nvidia-smi topo -p2p w`, and ACS or the IOMMU"
    return None


def has_two_halves(call: Call) -> bool:
    """Other calls have one protocol, which answers to any name; all-to-all has a staged one too."""
    return call.kind == Kind.REDUCE and not (call.fusion and call.fusion.sharded)


class WindowedBackend(CommBackend):
    algorithms: tuple[str, ...] = ("one_shot", "two_shot")
    multicast = False

    def workspace(self, group: Group) -> Workspace:
        return shared_workspace(group)

    def protocol(self, algorithm: str) -> str:
        return algorithm

    def plan(self, call: Call, algorithm: str, group: Group) -> plans.Plan:
        layout = lay_out(workspace_bytes(group), group.size)
        target = plans.Target(group.size, launcher.hardware_of(group), layout, self.multicast)
        return plans.plan(call, self.protocol(algorithm), target)

    def why_unsupported(self, call: Call, algorithm: str, group: Group) -> str | None:
        if algorithm == "direct" and not call.direct:
            return "it takes an all_reduce whose input and out= both come from commkit.empty"
        try:
            self.plan(call, algorithm, group)
        except UnsupportedError as error:
            return str(error)
        return None

    def is_exact(self, call: Call, algorithm: str) -> bool:
        return True

    def estimate_us(self, call: Call, algorithm: str, group: Group) -> float | None:
        link, least = cost.link_of(group.topology), cost.least_bytes(call, group.size)
        # Where memory is the link, these two also gain from writing less of it.
        shared = group.topology.link == "shared"
        if algorithm == "direct":
            return cost.transfer_us(link, 8, least, 3 if shared else 1.1)
        if algorithm == "staged" and (has_two_halves(call) or call.kind == Kind.ALL_TO_ALL):
            barriers = cost.least_trips(call)
            trips = barriers * _STAGED_TRIPS_PER_BARRIER + group.size * _STAGED_TRIPS_PER_RANK
            return cost.transfer_us(link, trips, least, 2 if shared else 1)
        if not has_two_halves(call):
            return cost.transfer_us(link, cost.least_trips(call), least)
        if algorithm == "one_shot":
            return cost.transfer_us(link, 1, call.nbytes * (group.size - 1))
        return cost.transfer_us(link, 2, least)

    def set_up(self, group: Group) -> None:
        workspace = self.workspace(group)

        def bind_both() -> list[Runner]:
            both = (self.plan(KNOWN_CALL, name, group) for name in ("one_shot", "two_shot"))
            return [launcher.runner(plan, group, workspace) for plan in both]

        check_known_answer(group, bind_both, workspace)

    def bind(self, call: Call, algorithm: str, group: Group) -> Runner:
        plan, workspace = self.plan(call, algorithm, group), self.workspace(group)
        if algorithm != "direct":
            return launcher.runner(plan, group, workspace)
        heap = group.find(Heap)

        def set_tensors(args: Any, x: Tensor, out: Tensor) -> None:
            source, target = heap.locate(x.data_ptr()), heap.locate(out.data_ptr())
            identity = hash((source, target, call.numel, FLOATS.index(call.dtype)))
            set_direct(args, heap.on_every_rank(source), heap.on_every_rank(target), identity)

        return launcher.runner(plan, group, workspace, set_tensors)
