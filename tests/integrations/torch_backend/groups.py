import contextlib
from unittest import mock

import torch
import torch.distributed as dist
from helpers import device

from commkit.dispatch import eager
from commkit.group.membership import live_groups


@contextlib.contextmanager
def ours(ranks=None, **options):
    """A group of the backend, and the names of the functions that commkit's ops then serve."""

    group, seen, real = dist.new_group(ranks, backend="commkit", **options), set(), eager.run

    def run(op, *rest):
        seen.add(op.function)
        return real(op, *rest)

    try:
        with mock.patch.object(eager, "run", run):
            yield group, seen
    finally:
        if isinstance(group, dist.ProcessGroup):
            own = live_groups(group)
            dist.destroy_process_group(group)
            assert not set(own) & set(live_groups())


def numbers(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=device())


@contextlib.contextmanager
def rank_1_comes_late():
    """It enters the block only once rank 0 has left it, so calls that wait there deadlock."""
    if dist.get_rank() == 1:
        dist.barrier()
    yield
    if dist.get_rank() != 1:
        dist.barrier()
