"""The int8 wire: each row in blocks of 128, with a byte for each element and a scale for a block.

Blocks lie in shards of equal length. A shard has all its blocks' codes, and then their scales.
"""

from typing import NamedTuple

import torch

from commkit.core.call import PACKET_BYTES, Call
from commkit.core.shapes import round_up

BLOCK = 128


class WireStep(NamedTuple):
    """One local pass from or to the wire."""

    blocks: int  # that it writes
    shard_blocks: int
    addends: int = 1  # shards that it sums


def shard_bytes(blocks: int) -> int:
    return round_up(blocks * (BLOCK + 4), PACKET_BYTES)


def has_int8_wire(call: Call) -> bool:
    return call.fusion.int8_wire if call.fusion else call.op == "all_reduce_int8"


def as_it_travels(call: Call) -> Call:
    """For the model: a call of as many bytes as this one puts on the wire."""
    return call._replace(dtype=torch.int8) if has_int8_wire(call) else call


def with_int8_wire(call: Call) -> Call:
    """One rank has no wire."""
    if call.ranks == 1:
        return call
    if call.fusion:
        return call._replace(fusion=call.fusion._replace(int8_wire=True))
    return call._replace(op="all_reduce_int8", direct=False)
