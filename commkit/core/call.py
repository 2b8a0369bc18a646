"""A call: one use of an op, described without its tensors."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from commkit.core.catalog import CATALOG, Traits
from commkit.core.shapes import Shape

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
PACKET_BYTES = 16

# Takes a call's inputs and then its outputs, each dense or None, and fills the outputs.
Runner = Callable[..., object]
Binder = Callable[["Call"], Runner]  # for each call of one size class


class Place(NamedTuple):
    """A rank within a group, and the group's size."""

    rank: int
    size: int


class KernelPart(NamedTuple):
    """A file of csrc/, and the constants that it asks for."""

    path: str
    constants: tuple[tuple[str, int | torch.dtype], ...] = ()
    refusal: str | None = None  # why the file cannot serve these constants


NO_SOURCE = KernelPart("source/load")
NO_QUANTISER = KernelPart("quant/none")


class Fusion(NamedTuple):
    """The parts of FusionParams that decide the kernel."""

    source: KernelPart
    epilogue: str  # the name of its file in csrc/epilogue
    quantiser: KernelPart
    sharded: bool = False  # each rank norms its own rows between the two halves
    keep_reduced: bool = False
    int8_wire: bool = False


class Shared(NamedTuple):
    """What all ranks must agree on, though no route depends on it."""

    shape: Shape = ()  # as the caller gave it, with every rank's rows where ranks differ in them
    dim: int = 0
    root: int = 0
    num_experts: int = 0
    eps: float = 0.0
    eps_2: float = 0.0
    weight_bias: float = 0.0
    packed: tuple[tuple[torch.dtype, Shape], ...] = ()  # the rows that travel as bytes
    wire: str | None = "full"  # as the caller asked; commkit/selection/wire.py makes it a route


class Own(NamedTuple):
    """What may differ between the ranks, and so must decide no route."""

    sent: Shape = ()  # rows for each rank, in an all-to-all with splits
    received: Shape = ()
    vocab_start: int = 0
    vocab_width: int = 0
    early_signal: bool | None = None
    fusion_options: Hashable = None  # commkit.fusions.operands.options_of reads them


@dataclass(eq=False)
class Origin:
    """A call as its caller made it. Its parts carry this, so ranks compare and name the whole."""

    op: str
    function: str
    digest: int  # of all that the ranks must agree on
    text: Callable[[], str]

    def kernel_hash(self, salt: int) -> int:
        """31 bits of the digest, above a bit that the kernels keep for themselves."""
        return (self.digest ^ self.digest >> 32 ^ salt) & 0xFFFFFFFE

    def __str__(self) -> str:
        return self.text()


class Call(NamedTuple):
    """What a provider is asked about. The fields before `shared` decide the route.

    Providers may rely on `op`, `dtype`, `numel`, `nbytes`, `reduce_op` and `counts`.
    """

    op: str
    dtype: torch.dtype
    ranks: int
    rows: int  # of the whole matrix: what a scatter takes and a gather returns
    columns: int
    counts: Shape = ()  # the rows that each rank owns
    stripe: int = 0  # a gather along an inner dimension takes so many elements of each rank in turn
    widths: Shape = ()  # of a row's parts, where it has several
    reduce_op: str = "SUM"
    fusion: Fusion | None = None
    direct: bool = False  # the tensors come from commkit.empty
    wide_weights: bool = False  # a norm's weights are fp32, and its rows have 16 bits
    has_splits: bool = False  # an all-to-all in which no rank knows the others' rows
    shared: Shared = Shared()
    own: Own = Own()
    origin: Origin | None = None

    @property
    def traits(self) -> Traits:
        return CATALOG[self.op]

    @property
    def adds(self) -> bool:
        return CATALOG[self.op].adds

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
        rows = 1 if self.traits.needs_rows else math.gcd(self.rows, *self.counts)
        unit = math.gcd(rows * self.columns, self.stripe, *self.widths)
        return unit * self.dtype.itemsize % PACKET_BYTES != 0

    def sizes(self) -> list[int]:
        """The elements that each rank owns."""
        return [count * self.columns for count in self.counts]

    def trades(self) -> tuple[list[int], list[int]]:
        """The elements that this rank sends to each and receives from each, in an all-to-all."""
        sent = self.own.sent if self.has_splits else self.counts
        received = self.own.received if self.has_splits else self.counts
        return [n * self.columns for n in sent], [n * self.columns for n in received]

    def part(self, op: str, **changes: Any) -> "Call":
        """A plain op on the same matrix, for a composition."""
        plain = Call(op, self.dtype, self.ranks, self.rows, self.columns, self.counts)
        return plain._replace(**changes) if changes else plain
