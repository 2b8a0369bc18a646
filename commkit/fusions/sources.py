"""Sources: what a fused op computes each rank's rows from, in place of reading them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from commkit.core.call import FLOATS, KernelPart
from commkit.core.checks import INDEX_DTYPES, REAL_DTYPES, check_number, check_tensor
from commkit.core.shapes import Shape


class Experts(NamedTuple):
    """The fields of any source, under one set of names."""

    rows: Any
    weights: Any
    indices: Any = None
    routed_scale: float = 1.0


NO_EXPERTS = Experts(rows=None, weights=None)


class Source(ABC):
    """The base of MoeReduce and MoeFinalize."""

    name: ClassVar[str]

    @abstractmethod
    def flatten(self) -> Experts: ...

    @classmethod
    @abstractmethod
    def unflatten(cls, experts: Experts) -> "Source": ...

    @abstractmethod
    def checked_shape(self) -> Shape:
        """The shape of the rows that it computes, after every check of its fields."""

    @abstractmethod
    def kernel_part(self) -> KernelPart: ...

    @abstractmethod
    def in_torch(self) -> Tensor:
        """The rows in fp32, before the shared expert's are added."""


@dataclass(frozen=True)
class MoeReduce(Source):
    """Adds `scales[e, t] * expert_outputs[e, t]` over the experts: [E, T, H] and [E, T]."""

    name = "MoeReduce"

    expert_outputs: Tensor
    scales: Tensor

    def flatten(self) -> Experts:
        return Experts(rows=self.expert_outputs, weights=self.scales)

    @classmethod
    def unflatten(cls, experts: Experts) -> Source:
        return cls(experts.rows, experts.weights)

    def checked_shape(self) -> Shape:
        rows = self.expert_outputs
        check_tensor("moe.expert_outputs", rows, shape="ETH", dtypes=REAL_DTYPES)
        experts, tokens, width = rows.shape
        check_tensor(
            "moe.scales", self.scales, shape=(experts, tokens), dtypes=FLOATS, device=rows.device
        )
        return tokens, width

    def kernel_part(self) -> KernelPart:
        return KernelPart("source/moe_reduce", (("ExpertWeight", self.scales.dtype),))

    def in_torch(self) -> Tensor:
        total = self.expert_outputs.new_zeros(self.expert_outputs.shape[1:], dtype=torch.float32)
        for rows, scales in zip(self.expert_outputs, self.scales, strict=True):
            total += scales.float()[:, None] * rows.float()
        return total


@dataclass(frozen=True)
class MoeFinalize(Source):
    """Adds `weights[t, k] * expert_rows[indices[t, k]]` over k: [N, H], [T, K] and [T, K].

    Index -1 is skipped. Any other outside the table makes the token NaN.
    """

    name = "MoeFinalize"

    expert_rows: Tensor
    indices: Tensor
    weights: Tensor
    routed_scale: float = 1.0

    def flatten(self) -> Experts:
        return Experts(self.expert_rows, self.weights, self.indices, self.routed_scale)

    @classmethod
    def unflatten(cls, experts: Experts) -> Source:
        return cls(experts.rows, experts.indices, experts.weights, experts.routed_scale)

    def checked_shape(self) -> Shape:
        rows = check_tensor("moe.expert_rows", self.expert_rows, shape="NH", dtypes=REAL_DTYPES)
        device = rows.device
        indices = check_tensor(
            "moe.indices", self.indices, shape="TK", dtypes=INDEX_DTYPES, device=device
        )
        check_tensor("moe.weights", self.weights, shape=indices.shape, dtypes=FLOATS, device=device)
        check_number("moe.routed_scale", self.routed_scale)
        return indices.shape[0], rows.shape[1]

    def kernel_part(self) -> KernelPart:
        types = ("ExpertWeight", self.weights.dtype), ("ExpertIndex", self.indices.dtype)
        return KernelPart("source/moe_finalize", types)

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


SOURCES: dict[str, type[Source]] = {MoeReduce.name: MoeReduce, MoeFinalize.name: MoeFinalize}
