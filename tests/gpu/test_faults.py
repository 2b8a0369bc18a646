"""The faults that are about the GPU. The simulator and the CPU tests have the rest."""

import contextlib
import itertools
import logging
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import captured, configured, full, rank, size, start_counters_before

import commkit
from commkit.cases.case import Case
from commkit.cases.comparisons import require_same_bits
from commkit.cases.problem import Problem
from commkit.cli.world import world_group
from commkit.core import cuda
from commkit.memory.workspace import shared_workspace
from commkit.testing import RankError, Ranks

pytestmark = pytest.mark.gpu
OURS = ("ipc:one_shot", "ipc:two_shot", "ipc:staged", "triton_rsag")
PINNED = ("pinned:one_shot", "pinned:two_shot", "pinned:copies")


def without_rank_1(backend, replay, exits):
    """What ranks 0 and 2 see. Kernels are compiled first, so that only the wait is timed."""
    commkit.all_reduce(x := full(1, 8192), backend=backend)
    with configured(timeout=1.5):
        commkit.all_reduce(x, backend=backend)
        graph, out = captured(lambda: commkit.all_reduce(x, backend=backend))
        graph.replay()
        commkit.synchronize()
        dist.barrier()
        if rank() == 1:
            return os._exit(0) if exits else time.sleep(2)
        start = time.monotonic()
        with mock.patch.object(logging.getLogger("commkit"), "error") as logged:
            for _ in range(5):
                if replay:
                    graph.replay()
                else:
                    out = commkit.all_reduce(x, backend=backend)
            torch.cuda.synchronize()
            time.sleep(0.15)
            assert "all_reduce([8192], torch.bfloat16), sequence number" in str(
                logged.call_args.args[1]
            )
        for call in (commkit.synchronize, lambda: commkit.all_reduce(x, backend=backend)):
            with pytest.raises(commkit.CommTimeoutError) as caught:
                call()
            assert caught.value.missing_ranks == [1]
        assert time.monotonic() - start < 1.5 + 2
        assert out.isnan().all()
    with configured():
        return commkit.all_reduce(x, (0, 2))[0].item()


def report_to(folder, *args):
    (folder / str(rank())).write_text(str(without_rank_1(*args)))


@pytest.mark.parametrize("backend", ["ipc:two_shot", "triton_rsag", *PINNED])
@pytest.mark.parametrize("replay", [False, True])
def test_a_rank_that_stops_calling_is_named(gpu, backend, replay):
    assert gpu(3).run(without_rank_1, backend, replay, False) == [2, None, 2]


@pytest.mark.parametrize("backend", ["ipc:one_shot", "triton_rsag", "pinned:copies"])
@pytest.mark.parametrize("replay", [False, True])
def test_a_rank_that_exits_is_named(backend, replay, tmp_path, monkeypatch):
    monkeypatch.setattr("commkit.testing.ranks._GRACE_SECONDS", 30)
    with Ranks(3) as ranks, pytest.raises(RankError, match=r"^rank 1: the process ended$"):
        ranks.run(report_to, tmp_path, backend, replay, True)
    assert [(tmp_path / name).read_text() for name in "02"] == ["2.0"] * 2


def nccl_without_rank_1():
    os.environ["NCCL_HOSTID"] = str(rank())
    with configured(timeout=6):
        commkit.all_reduce(full(1), backend="nccl")
        commkit.synchronize()
        if rank() == 1:
            return time.sleep(8)
        with pytest.raises(commkit.CommTimeoutError, match=r"all_reduce.* on NCCL"):
            commkit.all_reduce(full(1), backend="nccl")
            commkit.synchronize()


def shutdown_with_a_live_nccl_graph():
    with configured():
        commkit.all_reduce(x := full(1), backend="nccl")
        graph, out = captured(lambda: commkit.all_reduce(x, backend="nccl"))
        graph.replay()
    return out[0].item()


def test_nccl_has_the_deadline_too():
    with Ranks(2) as ranks:
        ranks.run(nccl_without_rank_1, timeout=60)
        assert ranks.run(shutdown_with_a_live_nccl_graph, timeout=40) == [2, 2]


def every_bit_pattern():
    patterns = torch.arange(2**16, device="cuda").repeat_interleave(2).to(torch.int16)
    patterns = torch.cat([patterns, patterns[1:-7]]).view(torch.bfloat16)
    x = torch.zeros_like(patterns) if rank() else patterns
    for backend in OURS + PINNED:
        require_same_bits(backend, commkit.all_gather(x, backend=backend)[: len(x)], patterns)
        total = commkit.all_reduce(x, backend=backend)
        torch.testing.assert_close(total, patterns, rtol=0, atol=0, equal_nan=True)


def late_fill():
    real = cuda.as_tensor
    late = mock.patch.object(cuda, "as_tensor", lambda *a: (time.sleep(0.2 * rank()), real(*a))[1])
    with configured(), late:
        assert commkit.all_reduce(full(rank() + 1))[0] == 3


def every_ordered_pair():
    cases = [Case("all_reduce", (n, 1032)) for n in (1, 700)] + [
        Case("fused_all_reduce", (3, 2048))
    ]
    cases += [
        Case(op, (40, 64), counts=(40, 0)) for op in ("token_all_gather", "token_reduce_scatter")
    ]
    for pair in itertools.product(itertools.product(cases, OURS), repeat=2):
        problems = [Problem(case, 2, "cuda", seed) for seed, (case, _) in enumerate(pair)]
        kept, results = [problem.inputs[rank()].clone() for problem in problems], []
        for problem, (_, backend) in zip(problems, pair, strict=True):
            torch.cuda._sleep(100_000 * rank())
            results.append(problem.run(rank(), None, backend))
            problem.inputs[rank()].fill_(torch.nan)
        for problem, x, result in zip(problems, kept, results, strict=True):
            problem.inputs[rank()].copy_(x)
            problem.check(rank(), result)


def wrapping_epochs():
    for edge in (2**31, 0):
        with configured():
            workspace = shared_workspace(world_group())
            layout, own = workspace.layout, workspace.window.addresses[rank()]
            words = cuda.as_tensor(own, layout.mailboxes, world_group().device).view(torch.int32)
            start_counters_before(edge, 10, words, layout, size())
            words[3], workspace.launch_ids = edge - 22, itertools.count(edge - 20, 2)
            torch.cuda.synchronize()
            dist.barrier()
            x = full(0, 50_000)
            for backend in OURS:
                commkit.all_reduce(x, backend=backend)
            graph, outs = captured(lambda x=x: [commkit.all_reduce(x, backend=b) for b in OURS])
            for value in range(100):
                x.fill_(value)
                graph.replay()
                assert (torch.stack([*outs, commkit.all_reduce(x)]) == 2 * value).all()
            commkit.synchronize()


def every_count_after_prepare():
    with configured():
        norms = [commkit.FusionParams(op) for op in (1, 2)]
        commkit.prepare(max_tokens=1024, hidden_size=1028, dtype=torch.bfloat16, fusions=norms)
        rows, weight = commkit.empty((1024, 1028), torch.bfloat16).fill_(1), full(1, 1028)
        with mock.patch("commkit.kernels.loader._load_all", side_effect=AssertionError("loaded")):
            for tokens in range(1, 1025):
                x, counts = rows[:tokens], [tokens // 3, 0, 0, tokens - tokens // 3]
                commkit.all_gather(commkit.all_reduce(x), dim=tokens % 2)
                commkit.token_all_gather(
                    commkit.token_reduce_scatter(x, None, counts), None, counts
                )
                for op, function in (
                    (1, commkit.fused_all_reduce),
                    (2, commkit.fused_reduce_scatter),
                ):
                    function(x, rank(), None, None, commkit.FusionParams(op, norm_weight=weight))
                commkit.all_reduce(x.fill_(1), out=x)
        assert (rows == 4).all()


def test_nothing_loads_after_prepare(gpu):
    gpu(4).run(every_count_after_prepare)


def two_streams():
    """Rank 1 runs the second call first. Rank 0's two overlap, unless its host pauses."""
    both_ways = [((0, 1), (1, 0)), (None, None)]
    for groups, replay, pause in itertools.product(both_ways, (False, True), (0, 0.1)):
        with configured(max_sms=8, timeout=20):
            xs, streams = [full(v, 1 << 20) for v in (1, 100)], [torch.cuda.Stream() for _ in "ab"]
            calls = [
                lambda x=x, g=g: commkit.all_reduce(x, g) for x, g in zip(xs, groups, strict=True)
            ]
            outs = [call() for call in calls]
            graphs = [captured(call) for call in calls]
            try:
                dist.barrier()
                for turn in range(2):
                    time.sleep(pause * (rank() == 0 and turn == 1))
                    with torch.cuda.stream(streams[turn]):
                        torch.cuda._sleep(20_000_000 * (rank() == 1 and turn == 0))
                        outs[turn] = (
                            (graphs[turn][0].replay(), graphs[turn][1])[1]
                            if replay
                            else calls[turn]()
                        )
                commkit.synchronize()
            except commkit.CommError as error:
                assert groups[0] is None and "two ops in flight" in str(error)
            else:
                assert [out.unique().tolist() for out in outs] == [[2], [200]]


def twice(x, backend):
    return [commkit.all_reduce(x, backend=backend) for _ in range(2)]


def graphs_of_two_calls(xs, backend):
    return [captured(lambda x=x: twice(x, backend)) for x in xs]


def graphs_in_opposite_orders():
    xs = [full(value, 1 << 16) for value in (1, 100)]
    for backend in OURS + PINNED:
        with configured():
            twice(xs[0], backend)
            graphs = graphs_of_two_calls(xs, backend)
            for graph, _ in graphs[:: -1 if rank() else 1]:
                graph.replay()
            with pytest.raises(commkit.CommError, match="replayed graphs in different orders"):
                commkit.synchronize()


def ranks_that_capture_differently():
    xs = [full(value, 1 << 16) for value in (1, 100)]
    with configured():
        for backend in OURS + PINNED:
            twice(xs[0], backend)
            for _ in range(1 + rank()):
                graphs = graphs_of_two_calls(xs, backend)
            for turn in range(12):
                x, (graph, outs) = xs[turn % 2], graphs[turn % 2]
                if turn % 5 == rank():
                    outs = twice(x, backend)
                else:
                    graph.replay()
                assert (torch.stack(outs) == 2 * x).all()
            commkit.synchronize()


def a_next_kernel_that_does_not_wait():
    """Most warps have nothing to wait for in so small a message."""
    from gpu.impatient import copy_without_waiting

    for pdl, backend in itertools.product(("on", "early"), OURS):
        with configured(pdl=pdl):
            x, out, seen = (full(value, 8) for value in (1, 0, 0))
            for late in (0, 50_000_000 * rank()):  # the first round compiles
                out.zero_()
                torch.cuda.synchronize()
                dist.barrier()
                torch.cuda._sleep(late)
                commkit.all_reduce(x, backend=backend, out=out)
                copy_without_waiting[(1,)](out, seen, 8, launch_pdl=True)
            assert out[0] == 2
            if pdl == "on":
                assert (seen == 2).all(), backend
            elif backend == "ipc:one_shot" and rank() == 0:
                assert (seen == 0).all()


def test_the_next_grid_starts_after_our_last_store(gpu):
    if gpu(2).run(torch.cuda.get_device_capability)[0] < (9, 0):
        pytest.skip("needs dependent launch")
    gpu(2).run(a_next_kernel_that_does_not_wait)


def from_a_new_thread():
    from concurrent.futures import ThreadPoolExecutor

    commkit.all_reduce(x := full(1))
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(commkit.all_reduce, x).result()[0] == size()


@pytest.mark.parametrize(
    "scenario",
    [
        every_bit_pattern,
        late_fill,
        every_ordered_pair,
        wrapping_epochs,
        two_streams,
        graphs_in_opposite_orders,
        ranks_that_capture_differently,
        from_a_new_thread,
    ],
)
def test_on_two_ranks(gpu, scenario):
    gpu(2).run(scenario)


def two_groups_in_one_graph():
    x, groups = full(rank() + 1, 1 << 16), (None, (1, 0))
    for group in groups:
        commkit.all_gather(x, group)
    graph, outs = captured(lambda: [commkit.all_gather(x, group) for group in groups])
    x *= 2
    graph.replay()
    return [out[0].item() for out in outs], world_group().topology.members[rank()].uuid


def test_expandable_segments_and_a_mask_by_uuid(gpu):
    _, uuid = gpu(2).run(two_groups_in_one_graph)[0]
    env = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    with contextlib.ExitStack() as stack:
        ranks = stack.enter_context(Ranks(2, env=env))
        if ranks.share_a_gpu:
            ranks = stack.enter_context(Ranks(2, env=env | {"CUDA_VISIBLE_DEVICES": uuid}))
        assert ranks.run(two_groups_in_one_graph)[0] == ([2, 4], uuid)
