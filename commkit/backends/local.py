"""A group of one rank, where there is nothing to send."""

from commkit.backends.base import CommBackend
from commkit.call import Call, Kind, Runner
from commkit.group.group import Group
from commkit.numerics import reduce_in_order


class LocalBackend(CommBackend):
    name = "local"

    def why_unavailable(self, group: Group) -> str | None:
        return None if group.size == 1 else "it serves groups of one rank"

    def why_unsupported(self, call: Call, algorithm: str, group: Group) -> str | None:
        return "it has no fused kernels" if call.fusion or call.kind == Kind.QK_NORM else None

    def is_exact(self, call: Call, algorithm: str) -> bool:
        return True

    def estimate_us(self, call: Call, algorithm: str, group: Group) -> float | None:
        return 0.0

    def bind(self, call: Call, algorithm: str, group: Group) -> Runner:
        if call.adds:
            return lambda x, out: out.copy_(reduce_in_order([x], call.reduce_op))
        return lambda x, out: out.copy_(x.view(out.shape))
