"""Which windows a heap keeps, with stand-ins for the GPU's memory."""

from unittest import mock

import torch
from helpers import configured, rank

from commkit.cli.world import world_group
from commkit.memory import heap


def open_windows_by_step():
    """Rank 1 keeps its first tensor for four steps, and all others are dropped at the next."""
    windows, counts = [], []

    def new_window(group, nbytes):
        windows.append(window := mock.Mock(nbytes=nbytes, addresses=[0, 0]))
        return window

    with (
        configured(),
        mock.patch.object(heap, "VmmWindow", new_window),
        mock.patch.object(heap.cuda, "as_tensor", lambda address, nbytes, device, owner: owner),
        mock.patch.object(torch.cuda, "synchronize"),
    ):
        own = heap.Heap(world_group())
        held = {}
        for step in range(8):
            held["last"] = own.allocate(1 << 20)
            if step == 0 and rank() == 1:
                held["first"] = held["last"]
            if step == 4:
                held.pop("first", None)
            counts.append(sum(not window.close.called for window in windows))
        held.clear()
        own.close()
    return counts, all(window.close.called for window in windows)


def test_a_window_goes_once_every_rank_has_dropped_its_tensors(cpu):
    assert cpu(2).run(open_windows_by_step) == [([1, 2, 3, 3, 3, 2, 2, 2], True)] * 2
