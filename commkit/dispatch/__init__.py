"""The way from a public function to a provider: eager, or as a node of a compiled graph."""

from typing import TYPE_CHECKING, Any

from torch.compiler import is_compiling

from commkit.call import Place
from commkit.dispatch import eager, traced
from commkit.group.membership import GroupLike, identify
from commkit.selection.router import BackendLike

if TYPE_CHECKING:
    from commkit.ops.base import Op

__all__ = ["BackendLike", "GroupLike", "place", "run"]


def run(op: "Op", group: GroupLike, backend: BackendLike, args: tuple[object, ...]) -> Any:
    return (traced if is_compiling() else eager).run(op, group, backend, args)


def place(group: GroupLike) -> Place:
    return Place(*traced.locate(group)[1:]) if is_compiling() else identify(group).place
