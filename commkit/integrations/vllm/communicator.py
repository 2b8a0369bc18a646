"""vLLM's communicator, with the collectives of its tp, dp and ep groups on commkit."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from vllm import envs
from vllm.config import get_current_vllm_config_or_none
from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator
from vllm.logger import init_logger

import commkit
from commkit.core import config
from commkit.core.call import Call
from commkit.core.shapes import ceil_div
from commkit.group.group import Group
from commkit.integrations.engine import ON_PEER_MEMORY, adopt
from commkit.integrations.vllm import exemptions, fused_op, hooks
from commkit.integrations.vllm.overrides import overriding
from commkit.selection.router import router_of

_logger = init_logger("vllm.commkit")  # under vLLM's, so that it shows with its level and format


def _limits(ranks: int) -> tuple[torch.dtype, int, int]:
    """The model's dtype, the most tokens of a step, and the widest row: a shard of logits."""
    if (engine := get_current_vllm_config_or_none()) is None or engine.model_config is None:
        return torch.bfloat16, 8192, 8192
    model, tokens = engine.model_config, engine.scheduler_config.max_num_batched_tokens
    return (
        model.dtype,
        tokens,
        max(model.get_hidden_size(), ceil_div(model.get_vocab_size(), ranks)),
    )


@overriding
class CommkitCommunicator(CudaCommunicator):
    """Point-to-point calls and all other groups stay with vLLM and `pynccl_comm`."""

    def __init__(
        self, cpu_group: ProcessGroup, *args: object, unique_name: str = "", **kwargs: object
    ) -> None:
        kind = unique_name.split(":")[0]
        is_needed = exemptions.needs_vllms_all_reduce(get_current_vllm_config_or_none())
        # Under another name vLLM allocates none of its own all-reduce kernels' buffers.
        alias = f"commkit {unique_name}" if kind == "tp" and not is_needed else unique_name
        super().__init__(cpu_group, *args, unique_name=alias, **kwargs)
        self.unique_name, self._group = unique_name, None
        if self.world_size > 1 and (kind in ("tp", "dp") or (kind == "ep" and self.use_all2all)):
            self._group = self._adopt(kind)

    def _adopt(self, kind: str) -> Group:
        config.log.parent = _logger  # warnings of a stall belong in the engine's log
        if envs.VLLM_BATCH_INVARIANT:
            config.DEFAULTS["COMMKIT_DETERMINISTIC"] = "1"
        engine = get_current_vllm_config_or_none()
        if engine is not None and engine.parallel_config.disable_custom_all_reduce:
            config.RULED_OUT.update(ON_PEER_MEMORY)
        dtype, tokens, width = _limits(self.world_size)
        group, what = adopt(self.cpu_group, self.device, dtype, tokens, width), "collectives"
        if kind == "tp":
            fused_op.groups[self.unique_name] = self.cpu_group
            if eager_models := hooks("eager_models", "the fused norm of eager models"):
                eager_models.install(self.cpu_group)
                what += " and the fused norm"
                # Kimi's modules are too heavy to import for every model.
                if exemptions.architecture(engine).startswith(("KimiK3", "KimiLinear")):
                    hooks("kimi", "the fused norm of Kimi's latent MoE")
        if self.global_rank == 0:
            provider = router_of(group).choose(Call("all_reduce", dtype, group.size, 1, 8)).backend
            mode = ", deterministic" if group.config.deterministic else ""
            if group.config.wire != "full":
                mode += f", COMMKIT_WIRE={group.config.wire}"
            text = "commkit %s runs the %s group's %s on %s (%s%s)"
            _logger.info(text, commkit.__version__, kind, what, provider, group.topology, mode)
        return group

    def all_reduce(self, input_: Tensor) -> Tensor:
        if self._group is None:
            return super().all_reduce(input_)
        return commkit.all_reduce(input_, self.cpu_group)

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        if self._group is None:
            return super().all_gather(input_, dim)
        return commkit.all_gather(input_, self.cpu_group, dim)

    def all_gatherv(
        self, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> Tensor | list[Tensor]:
        if self._group is None or dim != 0:
            return super().all_gatherv(input_, dim, sizes)
        tensors = [input_] if isinstance(input_, Tensor) else input_
        if not sizes and len({len(x) for x in tensors}) != 1:
            return [self.all_gather(x, 0) for x in tensors]
        counts = sizes or [len(tensors[0])] * self.world_size
        if isinstance(input_, Tensor):
            return commkit.token_all_gather(input_, self.cpu_group, counts)
        return list(commkit.token_all_gather(tensors, self.cpu_group, counts))

    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Tensor:
        if self._group is None:
            return super().reduce_scatter(input_, dim)
        return self._scatter(input_, dim, None, None)

    def reduce_scatterv(
        self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> Tensor:
        if self._group is None:
            return super().reduce_scatterv(input_, dim, sizes)
        return self._scatter(input_, dim, sizes, None)

    def reduce_scatterv_into_output(
        self, input_: Tensor, output: Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> Tensor:
        if self._group is None:
            return super().reduce_scatterv_into_output(input_, output, dim, sizes)
        self._scatter(input_, dim, sizes, output.movedim(dim, 0))
        return output

    def _scatter(self, x: Tensor, dim: int, sizes: list[int] | None, out: Tensor | None) -> Tensor:
        counts = sizes or [x.shape[dim] // self.world_size] * self.world_size
        rows = commkit.token_reduce_scatter(x.movedim(dim, 0), self.cpu_group, counts, out=out)
        return rows.movedim(0, dim).contiguous()

    def custom_all_gather(self, input_: Tensor) -> Tensor | None:
        return self.all_gather(input_, 0) if self._group else None

    def custom_reduce_scatter(self, input_: Tensor) -> Tensor | None:
        return self.reduce_scatter(input_, 0) if self._group else None

    def suspend(self) -> None:
        super().suspend()
        if self._group:
            self._group.suspend()

    def resume(self) -> None:
        super().resume()
        if self._group:
            self._group.resume()

    def checkpoint_prepare(self) -> None:
        super().checkpoint_prepare()
        if self._group:
            self._group.suspend()

    def checkpoint_restore(self) -> None:
        super().checkpoint_restore()
        if self._group:
            self._group.resume()

    def destroy(self) -> None:
        if self._group:
            fused_op.groups.pop(self.unique_name, None)
            commkit.shutdown(self.cpu_group)
        self._group = None
        super().destroy()
