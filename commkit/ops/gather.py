"""gather: an all-gather that one rank keeps. The root's link is the limit of both."""

import torch
from torch import Tensor

from commkit import dispatch, reference
from commkit.cases import Case, Problem, require_same_bits
from commkit.checks import check_root, whole_number
from commkit.dispatch import BackendLike, GroupLike
from commkit.ops.all_gather import AllGather
from commkit.ops.base import Function


def gather(
    tensor: Tensor, dst: int, group: GroupLike = None, dim: int = -1, backend: BackendLike = None
) -> Tensor | None:
    """On rank `dst` of the group, every rank's tensor joined along `dim`; None on the others."""
    place = dispatch.place(group)
    check_root("dst", dst := whole_number("dst", dst), place.size)
    whole = dispatch.run(_GATHER, group, backend, (tensor, whole_number("dim", dim), None))
    return whole if place.rank == dst else None


class Gather(AllGather):
    """A provider is asked for an all-gather, since a call does not carry the root."""

    provided = False

    def cases(self, ranks: int) -> list[Case]:
        return [Case(self.name, (9, 5), torch.int64), Case(self.name, (3, 1024), dim=0)]

    def perform(self, problem: Problem, rank: int, method: Function, group: object) -> object:
        return method(problem.inputs[rank], problem.ranks - 1, group, problem.call.detail)

    def expected(self, problem: Problem, rank: int) -> Tensor | None:  # type: ignore[override]
        return reference.gather(problem.inputs, problem.ranks - 1, problem.call.detail)[rank]

    def check(self, case: Case, result: Tensor | None, expected: Tensor | None) -> None:
        if result is not None and expected is not None:
            require_same_bits(f"{case}", result, expected)
        elif result is not expected:
            raise AssertionError(f"{case}: only the root gets a result")


_GATHER = Gather(gather)
