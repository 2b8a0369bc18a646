"""How a process that has used commkit ends, with no call of `shutdown`."""

from helpers import run_on_two_ranks

from commkit.group.failures import ABORT_STATUS


def test_a_second_world_and_a_quiet_end(tmp_path):
    program = "start(0); add(); dist.destroy_process_group(); start(1); add()"
    assert run_on_two_ranks(program, tmp_path) == [(0, "", "")] * 2


def test_abort_when_a_peer_has_left(tmp_path):
    program = "start(0); add(); rank == 1 or add()"
    stayed, left = run_on_two_ranks(program, tmp_path, COMMKIT_ON_TIMEOUT="abort")
    assert stayed[0] == ABORT_STATUS and "lost a peer" in stayed[2]
    assert left == (0, "", "")


WORKERS = """
import pathlib, time
os.environ["COMMKIT_BACKEND"] = "gloo"

def workers():
    names = []
    for thread in pathlib.Path("/proc/self/task").iterdir():
        try:
            names.append((thread / "comm").read_text())
        except OSError:  # it has ended
            pass
    return names.count("pt_gloo_runloop\\n")

def await_workers(count):
    # A thread names itself after it starts, and stays listed a moment after it is joined.
    deadline = time.monotonic() + 10
    while workers() != count and time.monotonic() < deadline:
        time.sleep(0.01)
    print(workers())

start(0)
await_workers(2)
add()
await_workers(4)
last_words.append(lambda: await_workers(2 * dist.is_initialized()))
"""


def test_no_gloo_thread_of_ours_meets_the_interpreters_end(tmp_path):
    """One that releases a tensor then takes the GIL, and the process dies of SIGABRT."""
    assert run_on_two_ranks(WORKERS, tmp_path) == [(0, "2\n4\n2\n", "")] * 2


def test_nor_after_a_failure(tmp_path):
    stayed, _ = run_on_two_ranks(WORKERS + "rank == 1 or add()", tmp_path)
    assert stayed[:2] == (1, "2\n4\n2\n") and "CommTimeoutError" in stayed[2]


def test_nor_one_of_a_group_that_the_program_has_destroyed(tmp_path):
    program = """
for group in (dist.group.WORLD, dist.new_group()):
    commkit.all_reduce(torch.ones(1), group)
    commkit.dispatch.traced._name_of(group, 0)  # as tracing does
del group
dist.destroy_process_group()
"""
    assert run_on_two_ranks(WORKERS + program, tmp_path) == [(0, "2\n4\n0\n", "")] * 2


def test_calls_from_a_later_exit_handler(tmp_path):
    program = "start(0); add(); last_words += [add] if rank else [commkit.shutdown]"
    shut_down, added = run_on_two_ranks(program, tmp_path)
    assert shut_down == (0, "", "")
    assert "CommError: commkit has closed, as the process is exiting" in added[2]


def test_a_forked_child_leaves_its_parents_group_alone(tmp_path):
    program = """
import signal
start(0); add()
if not (child := os.fork()):
    signal.alarm(30)
    last_words.append(lambda: os._exit(3))
    sys.exit()
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
add()
"""
    assert [ended[:2] for ended in run_on_two_ranks(program, tmp_path)] == [(0, "3\n")] * 2
