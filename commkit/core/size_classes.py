"""Size classes. A route and a kernel are chosen for a class, and serve every call in it."""

import math
from collections.abc import Hashable, Iterator
from functools import lru_cache
from typing import NamedTuple

from commkit.core.call import PACKET_BYTES, Call, Own, Shared
from commkit.core.shapes import ceil_div


class Extent(NamedTuple):
    """The sizes that tell one class of a kind from another."""

    length: int  # of the longest shard: in rows if the op needs them, and otherwise in packets
    owners: int  # the ranks that have a shard, rounded up to a power of two
    is_ragged: bool


def _class_of(size: int) -> int:
    """Rounds up to three significant bits: four classes for each doubling."""
    shift = (size >> 3).bit_length()
    return -(-size >> shift) << shift


def _extent(call: Call) -> Extent:
    length, owners, is_ragged = call.rows, 1, False
    if call.counts:
        length = max(call.counts)
        full_shards = ceil_div(call.rows, length or 1)
        owners = min(call.ranks, 1 << (full_shards - 1).bit_length())
    if not call.traits.needs_rows:
        row_bytes = call.columns * call.dtype.itemsize
        is_ragged = bool(call.stripe or row_bytes % PACKET_BYTES) and call.is_ragged
        length = ceil_div(length * row_bytes, PACKET_BYTES)
    return Extent(_class_of(length), owners, is_ragged)


def class_key(call: Call) -> Hashable:
    """A value that is equal for the calls of one class, and is quicker made than `size_class`."""
    return (
        _extent(call),
        call.op,
        call.dtype,
        call.ranks,
        call.columns if call.traits.needs_rows else 0,
        bool(call.counts),
        bool(call.stripe),
        call.widths,
        call.reduce_op,
        call.fusion,
        call.direct,
        call.wide_weights,
        call.has_splits,
    )


def _largest(call: Call, extent: Extent) -> Call:
    """The call of the same kind in which the first ranks have full shards, and the others none."""
    length, columns = extent.length, call.columns
    if not call.traits.needs_rows:
        length, columns = length * call.pack, 1
        if extent.is_ragged:
            length = max(0, length - 1)
    counts = (length,) * extent.owners + (0,) * (call.ranks - extent.owners)
    a_row_each = (1,) * call.ranks if call.has_splits else ()
    return call._replace(
        rows=length * extent.owners,
        columns=columns,
        counts=counts if call.counts else (),
        stripe=length if call.stripe else 0,
        origin=None,
        shared=Shared(),
        own=Own(sent=a_row_each, received=a_row_each),
    )


@lru_cache(256)
def size_class(call: Call) -> Call:
    """The largest call of the same class, which stands for it."""
    return _largest(call, _extent(call))


def largest_of_kind(call: Call, rows: int, elements: int) -> Call:
    """One call for all of a kind: with `rows` a rank if the op needs rows, or else `elements`."""
    needs_rows = call.traits.needs_rows
    length = rows if needs_rows else ceil_div(elements, call.pack)
    largest = _largest(call, Extent(_class_of(length), len(call.counts) or 1, is_ragged=False))
    if needs_rows:
        return largest
    unit = 1 if _may_be_ragged(call) else call.pack
    counts = tuple(count // unit for count in largest.counts)
    return largest._replace(rows=largest.rows // unit, columns=unit, counts=counts)


def _may_be_ragged(call: Call) -> bool:
    return not call.traits.needs_rows and math.gcd(call.columns, call.stripe) % call.pack != 0


def size_classes_up_to(call: Call) -> Iterator[Call]:
    """The class of every call like this one with at most as many rows, however they are split."""
    is_uneven = bool(call.counts) and call.traits.takes_uneven_rows
    most = _extent(call._replace(counts=()) if is_uneven else call).length
    spreads = {min(call.ranks, 1 << n) for n in range(call.ranks.bit_length() + 1)}
    for owners in sorted(spreads) if is_uneven else [len(call.counts) or 1]:
        length = 1
        # Rounding makes a class less than three times as large as a call in it.
        while length <= most and not (is_uneven and length * owners > 3 * most):
            yield _largest(call, Extent(length, owners, is_ragged=False))
            if _may_be_ragged(call):
                yield _largest(call, Extent(length, owners, is_ragged=True))
            length = _class_of(length + 1)
