"""Calibration, on providers whose times are known because the clock is simulated."""

import collections
import os
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from helpers import captured, configured, full, rank

import commkit
from commkit.backends import windowed
from commkit.backends.self_test import check_mixed_calls
from commkit.backends.shm import ShmBackend
from commkit.cli.world import world_group
from commkit.core import torch_private
from commkit.group.described import TOPOLOGIES, DescribedGroup
from commkit.selection import calibration, tuning
from commkit.selection.measuring import is_busy
from commkit.selection.router import router_of
from commkit.testing import RankError, Ranks

ROW = 7168


def true_us(label, nbytes):
    """Unlike the model, this has shm fast only for small messages."""
    base, per_byte = {"shm:default": (10, 1e-3), "gloo:native": (300, 1e-4)}.get(label, (900, 1e-3))
    return base + nbytes * per_byte


def simulated(self, run, calls):
    problem, label = run.func.__self__, run.args[2]
    return true_us(label, problem.call.nbytes) * (1 + rank() / 100)


def route(tokens):
    found = commkit.explain("all_reduce", (tokens, ROW), torch.bfloat16)
    return f"{found.backend}:{found.algorithm}"


def start(cache, variables=(), timer=simulated, seconds=1e9, is_busy=False):
    """The routes after a first collective, and how often it has timed a route."""
    with (
        configured(
            **{"calibrate": "on", "cache_dir": str(cache).format(rank()), **dict(variables)}
        ),
        mock.patch.object(calibration.Calibration, "_time", autospec=True) as timed,
        mock.patch.object(calibration, "_TOKENS", (1, 64)),
        mock.patch.object(calibration, "_SECONDS", seconds),
        mock.patch.object(calibration, "is_busy", return_value=is_busy),
    ):
        timed.side_effect = timer
        assert commkit.all_reduce(full(1))[0] == 2
        return [route(tokens) for tokens in (1, 16, 32, 2048)], timed.call_count


BEST = ["shm:default"] * 2 + ["gloo:native"] * 2


def test_it_corrects_the_model_once(cpu, tmp_path):
    run = cpu(2).run
    assert run(start, tmp_path, {"calibrate": "auto"})[0] == (["shm:default"] * 4, 0)
    assert all(routes == BEST and timed for routes, timed in run(start, tmp_path))
    assert run(start, tmp_path) == [(BEST, 0)] * 2

    (path,) = tmp_path.iterdir()
    rows = tuning.read_tables(path)["2 ranks, CPU"]
    assert {row["op"] for row in rows} > {"all_reduce"}
    slowest = [true_us(row["backend"], row["bytes"]) * 1.01 for row in rows]  # rank 1's
    assert [row["us"] for row in rows] == pytest.approx(slowest, abs=1e-3)
    path.write_bytes(path.read_bytes()[:100])
    assert all(routes == BEST and timed for routes, timed in run(start, tmp_path))


MODELLED = ["shm:default"] * 4


def with_noise(cache, factor):
    """gloo is truly 1.2 times as slow as shm, and looks `factor` times as slow in some rounds."""
    seen = collections.Counter()

    def disturbed(self, run, calls):
        seen[run] += 1
        if run.args[2] == "shm:default":
            return 100
        return 100 * (factor if seen[run] in (1, 3, 4, 6) else 1.2)

    return start(cache, timer=disturbed)[0]


@pytest.mark.parametrize("factor", [0.1, 50])
def test_a_route_must_win_every_round(cpu, tmp_path, factor):
    assert cpu(2).run(with_noise, tmp_path, factor) == [MODELLED] * 2


def with_gloo_at(cache, us):
    times = {"shm:default": 100, "gloo:native": us}
    return start(cache, timer=lambda self, run, calls: times.get(run.args[2], 900))[0]


def test_a_route_must_win_clearly(cpu, tmp_path):
    assert cpu(2).run(with_gloo_at, tmp_path / "close", 98)[0] == MODELLED
    assert cpu(2).run(with_gloo_at, tmp_path / "clear", 80)[0] == ["gloo:native"] * 4


def test_a_busy_host_follows_the_model_and_keeps_no_table(cpu, tmp_path):
    assert cpu(2).run(start, tmp_path, {}, simulated, 1e9, True) == [(MODELLED, 0)] * 2
    assert not list(tmp_path.iterdir())


def out_of_time(cache):
    """Only the first size is timed, at which gloo wins."""

    def timer(self, run, calls):
        return 10 if run.args[2] == "gloo:native" else 100

    return start(cache, timer=timer, seconds=1e-9)[0]


def test_an_unfinished_table_is_neither_kept_nor_extended(cpu, tmp_path):
    assert cpu(2).run(out_of_time, tmp_path) == [["gloo:native", *MODELLED[1:]]] * 2
    assert not list(tmp_path.iterdir())


def seen_as_busy(share):
    with configured(), mock.patch("time.thread_time", lambda: time.monotonic() * share[rank()]):
        return is_busy(world_group())


def test_one_rank_that_shares_its_core_makes_the_host_busy(cpu):
    assert cpu(2).run(seen_as_busy, (1, 1)) == [False] * 2
    assert cpu(2).run(seen_as_busy, (1, 0.3)) == [True] * 2


def test_the_gpu_is_held_until_a_slow_host_has_queued_its_calls():
    clock, held_us = [0.0], []

    def run():
        clock[0] += 300e-6

    with (
        mock.patch.object(calibration.time, "perf_counter", lambda: clock[0]),
        mock.patch.object(
            torch_private, "hold_stream", lambda cycles: held_us.append(cycles / 2000)
        ),
        mock.patch.multiple(torch.cuda, device=mock.MagicMock(), Event=mock.MagicMock()),
    ):
        timer = calibration.Calibration(mock.Mock(), None, None, None)
        timer._time(run, 1), timer._time(run, 16)
    assert held_us[0] < 2 * 300 and held_us[1] > 17 * 300


def test_a_route_that_the_model_puts_last_is_timed_at_every_size():
    group = DescribedGroup("a host", TOPOLOGIES["4xL40S-pcie"])
    with mock.patch.dict(windowed._EFFICIENCIES["pcie"], staged=1e-6):
        found = calibration.candidates(group, router_of(group).ranking)
    labels = [{o.label for o in options} for _, call, options in found if call.op == "all_reduce"]
    assert "ipc:staged" in labels[0] and labels == [labels[0]] * 5


def test_the_first_ranks_cache_counts(cpu, tmp_path):
    cpu(2).run(start, tmp_path / "{}")
    next((tmp_path / "1").iterdir()).unlink()
    assert cpu(2).run(start, tmp_path / "{}") == [(BEST, 0)] * 2


def test_a_cache_that_cannot_be_written(cpu, tmp_path):
    (tmp_path / "file").touch()
    assert cpu(2).run(start, tmp_path / "file" / "cache")[0][0] == BEST


def test_two_jobs_at_once(cpu, tmp_path):
    with Ranks(2, device="cpu") as other, ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda ranks: ranks.run(start, tmp_path), (cpu(2), other)))
    assert [routes for job in results for routes, _ in job] == [BEST] * 4
    assert cpu(2).run(start, tmp_path)[0] == (BEST, 0) and len(list(tmp_path.iterdir())) == 1


def test_deterministic_mode_and_overrides_hold(cpu, tmp_path):
    assert "gloo:native" not in cpu(2).run(start, tmp_path, {"deterministic": 1})[0][0]
    assert cpu(2).run(start, tmp_path, {"backend": "gloo:ordered"})[0] == (["gloo:ordered"] * 4, 0)


def dying(self, run, calls):
    if rank() == 1:
        os._exit(1)
    return simulated(self, run, calls)


def test_a_rank_that_dies_in_it_leaves_no_table(tmp_path):
    with Ranks(2, device="cpu") as doomed, pytest.raises(RankError):
        doomed.run(start, tmp_path, {"timeout": 3}, dying)
    assert not list(tmp_path.iterdir())


@mock.patch.object(calibration, "is_busy", lambda group: False)
def failing_once(cache):
    def failing(self, run, calls):
        if rank() == 1:
            raise KeyboardInterrupt
        return simulated(self, run, calls)

    with configured(calibrate="on", cache_dir=cache, timeout=3):
        with (
            mock.patch.object(calibration.Calibration, "_time", failing),
            pytest.raises((KeyboardInterrupt, commkit.CommTimeoutError)),
        ):
            commkit.all_reduce(full(1))
        torch.distributed.barrier()
        with mock.patch.object(calibration, "_TOKENS", (1,)):
            return commkit.all_reduce(full(1))[0].item()


def test_the_next_call_after_an_interrupt_works(cpu, tmp_path):
    assert cpu(2).run(failing_once, tmp_path) == [2, 2]


def short_of_memory(cache):
    problem = calibration.Calibration._problem

    def scarce(self, case):
        if rank() == 1 and case.shape[0] > 8:
            raise MemoryError
        return problem(self, case)

    with mock.patch.object(calibration.Calibration, "_problem", scarce):
        return start(cache)[0][0]


def test_a_size_that_one_rank_has_no_memory_for_is_left_out(cpu, tmp_path):
    assert cpu(2).run(short_of_memory, tmp_path) == ["shm:default"] * 2
    assert not list(tmp_path.iterdir())


def flawed(is_due):
    """shm, with one wrong element on rank 1 whenever is_due(call)."""
    bind = ShmBackend.bind

    def wrongly(self, call, algorithm, group):
        def run(*operands, right=bind(self, call, algorithm, group)):  # noqa: B008
            right(*operands)
            if is_due(call) and call.op == "all_reduce" and rank() == 1:
                operands[1].view(-1)[-1] += 1

        return run

    return mock.patch.object(ShmBackend, "bind", wrongly)


def with_a_wrong_provider(cache):
    with flawed(lambda call: call.rows == 64):
        return start(cache)[0]


def test_a_provider_that_is_wrong_in_it_is_not_used(cpu, tmp_path):
    assert cpu(2).run(with_a_wrong_provider, tmp_path) == [["gloo:native"] * 4] * 2
    assert not list(tmp_path.iterdir())


def on_trial():
    calls = iter(range(1 << 30))
    with configured():
        check_mixed_calls(world_group(), ShmBackend(), None)
        with (
            flawed(lambda call: call.op == "all_reduce" and next(calls) == 900),
            pytest.raises(commkit.UnsupportedError, match="rank 1: 1 of 3000 calls"),
        ):
            check_mixed_calls(world_group(), ShmBackend(), None)


def test_the_long_self_test_finds_one_wrong_call_in_thousands(cpu):
    cpu(3).run(on_trial)


@mock.patch.object(calibration, "is_busy", lambda group: False)
def by_the_real_clock(cache):
    with configured(calibrate="on", cache_dir=cache):
        commkit.prepare(max_tokens=8, hidden_size=64, dtype=torch.bfloat16)
        x = full(1)
        if x.is_cuda:
            graph, total = captured(lambda: commkit.all_reduce(x))
            graph.replay()
            assert total[0] == 2
        return str(commkit.explain("all_reduce", (8, ROW), torch.bfloat16)).splitlines()[0]


def test_prepare_calibrates(ranks, tmp_path):
    first, second = ranks(2).run(by_the_real_clock, tmp_path)
    assert first == second and first.endswith("us measured")
