"""A call as all ranks see it alike. Routes and launch plans are functions of this alone."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from commkit.fusion import FusedOutput, FusionOp, FusionParams, ScaleLayout

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
NVFP4_BLOCK = 16
SCALE_TILE_ROWS = {
    ScaleLayout.LINEAR: 1,
    ScaleLayout.SWIZZLED_128x4: 128,
    ScaleLayout.SWIZZLED_8x4: 8,
}

# Runners take contiguous, 16-byte aligned tensors, and fill the outputs that they are given.
PlainRunner = Callable[[Tensor, Tensor], None]
FusedRunner = Callable[[Tensor | None, FusionParams, FusedOutput], None]
QkNormRunner = Callable[[Tensor, Tensor, Tensor, Tensor, float], None]
Runner = Callable[..., Any]  # whichever of the three fits the call


class Kind(Enum):
    REDUCE = "reduce"
    SCATTER = "scatter"
    GATHER = "gather"
    ALL_TO_ALL = "all_to_all"
    QK_NORM = "qk_norm"


@dataclass(frozen=True)
class QuantSpec:
    name: str  # of its header in csrc/quant
    group_size: int = 0
    power_of_two: bool = False
    column_major: bool = False
    scale_rows: int = 1


@dataclass(frozen=True)
class MoeSpec:
    name: str  # of its header in csrc/source
    weight_dtype: torch.dtype
    index_dtype: torch.dtype = torch.int32


@dataclass(frozen=True)
class FusionSpec:
    """What of FusionParams decides the kernel."""

    op: FusionOp
    quant: QuantSpec | None = None
    moe: MoeSpec | None = None
    sharded: bool = False
    keep_reduced: bool = False


@dataclass(frozen=True)
class Call:
    op: str  # the public function
    kind: Kind
    dtype: torch.dtype
    rows: int  # of the whole matrix: what a scatter takes and a gather returns
    columns: int
    counts: tuple[int, ...] = ()  # the rows that each rank owns
    dim: int = 0
    run: int = 0  # a gather along an inner dimension interleaves runs of this length
    widths: tuple[int, ...] = ()  # of the two norms, where there are two
    reduce_op: str = "SUM"
    fusion: FusionSpec | None = None
    direct: bool = False  # both tensors come from commkit.empty

    @property
    def numel(self) -> int:
        return self.rows * self.columns

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def adds(self) -> bool:
        return self.kind not in (Kind.GATHER, Kind.ALL_TO_ALL)

    @property
    def is_even(self) -> bool:
        return len(set(self.counts)) <= 1

    def sizes(self) -> list[int]:
        """The elements that each rank owns."""
        return [count * self.columns for count in self.counts]

    def plain(self, kind: Kind) -> "Call":
        """The collective of that kind on the same matrix, without a fusion."""
        op = {Kind.REDUCE: "all_reduce", Kind.SCATTER: "token_reduce_scatter"}
        return replace(self, op=op.get(kind, "token_all_gather"), kind=kind, fusion=None, widths=())


def split_evenly(rows: int, ranks: int) -> tuple[int, ...]:
    return tuple((rows + ranks - 1 - rank) // ranks for rank in range(ranks))


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b
