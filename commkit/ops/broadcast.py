"""broadcast."""

from typing import NamedTuple

from torch import Tensor

from commkit.backends.base import BackendLike
from commkit.core.call import Call, Place, Runner, Shared
from commkit.core.checks import check_root, check_tensor, whole_number
from commkit.core.op import Composition, Described, InPlace, Inputs, Op, Output, Site, Traffic
from commkit.core.shapes import as_matrix
from commkit.dispatch.entry import run
from commkit.group.membership import GroupLike


class RootOptions(NamedTuple):
    root: int


def broadcast(
    tensor: Tensor,
    src: int,
    group: GroupLike = None,
    backend: BackendLike = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Returns the tensor of rank `src` of the group, with every bit kept.

    On the other ranks `tensor` only gives the shape and dtype. `out=tensor` works in place.
    `group` and `backend` are as in `all_reduce`.
    """
    options = RootOptions(whole_number("src", src))
    return run(BROADCAST, group, backend, (tensor,), (out,), options)[0]


class Broadcast(Op[RootOptions]):
    options_type = RootOptions

    def describe(self, place: Place, inputs: Inputs, options: RootOptions) -> Described:
        (x,) = inputs
        shape = tuple(check_tensor("tensor", x).shape)
        check_root("src", options.root, place.size)
        rows, columns = as_matrix(shape)
        shared = Shared(shape, root=options.root)
        call = Call(self.name, x.dtype, place.size, rows, columns, shared=shared)
        return call, (Output(shape, x.dtype, in_place=InPlace(0)),)

    def traffic(self, call: Call) -> Traffic:
        return Traffic(1, call.nbytes * (call.ranks - 1), fans_out=True)

    def compositions(self, call: Call) -> list[Composition]:
        """A gather in which only the root has rows."""
        counts = tuple(call.rows if rank == call.shared.root else 0 for rank in range(call.ranks))

        def build(site: Site, gather: Runner) -> Runner:
            shape, own = (call.rows, call.columns), counts[site.rank]
            return lambda x, out: gather(x.view(shape)[:own].clone(), out.view(shape))

        return [Composition([call.part("token_all_gather", counts=counts)], build, passes=1)]


BROADCAST = Broadcast("broadcast")
