"""The plug-in inside the released vLLM, on CPU tensors. `make test-engines` installs it."""

import importlib.util
import sys
import types
from unittest import mock

import pytest
import torch
from helpers import rank

from commkit.testing import Ranks

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")


def chosen_platform():
    # vLLM's compiled kernels need a driver to load, and nothing here calls them.
    sys.modules["vllm._C_stable_libtorch"] = types.ModuleType("kernels")
    from vllm.platforms import resolve_current_platform_cls_qualname

    return resolve_current_platform_cls_qualname()


def test_it_is_inert_by_default():
    with Ranks(1, device="cpu") as ranks:
        assert "commkit" not in ranks.run(chosen_platform)[0]


def through_the_group_coordinator():
    from vllm.distributed import parallel_state
    from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator
    from vllm.platforms import current_platform

    from commkit.group.membership import live_groups

    # Without a GPU, the coordinator must pick the CPU, and vLLM's own kernels must stay off.
    parallel_state.set_custom_all_reduce(False)
    with mock.patch.object(type(current_platform), "is_cuda_alike", lambda _: False):
        tp = parallel_state.GroupCoordinator([[0, 1]], rank(), "gloo", True, group_name="tp")
    ours = tp.device_communicator
    assert isinstance(ours, CudaCommunicator) and ours.pynccl_comm is not None
    assert live_groups(tp.cpu_group)[0].config.abort_on_timeout

    tp.use_custom_op_call = False  # vLLM registers those ops for CUDA tensors only
    x = torch.arange(8.0).view(4, 2) + 10 * rank()
    total = 2 * torch.arange(8.0).view(4, 2) + 10
    assert torch.equal(tp.all_reduce(x), total)
    assert tp.all_gather(x, -1)[0].tolist() == [0, 1, 10, 11]
    assert torch.equal(tp.reduce_scatter(x, -1), total[:, rank(), None])
    rows = tp.reduce_scatterv(x, 0, [3, 1])
    assert torch.equal(tp.all_gatherv([rows], 0, [3, 1])[0], total)
    ours.suspend()
    assert live_groups(tp.cpu_group)[0].suspended
    ours.resume()
    assert torch.equal(tp.all_reduce(x), total)
    tp.destroy()
    assert not live_groups()
    return type(ours).__name__


def test_collectives_go_through_commkit():
    env = {"COMMKIT_VLLM": "1", "VLLM_DISABLE_PYNCCL": "1"}
    env |= {"VLLM_ALLREDUCE_USE_SYMM_MEM": "0", "VLLM_ALLREDUCE_USE_FLASHINFER": "0"}
    with Ranks(2, device="cpu", env=env) as ranks:
        assert ranks.run(chosen_platform)[0].endswith("CommkitPlatform")
        assert ranks.run(through_the_group_coordinator) == ["CommkitCommunicator"] * 2
