"""Set-ups that do not finish, groups that go away, and stores that stop answering."""

import contextlib
import gc
import os
import random
import signal
import subprocess
import sys
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import bare_group, configured, device, full, rank, run_on_two_ranks

import commkit
from commkit.group.bootstrap import Bootstrap
from commkit.group.membership import live_groups
from commkit.testing import Ranks

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def total(group=None):
    return commkit.all_reduce(full(1), group)[0].item()


def alone_at_first(how, shuts_down):
    with configured(timeout=1 if how is commkit.CommTimeoutError else 30):
        if rank() == 0:
            if how is KeyboardInterrupt:
                signal.signal(signal.SIGALRM, signal.default_int_handler)
                signal.setitimer(signal.ITIMER_REAL, 0.3)
            with pytest.raises(how):
                total()
        dist.barrier()
        if shuts_down:
            commkit.shutdown()
        os.environ["COMMKIT_TIMEOUT"] = "30"
        return total()


@pytest.mark.parametrize("shuts_down", [True, False])
@pytest.mark.parametrize("how", [commkit.CommTimeoutError, KeyboardInterrupt])
def test_a_first_call_that_nobody_answered_can_be_made_again(cpu, how, shuts_down):
    assert cpu(2).run(alone_at_first, how, shuts_down) == [2, 2]


def interrupted_in_every_round(seed):
    """Each rank is interrupted a few times, before or after a round, and only calls again."""
    draw, real = random.Random(seed * 8 + rank()), Bootstrap.exchange
    left = [(draw.randint(1, 3), draw.random() < 0.5) for _ in range(draw.randint(0, 3))]

    def exchange(self, *args):
        if not left or self.round + 1 != left[-1][0]:
            return real(self, *args)
        if left.pop()[1] and self.round < 2:  # the third round is followed by gloo's own wait
            real(self, *args)
        raise KeyboardInterrupt

    with configured(timeout=30), mock.patch.object(Bootstrap, "exchange", exchange):
        while True:
            with contextlib.suppress(KeyboardInterrupt):
                return total()


def test_any_history_of_interrupts_ends_in_a_working_group(cpu):
    for seed in range(8):
        assert cpu(3).run(interrupted_in_every_round, seed) == [3] * 3


RESTARTED = """
import os, time, torch, torch.distributed as dist, commkit
attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
# torch's own gloo needs fresh keys. commkit gets a store that all attempts share.
fresh = dist.PrefixStore(str(attempt), store)
dist.init_process_group("gloo", store=fresh, rank=rank, world_size=2)
group = dist.ProcessGroup(store, rank, 2)
if rank == 1 and attempt == 0:
    time.sleep(1)
    os._exit(1)
if rank == 0 and attempt == 1:
    commkit.available_backends(group)
    os._exit(1)
print(f"attempt {attempt}: {commkit.all_reduce(torch.ones(1), group).item()}\\n", end="")
"""


def test_torchrun_restarts_after_crashes(tmp_path):
    (script := tmp_path / "main.py").write_text(RESTARTED)
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --max-restarts 3"
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "COMMKIT_TIMEOUT": "30"}
    command = [sys.executable, *torchrun.split(), "--nproc-per-node", "2", script]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=200)
    assert done.stdout == "attempt 2: 2.0\n" * 2, done.stderr[-3000:]


def usage():
    torch.distributed.barrier()
    free = torch.cuda.mem_get_info()[0] if device() == "cuda" else 0
    keys = sum("commkit" in key for key in dist.group.WORLD.get_group_store().list_keys())
    torch.distributed.barrier()
    return -free, keys, *(len(os.listdir(f"/proc/self/{what}")) for what in ("fd", "task"))


def rounds_of_groups(count):
    levels = []
    for _ in range(count):
        group = dist.new_group()
        assert total(group) == 2
        commkit.empty((8,), torch.uint8, group)
        assert not any("commkit" in key for key in keys_of(group))
        dist.destroy_process_group(group)
        assert commkit.memory_usage() == 0 and not live_groups()
        del group
        levels.append(usage())
    # A thread stays listed for a moment after it is joined, so each end takes its lowest level.
    first, last = (map(min, zip(*part, strict=True)) for part in (levels[2:7], levels[-5:]))
    assert all(after <= before for before, after in zip(first, last, strict=True)), levels[::10]


def keys_of(group):
    dist.barrier()
    keys = group.get_group_store().list_keys()
    dist.barrier()
    return keys


@pytest.mark.parametrize("kind", DEVICES)
def test_200_groups_are_freed_as_they_are_destroyed(kind):
    with Ranks(2, device=kind) as ranks:
        ranks.run(rounds_of_groups, 200)


def groups_that_go_away():
    with configured(timeout=20):
        made, bare, kept = (
            dist.new_group(),
            bare_group(),
            commkit.empty((8,), torch.float32).fill_(3),
        )
        assert [total(group) for group in (None, made, bare, (1, 0))] == [2] * 4
        commkit.shutdown(dist.group.WORLD)
        assert len(live_groups()) == 3 and kept.tolist() == [3] * 8
        commkit.suspend()
        del bare
        gc.collect()
        if rank() == 0:  # the other rank never resumes with it
            dist.destroy_process_group(made)
        else:
            commkit.shutdown(made)
        commkit.resume()
        assert len(live_groups()) == 1
        return total((1, 0)), total()


@pytest.mark.parametrize("kind", DEVICES)
def test_one_group_goes_and_the_others_stay(kind):
    with Ranks(2, device=kind) as ranks:
        assert ranks.run(groups_that_go_away) == [(2, 2)] * 2


def in_a_forked_child():
    total()
    if not (child := os.fork()):
        signal.alarm(20)
        try:
            total()
        except commkit.CommError as error:
            commkit.shutdown()
            os._exit(3 if "before a fork" in str(error) else 4)
        os._exit(5)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), total()


def test_a_forked_child_gets_an_error(cpu):
    assert cpu(2).run(in_a_forked_child) == [(3, 2)] * 2


HOST = """
import socket, sys, torch.distributed as dist
listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
store = dist.TCPStore("127.0.0.1", port, None, True, wait_for_workers=False,
                      master_listen_fd=listener.detach())
print(port, flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize(("fate", "cause"), [(signal.SIGSTOP, "frozen"), (signal.SIGKILL, "dead")])
def test_a_store_that_stops_answering(fate, cause, monkeypatch):
    monkeypatch.setenv("COMMKIT_TIMEOUT", "1")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOST], **pipes) as host:
        try:
            group = dist.ProcessGroup(dist.TCPStore("127.0.0.1", int(host.stdout.readline())), 0, 2)
            host.send_signal(fate)
            with pytest.raises(commkit.CommTimeoutError, match=cause):
                commkit.all_reduce(torch.ones(1), group)
        finally:
            host.kill()
    for thread in threading.enumerate():
        if thread.name == "commkit set-up":
            thread.join()


def test_a_route_does_not_outlive_its_world(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "0")  # or torch warns that the rank has changed
    program = """
start(0); add(); dist.destroy_process_group()
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
print(commkit.all_reduce(torch.ones(1)).item())
"""
    assert run_on_two_ranks(program, tmp_path) == [(0, "1.0\n", "")] * 2
