"""What watches calls. Each observer wraps a runner once, when its route is made."""

import logging
import os
from collections.abc import Callable

import torch
from torch import Tensor

from commkit.core import torch_private
from commkit.core.call import Call, Runner
from commkit.core.config import log
from commkit.core.op import Op
from commkit.core.signature import signature
from commkit.errors import MismatchError
from commkit.group.bootstrap import by_rank
from commkit.group.group import Group

UNDER_NSIGHT = "NVTX_INJECTION64_PATH" in os.environ and torch.backends.cuda.is_built()


def observed(runner: Runner, op: Op, call: Call, group: Group, label: Callable[[], str]) -> Runner:
    """`label` gives the provider and algorithm."""
    if log.isEnabledFor(logging.DEBUG):
        where = f"{group.name}, rank {group.ranks[group.rank]}"
        log.debug("%s: %s runs on %s", where, signature(call, op.function), label())
    if group.config.check:
        runner = _compared(runner, group, f"{signature(call)} on {label()}")
    if UNDER_NSIGHT or torch_private.is_profiling():
        runner = _in_range(runner, f"commkit::{op.function}")
    return runner


def _compared(runner: Runner, group: Group, text: str) -> Runner:
    def run(*operands: Tensor | None) -> None:
        calls = group.bootstrap.exchange("a call", text)
        if len(set(calls)) > 1:
            shown = by_rank(calls, group.ranks)
            raise group.report(
                MismatchError(f"ranks made different calls on {group.name}: {shown}")
            )
        runner(*operands)

    return run


def _in_range(runner: Runner, name: str) -> Runner:
    open_range = torch.cuda.nvtx.range if UNDER_NSIGHT else torch.profiler.record_function

    def run(*operands: Tensor | None) -> None:
        with open_range(name):
            runner(*operands)

    return run
