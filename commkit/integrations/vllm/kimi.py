"""Kimi's latent MoE calls FlashInfer itself. Importing this sends it to the shared helper."""

from torch import Tensor
from torch.nn import Module
from vllm.models.common.ops import fused_allreduce_rms_norm as plain
from vllm.models.kimi_k3.nvidia.latent_moe_runner import LatentMoERunner

from commkit.integrations.vllm.overrides import require_alike


def allreduce_norm_latent_out(self: LatentMoERunner, hidden_states: Tensor, norm: Module) -> Tensor:
    if self.moe_config.tp_size == 1:  # the experts are whole, whatever the tp group's size
        return norm(hidden_states)
    return plain.fused_allreduce_rms_norm(hidden_states, None, norm)[0]


require_alike(allreduce_norm_latent_out, LatentMoERunner.allreduce_norm_latent_out)
LatentMoERunner.allreduce_norm_latent_out = allreduce_norm_latent_out
