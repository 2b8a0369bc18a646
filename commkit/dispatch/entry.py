"""Where every public function hands its call over."""

from typing import Any

from torch.compiler import is_compiling

from commkit.backends.base import BackendLike
from commkit.core.call import Place
from commkit.core.op import DryRun, Inputs, Op, Options
from commkit.dispatch import eager, traced
from commkit.group.membership import GroupLike, identify


def run(
    op: Op[Options],
    group: GroupLike,
    backend: BackendLike,
    inputs: Inputs,
    outs: Inputs,
    options: Options,
) -> list[Any]:
    """The call's results: each is its `out`, a new tensor, or None if the call makes none."""
    if is_compiling():
        return traced.run(op, group, backend, inputs, outs, options)
    return eager.run(op, group, backend, inputs, outs, options)


def place_in(group: GroupLike) -> Place:
    if is_compiling():
        _, rank, size = traced.locate(group)
        return Place(rank, size)
    return group.place if isinstance(group, DryRun) else identify(group).place
