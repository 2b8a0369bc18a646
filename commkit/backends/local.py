"""A group of one rank, where there is nothing to send."""

from functools import partial

from torch import Tensor

from commkit.backends.built_in import BuiltIn
from commkit.core.call import Call, Runner
from commkit.core.numerics import reduce_in_order
from commkit.core.tensors import as_bytes
from commkit.group.group import Group


def _reduce(call: Call, x: Tensor, out: Tensor) -> None:
    out.copy_(reduce_in_order([x], call.reduce_op))


def _copy(call: Call, x: Tensor, out: Tensor) -> None:
    as_bytes(out).copy_(as_bytes(x))


class LocalBackend(BuiltIn):
    name = "local"
    natives = {"all_reduce": _reduce, "token_reduce_scatter": _reduce, "token_all_gather": _copy}

    def why_unavailable(self, group: Group) -> str | None:
        return None if group.size == 1 else "it serves groups of one rank"

    def estimate_us(self, call: Call, algorithm: str, group: Group) -> float | None:
        return 0.0

    def bind(self, call: Call, algorithm: str, group: Group) -> Runner:
        return partial(self.natives[call.op], call)
