"""Host memory for a large result of which a call writes only a few rows.

malloc gives such a block back to the system, so each call would pay a page fault for every page
that it writes. The last block to be dropped is kept instead.
"""

import math
import mmap
import weakref
from collections import deque

import torch
from torch import Tensor

from commkit.core.shapes import Shape

LEAST_BYTES = 1 << 20  # malloc reuses smaller blocks itself
_spare: deque[mmap.mmap] = deque(maxlen=1)


def allocate(shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
    """A contiguous CPU tensor, whose memory is not reused while any view of it lives."""
    nbytes = math.prod(shape) * dtype.itemsize
    try:
        memory = _spare.pop()
    except IndexError:
        memory = None
    if memory is None or len(memory) < nbytes:
        memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    held = memoryview(memory)[:nbytes]
    weakref.finalize(held, _spare.append, memory)
    return torch.frombuffer(held, dtype=dtype).resize_(shape)


def release() -> None:
    _spare.clear()
