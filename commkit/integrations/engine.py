"""What the plug-ins share."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from commkit.core import config
from commkit.core.call import Call
from commkit.fusions.params import FusionOp, FusionParams, NormOutput
from commkit.group.group import Group
from commkit.group.membership import identify, with_group
from commkit.ops.fused import fused_all_reduce
from commkit.selection.router import router_of

ON_PEER_MEMORY = "ipc", "mnnvl", "triton_rsag", "nvshmem", "flashinfer"


def adopt(
    group: ProcessGroup, device: torch.device, dtype: torch.dtype, max_tokens: int, width: int
) -> Group:
    """Sets the group up before the engine measures free memory and sizes its KV cache.

    Sums and gathers of up to `max_tokens` rows of `width` are prepared now. Each other kind of
    call is prepared for all those sizes when the engine's warm-up first makes it.
    """
    config.DEFAULTS["COMMKIT_ON_TIMEOUT"] = "abort"  # replayed graphs make no call that could raise

    def work(live: Group) -> Group:
        ranks, router = live.size, router_of(live)
        rows = Call("all_gather", dtype, ranks, ranks, 8, (1,) * ranks)
        router.expect(max_tokens, max_tokens * width)
        router.prepare_like([rows.part("all_reduce", counts=()), rows, rows._replace(stripe=8)])
        live.in_use = True
        return live

    return with_group(identify(group), device, work)


def all_reduce_norm(group: ProcessGroup, x: Tensor, **fields: Any) -> NormOutput:
    params = FusionParams(FusionOp.RESIDUAL_RMS_NORM, **fields)
    return cast(NormOutput, fused_all_reduce(x, group.rank(), group, None, params))


def can_fuse(x: Tensor, weight: Tensor | None, residual: Tensor | None) -> bool:
    if (
        weight is None
        or weight.shape != x.shape[-1:]
        or weight.dtype not in (x.dtype, torch.float32)
    ):
        return False
    return residual is None or (residual.shape, residual.dtype) == (x.shape, x.dtype)
