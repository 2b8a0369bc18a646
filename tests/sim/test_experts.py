"""moe_dispatch and moe_combine."""

from dataclasses import replace

import pytest
import torch

from commkit import FP8PerGroup
from commkit.cases.case import Case
from commkit.cases.problem import EXAMPLES, Problem
from commkit.kernels import specs
from sim.simulator import Simulator

BOTH = "moe_dispatch", "moe_combine"


@pytest.mark.parametrize("algorithm", ["one_shot", "direct"])
@pytest.mark.parametrize("ranks", [2, 5, 8])
def test_every_routing(ranks, algorithm):
    sim = Simulator(ranks, ranks, sms=ranks // 2)
    for case in (case for op in BOTH for case in EXAMPLES[op].cases(ranks)):
        sim.queue(case, algorithm)
    sim.run()


@pytest.mark.parametrize("algorithm", ["one_shot", "direct"])
def test_scales_that_are_longer_than_their_rows(algorithm):
    sim = Simulator(2, 5, sms=1)
    options = {"scales": 4500}
    case = Case(BOTH[0], (9, 2048), counts=(9, 4), widths=(6,), experts=9, options=options)
    assert sim.queue(case, algorithm).plan.kernel.constants["kMixedPackets"] > 1
    sim.run()


@pytest.mark.parametrize("algorithm", ["one_shot", "direct"])
@pytest.mark.parametrize("ranks", [2, 4, 8])
@pytest.mark.parametrize("hidden", [2048, 4096, 8192])
def test_ids_and_weights_do_not_double_the_tiles_of_a_token(hidden, ranks, algorithm):
    call = Problem(
        EXAMPLES[BOTH[0]].workload(4096, hidden, torch.bfloat16, ranks), ranks, "meta"
    ).call
    kernel = specs.plan(call, algorithm, Simulator(ranks, 0).target).kernel
    assert kernel.constants["kPieces"] * kernel.tiling.row_packets <= 1.5 * hidden / 8


def test_32_ranks():
    sim = Simulator(32, 1, multicast=True)
    for op in BOTH:
        sim.queue(Case(op, (2, 64), counts=(2, 1) * 16, widths=(6,), experts=50))
    sim.run()


@pytest.mark.parametrize("algorithm", ["one_shot", "direct"])
def test_more_tokens_than_the_mailboxes_hold(algorithm):
    sim = Simulator(3, 2, sms=1, residency=1)
    case = Case("moe_dispatch", (60, 2560), counts=(60, 0, 31), widths=(2,), experts=7)
    for each in (case, replace(case, quant=FP8PerGroup()), replace(case, op="moe_combine")):
        queued = sim.queue(each, algorithm)
        assert algorithm == "direct" or queued.rows > queued.blocks * queued.plan.tiles_per_epoch
    sim.run()


@pytest.mark.parametrize("algorithm", ["one_shot", "direct"])
@pytest.mark.parametrize("op", BOTH)
def test_a_token_travels_only_to_the_holders_of_its_experts(op, algorithm):
    """Rank 1 holds experts 2 and 3, so 3 * 2 rows travel, in one trip. A gather would send 24."""
    options = {"lowest": 2, "highest": 3}
    case = Case(op, (2, 7168), counts=(2,) * 4, widths=(4,), experts=8, options=options)
    sim = Simulator(4, 3, sms=32)
    queued = sim.queue(case, algorithm)
    sim.run()
    counts = queued.counts.values()
    announced = 24 * 32 * 16 * ((op, algorithm) == (BOTH[0], "one_shot"))  # a packet a warp
    assert 1 <= sum(each.sent_bytes for each in counts) / (6 * 14336 + announced) <= 1.04
    assert max(each.trips for each in counts) == 1


def test_routing_changes_between_launches_of_the_same_arguments():
    sim = Simulator(3, 4)
    problems = [Problem(EXAMPLES[op].cases(3)[1], 3, "cpu") for op in BOTH]
    for _ in range(3):
        before = problems[0].params[0][0].clone()
        for problem in problems:
            problem.refresh()
            sim.queue(None, problem=problem)
        sim.run()
        assert not torch.equal(before, problems[0].params[0][0])
