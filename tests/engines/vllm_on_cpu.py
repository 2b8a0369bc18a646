"""Gets the released vLLM as far as its communicator, without a GPU."""

import sys
import types
from unittest import mock

import torch
from helpers import rank

ENV = {"COMMKIT_VLLM": "1", "VLLM_DISABLE_PYNCCL": "1"}


def chosen_platform(has_cuda=True):
    # vLLM's compiled kernels need a driver to load, and nothing here calls them.
    sys.modules["vllm._C_stable_libtorch"] = types.ModuleType("kernels")
    # Without a driver, vLLM's CUDA platform cannot ask for the GPU's architecture.
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    from vllm import platforms

    platforms.cuda_platform_plugin = lambda: "cuda" if has_cuda else None
    return platforms.resolve_current_platform_cls_qualname()


def coordinator(name, **options):
    from vllm.distributed import parallel_state
    from vllm.platforms import current_platform

    # Without a GPU, the coordinator must pick the CPU.
    with mock.patch.object(type(current_platform), "is_cuda_alike", lambda _: False):
        group = parallel_state.GroupCoordinator(
            [[0, 1]], rank(), "gloo", True, group_name=name, **options
        )
    group.use_custom_op_call = False  # vLLM registers those ops for CUDA tensors only
    return group
