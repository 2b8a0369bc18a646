"""The schedules for links that one GPU cannot stand for: PCIe, and NVSwitch's multicast."""

import itertools
import shutil

import pytest

from commkit.cases.case import Case
from commkit.cases.problem import EXAMPLES
from commkit.kernels.kernel import csrc
from sim.simulator import SimulationError, Simulator

ROWS = (8, 2056)
EXCHANGES = [
    (Case("all_reduce", ROWS), "one_shot"),
    (Case("all_reduce", ROWS), "two_shot"),
    (Case("fused_all_reduce", ROWS), "two_shot"),
    (Case("fused_all_reduce", ROWS, options={"residual_reduce_scattered": True}), "one_shot"),
    (Case("token_all_gather", ROWS, counts=(5, 0, 2, 1)), "one_shot"),
    (Case("token_reduce_scatter", ROWS, counts=(5, 0, 2, 1)), "one_shot"),
    (Case("all_gather", ROWS), "one_shot"),
    (Case("all_to_all_single", ROWS), "one_shot"),
    (Case("broadcast", ROWS), "one_shot"),
    *((EXAMPLES[op].cases(4)[0], "one_shot") for op in ("moe_dispatch", "moe_combine")),
    (EXAMPLES["merge_attention"].cases(4)[0], "one_shot"),
]


@pytest.mark.parametrize("paced", [False, True])
def test_a_paced_block_sends_to_one_peer_at_a_time(paced):
    sim = Simulator(4, 1, paced=paced)
    runs = [sim.queue(*exchange) for exchange in EXCHANGES]
    sim.run()
    for run in runs:
        changes = sum(counts.peer_changes for counts in run.counts.values())
        assert (changes == 0) == paced, run.problem.case


def test_multicast_pays_its_fences_once_for_many_tiles():
    sim = Simulator(2, 1, multicast=True, sms=1, megabytes=128)
    in_switch = sim.queue(Case("all_reduce", (600_003,)), "in_switch")
    one_shot = sim.queue(Case("fused_all_reduce", (40, 256)))
    sim.run()
    assert 0 < in_switch.counts[0].fences <= in_switch.rows / 4
    assert 0 < one_shot.counts[0].fences <= one_shot.rows / 4


def in_switch_beside_staged(schedules, headers=None):
    calls = [(Case("all_reduce", (9000,)), "in_switch"), (Case("all_reduce", (2000,)), "staged")]
    calls.append((Case("all_to_all_single", (2, 3000)), "staged"))
    for schedule in range(schedules):
        sizes = {"sms": 2, "residency": 1 + schedule % 3}
        sim = Simulator(2, schedule, multicast=True, headers=headers, **sizes)
        for case, algorithm in itertools.chain(
            *itertools.product(calls, repeat=2), *[calls[:2]] * 8
        ):
            sim.target = sim.target._replace(multicast=algorithm == "in_switch")
            sim.queue(case, algorithm)
        sim.run()


def test_in_switch_and_staged_kernels_share_their_memory(pytestconfig):
    in_switch_beside_staged(6 * pytestconfig.getoption("--sim-scale"))


@pytest.mark.parametrize(
    "wait", ["if (index == block_index()) channel.await_peers();", "channel.barrier();\n  end_k"]
)
def test_that_needs_both_waits(wait, tmp_path):
    headers = shutil.copytree(csrc(), tmp_path / "csrc")
    text = (kernel := headers / "kernels/all_reduce_in_switch.cuh").read_text()
    assert text.count(wait) == 1
    kernel.write_text(text.replace(wait, wait.partition(";")[2]))
    with pytest.raises(SimulationError):
        in_switch_beside_staged(30, headers)
