"""torch's current stream and its switch, without the look-ups that cost a small call most."""

import contextlib
from collections.abc import Iterator

import torch

from commkit.core import torch_private
from commkit.core.caches import BoundedDict

_by_handle: BoundedDict[tuple[int, int], torch.cuda.Stream] = BoundedDict(256)


def current_stream(device: torch.device) -> torch.cuda.Stream:
    key = device.index, torch_private.current_stream(device.index)
    return _by_handle.get(key) or _by_handle.keep(key, torch.cuda.current_stream(device))


@contextlib.contextmanager
def switched_to(stream: torch.cuda.Stream) -> Iterator[None]:
    device, before = torch_private.current_device(), current_stream(stream.device)
    torch.cuda.set_stream(stream)  # which also makes its device current
    try:
        yield
    finally:
        torch.cuda.set_stream(before)
        if device != stream.device_index:
            torch.cuda.set_device(device)
