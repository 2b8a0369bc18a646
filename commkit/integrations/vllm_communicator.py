"""vLLM's communicator, with the collectives of its tensor-parallel group on commkit."""

from typing import Any

from torch import Tensor
from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator

import commkit
from commkit import lifetime
from commkit.group.membership import close_groups
from commkit.integrations.engine import adopt


class CommkitCommunicator(CudaCommunicator):
    """Point-to-point calls, expert all-to-all and other groups stay with vLLM and `pynccl_comm`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Every group would take a workspace, and this is the one that talks in each layer.
        self._ours = self.unique_name.split(":")[0] == "tp" and self.world_size > 1
        if self._ours:
            adopt(self.cpu_group, self.device)

    def all_reduce(self, input_: Tensor) -> Any:
        return (
            commkit.all_reduce(input_, self.cpu_group) if self._ours else super().all_reduce(input_)
        )

    def all_gather(self, input_: Tensor, dim: int = -1) -> Any:
        if not self._ours:
            return super().all_gather(input_, dim)
        return commkit.all_gather(input_, self.cpu_group, dim)

    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Any:
        if not self._ours:
            return super().reduce_scatter(input_, dim)
        return (
            commkit.reduce_scatter(input_.movedim(dim, 0), self.cpu_group)
            .movedim(0, dim)
            .contiguous()
        )

    def reduce_scatterv(self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None) -> Any:
        if not self._ours:
            return super().reduce_scatterv(input_, dim, sizes)
        if sizes is None:
            return self.reduce_scatter(input_, dim)
        rows = commkit.token_reduce_scatter(input_.movedim(dim, 0), self.cpu_group, sizes)
        return rows.movedim(0, dim).contiguous()

    def all_gatherv(
        self, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> Any:
        if not self._ours or dim != 0:
            return super().all_gatherv(input_, dim, sizes)
        if not isinstance(input_, Tensor):
            return [self.all_gatherv(x, dim, sizes) for x in input_]
        return commkit.token_all_gather(
            input_, self.cpu_group, sizes or [len(input_)] * self.world_size
        )

    def suspend(self) -> None:
        super().suspend()
        if self._ours:
            lifetime.suspend()

    def resume(self) -> None:
        super().resume()
        if self._ours:
            lifetime.resume()

    def destroy(self) -> None:
        if self._ours:
            close_groups(self.cpu_group)
        super().destroy()
