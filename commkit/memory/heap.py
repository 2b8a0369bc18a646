"""The tensors of `commkit.empty`, which peers reach directly."""

import weakref

import torch

from commkit import cuda
from commkit.call import round_up
from commkit.dense import is_dense
from commkit.group.group import Group, Resource, is_capturing
from commkit.memory.vmm import VmmWindow

_ALIGNMENT = 512
_heaps: list["Heap"] = []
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
        _heaps.append(self)

    def allocate(self, nbytes: int) -> torch.Tensor:
        """Collective."""
        if not self._windows or self._used + nbytes > self._windows[-1].nbytes:
            self._windows.append(VmmWindow(self._group, nbytes))
            self._leases.append(_Lease(self._windows[-1], self._group.device))
            self._used = 0
        address = self._windows[-1].addresses[self._group.rank] + self._used
        self._used += round_up(nbytes, _ALIGNMENT)
        return cuda.as_tensor(address, nbytes, self._group.device, self._leases[-1])

    def locate(self, address: int) -> tuple[int, int] | None:
        """The window and offset of one of our addresses."""
        for index, window in enumerate(self._windows):
            if 0 <= (offset := address - window.addresses[self._group.rank]) < window.nbytes:
                return index, offset
        return None

    def on_every_rank(self, place: tuple[int, int]) -> list[int]:
        return [address + place[1] for address in self._windows[place[0]].addresses]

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
        _heaps.remove(self)
        self._windows.clear()
        self._leases.clear()


def heap_holding(*tensors: torch.Tensor) -> Heap | None:
    """The one in which they all lie, if they are dense."""
    for heap in _heaps:
        if all(is_dense(x) and heap.locate(x.data_ptr()) for x in tensors):
            return heap
    return None
