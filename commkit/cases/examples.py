"""What each op's examples provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from commkit.cases.case import Case, Data
from commkit.cases.comparisons import require_same_bits
from commkit.core.call import Call, Place
from commkit.core.catalog import CATALOG, FUNCTIONS
from commkit.core.op import OPS, DryRun
from commkit.core.shapes import Shape
from commkit.fusions.params import FusionParams

Function = Callable[..., Any]  # a public function with its backend given, or a provider's method


class Query(NamedTuple):
    """A call as `explain` takes it."""

    shape: Shape
    dtype: torch.dtype
    dim: int | None = None
    reduce_op: str = "SUM"
    counts: Shape | None = None
    params: FusionParams | None = None


def blank(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A tensor without memory, for a dry run."""
    return torch.empty(shape, dtype=dtype, device="meta")


class Examples(ABC):
    takes_fusion_params: ClassVar[bool] = False

    def __init__(self, op: str) -> None:
        self.name = op
        self.traits = CATALOG[op]

    @property
    def function(self) -> Function:
        return FUNCTIONS[OPS[self.name].function]

    def workload(self, tokens: int, hidden: int, dtype: torch.dtype, ranks: int) -> Case:
        """The op as an engine would call it on a matrix of about this size."""
        return Case(self.name, (tokens, hidden), dtype)

    @abstractmethod
    def cases(self, ranks: int) -> list[Case]:
        """The cases of the conformance suite."""

    @abstractmethod
    def draw(self, data: Data) -> None:
        """Makes every rank's `inputs`, and `params` if the op needs more."""

    @abstractmethod
    def perform(self, data: Data, rank: int, function: Function, group: object) -> Any:
        """Calls `function` as one rank, and returns its result."""

    @abstractmethod
    def expected(self, data: Data, rank: int) -> Any:
        """The result by `commkit.reference`."""

    def check(self, data: Data, rank: int, result: Any, expected: Any) -> None:
        require_same_bits(f"{data.case}", result, expected)

    def describe(self, data: Data, rank: int) -> Call:
        group = DryRun(Place(rank, data.ranks))
        self.perform(data, rank, self.function, group)
        return group.call

    @abstractmethod
    def ask(self, query: Query, group: DryRun) -> None:
        """Calls the public function on blank tensors of the query's sizes."""

    def explained(self, place: Place, query: Query) -> Call:
        if query.params is not None and not self.takes_fusion_params:
            raise ValueError(f"fusion_params has no meaning in {self.name}")
        group = DryRun(place)
        self.ask(query, group)
        return group.call

    def prepared(self, place: Place, query: Query, fusions: Sequence[FusionParams]) -> list[Call]:
        """The largest calls that `prepare` covers, for a query of the most tokens and the hidden
        size. None where those do not give the op's widths, so that an eager call must prepare it.
        """
        return []
