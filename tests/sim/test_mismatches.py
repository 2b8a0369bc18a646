"""Ranks that make different calls, in every protocol: an error, and never a plausible result."""

import dataclasses

import pytest
import torch

from commkit.cases.case import Case
from commkit.cases.problem import EXAMPLES
from commkit.fusions.params import FusedOutput
from commkit.memory import reports
from sim.simulator import Simulator

SUM = Case("all_reduce", (4, 1024))


def workload(op):
    return EXAMPLES[op].workload(6, 1344, torch.bfloat16, 3)


def run_with_one_odd_rank(usual, odd, algorithm, seed, **options):
    """The calls of ranks 0 and 1, and of rank 2, after one that all have made."""
    sim = Simulator(3, seed, timeout=True, wrap_at=[None, 0][seed % 2], **options)
    sim.queue(usual, algorithm)
    calls = sim.queue(usual, algorithm, ranks=(0, 1)), sim.queue(odd, algorithm, ranks=(2,))
    sim.run(check=False)
    assert [report.fault & 0xFF for report in sim.reports] == [reports.MISMATCH] * 3
    return sim, calls


def floats_in(result):
    if isinstance(result, FusedOutput):
        return result.norm
    return result[0] if isinstance(result, tuple) else result


PROTOCOLS = [
    *(("all_reduce", name) for name in ("one_shot", "two_shot", "staged", "direct", "in_switch")),
    *(("fused_all_reduce", name) for name in ("one_shot", "two_shot", "staged")),
    *(("token_all_gather", name) for name in ("one_shot", "staged", "direct")),
    *(("token_reduce_scatter", name) for name in ("one_shot", "staged", "direct")),
    *(("all_to_all_single", name) for name in ("one_shot", "staged")),
    *((op, "one_shot") for op in ("merge_attention", "sharded_argmax", "fused_parallel_qknorm")),
    *(("moe_combine", name) for name in ("one_shot", "direct")),
]


@pytest.mark.parametrize(("op", "algorithm"), PROTOCOLS)
def test_another_dtype_of_the_same_size(op, algorithm):
    """Every packet comes where it is expected, so only the hash tells."""
    usual = workload(op)
    odd = dataclasses.replace(usual, dtype=torch.float16)
    for seed in range(2):
        multicast = algorithm == "in_switch"
        _, (most, last) = run_with_one_odd_rank(usual, odd, algorithm, seed, multicast=multicast)
        for result in (most.results[0], most.results[1], last.results[2]):
            assert floats_in(result).isnan().any()


@pytest.mark.parametrize("algorithm", ["one_shot", "direct"])
def test_a_dispatch_keeps_no_token_of_another_call(algorithm):
    usual = workload("moe_dispatch")
    odd = dataclasses.replace(usual, dtype=torch.float16)
    _, (most, _) = run_with_one_odd_rank(usual, odd, algorithm, seed=1)
    assert (most.results[0].expert_ids.view(3, -1)[2] == -1).all()


@pytest.mark.parametrize(
    "odd",
    [
        Case("all_reduce", (4, 2048)),
        Case("all_reduce", (40, 1024)),
        Case("fused_all_reduce", (4, 1024)),
    ],
    ids=["wider", "longer", "fused"],
)
@pytest.mark.parametrize("algorithm", ["one_shot", "staged"])
def test_another_size_or_fusion(odd, algorithm):
    for seed in range(3):
        _, (most, _) = run_with_one_odd_rank(SUM, odd, algorithm, seed)
        assert most.results[0].isnan().all()


def test_another_op():
    _, (most, _) = run_with_one_odd_rank(SUM, Case("all_gather", (4, 1024)), "one_shot", seed=1)
    assert most.results[0].isnan().all()


def test_calls_that_share_no_channel_time_out():
    sim = Simulator(2, 1, timeout=True)
    calls = sim.queue(SUM, "one_shot", ranks=(0,)), sim.queue(SUM, "staged", ranks=(1,))
    sim.run(check=False)
    assert [report.fault & 0xFF for report in sim.reports] == [reports.TIMEOUT] * 2
    assert all(call.results[rank].isnan().all() for rank, call in enumerate(calls))


def test_ranks_that_both_only_send_learn_of_it_by_their_next_call():
    for seed in range(6):
        sim = Simulator(2, seed, timeout=True)
        for root, counts in enumerate([(1, 0), (0, 1)]):
            sim.queue(Case("token_all_gather", (1, 512), counts=counts), ranks=(root,))
        later = sim.queue(SUM)
        sim.run(check=False)
        assert [report.fault & 0xFF for report in sim.reports] == [reports.MISMATCH] * 2
        assert all(result.isnan().all() for result in later.results.values())
