"""What the ops share whose kernels can reach their peers' tensors from `commkit.empty`."""

from torch import Tensor

from commkit.call import Call
from commkit.group.group import Group
from commkit.kernels.kernel import Tiling
from commkit.memory.heap import Heap

DIRECT = "direct"


def if_ours(call: Call, group: Group, heap: Heap | None) -> Call:
    return call._replace(direct=True) if heap and heap is group.find(Heap) else call


def tiling(packets: int) -> Tiling:
    return Tiling(256, max(1, packets), blocks_per_sm=3)


def locate(group: Group, call: Call, *tensors: Tensor) -> tuple[int, list[list[int]]]:
    """A hash of the call and of where the tensors lie, and each one's address on every rank."""
    heap = group.find(Heap)
    assert heap
    places = [place for x in tensors if (place := heap.locate(x.data_ptr())) is not None]
    assert len(places) == len(tensors)
    kind = *f"{call.op} {call.dtype}".encode(), call.numel, call.counts, call.widths
    return hash((*places, *kind)), [heap.on_every_rank(place) for place in places]
