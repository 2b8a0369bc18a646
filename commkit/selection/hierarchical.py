"""Collectives over several hosts, in steps inside each host and across them.

A rank crosses only to the ranks at its own place in the other hosts, so a byte goes to each host
once, as on a ring. Each step is routed on its own subgroup, which is why this provider lives
beside the router.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from commkit.backends import cost
from commkit.backends.built_in import BuiltIn
from commkit.core.call import FLOATS, Call, Runner
from commkit.core.shapes import split_evenly
from commkit.core.tensors import as_bytes
from commkit.group.group import Group
from commkit.selection.router import router_of

_SCATTER, _GATHER = "token_reduce_scatter", "token_all_gather"
_NCCL_BASE_US = 8.0
_SHARED_MEMORY = cost.Link(20.0, 3e3)  # about what shm reaches on two cores


def _subgroups(group: Group) -> tuple[Group, Group]:
    """The ranks of our host, and those at our place in every host."""
    hosts = group.topology.hosts
    ours = next(host for host in hosts if group.rank in host)
    place = ours.index(group.rank)
    return group.subgroup(ours), group.subgroup([host[place] for host in hosts])


def _step(op: str, call: Call, subgroup: Group, sizes: Sequence[int]) -> Runner:
    """On flat tensors, of which the subgroup's ranks own so many elements."""
    unit = 1 if call.is_ragged else call.pack
    counts = tuple(size // unit for size in sizes)
    step = Call(op, call.dtype, subgroup.size, sum(counts), unit, counts, origin=call.origin)
    return router_of(subgroup).bind(step)


def _all_reduce(call: Call, group: Group) -> Runner:
    (inside, across), unit = _subgroups(group), 1 if call.is_ragged else call.pack
    sizes = [count * unit for count in split_evenly(call.numel // unit, inside.size)]
    scatter, gather = (_step(op, call, inside, sizes) for op in (_SCATTER, _GATHER))
    ours = sizes[inside.rank]
    reduce = router_of(across).bind(
        Call(call.op, call.dtype, across.size, ours // unit, unit, origin=call.origin)
    )

    def run(x: Tensor, out: Tensor) -> None:
        shard = x.new_empty(ours)
        scatter(x.view(-1), shard)
        reduce(shard, shard)
        gather(shard, out.view(-1))

    return run


class _Shards:
    """The two steps of a gather or a scatter, between which shards lie by place, then by host."""

    def __init__(self, call: Call, group: Group) -> None:
        (inside, across), sizes = _subgroups(group), call.sizes()
        places = list(zip(*group.topology.hosts, strict=True))
        by_place = [[sizes[rank] for rank in place] for place in places]
        self._inside = _step(call.op, call, inside, [sum(place) for place in by_place])
        self._across = _step(call.op, call, across, by_place[inside.rank])
        self._at_our_place = sum(by_place[inside.rank])
        self._ranks = [rank for place in places for rank in place]
        self._positions = [self._ranks.index(rank) for rank in range(group.size)]
        self._bytes = [size * call.dtype.itemsize for size in sizes]

    def gather(self, x: Tensor, out: Tensor) -> None:
        ours, whole = x.new_empty(self._at_our_place), x.new_empty(out.numel())
        self._across(x.view(-1), ours)
        self._inside(ours, whole)
        shards = as_bytes(whole).split([self._bytes[rank] for rank in self._ranks])
        torch.cat([shards[position] for position in self._positions], out=as_bytes(out))

    def scatter(self, x: Tensor, out: Tensor) -> None:
        shards = as_bytes(x).split(self._bytes)
        whole = torch.cat([shards[rank] for rank in self._ranks]).view(x.dtype)
        ours = x.new_empty(self._at_our_place)
        self._inside(whole, ours)
        self._across(ours, out.view(-1))


class HierarchicalBackend(BuiltIn):
    name = "hierarchical"
    checks_calls = True  # in its steps inside each host
    natives = {
        "all_reduce": _all_reduce,
        _GATHER: lambda call, group: _Shards(call, group).gather,
        _SCATTER: lambda call, group: _Shards(call, group).scatter,
    }

    def why_unavailable(self, group: Group) -> str | None:
        hosts = group.topology.hosts
        if len(hosts) < 2 or len({len(host) for host in hosts}) > 1 or len(hosts[0]) < 2:
            return "it needs several hosts with the same number of ranks, two or more"
        return None

    def why_unsupported(self, call: Call, algorithm: str, group: Group) -> str | None:
        if call.adds and not (call.reduce_op == "SUM" and call.dtype in FLOATS):
            return "of reductions, it serves sums of floats"
        return super().why_unsupported(call, algorithm, group)

    def is_exact(self, call: Call, algorithm: str) -> bool:
        return not call.adds

    def estimate_us(self, call: Call, algorithm: str, group: Group) -> float | None:
        topology = group.topology
        inside, hosts = topology.among(topology.hosts[0]), len(topology.hosts)
        if not topology.on_gpu:
            near, far, base_us = _SHARED_MEMORY, cost.LINKS["cpu"], 0.0
        elif "nccl" in group.config.disabled:
            return None
        else:
            near, far, base_us = cost.link_of(inside), cost.LINKS["network"], _NCCL_BASE_US
        if call.counts:
            halves, at_a_place = 1, max(call.sizes()) * call.dtype.itemsize * hosts
        else:
            halves, at_a_place = 2, call.nbytes // inside.size
        step_us = cost.transfer_us(near, 1, min(call.nbytes, at_a_place * (inside.size - 1)))
        if not inside.peer_access:
            step_us += base_us
        trips, sent = halves * (hosts - 1).bit_length(), halves * at_a_place * (hosts - 1) / hosts
        reordering_us = cost.local_pass_us(call) if call.counts else 0.0
        return halves * step_us + base_us + cost.transfer_us(far, trips, sent) + reordering_us

    def set_up(self, group: Group) -> None:
        for subgroup in _subgroups(group):
            router_of(subgroup).expect_any_size()

    def bind(self, call: Call, algorithm: str, group: Group) -> Runner:
        return self.natives[call.op](call, group)
