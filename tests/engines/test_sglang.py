"""The plug-in inside the released SGLang, on CPU tensors. `make test-engines` installs it."""

import importlib.util

import pytest
import torch
from helpers import rank

from commkit.testing import Ranks

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("sglang"), reason="needs SGLang")


def hooked():
    from sglang.srt.plugins import load_plugins
    from sglang.srt.plugins.hook_registry import HookRegistry

    load_plugins()
    return list(HookRegistry._hooks)


def test_it_is_inert_by_default():
    with Ranks(1, device="cpu") as ranks:
        assert ranks.run(hooked) == [[]]


def through_the_group_coordinator():
    from sglang.srt.distributed.parallel_state import init_model_parallel_group

    from commkit.group.membership import live_groups

    tp = init_model_parallel_group(
        [[0, 1]], rank(), "gloo", use_pynccl=False, use_custom_allreduce=True, group_name="tp"
    )
    assert live_groups(tp.cpu_group)[0].config.abort_on_timeout

    # Its all_reduce sends CPU tensors elsewhere, so these are the two steps that CUDA ones take.
    x = torch.full((3, 8), rank() + 1.0)
    with tp.ca_comm.capture():
        total = tp._all_reduce_out_place(x, tp._resolve_outplace_all_reduce_method(x))
    assert (total.unique().tolist(), x[0, 0]) == ([3], rank() + 1)
    name = type(tp.ca_comm).__name__
    tp.ca_comm.close()
    assert not live_groups()
    return name


def test_all_reduce_goes_through_commkit():
    with Ranks(2, device="cpu", env={"COMMKIT_SGLANG": "1"}) as ranks:
        ranks.run(hooked)
        assert ranks.run(through_the_group_coordinator) == ["CommkitAllReduce"] * 2
