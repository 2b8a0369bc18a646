"""Importing, preparing, suspending and shutting down."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import configured, full, rank, size

import commkit


def test_importing_starts_no_cuda_and_no_optional_package():
    optional = (
        "cuda",
        "triton",
        "pynvml",
        "flashinfer",
        "nvshmem",
        "vllm",
        "sglang",
        "torch._dynamo",
    )
    program = (
        "import sys, torch; before = set(sys.modules); import commkit;"
        f"assert not set({optional}) & (set(sys.modules) - before), set(sys.modules) - before;"
        "assert not torch.cuda.is_initialized(); assert 'gloo' in commkit.available_backends()"
    )
    subprocess.run([sys.executable, "-W", "error", "-c", program], check=True)


def test_a_call_before_init_says_what_to_do():
    with pytest.raises(commkit.CommError, match="init_process_group"):
        commkit.all_reduce(torch.ones(1))


def lifetime():
    with configured():
        assert commkit.memory_usage() == 0
        commkit.prepare(max_tokens=np.int64(3), hidden_size=64, dtype=torch.float32)
        x = commkit.empty((np.int64(4), 8), torch.float32).fill_(1)
        assert commkit.all_reduce(x, out=x)[0, 0] == size()
        with pytest.raises(commkit.MismatchError, match="shape"):
            commkit.empty((rank() + 1,), torch.float32)
        commkit.suspend()
        assert commkit.memory_usage() == 0
        with pytest.raises(commkit.CommError, match="resume"):
            commkit.all_reduce(full(1))
        commkit.resume()
        assert commkit.all_reduce(full(1))[0] == size()
        commkit.shutdown()
        commkit.shutdown()
        return commkit.all_reduce(full(1))[0].item()


def test_lifetime(ranks):
    assert ranks(2).run(lifetime) == [2, 2]
