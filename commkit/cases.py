"""A call described by its sizes, with random inputs for all ranks and the reference's answer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from commkit.call import OPS, Place, Shape, split_evenly
from commkit.dense import as_bytes
from commkit.fusions.quantisers import Quantiser
from commkit.fusions.sources import Source

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Case:
    op: str
    shape: Shape  # of the input; with every rank's rows where ranks differ in them
    dtype: torch.dtype = torch.bfloat16
    counts: Shape | None = None  # each rank's rows; an even split by default
    dim: int | None = None
    widths: Shape = ()  # of a row's parts
    quant: Quantiser | None = None
    moe: type[Source] | None = None
    experts: int = 4
    residual: bool = True
    add_in: bool = False
    bias: bool = False  # add_in is one row
    sandwich: bool = False
    weights: torch.dtype | None = None  # of norms, if not `dtype`
    options: dict[str, int | float] = field(default_factory=dict)  # whatever else the op takes


class Problem:
    """Every rank builds all ranks' inputs from the seed, so each can check its own result.

    With `any_order`, addends are small integers, whose sums are exact however they are added.
    The device "meta" gives the shapes alone.
    """

    inputs: list[Tensor]  # by rank
    params: list[Any]  # by rank, what the op takes beside its input
    backend: object = None  # of the current run
    in_place = False  # an op that writes to its input need not work on a copy

    def __init__(
        self,
        case: Case,
        ranks: int,
        device: torch.device | str,
        seed: int = 0,
        any_order: bool = False,
    ) -> None:
        self.case, self.op, self.ranks, self.any_order = case, OPS[case.op], ranks, any_order
        self._device = torch.device(device)
        has_values = self._device.type != "meta"
        self._generator = torch.Generator(device if has_values else "cpu").manual_seed(seed)
        self._fills: list[Callable[[], object]] = []
        self.counts = case.counts or split_evenly(case.shape[0] if case.shape else 0, ranks)
        self.params = []
        self.op.draw(self)
        described = [
            self.op.describe(Place(r, ranks), *self.op.arguments(self, r)) for r in range(ranks)
        ]
        self.calls, self.results = [d.call for d in described], [d.results for d in described]
        self.call = self.calls[0]
        if has_values:
            self.refresh()

    def refresh(self) -> None:
        """Fresh values in the same tensors, as a replayed graph needs."""
        for fill in self._fills:
            fill()

    def new(
        self, shape: Shape, fill: Callable[[Tensor], object], dtype: torch.dtype | None
    ) -> Tensor:
        """One that `refresh` fills, after all that were made before it."""
        tensor = torch.empty(shape, dtype=dtype or self.case.dtype, device=self._device)
        self._fills.append(lambda: fill(tensor))
        return tensor

    def normal(self, shape: Shape, dtype: torch.dtype | None = None) -> Tensor:
        return self.new(shape, lambda x: x.normal_(generator=self._generator), dtype)

    def weight(self, width: int) -> Tensor:
        return self.normal((width,), self.case.weights)

    def integers(
        self, shape: Shape, low: int, high: int, dtype: torch.dtype | None = None
    ) -> Tensor:
        draw = partial(torch.randint, low, high, shape, generator=self._generator)
        return self.new(shape, lambda x: x.copy_(draw(device=x.device, dtype=torch.int32)), dtype)

    def addends(self, shape: Shape, dtype: torch.dtype | None = None) -> Tensor:
        whole = self.any_order or not self.case.dtype.is_floating_point
        return self.integers(shape, -2, 3, dtype) if whole else self.normal(shape, dtype)

    def bits(self, shape: Shape, dtype: torch.dtype | None = None) -> Tensor:
        def fill(x: Tensor) -> None:
            data = as_bytes(x).random_(
                0, 2 if x.dtype == torch.bool else 256, generator=self._generator
            )
            if x.dtype != torch.bool and not self.any_order:
                data[:7], data[8:9], data[9:12] = 0xFF, 0xFE, 0xFF  # the kernels' own sentinels

        return self.new(shape, fill, dtype)

    def run(self, rank: int, group: object = None, backend: object = None) -> object:
        """Through the public function."""
        self.backend = backend
        return self.op.perform(self, rank, self.op.using(backend), group)

    def expected(self, rank: int) -> object:
        with torch.autocast(self._device.type, enabled=False):
            return self.op.expected(self, rank)

    def check(self, rank: int, result: object) -> None:
        """Raises AssertionError unless `result` is within the contract."""
        self.op.verify(self, rank, result)


def _require_same_kind(label: str, got: Tensor, wanted: Tensor) -> None:
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        raise AssertionError(f"{label}: {got.shape} {got.dtype}, not {wanted.shape} {wanted.dtype}")


def require_same_bits(label: str, got: Tensor, wanted: Tensor) -> None:
    _require_same_kind(label, got, wanted)
    wrong = as_bytes(got.contiguous()) != as_bytes(wanted.contiguous())
    if wrong.any():
        first = int(wrong.nonzero()[0]) // got.itemsize
        raise AssertionError(
            f"{label}: {int(wrong.sum())} bytes differ; element {first} is "
            f"{got.flatten()[first].item()}, not {wanted.flatten()[first].item()}"
        )


def require_same_numbers(label: str, got: Tensor, wanted: Tensor) -> None:
    """The same bits, but that all NaNs are one."""
    require_same_bits(label, *(x.masked_fill(x.isnan(), torch.nan) for x in (got, wanted)))


def ulps(got: Tensor, wanted: Tensor) -> Tensor:
    """How many representable numbers lie between them."""

    def in_order(x: Tensor) -> Tensor:
        bits = x.contiguous().view(_INTEGERS[x.itemsize])
        return torch.where(bits < 0, -(bits & torch.iinfo(bits.dtype).max), bits).long()

    return (in_order(got) - in_order(wanted)).abs()


def allowed_ulps(dtype: torch.dtype) -> int:
    return 16 if dtype == torch.float32 else 1


def require_close_norm(label: str, got: Tensor, wanted: Tensor) -> None:
    _require_same_kind(label, got, wanted)
    if got.numel() and (worst := int(ulps(got, wanted).max())) > allowed_ulps(got.dtype):
        raise AssertionError(f"{label}: off by {worst} units in the last place")
