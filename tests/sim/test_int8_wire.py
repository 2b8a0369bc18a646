"""The kernels that quantise as they send, on peers' memory and through the host's."""

import math
from dataclasses import replace

import pytest
import torch

from commkit.cases.case import Case
from commkit.cases.problem import EXAMPLES, Problem
from commkit.fusions.quantisers import FP8PerGroup, FP8PerToken
from commkit.memory import reports
from sim.on_host import HostSimulator
from sim.simulator import Simulator

SUM = Case("all_reduce_int8", (9, 2176))
RAGGED_NORM = Case("fused_all_reduce", (5, 1031), torch.float32, quant=FP8PerToken(), wire="int8")
PROTOCOLS = [(2, "one_shot"), (3, "one_shot"), (3, "two_shot")]
on_each_provider = pytest.mark.parametrize("simulator", [Simulator, HostSimulator])


def with_edges(ranks):
    problem = Problem(SUM, ranks, "cpu")
    first, *_, last = problem.inputs
    first[0, 5], last[1, 200], first[2], last[3, :128] = math.inf, math.nan, -1e-40, 0
    for x in problem.inputs:
        x[4] = -1  # four such codes would be the sentinel
        x[4, ::128] = 127
    return problem


@on_each_provider
@pytest.mark.parametrize(("ranks", "algorithm"), PROTOCOLS)
def test_they_equal_the_reference(simulator, ranks, algorithm):
    sim = simulator(ranks, ranks, megabytes=32, paced=ranks > 2)
    sim.queue(RAGGED_NORM, algorithm)
    sim.queue(None, algorithm, problem=with_edges(ranks))
    sim.queue(SUM, algorithm)
    sim.run()


@on_each_provider
def test_every_source_and_quantiser(simulator):
    sim = simulator(2, 1, megabytes=32)
    for case in EXAMPLES["fused_all_reduce"].cases(2):
        if not Problem(case, 2, "meta").call.counts:
            sim.queue(replace(case, wire="int8"))
    sim.queue(Case("fused_all_reduce", (3, 256), quant=FP8PerGroup(), wire="int8"))
    sim.run()


def test_half_the_bytes_travel():
    sim = Simulator(2, 0, megabytes=32)
    coded, full = (sim.queue(replace(SUM, op=op)) for op in (SUM.op, "all_reduce"))
    sim.run()
    assert 0.5 < coded.counts[0].sent_bytes / full.counts[0].sent_bytes < 0.55


@on_each_provider
@pytest.mark.parametrize("algorithm", ["one_shot", "two_shot"])
def test_another_call_is_a_mismatch_and_gives_nan(simulator, algorithm):
    sim = simulator(3, 1, megabytes=32, timeout=True)
    usual = sim.queue(SUM, algorithm, ranks=(0, 1))
    sim.queue(replace(SUM, op="all_reduce"), algorithm, ranks=(2,))
    sim.run(check=False)
    assert [report.fault & 0xFF for report in sim.reports] == [reports.MISMATCH] * 3
    assert usual.results[0].isnan().all()
