"""All-reduce over several hosts: reduce-scatter inside each, all-reduce across, gather inside.

Each step is routed on its own subgroup, which is why this provider lives beside the router.
"""

import torch
from torch import Tensor

from commkit.backends import cost
from commkit.backends.base import BuiltIn
from commkit.call import FLOATS, Call, Runner, split_evenly
from commkit.group.group import Group
from commkit.selection.router import router_of

_ACROSS_BASE_US = 8.0  # NCCL's, which carries the middle step


class HierarchicalBackend(BuiltIn):
    name = "hierarchical"

    def why_unavailable(self, group: Group) -> str | None:
        hosts = group.topology.hosts
        if len(hosts) < 2 or len({len(host) for host in hosts}) > 1 or len(hosts[0]) < 2:
            return "it needs several hosts with the same number of ranks, two or more"
        return None

    def why_unsupported(self, call: Call, algorithm: str, group: Group) -> str | None:
        plain_sum = call.op == "all_reduce" and call.reduce_op == "SUM"
        return None if plain_sum and call.dtype in FLOATS else "it serves all_reduce sums of floats"

    def is_exact(self, call: Call, algorithm: str) -> bool:
        return False

    def estimate_us(self, call: Call, algorithm: str, group: Group) -> float | None:
        topology = group.topology
        inside = topology.among(topology.hosts[0])
        if topology.link != "network" or not inside.peer_access or "nccl" in group.config.disabled:
            return None
        hosts, shard = len(topology.hosts), call.nbytes / inside.size
        half = cost.transfer_us(cost.link_of(inside), 1, shard * (inside.size - 1))
        trips = 2 * (hosts - 1).bit_length()
        across = cost.transfer_us(cost.LINKS["network"], trips, 2 * shard * (hosts - 1) / hosts)
        return 2 * half + _ACROSS_BASE_US + across

    def set_up(self, group: Group) -> None:
        for subgroup in self._subgroups(group):
            router_of(subgroup)

    def bind(self, call: Call, algorithm: str, group: Group) -> Runner:
        inside, across = self._subgroups(group)
        unit = 1 if call.is_ragged else call.pack
        counts = split_evenly(call.numel // unit, inside.size)
        flat = Call(call.op, call.dtype, inside.size, sum(counts), unit, counts)
        ours = counts[inside.rank] * unit
        scatter = router_of(inside).bind(flat.part("token_reduce_scatter"))
        gather = router_of(inside).bind(flat.part("token_all_gather"))
        reduce = router_of(across).bind(Call(call.op, call.dtype, across.size, ours, 1))

        def run(x: Tensor, out: Tensor) -> None:
            shard = torch.empty(ours, dtype=call.dtype, device=group.device)
            scatter(x.view(-1), shard)
            reduce(shard, shard)
            gather(shard, out.view(-1))

        return run

    @staticmethod
    def _subgroups(group: Group) -> tuple[Group, Group]:
        hosts = group.topology.hosts
        ours = next(host for host in hosts if group.rank in host)
        place = ours.index(group.rank)
        return group.subgroup(ours), group.subgroup([host[place] for host in hosts])
