"""Sources: what a fused op computes each rank's rows from, in place of reading them."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from ctypes import Structure
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from commkit.call import FLOATS, Header, Shape
from commkit.checks import REAL_DTYPES, check_number, check_tensor, require_shape
from commkit.guards import without_sizes
from commkit.records import Record, record, signature

if TYPE_CHECKING:
    from commkit.cases import Problem


class Source(Record, ABC):
    """Its first field holds rows."""

    def kind(self) -> Hashable:
        """Its signature, with no size but the rows' width."""
        rows, *_ = fields = vars(self).values()
        forms = [without_sizes(x) if isinstance(x, Tensor) else signature(x) for x in fields]
        return type(self), rows.shape[-1:], *forms

    @abstractmethod
    def check(self) -> Tensor:
        """All but how its sizes agree. Returns a tensor with the rows' width, dtype and device."""

    @abstractmethod
    def check_rows(self) -> Shape:
        """Returns the shape of the rows that it computes."""

    @abstractmethod
    def header(self) -> Header: ...

    @abstractmethod
    def set_arguments(self, args: Structure) -> None: ...

    @abstractmethod
    def in_torch(self) -> Tensor:
        """The rows in fp32, before the shared expert's are added."""

    @classmethod
    @abstractmethod
    def example(cls, problem: "Problem", tokens: int, hidden: int, experts: int) -> "Source": ...


@record
@dataclass(frozen=True)
class MoeReduce(Source):
    """Adds `scales[e, t] * expert_outputs[e, t]` over the experts."""

    expert_outputs: Tensor
    scales: Tensor

    def check(self) -> Tensor:
        rows = self.expert_outputs
        check_tensor("moe.expert_outputs", rows, shape="ETH", dtypes=REAL_DTYPES)
        check_tensor("moe.scales", self.scales, dtypes=FLOATS, device=rows.device)
        return rows

    def check_rows(self) -> Shape:
        experts, tokens, width = self.expert_outputs.shape
        require_shape("moe.scales", self.scales.shape, (experts, tokens))
        return tokens, width

    def header(self) -> Header:
        return Header("source/moe_reduce", (("ExpertWeight", self.scales.dtype),))

    def set_arguments(self, args: Structure) -> None:
        args.table, args.expert_weights = self.expert_outputs.data_ptr(), self.scales.data_ptr()
        args.terms, args.table_rows, args.table_columns = self.expert_outputs.shape
        args.routed_scale = 1.0

    def in_torch(self) -> Tensor:
        total = self.expert_outputs.new_zeros(self.expert_outputs.shape[1:], dtype=torch.float32)
        for rows, scales in zip(self.expert_outputs, self.scales, strict=True):
            total += scales.float()[:, None] * rows.float()
        return total

    @classmethod
    def example(cls, problem: "Problem", tokens: int, hidden: int, experts: int) -> Source:
        scales = problem.addends((experts, tokens), torch.float32)
        return cls(problem.addends((experts, tokens, hidden)), scales)


@record
@dataclass(frozen=True)
class MoeFinalize(Source):
    """Adds `weights[t, k] * expert_rows[indices[t, k]]` over k; index -1 is skipped."""

    expert_rows: Tensor
    indices: Tensor
    weights: Tensor
    routed_scale: float = 1.0

    def check(self) -> Tensor:
        rows = check_tensor("moe.expert_rows", self.expert_rows, shape="NH", dtypes=REAL_DTYPES)
        integers, device = (torch.int32, torch.int64), rows.device
        check_tensor("moe.indices", self.indices, shape="TK", dtypes=integers, device=device)
        check_tensor("moe.weights", self.weights, dtypes=FLOATS, device=device)
        check_number("moe.routed_scale", self.routed_scale)
        return rows

    def check_rows(self) -> Shape:
        require_shape("moe.weights", self.weights.shape, shape := self.indices.shape)
        return shape[0], self.expert_rows.shape[1]

    def header(self) -> Header:
        types = ("ExpertWeight", self.weights.dtype), ("ExpertIndex", self.indices.dtype)
        return Header("source/moe_finalize", types)

    def set_arguments(self, args: Structure) -> None:
        args.table, args.expert_weights = self.expert_rows.data_ptr(), self.weights.data_ptr()
        args.expert_indices, args.terms = self.indices.data_ptr(), self.indices.shape[1]
        args.table_rows, args.table_columns = self.expert_rows.shape
        args.routed_scale = self.routed_scale

    def in_torch(self) -> Tensor:
        table = self.expert_rows
        total = table.new_zeros((len(self.indices), table.shape[1]), dtype=torch.float32)
        readable = table if len(table) else table.new_zeros((1, table.shape[1]))
        for index, weight in zip(self.indices.T, self.weights.T, strict=True):
            exists = (index >= 0) & (index < len(table))
            term = weight.float()[:, None] * readable[index * exists].float()
            term.masked_fill_(~exists[:, None], torch.nan)
            total += term.masked_fill_((index == -1)[:, None], 0.0)
        return total * self.routed_scale

    @classmethod
    def example(cls, problem: "Problem", tokens: int, hidden: int, experts: int) -> Source:
        count = max(1, tokens * experts)
        indices = problem.integers((tokens, experts), -1, count, torch.int32)
        rows, weights = problem.addends((count, hidden)), problem.addends(indices.shape)
        return cls(rows, indices, weights, 1.0 if problem.any_order else 2.5)
