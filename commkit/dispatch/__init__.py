"""The way from a public function to a provider: eager, or as a node of a compiled graph."""

import os
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_compiling

from commkit._torch import is_profiling
from commkit.call import Place
from commkit.dispatch import eager, traced
from commkit.group.membership import GroupLike, identify
from commkit.selection.router import BackendLike

if TYPE_CHECKING:
    from commkit.ops.base import Op

__all__ = ["BackendLike", "GroupLike", "place", "run"]

_UNDER_NSIGHT = "NVTX_INJECTION64_PATH" in os.environ and torch.backends.cuda.is_built()
_range = torch.cuda.nvtx.range if _UNDER_NSIGHT else torch.profiler.record_function


def run(op: "Op", group: GroupLike, backend: BackendLike, args: tuple[object, ...]) -> Any:
    if is_compiling():
        return traced.run(op, group, backend, args)
    if _UNDER_NSIGHT or is_profiling():
        with _range(f"commkit::{op.name}"):
            return eager.run(op, group, backend, args)
    return eager.run(op, group, backend, args)


def place(group: GroupLike) -> Place:
    return Place(*traced.locate(group)[1:]) if is_compiling() else identify(group).place
