"""What the copy engines need to take a message to host memory and one back, on every rank at once.

python benchmarks/host_link.py
"""

import ctypes
import functools
import os
import subprocess

import torch
import torch.distributed as dist

from commkit.cli.timing import time_graph
from commkit.cli.world import hardware
from commkit.testing import Ranks

TOKENS, HIDDEN = 2048, 7168
_NAME_BYTES = 8  # an NCCL transport starts with its name, and then says whom it can connect


@functools.cache
def keep_nccl_off_the_gpus_memory() -> None:
    """Makes NCCL honour NCCL_P2P_DISABLE=1 between ranks that share a GPU, where it does not.

    Its P2P transport gets the test of the NVLS transport, which connects no two ranks.
    """
    shares_a_gpu = torch.cuda.device_count() < dist.get_world_size()
    if not (shares_a_gpu and os.environ.get("NCCL_P2P_DISABLE") == "1"):
        return
    known = ctypes.cast(ctypes.CDLL(None).ncclGetVersion, ctypes.c_void_p).value or 0
    path = os.environ["LD_PRELOAD"]  # torch's own NCCL takes no two ranks on one GPU
    listing = subprocess.check_output(["nm", "--defined-only", "--demangle", path], text=True)
    offsets = {
        name.partition("(")[0]: int(offset, 16)
        for offset, _, name in (line.split(maxsplit=2) for line in listing.splitlines())
    }
    start = known - offsets["ncclGetVersion"]
    transport = start + offsets["p2pTransport"]
    if ctypes.string_at(transport, 3) != b"P2P":
        raise RuntimeError(f"{path} lays its transports out in another way than NCCL 2.32")
    ctypes.c_void_p.from_address(transport + _NAME_BYTES).value = start + offsets["nvlsCanConnect"]


def both_ways() -> str:
    sent, received = torch.empty(2, TOKENS, HIDDEN, dtype=torch.bfloat16, device="cuda")
    up, down = torch.empty(2, TOKENS, HIDDEN, dtype=torch.bfloat16, pin_memory=True)
    side = torch.cuda.Stream()

    def copy() -> None:
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            up.copy_(sent, non_blocking=True)
        received.copy_(down, non_blocking=True)
        torch.cuda.current_stream().wait_stream(side)

    return f"{hardware()}: {time_graph(copy).us:.0f} us for {TOKENS} bf16 tokens of {HIDDEN}"


if __name__ == "__main__":
    with Ranks(2, device="cuda") as ranks:
        print(ranks.run(both_ways)[0])
