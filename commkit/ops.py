"""The public collectives.

`group` is a tuple of global ranks, a ProcessGroup, or None for the world. `backend` is None for
automatic selection, "name", "name:algorithm" or a CommBackend. Inputs are left unchanged; the
result is a new tensor, or `out`.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling
from torch.distributed import ReduceOp

from commkit.api import eager, traced
from commkit.api.describe import check_tensor, reduce_op_name, token_counts
from commkit.api.describe_fused import check_fusion, check_rank, fusion_number
from commkit.call import split_evenly
from commkit.fusion import FusedOutput, FusionParams
from commkit.group.membership import GroupLike
from commkit.selection.router import BackendLike

_SUM = ReduceOp.SUM


def _mode() -> Any:
    return traced if is_compiling() else eager


def all_reduce(
    tensor: Tensor,
    group: GroupLike = None,
    backend: BackendLike = None,
    op: ReduceOp | ReduceOp.RedOpType = _SUM,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """The sum, or `op`, of `tensor` over the group. `out=tensor` works in place."""
    name = "SUM" if op is _SUM else reduce_op_name(op)
    return _mode().collective("all_reduce", tensor, group, backend, name, out)


def all_gather(
    tensor: Tensor,
    group: GroupLike = None,
    dim: int = -1,
    backend: BackendLike = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Every rank's tensor, joined along `dim` in rank order."""
    return _mode().collective("all_gather", tensor, group, backend, dim, out)


def all_gather_into_tensor(
    output: Tensor, input: Tensor, group: GroupLike = None, backend: BackendLike = None
) -> None:
    """Every rank's input, joined along dimension 0, in `output`."""
    output = check_tensor("output", output)
    _mode().collective("all_gather_into_tensor", input, group, backend, 0, output)


def reduce_scatter(
    tensor: Tensor,
    group: GroupLike = None,
    backend: BackendLike = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """This rank's equal part, along dimension 0, of the sum."""
    return _mode().collective("reduce_scatter", tensor, group, backend, 0, out)


def all_to_all_single(
    output: Tensor, input: Tensor, group: GroupLike = None, backend: BackendLike = None
) -> None:
    """Part r of `input`, along dimension 0, goes to rank r; part r of `output` comes from it."""
    output = check_tensor("output", output)
    _mode().collective("all_to_all_single", input, group, backend, 0, output)


def token_all_gather(
    tensor: Tensor,
    group: GroupLike,
    scattered_num_tokens: Sequence[int],
    backend: BackendLike = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Every rank's rows, of which rank r has `scattered_num_tokens[r]`."""
    counts = token_counts(scattered_num_tokens)
    return _mode().collective("token_all_gather", tensor, group, backend, counts, out)


def token_reduce_scatter(
    tensor: Tensor,
    group: GroupLike,
    scattered_num_tokens: Sequence[int],
    backend: BackendLike = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """This rank's `scattered_num_tokens[rank]` rows of the sum."""
    counts = token_counts(scattered_num_tokens)
    return _mode().collective("token_reduce_scatter", tensor, group, backend, counts, out)


def _fused(
    op: str,
    tensor: Any,
    rank: int,
    group: GroupLike,
    backend: BackendLike,
    params: Any,
    dim: int = 0,
) -> Any:
    if isinstance(params, FusionParams):
        if fusion_number(params):
            return _mode().fused(op, tensor, rank, group, backend, params)
        if params.moe is not None:
            return _mode().fused(op, tensor, rank, group, backend, params).reduced
    own_rank, size = _mode().rank_and_size(group)
    check_rank(rank, own_rank)
    if params is not None:
        check_fusion(op, params)
    if op == "fused_all_reduce":
        return all_reduce(tensor, group, backend)
    if op == "fused_all_gather":
        return all_gather(tensor, group, dim, backend)
    rows = tensor.shape[0] if check_tensor("tensor", tensor).dim() else 0
    return token_reduce_scatter(tensor, group, split_evenly(rows, size), backend)


def fused_all_reduce(
    tensor: Tensor | None,
    rank: int,
    group: GroupLike,
    backend: BackendLike = None,
    fusion_params: FusionParams | None = None,
) -> Tensor | FusedOutput:
    """All-reduce, with MoE before it and residual, RMSNorm and a quantiser after it."""
    return _fused("fused_all_reduce", tensor, rank, group, backend, fusion_params)


def fused_reduce_scatter(
    tensor: Tensor | None,
    rank: int,
    group: GroupLike,
    backend: BackendLike = None,
    fusion_params: FusionParams | None = None,
) -> Tensor | FusedOutput:
    """As `fused_all_reduce`, for this rank's rows alone: `T // W + (rank < T % W)` of them."""
    return _fused("fused_reduce_scatter", tensor, rank, group, backend, fusion_params)


def fused_all_gather(
    tensor: Tensor,
    rank: int,
    group: GroupLike,
    dim: int = -1,
    backend: BackendLike = None,
    fusion_params: FusionParams | None = None,
) -> Tensor | FusedOutput:
    """All-gather of rows `[q | kv | rest]`, with an RMSNorm of q and one of kv."""
    return _fused("fused_all_gather", tensor, rank, group, backend, fusion_params, dim)


def fused_parallel_qknorm(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    group: GroupLike = None,
    eps: float = 1e-6,
    backend: BackendLike = None,
) -> None:
    """RMSNorm of q and of k, each over its columns on all ranks together, in place."""
    _mode().qk_norm(q, k, q_weight, k_weight, group, eps, backend)
