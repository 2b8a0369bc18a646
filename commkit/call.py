"""A call as all ranks see it alike, and its size class, which decides its route and kernel."""

import math
from collections.abc import Callable, Hashable, Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import torch

if TYPE_CHECKING:
    from commkit.fusions.epilogues import Epilogue
    from commkit.ops.base import Op

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
PACKET_BYTES = 16
OPS: dict[str, "Op"] = {}  # by the name of the public function; each Op adds itself

Shape = tuple[int, ...]
# Takes the op's operands, contiguous and 16-byte aligned, and fills the outputs among them.
Runner = Callable[..., object]
Binder = Callable[["Call"], Runner]  # for each call of one size class


class Place(NamedTuple):
    rank: int
    size: int


class Layout(NamedTuple):
    """Of a result."""

    shape: Shape
    dtype: torch.dtype
    column_major: bool = False  # of a matrix, with each column padded to four elements

    @property
    def strides(self) -> Shape:
        return (1, round_up(self.shape[0], 4)) if self.column_major else strides_of(self.shape)


class Header(NamedTuple):
    """A part of a kernel: a file of csrc/ and the constants that it asks for."""

    path: str
    constants: tuple[tuple[str, int | torch.dtype], ...] = ()
    refusal: str | None = None  # why the file cannot serve these constants


NO_SOURCE, NO_QUANTISER = Header("source/load"), Header("quant/none")


class Fusion(NamedTuple):
    """What of FusionParams decides the kernel."""

    source: Header
    epilogue: "Epilogue"
    quantiser: Header
    sharded: bool = False  # each rank norms its own rows between the two halves
    keep_reduced: bool = False


class Call(NamedTuple):
    op: str
    dtype: torch.dtype
    ranks: int
    rows: int  # of the whole matrix: what a scatter takes and a gather returns
    columns: int
    counts: tuple[int, ...] = ()  # the rows that each rank owns
    run: int = 0  # a gather along an inner dimension interleaves runs of this length
    widths: tuple[int, ...] = ()  # of a row's parts, where it has several
    reduce_op: str = "SUM"
    fusion: Fusion | None = None
    direct: bool = False  # the tensors come from commkit.empty
    wide_weights: bool = False  # a norm's weights are fp32, and its rows have 16 bits
    # No route or kernel depends on the rest, except on whether there are splits.
    splits: tuple[Shape, Shape] | tuple[()] = ()  # the rows that this rank sends and receives
    detail: int = 0  # the op's own argument, such as a dimension or a root
    early_signal: bool | None = None

    @property
    def operation(self) -> "Op":
        return OPS[self.op]

    @property
    def adds(self) -> bool:
        return OPS[self.op].adds

    @property
    def numel(self) -> int:
        return self.rows * self.columns

    @property
    def nbytes(self) -> int:
        return self.rows * self.columns * self.dtype.itemsize

    @property
    def pack(self) -> int:
        """The elements of a packet."""
        return PACKET_BYTES // self.dtype.itemsize

    @property
    def is_even(self) -> bool:
        return len(set(self.counts)) <= 1

    @property
    def is_ragged(self) -> bool:
        """Whether something that a kernel treats as a unit ends inside a packet."""
        rows = 1 if OPS[self.op].needs_rows else math.gcd(self.rows, *self.counts)
        unit = math.gcd(rows * self.columns, self.run, *self.widths)
        return unit * self.dtype.itemsize % PACKET_BYTES != 0

    def sizes(self) -> list[int]:
        """The elements that each rank owns."""
        return [count * self.columns for count in self.counts]

    def trades(self) -> tuple[list[int], list[int]]:
        """The elements that this rank sends to each and receives from each, in an all-to-all."""
        sent, received = self.splits or (self.counts, self.counts)
        return [n * self.columns for n in sent], [n * self.columns for n in received]

    def resized(self, rows: int, counts: tuple[int, ...] = ()) -> "Call":
        """As `_replace`, but faster: it runs for each new size."""
        return tuple.__new__(Call, (*self[:3], rows, self.columns, counts, *self[6:]))

    def part(self, op: str, **changes: object) -> "Call":
        """A plain op on the same matrix, for a composition."""
        plain = Call(op, self.dtype, self.ranks, self.rows, self.columns, self.counts)
        return plain._replace(**changes)  # type: ignore[arg-type]


def strides_of(shape: Shape) -> Shape:
    if len(shape) == 2:
        return shape[1], 1
    strides = [1]
    for size in shape[:0:-1]:
        strides.append(strides[-1] * size)
    return tuple(strides[::-1]) if shape else ()


def split_evenly(rows: int, ranks: int) -> tuple[int, ...]:
    return tuple([(rows + ranks - 1 - rank) // ranks for rank in range(ranks)])


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def _class_of(size: int) -> int:
    """Rounds up to three significant bits: four classes for each doubling."""
    shift = (size >> 3).bit_length()
    return -(-size >> shift) << shift


def _largest(call: Call, length: int, owners: int, ragged: bool) -> Call:
    """The call in which `owners` ranks have shards of `length`, and the others none."""
    op, dtype, ranks, _, columns, counts, run, *kind, splits, _, _ = call
    if not OPS[op].needs_rows:
        length, columns = max(0, length * call.pack - ragged), 1
    counts = counts and (length,) * owners + (0,) * (ranks - owners)
    splits = splits and ((1,) * ranks,) * 2
    rows = length * owners
    return Call._make(
        (op, dtype, ranks, rows, columns, counts, run and length, *kind, splits, 0, None)
    )


def class_key(call: Call) -> tuple[int, int, bool, Hashable]:
    """A size class as its length, its owners, whether it is ragged, and all else that it fixes.

    The length is in rows if the op needs them, and otherwise in packets.
    """
    op, dtype, ranks, length, columns, counts, run, *kind, splits, _, _ = call
    owners, ragged = 1, False
    if counts:
        rows, length = length, max(counts)
        owners = min(ranks, 1 << (ceil_div(rows, length or 1) - 1).bit_length())
    if not OPS[op].needs_rows:
        row_bytes, columns = columns * dtype.itemsize, 0
        ragged = bool(run or row_bytes % PACKET_BYTES) and call.is_ragged
        length = ceil_div(length * row_bytes, PACKET_BYTES)
    fixed = op, dtype, ranks, columns, not counts, not run, not splits, *kind
    return _class_of(length), owners, ragged, fixed


@lru_cache(256)
def size_class(call: Call) -> Call:
    """The largest call of the same class. Its route and its kernel serve the whole class."""
    return _largest(call, *class_key(call)[:3])


def grown(call: Call, rows: int, elements: int) -> Call:
    """One call for all of a kind: with `rows` a rank if the op needs rows, or else `elements`."""
    length = rows if call.operation.needs_rows else ceil_div(elements, call.pack)
    unit = call.pack if not math.gcd(call.columns, call.run) % call.pack else 1
    largest = _largest(call, _class_of(length), len(call.counts) or 1, False)
    if call.operation.needs_rows:
        return largest
    counts = tuple(count // unit for count in largest.counts)
    return largest._replace(rows=largest.rows // unit, columns=unit, counts=counts)


def size_classes_up_to(call: Call) -> Iterator[Call]:
    """The class of every call like this one with at most as many rows, however they are split."""
    uneven = bool(call.counts) and call.operation.takes_uneven_rows
    most = class_key(call._replace(counts=()) if uneven else call)[0]
    spreads = {min(call.ranks, 1 << n) for n in range(call.ranks.bit_length() + 1)}
    may_be_ragged = math.gcd(call.columns, call.run) % call.pack and not call.operation.needs_rows
    for owners in sorted(spreads) if uneven else [len(call.counts) or 1]:
        length = 1
        # Rounding makes a class less than three times as large as a call in it.
        while length <= most and not (uneven and length * owners > 3 * most):
            for ragged in (False, True) if may_be_ragged else (False,):
                yield _largest(call, length, owners, ragged)
            length = _class_of(length + 1)
