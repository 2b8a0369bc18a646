"""The launches of other hosts, on whatever GPUs are here."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import check, configured, full, rank

import commkit
from commkit.cases.case import Case
from commkit.cases.problem import EXAMPLES
from commkit.kernels.plans import Target
from commkit.testing import check_backend

pytestmark = pytest.mark.gpu


def planned_for(link):
    of = Target.of
    return mock.patch.object(Target, "of", lambda *args: of(*args[:-1], link))


def paced():
    with planned_for("pcie"), configured():
        return check_backend("ipc", replay=True)


@pytest.mark.parametrize("ranks", [3, 8])
def test_the_pcie_schedule(gpu, ranks):
    assert gpu(ranks).run(paced)[0] == sorted(EXAMPLES)


def local_passes():
    """Around the counts at which rows fill one, two and more blocks of each of 132 SMs."""
    counts = 1, 132, 133, 265, 529, 16384
    quantisers = itertools.cycle((None, commkit.FP8PerToken(), commkit.FP8PerGroup()))
    check([Case("fused_all_reduce", (n, 7168), quant=next(quantisers)) for n in counts])


def test_local_passes_on_a_whole_gpu(gpu):
    gpu(1).run(local_passes)


def two_full_grids():
    """Each rank starts another group's kernel first."""
    groups, streams = ((0, 1), (1, 0)), [torch.cuda.Stream() for _ in "ab"]
    xs = [full(value, 4096 * 7168) for value in (1, 100)]
    with planned_for("nvswitch"), configured(timeout=20):
        for backend, turn in itertools.product(("ipc:two_shot", "ipc:staged"), range(2)):
            commkit.all_reduce(xs[turn], groups[turn], backend)
        for backend in ("ipc:two_shot", "ipc:staged"):
            torch.cuda.synchronize()
            dist.barrier()
            outs = []
            for turn in range(2):
                with torch.cuda.stream(streams[turn]):
                    torch.cuda._sleep(20_000_000 * (turn != rank()))
                    outs.append(commkit.all_reduce(xs[turn], groups[turn], backend))
            commkit.synchronize()
            assert [out.unique().tolist() for out in outs] == [[2], [200]]


def test_two_groups_that_could_each_fill_the_gpu(gpu):
    gpu(2).run(two_full_grids)
