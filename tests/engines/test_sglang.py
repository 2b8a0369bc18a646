"""The plug-in inside the released SGLang, on CPU tensors. `make test-engines` installs it."""

import importlib.util
from unittest import mock

import pytest
import torch
from helpers import rank

from commkit import dispatch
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


def check_limits_of_the_fusion(tp):
    from sglang.srt.layers import flashinfer_comm_fusion
    from sglang.srt.layers.layer_boundary.residual import add_norm

    execution = mock.Mock(**{"comm.enforce_disable_flashinfer_allreduce_fusion": False})
    with (
        mock.patch.object(
            flashinfer_comm_fusion, "get_parallel", lambda: mock.Mock(attn_tp_group=tp)
        ),
        mock.patch.multiple(add_norm, get_exec=lambda: execution, uses_cutedsl_ar_fusion=bool),
    ):
        applies = [add_norm.flashinfer_ar_fusion_applies(tokens) for tokens in (0, 1, 2048, 2049)]
        assert applies == [False, True, True, False]
        execution.comm.enforce_disable_flashinfer_allreduce_fusion = True
        assert not add_norm.flashinfer_ar_fusion_applies(1)


def through_the_group_coordinator():
    from sglang.srt.distributed import parallel_state
    from sglang.srt.layers import flashinfer_comm_fusion

    from commkit.group.membership import live_groups

    tp = parallel_state.init_model_parallel_group(
        [[0, 1]], rank(), "gloo", use_pynccl=False, use_custom_allreduce=True, group_name="tp"
    )
    assert live_groups(tp.cpu_group)[0].config.on_failure == "abort"
    x = torch.full((3, 8), rank() + 1.0)
    assert not tp.ca_comm.should_custom_ar(x)  # only gloo would serve it

    tp.ca_comm._adopted.provider_for = lambda *_: "gloo"
    with mock.patch.object(dispatch.eager, "run", wraps=dispatch.eager.run) as run:
        # Its all_reduce sends CPU tensors elsewhere, so these are the steps that CUDA ones take.
        with tp.ca_comm.capture():
            total = tp._all_reduce_out_place(x, tp._resolve_outplace_all_reduce_method(x))
        assert (total.unique().tolist(), x[0, 0]) == ([3], rank() + 1)
        tp._all_gather_into_tensor(whole := torch.empty(6, 8), x)
        assert whole[:, 0].tolist() == [1, 1, 1, 2, 2, 2]
        assert tp._reduce_scatter_tensor(torch.empty(3, 8), whole)[0, 0] == 2 * (rank() + 1)
        assert tp.all_gatherv(x[: rank() + 1], [1, 2])[0][:, 0].tolist() == [1, 2, 2]
        # Under EP x TP, only SGLang knows over which group the experts' sum runs.
        with mock.patch("sglang.srt.layers.moe.utils.post_experts_reduction_group", lambda: tp):
            norm, residual = flashinfer_comm_fusion.flashinfer_allreduce_residual_rmsnorm(
                input_tensor=x,
                residual=total / 3,
                weight=total[0],
                eps=0.0,
                use_attn_tp_group=False,
            )
        assert (norm[0, 0], residual[0, 0]) == (3, 4)
    check_limits_of_the_fusion(tp)
    tp.ca_comm.close()
    assert not live_groups()
    return [call.args[0].name for call in run.call_args_list]


def test_collectives_and_the_norm_go_through_commkit():
    ops = ["all_reduce", "all_gather_into_tensor", "reduce_scatter", "token_all_gather"]
    with Ranks(2, device="cpu", env={"COMMKIT_SGLANG": "1", "COMMKIT_BACKEND": "gloo"}) as ranks:
        assert len(ranks.run(hooked)[0]) == 6
        assert ranks.run(through_the_group_coordinator) == [[*ops, "fused_all_reduce"]] * 2
