"""send and recv: a broadcast on a link, the group of one pair in one direction."""

from collections.abc import Hashable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from commkit import dispatch, reference
from commkit.call import Call, Place, Shape
from commkit.cases import Case, Problem
from commkit.checks import check_tensor, whole_number
from commkit.dense import dense
from commkit.dispatch import BackendLike, GroupLike
from commkit.dispatch.eager import Bind
from commkit.fusions.params import FusionParams
from commkit.group.membership import Membership
from commkit.ops.base import Described, Function, Question, Zeros
from commkit.ops.broadcast import BROADCAST, Broadcast


def send(tensor: Tensor, dst: int, group: GroupLike = None, backend: BackendLike = None) -> None:
    """To rank `dst` of the group. It may wait for the `recv`."""
    dispatch.run(_SEND, group, backend, (tensor, whole_number("dst", dst), None))


def recv(out: Tensor, src: int, group: GroupLike = None, backend: BackendLike = None) -> Tensor:
    """Fills `out` from rank `src` of the group, and returns it."""
    return dispatch.run(
        _RECV, group, backend, (out, whole_number("src", src), check_tensor("out", out))
    )


class _OnLink(Broadcast):
    """In examples, each even rank sends to the next."""

    on_links = True

    def call(self, place: Place, shape: Shape, dtype: torch.dtype, peer: int) -> tuple[Call, Shape]:
        if not 0 <= peer < place.size or (peer == place.rank and place.size > 1):
            name = "dst" if self is _SEND else "src"
            raise ValueError(
                f"{name} must be another rank within the group of {place.size}, not {peer}"
            )
        return BROADCAST.call(Place(0, 2), shape, dtype, 0)

    def key(self, x: Tensor, peer: Hashable, out: Tensor | None) -> Hashable:
        return super().key(x, peer, out), peer

    def member(self, member: Membership, x: Tensor, peer: int, out: object) -> Membership:  # type: ignore[override]
        own = member.place.rank
        if peer == own:
            raise ValueError(f"{self.name} needs a group with another rank")
        return member.link(own, peer) if self is _SEND else member.link(peer, own)

    def detail(self, place: Place, question: Question) -> int:
        return (place.rank + 1) % place.size

    def prepared(self, case: Case, ranks: int, fusions: Sequence[FusionParams]) -> list[Call]:
        return []  # a link's first call prepares it for all sizes

    def cases(self, ranks: int) -> list[Case]:
        return [Case(self.name, (9, 37), torch.uint8), Case(self.name, (40, 4096))]

    def perform(self, problem: Problem, rank: int, method: Function, group: object) -> object:
        x, backend = problem.inputs[rank], problem.backend
        if rank % 2:
            return recv(torch.empty_like(x), rank - 1, group, backend)  # type: ignore[arg-type]
        if rank + 1 < problem.ranks:
            send(x, rank + 1, group, backend)  # type: ignore[arg-type]
        return x

    def expected(self, problem: Problem, rank: int) -> Tensor:
        return reference.recv(problem.inputs, rank // 2 * 2)

    def baseline(self, call: Call, zeros: Zeros, peers: dist.ProcessGroup | None) -> Function:
        whole, rank = zeros(call.numel), dist.get_rank()
        if rank % 2:
            return lambda: dist.recv(whole, rank - 1, peers)
        return lambda: rank + 1 < dist.get_world_size() and dist.send(whole, rank + 1, peers)


class Send(_OnLink):
    def key(self, x: Tensor, dst: Hashable, _: object) -> Hashable:
        return x.shape, x.dtype, x.device, dst

    def describe(self, place: Place, *args: object) -> Described:
        return super().describe(place, *args)._replace(results={})  # type: ignore[arg-type]

    def route(  # type: ignore[override]
        self, described: Described, bind: Bind, place: Place, x: Tensor, *_: object
    ) -> Function:
        run = bind(described.call, (x.shape,))
        return lambda x, dst, _: run(x := dense(x), x)  # a root leaves its input alone

    def trace(self, traced: Function, place: Place, *args: object) -> None:  # type: ignore[override]
        traced(*args)

    def results(self, run: Function, *args: object) -> list[Tensor]:
        run(*args)
        return []


_SEND, _RECV = Send(send, family=BROADCAST.name), _OnLink(recv, family=BROADCAST.name)
