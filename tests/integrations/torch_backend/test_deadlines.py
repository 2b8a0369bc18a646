"""A peer is late or dead. Each wait here would last COMMKIT_TIMEOUT, or for ever, if it failed."""

import os
import signal
import threading
from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist
from helpers import rank, run_on_two_ranks

import commkit
from integrations.torch_backend.groups import numbers, ours, rank_1_comes_late

SECOND = timedelta(seconds=1)
NEVER = {"COMMKIT_TIMEOUT": "3000"}


def by_the_groups_timeout():
    with mock.patch.dict(os.environ):
        del os.environ["COMMKIT_TIMEOUT"]
        with ours(timeout=timedelta(seconds=100)) as (group, _):
            dist.all_reduce(x := numbers(1), group=group)
            group.set_timeout(SECOND)
            with rank_1_comes_late():
                if rank() == 0:
                    work = dist.all_reduce(x, group=group, async_op=True)
                    with pytest.raises(commkit.CommTimeoutError, match=r"all_reduce.*after 1 s"):
                        work.wait(timedelta(seconds=50))
                    assert not work.is_success() and list(work.exception().missing_ranks) == [1]
                    with pytest.raises(RuntimeError, match="timed out"):
                        work.get_future().wait()


def test_a_groups_timeout_is_its_deadline(ranks):
    ranks(2).run(by_the_groups_timeout)


def by_new_groups_timeout():
    with mock.patch.dict(os.environ):
        del os.environ["COMMKIT_TIMEOUT"]
        with ours(timeout=3 * SECOND) as (group, _), rank_1_comes_late():
            if rank() == 0:
                with pytest.raises(commkit.CommTimeoutError, match="within 3 s"):
                    dist.all_reduce(numbers(1), group=group)


def test_so_is_the_timeout_that_it_is_made_with(cpu):
    cpu(2).run(by_new_groups_timeout)


def impatient():
    with ours() as (group, _):
        dist.all_reduce(x := numbers(1), group=group)
        with rank_1_comes_late():
            work = dist.all_reduce(x, group=group, async_op=True)
            if rank() == 0:
                with pytest.raises(commkit.CommTimeoutError, match=r"after 0\.1 s"):
                    work.wait(SECOND / 10)
        work.wait()
        return x.item()


def test_a_wait_that_times_out_leaves_the_call_running(ranks):
    assert ranks(2).run(impatient) == [4, 4]


def barrier_alone():
    with ours() as (group, _), rank_1_comes_late():
        if rank() == 0:
            options = dist.BarrierOptions()
            options.timeout = SECOND
            with pytest.raises(commkit.CommTimeoutError, match="barrier"):
                group.barrier(options).wait()


def test_a_barriers_own_timeout(cpu):
    cpu(2).run(barrier_alone)


def aborted():
    with mock.patch.dict(os.environ, NEVER), ours() as (group, _):
        dist.all_reduce(x := numbers(1), group=group)
        with rank_1_comes_late():
            if rank() == 0:
                work = dist.all_reduce(x, group=group, async_op=True)
                group.abort()
                x.tolist()
                with pytest.raises(commkit.CommError, match="aborted"):
                    work.wait()
                with pytest.raises(commkit.CommError, match="aborted"):
                    dist.all_reduce(x, group=group)


def test_abort_ends_a_pending_call(ranks):
    ranks(2).run(aborted)


def interrupted(kind):
    with mock.patch.dict(os.environ, NEVER), ours() as (group, _):
        dist.all_reduce(x := numbers(1), group=group)
        with rank_1_comes_late():
            if rank() == 0:
                ignoring = signal.signal(signal.SIGINT, signal.default_int_handler)
                with pytest.raises(KeyboardInterrupt):
                    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
                    if kind == "barrier":
                        dist.barrier(group)
                    else:
                        dist.all_reduce(x, group=group, async_op=True).wait()
                signal.signal(signal.SIGINT, ignoring)
                group.abort()


@pytest.mark.parametrize("kind", ["barrier", "wait"])
def test_ctrl_c(cpu, kind):
    cpu(2).run(interrupted, kind)


START = """
start("world")
group = dist.new_group(backend="commkit")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4), process_group=group)
"""


@pytest.mark.parametrize("call", ["model(torch.ones(4)).sum().backward()", "dist.barrier(group)"])
def test_a_dead_peer_is_an_exception(tmp_path, call):
    program = f"""{START}
if rank == 1:
    os._exit(0)
try:
    {call}
except RuntimeError:
    print("raised")
"""
    assert run_on_two_ranks(program, tmp_path, **NEVER)[0][:2] == (0, "raised\n")


def test_exit_with_a_call_pending(tmp_path):
    program = f"""{START}
import time
if rank == 0:
    dist.all_reduce(torch.ones(1), group=group, async_op=True)
    dist.barrier(group, async_op=True)
    last_words.append(lambda: open(f"{{folder}}/left", "w").close())
while rank == 1 and not os.path.exists(f"{{folder}}/left"):
    time.sleep(0.05)
"""
    assert [status for status, _, _ in run_on_two_ranks(program, tmp_path, **NEVER)] == [0, 0]
