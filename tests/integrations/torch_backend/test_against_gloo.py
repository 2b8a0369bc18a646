"""Seeded random programs give the same tensors on commkit as on gloo.

gloo gets each call synchronously and on contiguous copies, since it too has faults with the rest.
"""

import random
import time

import pytest
import torch
import torch.distributed as dist
from helpers import device, rank

from integrations.torch_backend.groups import ours

DTYPES = torch.float32, torch.float16, torch.int64
OPS = dist.ReduceOp.SUM, dist.ReduceOp.MAX, dist.ReduceOp.MIN
SUBGROUP = [0, 2]


class Step:
    """One call. `shared` draws what ranks agree on, and `own` each one's values and layouts."""

    def __init__(self, seed, group, is_reference, carried):
        self.shared, self.own = random.Random(seed), random.Random(f"{seed} {rank()}")
        self.group, self.is_reference, self.carried = group, is_reference, carried
        self.size, self.place = group.size(), group.rank()
        self.count = self.shared.choice([0, 1, 3, 8, 1000, 70_001])
        self.dtype, self.op = self.shared.choice(DTYPES), self.shared.choice(OPS)
        self.root = self.shared.choice(dist.get_process_group_ranks(group))
        is_async = self.shared.random() < 0.6
        self.options = {"group": group, "async_op": is_async and not is_reference}
        self.tensors = []

    def new(self, count=None):
        count = self.count if count is None else count
        offset, stride = self.own.choice([(0, 1), (1, 1), (0, 2), (3, 3)])
        x = (torch.arange(count) * self.own.randrange(9) % 7).to(self.dtype)
        if not self.is_reference:
            storage = torch.zeros(offset + count * stride, dtype=self.dtype, device=device())
            x = storage[offset::stride].copy_(x)
        self.tensors.append(x)
        return x

    def each(self, on_root_only=False):
        if on_root_only and rank() != self.root:
            return None
        return [self.new() for _ in range(self.size)]

    def all_reduce(self):
        return dist.all_reduce(self.new(), self.op, **self.options)

    def sum_of_the_carried(self):
        """No wait comes between this and the other calls on that tensor."""
        return dist.all_reduce(self.carried, **self.options)

    def gather_of_the_carried(self):
        self.dtype, self.count = self.carried.dtype, len(self.carried)
        return dist.gather(self.carried, self.each(on_root_only=True), self.root, **self.options)

    def broadcast(self):
        return dist.broadcast(self.new(), self.root, **self.options)

    def reduce(self):
        x = self.new()
        if rank() != self.root:  # gloo leaves partial sums there
            self.tensors.clear()
        return dist.reduce(x, self.root, self.op, **self.options)

    def all_gather(self):
        return dist.all_gather(self.each(), self.new(), **self.options)

    def all_gather_into_tensor(self):
        whole = self.new(self.count * self.size)
        return dist.all_gather_into_tensor(whole, self.new(), **self.options)

    def gather(self):
        return dist.gather(self.new(), self.each(on_root_only=True), self.root, **self.options)

    def scatter(self):
        return dist.scatter(self.new(), self.each(on_root_only=True), self.root, **self.options)

    def reduce_scatter(self):
        return dist.reduce_scatter(self.new(), self.each(), self.op, **self.options)

    def reduce_scatter_tensor(self):
        whole = self.new(self.count * self.size)
        return dist.reduce_scatter_tensor(self.new(), whole, self.op, **self.options)

    def all_to_all_single(self):
        ranks = range(self.size)
        table = [[self.shared.choice([0, 1, self.count]) for _ in ranks] for _ in ranks]
        sent, received = table[self.place], [row[self.place] for row in table]
        output, x = self.new(sum(received)), self.new(sum(sent))
        return dist.all_to_all_single(output, x, received, sent, **self.options)

    def barrier(self):
        return dist.barrier(**self.options)


CALLS = sorted(set(vars(Step)) - {"new", "each"} - {name for name in vars(Step) if "__" in name})


def run_program(seed, groups, is_reference):
    draw = random.Random(seed)
    where = "cpu" if is_reference else device()
    carried = [torch.full((5,), rank() + 1, device=where) for _ in groups]
    tensors, works = list(carried), []
    for _ in range(40):
        which, call, step_seed = draw.randrange(2), draw.choice(CALLS), draw.random()
        if draw.randrange(20) == rank() and not is_reference:
            time.sleep(0.03)
        if isinstance(groups[which], dist.ProcessGroup):
            step = Step(step_seed, groups[which], is_reference, carried[which])
            works.append(getattr(step, call)())
            tensors += step.tensors

    for work in filter(None, works):
        work.wait()
    return [x.cpu() for x in tensors]


def compare(seeds):
    gloo = [dist.new_group(), dist.new_group(SUBGROUP)]
    with ours() as (everyone, _), ours(SUBGROUP) as (some, _):
        for seed in seeds:
            got, expected = (
                run_program(seed, [everyone, some], False),
                run_program(seed, gloo, True),
            )
            torch.testing.assert_close(got, expected, rtol=0, atol=0, msg=f"seed {seed}")
        dist.barrier()


@pytest.mark.timeout(400)
def test_random_programs(ranks):
    ranks(3).run(compare, range(8))
