"""A call described by its sizes, and random inputs for all its ranks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from commkit.core.shapes import Shape, split_evenly
from commkit.core.tensors import as_bytes
from commkit.fusions.quantisers import Quantiser
from commkit.fusions.sources import Source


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
    wire: str | None = None  # of a fused all-reduce
    weights: torch.dtype | None = None  # of norms, if not `dtype`
    options: dict[str, int | float] = field(default_factory=dict)  # whatever else the op takes


class Data:
    """Every rank builds all ranks' inputs from the seed, so each can check its own result.

    With `any_order`, addends are small integers, whose sums are exact however they are added.
    The device "meta" gives the shapes alone.
    """

    inputs: list[Tensor]  # by rank
    params: list[Any]  # by rank, what the op takes beside its input
    backend: object = None  # of the current run
    in_place = False  # an op that writes to its input need not work on a copy

    def __init__(
        self, case: Case, ranks: int, device: torch.device | str, seed: int, any_order: bool
    ) -> None:
        self.case, self.ranks, self.any_order = case, ranks, any_order
        self.counts = case.counts or split_evenly(case.shape[0] if case.shape else 0, ranks)
        self.params = []
        self._device = torch.device(device)
        has_values = self._device.type != "meta"
        self._generator = torch.Generator(device if has_values else "cpu").manual_seed(seed)
        self._fills: list[Callable[[], object]] = []

    def refresh(self) -> None:
        """Puts fresh values into the same tensors, as a replayed graph needs."""
        for fill in self._fills:
            fill()

    def new(
        self, shape: Shape, fill: Callable[[Tensor], object], dtype: torch.dtype | None
    ) -> Tensor:
        """A tensor that `refresh` fills, after all that were made before it."""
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
