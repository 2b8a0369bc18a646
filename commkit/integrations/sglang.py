"""SGLang's plug-in: commkit as its custom all-reduce. It does nothing without COMMKIT_SGLANG=1."""

import contextlib

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

import commkit
from commkit.config import read_flag
from commkit.group.membership import close_groups
from commkit.integrations.engine import adopt

_DISPATCH = (
    "sglang.srt.distributed.device_communicators.custom_all_reduce.dispatch_custom_allreduce"
)


class CommkitAllReduce:
    """What SGLang's GroupCoordinator asks of its `ca_comm`."""

    disabled = False

    def __init__(self, group: ProcessGroup, device: torch.device) -> None:
        self._group = group
        adopt(group, torch.device(device))

    def should_custom_ar(self, input: Tensor) -> bool:
        return True

    def custom_all_reduce(self, input: Tensor) -> Tensor:
        return commkit.all_reduce(input, self._group)

    def capture(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()  # graphs need no buffers registered

    def close(self) -> None:
        close_groups(self._group)


def register() -> None:
    if read_flag("COMMKIT_SGLANG"):
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        HookRegistry.register(_DISPATCH, lambda *_, **__: CommkitAllReduce, HookType.REPLACE)
