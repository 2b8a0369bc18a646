"""vLLM's pass manager, with commkit's fusion among its passes."""

import functools
from typing import TYPE_CHECKING

from torch.fx import Graph
from vllm.compilation.passes.fusion.add_rms_fusion import AddRMSNormFusionPass
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.compilation.passes.vllm_inductor_pass import VllmInductorPass
from vllm.config import set_current_vllm_config

from commkit.core.config import log
from commkit.integrations.vllm import fused_op
from commkit.integrations.vllm.overrides import overriding
from commkit.integrations.vllm.platform import fingerprint
from commkit.integrations.vllm.rewrite import count_sums, fuse_all

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class FuseAllReduceNorm(VllmInductorPass):
    @VllmInductorPass.time_and_log
    def __call__(self, graph: Graph) -> None:
        fused, sums = fuse_all(graph), count_sums(graph)
        log.debug("fused %d all-reduces with their norms, and left %d", fused, sums)
        if sums > 1 and not fused:  # the sum of the embeddings may have no norm after it
            self.warn_once("commkit finds no norm to fuse with this model's all-reduces")

    warn_once = staticmethod(functools.cache(log.warning))

    def uuid(self) -> str:
        return f"{fingerprint()} {sorted(fused_op.groups)}"


@overriding
class CommkitPassManager(PostGradPassManager):
    def configure(self, config: "VllmConfig") -> None:
        super().configure(config)
        if not isinstance(config.additional_config, dict):
            log.warning("commkit fuses no norm: additional_config cannot key vLLM's compile cache")
            return
        ours = [FuseAllReduceNorm(config)]
        if config.model_config is not None and config.model_config.using_transformers_backend():
            with set_current_vllm_config(config, check_compile=False):
                ours.insert(0, AddRMSNormFusionPass(config))  # such models add the residual apart
        # After the pass that drops idle views, and before any that would take the norm.
        first = int(bool(self.pass_config.eliminate_noops))
        self.passes[first:first] = ours
