"""send and recv: a broadcast on the group of one pair, whose rank 0 is the sender."""

from typing import ClassVar, NamedTuple

from torch import Tensor

from commkit.backends.base import BackendLike
from commkit.core.call import Call, Place
from commkit.core.checks import check_tensor, whole_number
from commkit.core.op import Composition, Described, Inputs, Op, Traffic
from commkit.dispatch.entry import run
from commkit.group.membership import GroupLike
from commkit.ops.broadcast import BROADCAST, RootOptions


class PeerOptions(NamedTuple):
    peer: int


def send(tensor: Tensor, dst: int, group: GroupLike = None, backend: BackendLike = None) -> None:
    """Sends `tensor` to rank `dst` of the group, whose `recv` has the same shape and dtype.

    It may wait for that `recv`. The first call between two ranks sets them up, and no CUDA graph
    can capture it. `group` and `backend` are as in `all_reduce`.
    """
    # A root whose input is also its output writes nothing.
    run(SEND, group, backend, (tensor, tensor), (), PeerOptions(whole_number("dst", dst)))


def recv(out: Tensor, src: int, group: GroupLike = None, backend: BackendLike = None) -> Tensor:
    """Fills `out` with the next tensor that rank `src` of the group sends, and returns it."""
    return run(RECV, group, backend, (out,), (out,), PeerOptions(whole_number("src", src)))[0]


class _OnPair(Op[PeerOptions]):
    options_type = PeerOptions
    input_name: ClassVar[str]
    peer_name: ClassVar[str]

    def describe(self, place: Place, inputs: Inputs, options: PeerOptions) -> Described:
        x, peer = check_tensor(self.input_name, inputs[0]), options.peer
        if not 0 <= peer < place.size or (peer == place.rank and place.size > 1):
            raise ValueError(
                f"{self.peer_name} must be another rank within the group of {place.size}, "
                f"not {peer}"
            )
        call, outputs = BROADCAST.describe(Place(0, 2), (x,), RootOptions(0))
        return call, outputs[: len(self.output_names)]

    def traffic(self, call: Call) -> Traffic:
        return BROADCAST.traffic(call)

    def compositions(self, call: Call) -> list[Composition]:
        return BROADCAST.compositions(call)

    def pair(self, place: Place, options: PeerOptions) -> tuple[int, int]:
        if place.size == 1:
            raise ValueError(f"{self.name} needs a group with another rank")
        return (place.rank, options.peer) if self.name == "send" else (options.peer, place.rank)


class Send(_OnPair):
    input_name, peer_name = "tensor", "dst"
    output_names = ()


class Recv(_OnPair):
    input_name, peer_name = "out", "src"


SEND = Send("send")
RECV = Recv("recv")
