"""The rows of several tensors side by side, so that one collective moves them all."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from commkit.core.call import PACKET_BYTES, Call, Runner
from commkit.core.shapes import Shape, round_up
from commkit.core.tensors import as_bytes


def row_bytes(x: Tensor) -> int:
    return math.prod(x.shape[1:]) * x.itemsize


def packed_width(widths: Iterable[int]) -> int:
    """Each part starts at a packet."""
    return sum([round_up(width, PACKET_BYTES) for width in widths])


def _pairs(packed: Tensor, tensors: Sequence[Tensor]) -> Iterable[tuple[Tensor, Tensor]]:
    start = 0
    for x in tensors:
        width = row_bytes(x)
        yield packed[: len(x), start : start + width], as_bytes(x).view(len(x), width)
        start += round_up(width, PACKET_BYTES)


def pack(tensors: Sequence[Tensor], rows: int) -> Tensor:
    """Packs contiguous tensors of up to `rows` rows. Padding is 0xFF, which is -1 as an id."""
    shape = rows, packed_width(map(row_bytes, tensors))
    packed = torch.full(shape, 0xFF, dtype=torch.uint8, device=tensors[0].device)
    for part, x in _pairs(packed, tensors):
        part.copy_(x)
    return packed


def gather_of_rows(widths: Sequence[int], counts: Shape) -> Call:
    """The part of a composition that `gather_rows` runs on, for rows of so many bytes."""
    ranks, columns = len(counts), packed_width(widths)
    return Call("token_all_gather", torch.uint8, ranks, sum(counts), columns, counts)


def gather_rows(
    gather: Runner, rows: int, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> None:
    """Gathers all inputs at once. This rank has `rows` rows, and inputs with fewer are padded."""
    own = pack(inputs, rows)
    whole = own.new_empty((len(outputs[0]), own.shape[1]))
    gather(own, whole)
    unpack(whole, outputs)


def unpack(packed: Tensor, tensors: Sequence[Tensor]) -> None:
    for part, x in _pairs(packed, tensors):
        x.copy_(part)
