"""A failure that has spoilt a result reaches the program, or ends it."""

import pytest
from helpers import run_on_two_ranks

from commkit.testing.mps import private_mps

SPOILT = """
import time
from commkit.group import failures, membership
failures._HEARING_SECONDS = 0.3
start(0)
add()
membership.live_groups()[0].fail(commkit.MismatchError("a kernel's report"), spoils_results=True)
"""
CATCH = """
try:
    add()
except commkit.MismatchError:
    pass
"""
GO_ON = "time.sleep(1.5); print('went on')"


@pytest.mark.parametrize(
    ("rest", "setting", "outcome"),
    [
        (GO_ON, "", (70, "")),
        ("", "", (70, "")),
        (CATCH + GO_ON, "", (0, "went on\n")),
        (GO_ON, "raise", (0, "went on\n")),
        (CATCH + GO_ON, "abort", (70, "")),
    ],
    ids=["unheard", "unheard at exit", "heard", "raise", "abort"],
)
def test_what_follows_a_spoilt_result(tmp_path, rest, setting, outcome):
    status, printed, errors = run_on_two_ranks(SPOILT + rest, tmp_path, COMMKIT_ON_TIMEOUT=setting)[
        0
    ]
    assert (status, printed) == outcome and "a kernel's report" in errors


ONLY_REPLAYS = """
import time
torch.cuda.set_device(rank % torch.cuda.device_count())
start(0)
xs = [torch.ones(8, device="cuda", dtype=t) for t in (torch.half, torch.bfloat16)]
graph = torch.cuda.CUDAGraph()
for x in xs:
    commkit.all_reduce(x)
with torch.cuda.graph(graph):
    commkit.all_reduce(xs[rank])
for _ in range(300):
    graph.replay()
    time.sleep(0.1)
print("went on")
"""


@pytest.mark.gpu
def test_a_program_that_only_replays_graphs_ends(tmp_path):
    with private_mps() as env:
        for status, printed, errors in run_on_two_ranks(ONLY_REPLAYS, tmp_path, on_gpu=True, **env):
            assert (status, printed) == (70, "") and "different calls" in errors
