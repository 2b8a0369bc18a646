"""The tensors of `commkit.empty`, which peers reach directly."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from commkit.core import cuda
from commkit.core.call import Call
from commkit.core.shapes import round_up
from commkit.core.tensors import is_dense
from commkit.group.group import Group, is_capturing
from commkit.group.resource import Resource
from commkit.memory.vmm import VmmWindow

_ALIGNMENT = 512
HEAPS: list["Heap"] = []
_unreferenced: list[tuple[VmmWindow, torch.device]] = []  # until no graph is being captured


class _Lease:
    """A window lives as long as this, which its heap and each of its tensors hold."""

    def __init__(self, window: VmmWindow, device: torch.device) -> None:
        weakref.finalize(self, _free, window, device).atexit = False


def _free(window: VmmWindow, device: torch.device) -> None:
    _unreferenced.append((window, device))
    while _unreferenced and not is_capturing(device):
        window, device = _unreferenced.pop()
        torch.cuda.synchronize(device)
        window.close()


class Heap(Resource):
    def __init__(self, group: Group) -> None:
        self._group = group
        self._windows: list[VmmWindow] = []
        self._leases: list[_Lease] = []
        self._used = 0  # of the last window
        HEAPS.append(self)

    def allocate(self, nbytes: int) -> torch.Tensor:
        """Collective."""
        if not self._windows or self._used + nbytes > self._windows[-1].nbytes:
            self._windows.append(VmmWindow(self._group, nbytes))
            self._leases.append(_Lease(self._windows[-1], self._group.device))
            self._used = 0
        address = self._windows[-1].addresses[self._group.rank] + self._used
        self._used += round_up(nbytes, _ALIGNMENT)
        return cuda.as_tensor(address, nbytes, self._group.device, self._leases[-1])

    def place_of(self, address: int) -> tuple[int, int] | None:
        """The window and offset of one of our addresses."""
        for index, window in enumerate(self._windows):
            offset = address - window.addresses[self._group.rank]
            if 0 <= offset < window.nbytes:
                return index, offset
        return None

    def locate(self, call: Call, *tensors: Tensor) -> tuple[int, list[list[int]]]:
        """A hash of the call and of where the tensors lie, and each one's address on every rank."""
        places = [place for x in tensors if (place := self.place_of(x.data_ptr()))]
        assert len(places) == len(tensors)
        kind = *f"{call.op} {call.dtype}".encode(), call.numel, call.counts, call.widths
        addresses = [
            [start + offset for start in self._windows[index].addresses] for index, offset in places
        ]
        return hash((*places, *kind)), addresses

    def device_bytes(self) -> int:
        return sum(window.device_bytes() for window in self._windows)

    def suspend(self) -> None:
        for window in self._windows:
            window.suspend()

    def resume(self) -> None:
        try:
            for window in self._windows:
                window.resume()
        except BaseException:
            self.suspend()
            raise

    def close(self) -> None:
        HEAPS.remove(self)
        self._windows.clear()
        self._leases.clear()


def heap_holding(tensors: Sequence[Tensor | None]) -> Heap | None:
    """The heap in which they all lie, if a kernel can take each as it is."""
    plain = [x for x in tensors if x is not None and is_dense(x) and not x.requires_grad]
    if not plain or len(plain) < len(tensors):
        return None
    for heap in HEAPS:
        if all(heap.place_of(x.data_ptr()) for x in plain):
            return heap
    return None
