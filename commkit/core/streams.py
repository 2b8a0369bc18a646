"""torch's current stream and its switch, without the look-ups that cost a small call most."""

import torch

from commkit.core import torch_private
from commkit.core.caches import BoundedDict

_by_handle: BoundedDict[tuple[int, int], torch.cuda.Stream] = BoundedDict(256)


def current_stream(device: torch.device) -> torch.cuda.Stream:
    return _current_on(device.index)


def _current_on(index: int) -> torch.cuda.Stream:
    key = index, torch_private.current_stream(index)
    return _by_handle.get(key) or _by_handle.keep(key, torch.cuda.current_stream(index))


class SwitchedTo:
    """Within the block, the stream and its device are the current ones."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream

    def __enter__(self) -> None:
        self._device = torch_private.current_device()
        self._before = _current_on(self._stream.device_index)
        torch.cuda.set_stream(self._stream)

    def __exit__(self, *error: object) -> None:
        torch.cuda.set_stream(self._before)
        if self._device != self._stream.device_index:
            torch.cuda.set_device(self._device)
