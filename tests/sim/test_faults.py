"""The simulator catches planted faults, and the kernels survive the real ones."""

import itertools
import shutil

import pytest
import torch

from commkit import MoeFinalize
from commkit.cases.case import Case
from commkit.cases.problem import EXAMPLES, Problem
from commkit.kernels.kernel import csrc
from commkit.memory import reports
from sim.simulator import SimulationError, Simulator

SMALL, LONG = Case("all_reduce", (1024,)), Case("all_reduce", (150_000,))
FROM_ONE_RANK = Case("token_all_gather", (1, 512), counts=(1, 0))

PLANTED = {
    "a missing release": (
        "core/channel.cuh",
        ("announce<true>(&Control::entered", "announce<false>(&Control::entered"),
        [LONG],
    ),
    "a poll of only the first word": (
        "transport/mailbox.cuh",
        ("return top_word(p) == kSentinel;", "return p.word[0] == kSentinel;"),
        [SMALL],
    ),
    "a slot reused one call early": (
        "core/channel.cuh",
        ("is_behind(seen, last_epoch)", "is_behind(seen, last_epoch - kEpoch)"),
        [FROM_ONE_RANK] * 8,
    ),
    "an epoch that breaks on wrapping": (
        "core/control.cuh",
        ("static_cast<i32>(counter - target) < 0", "counter < target"),
        [FROM_ONE_RANK] * 8,
    ),
    "a staged push while the peer still reads": (
        "core/channel.cuh",
        ("await_peers(), ++barriers_;", "++barriers_;"),
        [Case("all_to_all_single", (2, 1024))] * 6,
    ),
    "a staged sum in the place of its addend": (
        "kernels/all_reduce_staged.cuh",
        ("channel.stage(j, rank, place", "channel.stage(j, 0, place"),
        [Case("fused_all_reduce", (110, 4096))],
    ),
    "a direct kernel that ends while its peer still reads": (
        "kernels/reduce_scatter_direct.cuh",
        ("  channel.barrier();", ""),
        [Case("token_reduce_scatter", (3, 1024), counts=(3, 0))] * 3,
    ),
    "a store past the end": (
        "core/tile.cuh",
        ("(at, p, column < width)", "(at, p, true)"),
        [Case("all_reduce", (1000,))],
    ),
    "a read before the prior grid has ended": (
        "kernels/all_reduce.cuh",
        ("if (index == block_index() / kCluster) begin", "if (again) begin"),
        [SMALL],
    ),
    "a signal before the last store": (
        "kernels/all_reduce.cuh",
        ("    exchange(channel", "    launch_next_grid();\n    exchange(channel"),
        [SMALL],
    ),
    "an ordinary store to a multicast address": (
        "transport/multicast.cuh",
        ("multicast_store(channel.mailbox", "store_relaxed(channel.mailbox"),
        [SMALL],
    ),
}


def run_seeds(cases, algorithm, **options):
    for seed in range(6):
        sim = Simulator(2, seed, sms=1, wrap_at=0, **options)
        for case in cases:
            sim.queue(case, algorithm)
        sim.run()


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_caught(fault, tmp_path):
    header, (right, wrong), cases = PLANTED[fault]
    algorithm = next((name for name in ("staged", "direct") if name in fault), "one_shot")
    multicast = "multicast" in fault
    run_seeds(cases, algorithm, multicast=multicast)

    headers = shutil.copytree(csrc(), tmp_path / "csrc")
    text = (headers / header).read_text()
    assert text.count(right) == 1
    (headers / header).write_text(text.replace(right, wrong))
    with pytest.raises(SimulationError, match=r"seed \d"):
        run_seeds(cases, algorithm, multicast=multicast, headers=headers)


@pytest.mark.parametrize(
    ("algorithm", "multicast"),
    [
        ("one_shot", False),
        ("two_shot", False),
        ("staged", False),
        ("direct", False),
        ("in_switch", True),
    ],
)
def test_an_absent_rank_is_named_and_results_are_poisoned(algorithm, multicast):
    sim = Simulator(4, 1, timeout=True, multicast=multicast)
    sim.queue(SMALL, algorithm)
    sim.run()
    failed = [sim.queue(SMALL, algorithm, ranks=(0, 1, 3)) for _ in range(2)]
    sim.run(check=False)
    for rank in (0, 1, 3):
        report = sim.reports[rank]
        assert (report.fault & 0xFF, report.sequence) == (reports.TIMEOUT, 2)
        assert report.missing_ranks(4) == [2]
        assert all(queued.results[rank].isnan().all() for queued in failed)

    late = sim.queue(SMALL, algorithm, ranks=(2,))
    sim.run(check=False)
    assert sim.reports[2].missing_ranks(4) == [2]
    assert late.results[2].isnan().all()


@pytest.mark.parametrize("case", [SMALL, Case("fused_all_reduce", (4, 7168))], ids=["few", "many"])
def test_a_long_wait_tells_the_host_for_whom_it_waits(case):
    """Kernels of few and of many threads look for faults in different ways."""
    sim = Simulator(4, 1, timeout=True)
    sim.timeout_ticks = 4000  # time for a second look
    sim.queue(case, ranks=(0, 3))
    sim.run(check=False)
    for report in sim.reports[0], sim.reports[3]:
        assert report.is_late[:4] == [0, 1, 1, 0]
        assert [ns > 0 for ns in report.waited_ns[:4]] == [False, True, True, False]


@pytest.mark.parametrize(
    ("op", "algorithm"),
    [
        *(
            (op, "one_shot")
            for op in ("token_all_gather_tuple", "merge_attention", "sharded_argmax")
        ),
        *((op, "direct") for op in ("token_all_gather", "token_reduce_scatter")),
        *itertools.product(("moe_dispatch", "moe_combine"), ("one_shot", "direct")),
    ],
)
def test_every_kind_of_kernel_names_an_absent_rank(op, algorithm):
    sim, case = Simulator(4, 1, timeout=True), EXAMPLES[op].workload(8, 1024, torch.bfloat16, 4)
    sim.queue(case, algorithm)
    sim.run()
    failed = sim.queue(case, algorithm, ranks=(0, 1, 3))
    sim.run(check=False)
    for rank in (0, 1, 3):
        report, result = sim.reports[rank], failed.results[rank]
        assert (report.fault & 0xFF, report.missing_ranks(4)) == (reports.TIMEOUT, [2])
        if op == "moe_dispatch":
            assert (result.expert_ids.view(4, -1)[2] == -1).all()
        else:
            assert (result[0] if isinstance(result, tuple) else result).isnan().any()


@pytest.mark.parametrize(
    "launch_ids", [(2, 4), (1, 3), (1, 1)], ids=["eager", "graphs", "same tag"]
)
def test_two_ops_in_flight_are_an_error_on_every_rank(launch_ids):
    for seed in range(24):
        sim = Simulator(2, seed, timeout=True)
        both = [sim.queue(SMALL, stream=stream, launch_id=launch_ids[stream]) for stream in (0, 1)]
        sim.run(check=False)
        for rank, report in enumerate(sim.reports):
            if report.fault:
                assert report.fault & 0xFF == reports.OVERLAP
            else:
                for queued in both:
                    queued.problem.check(rank, queued.results[rank])


@pytest.mark.parametrize("algorithm", ["two_shot", "staged", "direct"])
def test_two_ops_that_open_together_do_not_wait_for_the_deadline(algorithm):
    faults = set()
    for seed in range(12):
        sim = Simulator(3, seed, timeout=True, sms=4)
        for stream in (0, 1):
            sim.queue(Case("all_reduce", (9000,)), algorithm, stream=stream, launch_id=1)
        sim.run(check=False)
        faults |= {report.fault & 0xFF for report in sim.reports}
    assert faults - {0} == {reports.OVERLAP}


def replay_in_orders(orders, seed, algorithm="one_shot"):
    """The faults of ranks that each run launches with their own list of launch_ids."""
    sim = Simulator(len(orders), seed, timeout=True, wrap_at=[None, 0][seed % 2])
    for launch_ids in zip(*orders, strict=True):
        sim.queue(SMALL, algorithm, launch_id=launch_ids)
    sim.run(check=False)
    return {report.fault & 0xFF for report in sim.reports}


@pytest.mark.parametrize(
    "orders",
    [
        [(1, 3), (3, 1)],
        [(2, 1, 3, 5, 7, 9), (2, 7, 9, 1, 3, 5)],
        [(1, 3, 5), (1, 3, 5), (3, 5, 1)],
    ],
    ids=["two ops", "two graphs of several", "three, turned on one rank"],
)
@pytest.mark.parametrize("algorithm", ["one_shot", "staged"])
def test_graphs_replayed_in_different_orders_are_an_error_on_every_rank(orders, algorithm):
    for seed in range(12):
        assert replay_in_orders(orders, seed, algorithm) == {reports.REORDERED}


@pytest.mark.parametrize(
    "orders",
    [
        [(1, 3, 1, 3, 3, 1), (3, 5, 3, 5, 5, 3)],
        [(1, 2, 1, 4, 1, 6, 1), (2, 1, 4, 1, 1, 6, 1)],
        [(1, 7), (3, 5)],
    ],
    ids=["one captured more", "one calls while the other replays", "launch_ids with equal sums"],
)
def test_ranks_need_not_capture_alike(orders):
    for seed in range(12):
        assert replay_in_orders(orders, seed) == {0}


def test_no_bit_pattern_is_taken_for_a_signal():
    patterns = torch.arange(2**16).to(torch.int16).view(torch.bfloat16)
    patterns = torch.cat([patterns, patterns[-8:].repeat_interleave(2), patterns[-2:].repeat(4)])
    gather, total = (
        Problem(Case(op, patterns.shape), 2, "cpu") for op in ("all_gather", "all_reduce")
    )
    for problem in (gather, total):
        problem.inputs[0].copy_(patterns)
        problem.inputs[1].zero_()
    sim = Simulator(2, 1)
    sim.queue(None, problem=gather)
    sim.run()
    summed = sim.queue(None, "two_shot", problem=total)
    sim.run(check=False)
    torch.testing.assert_close(summed.results[1], patterns, rtol=0, atol=0, equal_nan=True)


def test_an_expert_index_past_the_end_is_never_read():
    problem = Problem(Case("fused_all_reduce", (3, 64), moe=MoeFinalize), 2, "cpu")
    problem.params[0].moe.indices[1, 0] = 12
    sim = Simulator(2, 1)
    queued = sim.queue(None, problem=problem)
    sim.run(check=False)
    assert queued.results[1].norm.isnan().all(1).tolist() == [False, True, False]
