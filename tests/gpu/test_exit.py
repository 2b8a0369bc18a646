"""A process that has used the GPU ends well with no call of `shutdown`."""

import pytest
from helpers import run_on_two_ranks

from commkit.testing.mps import private_mps

pytestmark = pytest.mark.gpu

PROGRAM = """
if torch.cuda.device_count() < 2:
    os.environ["NCCL_HOSTID"] = str(rank)
torch.cuda.set_device(rank % torch.cuda.device_count())
start(0)
x, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
commkit.all_reduce(x)
with torch.cuda.graph(graph):
    total = commkit.all_reduce(x)
graph.replay()
print(total[0].item())
"""


@pytest.mark.parametrize("backend", ["ipc", "nccl"])
def test_a_quiet_end_with_a_live_graph(backend, tmp_path):
    with private_mps() as env:
        env = env | {"COMMKIT_BACKEND": backend, "NCCL_SOCKET_IFNAME": "lo"}
        assert run_on_two_ranks(PROGRAM, tmp_path, on_gpu=True, **env) == [(0, "2.0\n", "")] * 2
