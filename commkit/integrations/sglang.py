"""SGLang's plug-in: its groups' collectives on commkit. It is inert without COMMKIT_SGLANG=1."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

import commkit
from commkit.core.config import read_flag
from commkit.integrations.engine import Adopted, all_reduce_norm, can_fuse

if TYPE_CHECKING:
    from sglang.srt.distributed.parallel_state import GroupCoordinator

# SGLang builds its groups before it knows the model. Beyond these sizes no kernel changes.
_MAX_TOKENS, _WIDTH = 32768, 32768
Pair = tuple[Tensor, Tensor]


class CommkitAllReduce:
    """What SGLang's GroupCoordinator asks of its `ca_comm`."""

    disabled = False

    def __init__(self, group: ProcessGroup, device: torch.device, **_: object) -> None:
        self.group = group
        self._adopted = Adopted(group, torch.device(device), torch.bfloat16, _MAX_TOKENS, _WIDTH)

    def takes(self, op: str, x: Tensor) -> bool:
        """Whether commkit has something better than SGLang's own fallback, for one rank's `x`."""
        return (
            not self.disabled
            and x.device == self._adopted.live.device
            and self._adopted.provider_for(op, x.numel(), x.dtype) is not None
        )

    def should_custom_ar(self, input: Tensor) -> bool:
        return self.takes("all_reduce", input)

    def custom_all_reduce(self, input: Tensor) -> Tensor:
        return commkit.all_reduce(input, self.group)

    def fused_allreduce_rmsnorm(
        self, x: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> Pair | None:
        if not (self.should_custom_ar(x) and can_fuse(x, weight, residual)):
            return None
        out = all_reduce_norm(self.group, x, residual=residual, norm_weight=weight.data, eps=eps)
        return out.norm, out.residual

    def capture(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()  # graphs need no buffers registered

    def close(self) -> None:
        commkit.shutdown(self.group)


def _ours(group: "GroupCoordinator") -> CommkitAllReduce | None:
    return group.ca_comm if isinstance(group.ca_comm, CommkitAllReduce) else None


def _all_gather(
    theirs: Callable[..., object], group: "GroupCoordinator", output: Tensor, input: Tensor
) -> object:
    if (ours := _ours(group)) and output.is_contiguous() and ours.takes("all_gather", input):
        commkit.all_gather_into_tensor(output.view(-1), input.flatten(), ours.group)
        return None
    return theirs(group, output, input)


def _reduce_scatter(
    theirs: Callable[..., Tensor], group: "GroupCoordinator", output: Tensor, input: Tensor
) -> Tensor:
    if (ours := _ours(group)) and output.is_contiguous() and ours.takes("reduce_scatter", output):
        commkit.reduce_scatter(input.flatten(), ours.group, out=output.view(-1))
        return output
    return theirs(group, output, input)


def _all_gatherv(
    theirs: Callable[..., list[Tensor]],
    group: "GroupCoordinator",
    input_: Tensor | list[Tensor],
    sizes: list[int] | None = None,
    output: Tensor | None = None,
) -> list[Tensor]:
    tensors = [input_] if isinstance(input_, Tensor) else input_
    # Ranks have different rows, so the answer for one row decides for all.
    if not (ours := _ours(group)) or not all(
        ours.takes("all_gather", x.new_empty(x.shape[1:])) for x in tensors
    ):
        return theirs(group, input_, sizes, output)
    counts = sizes or [len(tensors[0])] * group.world_size
    return [commkit.token_all_gather(x, ours.group, counts, out=output) for x in tensors]


def _fusion_applies(theirs: Callable[[int], bool], batch_size: int) -> bool:
    """Also where FlashInfer is missing, but within SGLang's own limits and switches."""
    from sglang.srt.layers.layer_boundary.residual import add_norm

    if not _ours(_fusion_group(use_attn_tp_group=True)):
        return theirs(batch_size)
    is_off = add_norm.get_exec().comm.enforce_disable_flashinfer_allreduce_fusion
    if is_off or add_norm.is_dp_attention_enabled() or add_norm.uses_cutedsl_ar_fusion():
        return False
    return 0 < batch_size <= add_norm.FUSE_ALLREDUCE_MAX_BATCH_SIZE


def _fusion_group(use_attn_tp_group: bool) -> "GroupCoordinator":
    from sglang.srt.layers.flashinfer_comm_fusion import resolve_fusion_group

    _, _, group = resolve_fusion_group(use_attn_tp_group=use_attn_tp_group)
    return group


def _norm(
    theirs: Callable[..., object],
    input_tensor: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    **rest: object,
) -> object:
    group = _fusion_group(bool(rest.get("use_attn_tp_group", True)))
    fused = (ours := _ours(group)) and ours.fused_allreduce_rmsnorm(
        input_tensor, residual, weight, eps
    )
    return fused or theirs(
        input_tensor=input_tensor, residual=residual, weight=weight, eps=eps, **rest
    )


_AROUND = {
    "distributed.device_communicators.custom_all_reduce.dispatch_custom_allreduce": (
        lambda *_, **__: CommkitAllReduce
    ),
    "distributed.parallel_state.GroupCoordinator._all_gather_into_tensor": _all_gather,
    "distributed.parallel_state.GroupCoordinator._reduce_scatter_tensor": _reduce_scatter,
    "distributed.parallel_state.GroupCoordinator.all_gatherv": _all_gatherv,
    "layers.layer_boundary.residual.add_norm.flashinfer_ar_fusion_applies": _fusion_applies,
    "layers.flashinfer_comm_fusion.flashinfer_allreduce_residual_rmsnorm": _norm,
}


def register() -> None:
    if read_flag("COMMKIT_SGLANG"):
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        for target, hook in _AROUND.items():
            HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)
