"""Ranks that disagree, stay away or die, on the CPU."""

import os
import time

import pytest
import torch
from helpers import configured, full, rank

import commkit
from commkit.selection import tuning


def differently(name, value):
    with (
        configured(**({name: value} if rank() == 1 else {})),
        pytest.raises(commkit.CommError) as caught,
    ):
        commkit.all_reduce(full(1))
    return type(caught.value), str(caught.value)


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        (
            "backend",
            "gloo",
            commkit.MismatchError,
            "COMMKIT_BACKEND (ranks 0, 2: unset; rank 1: gloo)",
        ),
        ("workspace_mb", 64, commkit.MismatchError, "COMMKIT_WORKSPACE_MB"),
        ("timeout", "soon", commkit.ConfigError, "COMMKIT_TIMEOUT='soon'"),
        ("tuning_file", "absent.json", commkit.ConfigError, "rank 1: cannot use the tuning file"),
    ],
)
def test_all_ranks_name_a_difference(cpu, name, value, error, message):
    for raised, text in cpu(3).run(differently, name, value):
        assert raised is error and message in text


def test_a_tuning_file_on_one_rank_only(cpu, tmp_path):
    row = {"op": "all_reduce", "backend": "gloo:native", "bytes": 1, "us": 1}
    tuning.store(path := tmp_path / "t.json", "3 ranks, CPU", [row])
    assert {raised for raised, _ in cpu(3).run(differently, "tuning_file", path)} == {
        commkit.MismatchError
    }


def corrected_setting():
    with configured(backend="glo"):
        with pytest.raises(commkit.ConfigError, match="Did you mean gloo"):
            commkit.all_reduce(full(1))
        os.environ["COMMKIT_BACKEND"] = "gloo"
        return commkit.all_reduce(full(1))[0].item()


def test_a_corrected_setting_needs_no_shutdown(cpu):
    assert cpu(2).run(corrected_setting) == [2, 2]


def another_version():
    from unittest import mock

    with mock.patch("commkit.group.group.__version__", f"0.{rank()}"):
        return differently("check", 0)[1]


def test_another_version(cpu):
    assert "commkit version (rank 0: 0.0; rank 1: 0.1)" in cpu(2).run(another_version)[0]


def checked_calls():
    with configured(check="on"):
        assert commkit.all_reduce(full(1))[0] == 2
        commkit.token_all_gather(full(1, rank() + 1), None, (1, 2))
        with pytest.raises(
            commkit.MismatchError, match=r"rank 0: all_reduce\(\[64\].*rank 1: all_gather"
        ):
            [commkit.all_reduce, commkit.all_gather][rank()](full(1))
        with pytest.raises(
            commkit.MismatchError, match=r"\[64\], torch.bfloat16.*\[32\], torch.float32"
        ):
            commkit.all_reduce(full(1, 32, torch.float32) if rank() else full(1))
        norm = commkit.FusionParams(1, norm_weight=full(1), eps=[1e-6, 1e-5][rank()])
        with pytest.raises(commkit.MismatchError, match=r"eps=1e-06.*eps=1e-05"):
            commkit.fused_all_reduce(full(1), rank(), None, None, norm)
        return commkit.all_reduce(full(1))[0].item()


def test_check_shows_each_ranks_call(cpu):
    assert cpu(2).run(checked_calls) == [2, 2]


def one_stays_away(at_set_up, backend):
    group = (2, 0, 1) if at_set_up else (2, 1, 0)
    with configured(timeout=3, backend=backend):
        if not at_set_up:
            commkit.all_reduce(full(1), group)
        if rank() == 1:
            return time.sleep(4)
        with pytest.raises(commkit.CommTimeoutError) as caught:
            commkit.all_reduce(full(1), group)
        commkit.shutdown()
        return caught.value.missing_ranks, commkit.all_reduce(full(rank()), (0, 2))[0].item()


@pytest.mark.parametrize(
    ("at_set_up", "backend", "missing"),
    [(True, "auto", [1]), (False, "gloo", []), (False, "shm", [1])],
)
def test_an_absent_rank_is_an_error_and_survivors_go_on(cpu, at_set_up, backend, missing):
    assert cpu(3).run(one_stays_away, at_set_up, backend) == [(missing, 2), None, (missing, 2)]


def descriptors_by_round():
    counts = []
    for _ in range(20):
        with configured():
            commkit.all_reduce(torch.ones(1))
        counts.append(len(os.listdir("/proc/self/fd")))
    return counts


def test_shutdown_leaks_no_descriptor(cpu):
    assert all(counts[-1] <= counts[0] for counts in cpu(2).run(descriptors_by_round))
