"""The backend that selects automatically."""

from typing import Any

from torch.distributed import ReduceOp

from commkit import ops
from commkit.backends.base import CommBackend
from commkit.group.group import Group


class AutoBackend(CommBackend):
    """Each op is the function of that name with `backend=None`."""

    name = "auto"

    def why_unavailable(self, group: Group) -> str | None:
        return None

    def all_reduce(self, tensor: Any, group: Any = None, op: Any = ReduceOp.SUM, **out: Any) -> Any:
        return ops.all_reduce(tensor, group, None, op, **out)

    def fused_all_reduce(
        self, tensor: Any, rank: int, group: Any, fusion_params: Any = None
    ) -> Any:
        return ops.fused_all_reduce(tensor, rank, group, None, fusion_params)

    def fused_reduce_scatter(
        self, tensor: Any, rank: int, group: Any, fusion_params: Any = None
    ) -> Any:
        return ops.fused_reduce_scatter(tensor, rank, group, None, fusion_params)

    def fused_all_gather(
        self, tensor: Any, rank: int, group: Any, dim: int = -1, fusion_params: Any = None
    ) -> Any:
        return ops.fused_all_gather(tensor, rank, group, dim, None, fusion_params)

    # In these, `backend` is the last positional argument, so the rest line up.
    all_gather = staticmethod(ops.all_gather)  # type: ignore[assignment]
    all_gather_into_tensor = staticmethod(ops.all_gather_into_tensor)
    reduce_scatter = staticmethod(ops.reduce_scatter)
    all_to_all_single = staticmethod(ops.all_to_all_single)
    token_all_gather = staticmethod(ops.token_all_gather)
    token_reduce_scatter = staticmethod(ops.token_reduce_scatter)
    fused_parallel_qknorm = staticmethod(ops.fused_parallel_qknorm)


_GLOBAL = AutoBackend()


def get_global_backend() -> CommBackend:
    """The process's one automatic backend."""
    return _GLOBAL
