import itertools

import pytest
import torch
from helpers import argmax_edges, edge_problems, fused_cases
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from commkit import (
    MXFP8,
    NVFP4,
    FP8PerGroup,
    FP8PerToken,
    FP8Static,
    MoeFinalize,
    MoeReduce,
    ScaleLayout,
)
from commkit.cases.case import Case
from commkit.cases.comparisons import require_same_bits
from commkit.cases.problem import EXAMPLES, Problem
from sim.simulator import Simulator

NORM = "fused_all_reduce"
QUANTISERS = [
    None,
    FP8Static(0.01),
    FP8PerToken(),
    FP8PerGroup(64),
    MXFP8(),
    MXFP8(ScaleLayout.SWIZZLED_128x4),
    FP8PerGroup(128, power_of_two=True, column_major=True),
    *(NVFP4(scale, layout) for scale, layout in zip((90.0, -7.0, 1e-3), ScaleLayout, strict=True)),
]


@st.composite
def plain_calls(draw, ranks, dtype):
    op = draw(
        st.sampled_from(
            ["all_reduce"] * 3
            + [
                "all_gather",
                "broadcast",
                "all_to_all_single",
                "token_all_gather",
                "token_reduce_scatter",
            ]
        )
    )
    width = draw(st.sampled_from([1, 8, 64, 1032, 2500]))
    if op.startswith("token_"):
        counts = tuple(
            draw(st.lists(st.sampled_from([0, 0, 1, 3, 9]), min_size=ranks, max_size=ranks))
        )
        algorithm = draw(st.sampled_from(["one_shot", "direct"]))
        return Case(op, (sum(counts), width), dtype, counts), algorithm
    rows = (
        ranks if op == "all_to_all_single" else draw(st.sampled_from([0, 1, ranks - 1, ranks + 1]))
    )
    algorithms = {
        "all_reduce": ["one_shot", "two_shot", "staged", "direct"],
        "all_to_all_single": ["one_shot", "staged"],
    }.get(op, ["one_shot"])
    return Case(op, (rows, width), dtype), draw(st.sampled_from(algorithms))


@st.composite
def fused_calls(draw, ranks, dtype):
    op = draw(st.sampled_from([NORM, NORM, "fused_reduce_scatter", "fused_all_gather"]))
    quant = draw(st.sampled_from(QUANTISERS))
    shape = (
        draw(st.sampled_from([1, ranks - 1, ranks + 1, 11])),
        draw(st.sampled_from([384, 1152])),
    )
    if op == "fused_all_gather":
        return Case(op, shape, dtype, widths=(256, 72), quant=quant), "one_shot"
    options = {
        "keep_reduced": draw(st.booleans()),
        "weight_bias": draw(st.sampled_from([0.0, 1.0])),
    }
    options["residual_reduce_scattered"] = op == NORM and draw(st.booleans())
    moe, add_in = draw(st.sampled_from([None, MoeReduce, MoeFinalize])), draw(st.booleans())
    case = Case(op, shape, dtype, quant=quant, moe=moe, add_in=add_in, options=options)
    return case, draw(st.sampled_from(["one_shot", "two_shot", "staged"]))


@st.composite
def qk_norm_calls(draw, ranks, dtype):
    tokens = draw(st.sampled_from([1, ranks + 1, 40]))
    widths = draw(st.sampled_from([(64, 16), (768, 128)]))
    return Case(
        "fused_parallel_qknorm", (tokens, sum(widths) + 8), dtype, widths=widths
    ), "one_shot"


@st.composite
def calls_of_other_rows(draw, ranks):
    ops = "token_all_gather_tuple", "merge_attention", "moe_dispatch", "moe_combine"
    case = draw(st.sampled_from([case for op in ops for case in EXAMPLES[op].cases(ranks)]))
    algorithms = ["one_shot", "direct"] if case.op.startswith("moe") else ["one_shot"]
    return case, draw(st.sampled_from(algorithms))


def on_multicast(call):
    case, algorithm = call
    in_switch = algorithm != "one_shot" and case.op == "all_reduce"
    return case, "in_switch" if in_switch else "one_shot"


@pytest.mark.parametrize("multicast", [False, True])
@pytest.mark.parametrize("ranks", range(2, 9))
def test_generated_sequences_equal_the_reference(ranks, multicast, pytestconfig):
    dtype = [torch.bfloat16, torch.float16, torch.float32][ranks % 3]
    scale = pytestconfig.getoption("--sim-scale")
    calls = plain_calls(ranks, dtype) | fused_calls(ranks, dtype) | calls_of_other_rows(ranks)
    if multicast:  # QK-norm has one kernel for both transports
        calls = calls.map(on_multicast) | qk_norm_calls(ranks, dtype)

    @seed(ranks * scale)
    @settings(
        max_examples=(5 if multicast else 7) * scale,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    @given(
        st.lists(calls, min_size=4, max_size=8),
        st.integers(0, 2**31),
        st.sampled_from([None, 2**31, 0]),
        st.integers(1, 3),
    )
    def run(sequence, schedule, wrap_at, residency):
        sizes = {"residency": residency, "sms": 1 + schedule % 4}
        sizes["paced"] = not multicast and schedule % 3 == 1
        sim = Simulator(ranks, schedule, multicast=multicast, wrap_at=wrap_at, **sizes)
        for case, algorithm in sequence:
            sim.queue(case, algorithm)
        sim.run()

    run()


def with_kernels(cases):
    apart = "moe_dispatch_by_expert", "moe_combine_by_expert", "sharded_topk", "all_reduce_int8"
    return [
        case for case in cases if case.op not in apart and case.widths not in ((50, 21), (21, 7))
    ]


@pytest.mark.parametrize(("ranks", "algorithm"), [(2, "one_shot"), (3, "two_shot")])
def test_every_fusion(ranks, algorithm):
    sim = Simulator(ranks, 1)
    for case in with_kernels(fused_cases(ranks)):
        sim.queue(case, algorithm)
    sim.queue(Case("fused_parallel_qknorm", (70, 48), torch.float32, widths=(28, 7)))
    sim.run()


def test_every_quantiser_on_zeros_and_extremes():
    sim = Simulator(2, 1)
    for problem in edge_problems(2, "cpu"):
        sim.queue(None, problem=problem)
    sim.run()


def test_a_sandwich_without_a_residual_keeps_the_sign_of_a_zero():
    sim = Simulator(2, 1)
    problem = Problem(Case(NORM, (1, 64), sandwich=True, residual=False), 2, "cpu")
    for x in problem.inputs:
        x[:, 0] = 0
    problem.params[0].inner_norm_weight[0] = -1
    queued = sim.queue(None, problem=problem)
    sim.run()
    assert problem.expected(0).residual[0, 0].signbit()
    assert queued.results[0].residual[0, 0].signbit()


def test_argmax_on_ties_zeros_infinities_and_nans():
    sim = Simulator(3, 1)
    sim.queue(None, problem=argmax_edges("cpu"))
    sim.run()


@pytest.mark.parametrize("ranks", [2, 5])
def test_messages_of_many_steps_with_one_block_resident(ranks):
    sim = Simulator(ranks, 2, sms=1, residency=1)
    sums = (Case("all_reduce", (200_003,)), Case(NORM, (60, 4104), moe=MoeReduce))
    calls = [
        *itertools.product(sums, ("one_shot", "two_shot", "staged")),
        (Case("all_to_all_single", (ranks, 100_003)), "staged"),
        (Case("fused_parallel_qknorm", (1500, 80), widths=(64, 16)), "one_shot"),
        (Case("broadcast", (300_003,)), "one_shot"),
        (Case("token_all_gather", (30, 2056), counts=(30, *[0] * (ranks - 1))), "one_shot"),
    ]
    for case, algorithm in calls:
        queued = sim.queue(case, algorithm)
        assert queued.rows > queued.blocks * queued.plan.tiles_per_epoch, f"{case} takes one step"
    sim.run()


@pytest.mark.parametrize("ranks", [2, 3])
def test_staged_kernels_of_every_shape_follow_each_other(ranks, pytestconfig):
    cases = [Case("all_reduce", (n,)) for n in (3000, 40_000)]
    cases += [Case("all_to_all_single", (ranks, 3000)), Case(NORM, (5, 1024))]
    for schedule in range(3 * pytestconfig.getoption("--sim-scale")):
        sim = Simulator(ranks, schedule, sms=1)
        for pair in itertools.product(cases, repeat=2):
            for case in pair:
                sim.queue(case, "staged")
        sim.run()


def test_lopsided_scatters_back_to_back(pytestconfig):
    case = Case("token_reduce_scatter", (107, 1032), torch.float32, (100, *[1] * 7))
    for schedule in range(pytestconfig.getoption("--sim-scale")):
        sim = Simulator(8, schedule, sms=14, residency=1 + schedule % 3)
        for _ in range(3):
            sim.queue(case)
        sim.run()


@pytest.mark.parametrize(("ranks", "hidden"), [(2, 2048), (8, 1032), (16, 520)])
@pytest.mark.parametrize(("op", "algorithm"), [(NORM, "one_shot"), ("all_reduce", "in_switch")])
def test_multicast(ranks, hidden, op, algorithm):
    sim = Simulator(ranks, 3, multicast=True)
    for tokens in (1, 4, 15, 27, 11, 24) if ranks < 16 else (1, 4, 15):
        sim.queue(Case(op, (tokens, hidden)), algorithm)
    sim.queue(Case("all_reduce", (3001,)), algorithm)
    sim.run()


def test_multicast_gathers_and_fusions():
    sim = Simulator(4, 4, multicast=True)
    for case in [
        Case("all_gather", (3, 100)),
        Case("broadcast", (3, 100)),
        *with_kernels(fused_cases(4)),
    ]:
        sim.queue(case)
    sim.queue(Case("token_all_gather", (4, 1032), counts=(3, 0, 0, 1)))
    sim.run()


def test_multicast_on_72_ranks():
    sim = Simulator(72, 5, multicast=True)
    sim.queue(Case(NORM, (2, 256)))
    sim.queue(Case("all_reduce", (2, 256)), "in_switch")
    sim.queue(Case("all_gather", (2, 16)))
    sim.run()


def test_a_token_has_the_same_bits_under_every_launch_shape():
    batch, *parts = (Problem(Case(NORM, (n, 2048), torch.float32), 2, "cpu") for n in (9, 4, 1))
    for part in parts:
        tokens = len(part.inputs[0])
        for rank in range(2):
            part.inputs[rank].copy_(batch.inputs[rank][:tokens])
        part.params[0].residual.copy_(batch.params[0].residual[:tokens])
        part.params[0].norm_weight.copy_(batch.params[0].norm_weight)
    sim = Simulator(2, 6, sms=4)
    algorithms = ("one_shot", "two_shot", "staged")
    runs = [sim.queue(None, a, problem=p) for p in (batch, *parts) for a in algorithms]
    sim.run()
    assert len({run.plan.kernel.tiling for run in runs}) > 2
    assert any(run.plan.kernel.tiling.cluster > 1 for run in runs)
    for run in runs:
        require_same_bits("norm", run.results[1].norm[0], runs[0].results[0].norm[0])


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_bytes_and_trips(ranks):
    case, nbytes = Case("all_reduce", (ranks * 2048,)), ranks * 4096
    sim = Simulator(ranks, 7, sms=8)
    halved = 2 * (ranks - 1) * nbytes / ranks
    expected = [
        (sim.queue(case, "one_shot"), 1, (ranks - 1) * nbytes),
        (sim.queue(case, "two_shot"), 2, halved),
        (sim.queue(Case(NORM, (ranks, 2048)), "two_shot"), 2, halved),
        (sim.queue(Case("reduce_scatter", case.shape)), 1, halved / 2),
        (sim.queue(case, "staged"), 1, halved),  # and two barriers, which carry no data
        (sim.queue(Case("all_to_all_single", case.shape), "staged"), 1, halved / 2),
        (sim.queue(case, "direct"), 1, halved),  # what it reads from peers counts too
    ]
    sim.run()
    for queued, trips, sent in expected:
        counts = queued.counts.values()
        assert {c.trips for c in counts} == {trips}, queued.plan.kernel
        assert sent <= sum(c.sent_bytes for c in counts) / ranks <= 1.01 * sent


@pytest.mark.parametrize(("ranks", "multicast"), [(2, False), (3, False), (8, False), (4, True)])
def test_broadcast_and_the_uneven_all_to_all(ranks, multicast):
    sim = Simulator(ranks, ranks, multicast=multicast)
    for shape in ((3, 37), (120, 1024), (0, 8)):
        sim.queue(Case("all_to_all_single", shape, options={"uneven": 1}))
        sim.queue(Case("broadcast", shape))
    sim.run()


def test_uneven_counts_send_no_padding():
    sim = Simulator(4, 8)
    queued = sim.queue(Case("token_reduce_scatter", (9, 1024), counts=(8, 1, 0, 0)))
    sim.run()
    assert [c.sent_bytes // 2048 for c in queued.counts.values()] == [1, 8, 9, 9]


@pytest.mark.parametrize(
    ("ranks", "head", "scatters", "held"), [(2, 640, 1, 4), (3, 136, 0, 2), (8, 128, 1, 1)]
)
def test_merging_more_heads_than_one_wave_holds(ranks, head, scatters, held):
    sim = Simulator(ranks, 1, sms=1)
    queued = sim.queue(Case("merge_attention", (33, 2 * ranks, head), dim=scatters))
    assert queued.plan.kernel.tiling.packets == held and queued.rows > queued.blocks
    sim.run()


@pytest.mark.parametrize("algorithm", ["one_shot", "staged"])
def test_more_choices_of_a_token_than_a_warp_has_lanes(algorithm):
    sim = Simulator(2, 1)
    sim.queue(Case("fused_all_reduce", (2, 520), moe=MoeFinalize, experts=41), algorithm)
    sim.run()


def test_merging_rounds_as_division_does_at_both_ends_of_the_range():
    problem = Problem(Case("merge_attention", (4, 64, 32), torch.float32), 3, "cpu")
    for x in problem.inputs:
        x.clamp_(-1, 1).mul_(2.0 ** torch.arange(-130, 126, device="cpu").view(4, 64, 1))
    sim = Simulator(3, 1)
    sim.queue(None, problem=problem)
    sim.run()
