"""The tensors of `commkit.empty`, which peers reach directly."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from commkit.core import cuda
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


class _Claim:
    """What a tensor and its views hold."""

    def __init__(self, lease: _Lease) -> None:
        self.lease = lease


class _Block(NamedTuple):
    window: VmmWindow
    lease: _Lease
    claims: weakref.WeakSet[_Claim]


class Heap(Resource):
    def __init__(self, group: Group) -> None:
        self._group = group
        self._blocks: dict[int, _Block] = {}  # by a number that is the same on all ranks
        self._last = -1
        self._used = 0  # of the last block
        HEAPS.append(self)

    @property
    def _windows(self) -> list[VmmWindow]:
        return [block.window for block in self._blocks.values()]

    def allocate(self, nbytes: int) -> torch.Tensor:
        """Collective. It first frees the windows in which no rank holds a tensor any more."""
        group = self._group
        claimed = [number for number, block in self._blocks.items() if block.claims]
        kept = set().union(*group.bootstrap.exchange("the tensors that are alive", claimed))
        self._blocks = {number: block for number, block in self._blocks.items() if number in kept}
        block = self._blocks.get(self._last)
        if block is None or self._used + nbytes > block.window.nbytes:
            window = VmmWindow(group, nbytes)
            block = _Block(window, _Lease(window, group.device), weakref.WeakSet())
            self._last, self._used = self._last + 1, 0
            self._blocks[self._last] = block
        address = block.window.addresses[group.rank] + self._used
        self._used += round_up(nbytes, _ALIGNMENT)
        claim = _Claim(block.lease)
        block.claims.add(claim)
        return cuda.as_tensor(address, nbytes, group.device, claim)

    def place_of(self, address: int) -> tuple[int, int] | None:
        """The block and offset of one of our addresses."""
        for number, block in self._blocks.items():
            offset = address - block.window.addresses[self._group.rank]
            if 0 <= offset < block.window.nbytes:
                return number, offset
        return None

    def locate(self, *tensors: Tensor) -> tuple[int, list[list[int]]]:
        """A hash of where the tensors lie, and each one's address on every rank."""
        places = [place for x in tensors if (place := self.place_of(x.data_ptr()))]
        assert len(places) == len(tensors)
        addresses = [
            [start + offset for start in self._blocks[number].window.addresses]
            for number, offset in places
        ]
        return hash(tuple(places)), addresses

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
        self._blocks.clear()


def heap_holding(tensors: Sequence[Tensor | None]) -> Heap | None:
    """The heap in which they all lie, if a kernel can take each as it is."""
    plain = [x for x in tensors if x is not None and is_dense(x) and not x.requires_grad]
    if not plain or len(plain) < len(tensors):
        return None
    for heap in HEAPS:
        if all(heap.place_of(x.data_ptr()) for x in plain):
            return heap
    return None
