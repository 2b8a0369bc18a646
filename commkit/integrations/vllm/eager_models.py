"""Models that skip torch.compile call FlashInfer through two helpers. These take their place."""

import functools
import sys
from collections.abc import Callable

from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import Module
from vllm import envs
from vllm.distributed.device_communicators import flashinfer_all_reduce
from vllm.model_executor.layers import fused_allreduce_gemma_rms_norm as gemma
from vllm.models.common.ops import fused_allreduce_rms_norm as plain

from commkit.integrations.engine import all_reduce_norm, can_fuse
from commkit.integrations.vllm.microbatches import handed_off
from commkit.integrations.vllm.overrides import require_alike

Helper = Callable[[Tensor, Tensor | None, Module], tuple[Tensor, Tensor]]
_group: list[ProcessGroup] = []  # the tp group, once there is one


def _on_commkit(theirs: Helper, weight_bias: float) -> Helper:
    def ours(hidden_states: Tensor, residual: Tensor | None, norm: Module) -> tuple[Tensor, Tensor]:
        weight = getattr(norm, "weight", None)
        is_partial = getattr(norm, "variance_size_override", None)
        # In that mode vLLM fuses nothing, and its text depends on how its own norm rounds.
        stays_theirs = envs.VLLM_BATCH_INVARIANT or is_partial
        if stays_theirs or weight is None or not can_fuse(hidden_states, weight, residual):
            return theirs(hidden_states, residual, norm)
        fields = {
            "norm_weight": weight.data,
            "eps": norm.variance_epsilon,
            "weight_bias": weight_bias,
        }
        with handed_off():
            out = all_reduce_norm(_group[0], hidden_states, residual=residual, **fields)
        return out.norm, out.residual

    ours.__name__ = theirs.__name__
    require_alike(ours, theirs)
    return functools.wraps(theirs)(ours)


_REPLACED: dict[Callable[..., object], Callable[..., object]] = {
    plain.fused_allreduce_rms_norm: _on_commkit(plain.fused_allreduce_rms_norm, 0.0),
    gemma.fused_allreduce_gemma_rms_norm: _on_commkit(gemma.fused_allreduce_gemma_rms_norm, 1.0),
    # Without FlashInfer's workspace, the helpers that also quantise fall back on those two.
    flashinfer_all_reduce.get_fi_ar_quant_workspace: lambda *_, **__: None,
}


def install(group: ProcessGroup) -> None:
    """Also in the modules that have imported the helpers already."""
    _group[:] = [group]
    for module in [
        module for name, module in list(sys.modules.items()) if name.startswith("vllm.")
    ]:
        for theirs, ours in _REPLACED.items():
            if vars(module).get(theirs.__name__) is theirs and "passes" not in module.__name__:
                setattr(module, theirs.__name__, ours)
