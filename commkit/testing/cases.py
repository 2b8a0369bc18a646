"""A call described by its sizes, with random inputs for all ranks and the reference's answer."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from commkit import ops, reference
from commkit.backends.distributed import as_bytes
from commkit.call import split_evenly
from commkit.fusion import FusedOutput, FusionOp, FusionParams, MoeFinalize, MoeReduce, Quantiser

_FUSION_OPS = {
    "fused_all_reduce": FusionOp.RESIDUAL_RMS_NORM,
    "fused_reduce_scatter": FusionOp.RS_RESIDUAL_RMS_NORM,
    "fused_all_gather": FusionOp.AG_DUAL_RMS_NORM,
}
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Case:
    op: str
    shape: tuple[int, ...]  # of the input; with every rank's rows where ranks differ in them
    dtype: torch.dtype = torch.bfloat16
    counts: tuple[int, ...] | None = None  # for the token ops; an even split by default
    dim: int = -1
    widths: tuple[int, ...] = ()  # of q and kv, or of q and k on each rank
    quant: Quantiser | None = None
    moe: str | None = None  # "reduce" or "finalize"
    experts: int = 4
    add_in: bool = False
    options: dict[str, Any] = field(default_factory=dict)  # further fields of FusionParams


class Problem:
    """Every rank builds all ranks' inputs from the seed, so each can check its own result.

    With `any_order`, addends are small integers, whose sums are exact however they are added.
    """

    def __init__(
        self,
        case: Case,
        ranks: int,
        device: torch.device | str,
        seed: int = 0,
        any_order: bool = False,
    ) -> None:
        self.case, self.ranks, self._any_order = case, ranks, any_order
        self._device = torch.device(device)  # "meta" gives the shapes alone
        has_values = self._device.type != "meta"
        self._generator = torch.Generator(device if has_values else "cpu").manual_seed(seed)
        self._fills: list[Callable[[], object]] = []
        self.counts = case.counts or split_evenly(case.shape[0] if case.shape else 0, ranks)
        shapes = [case.shape] * ranks
        if case.op in ("token_all_gather", "fused_all_gather"):
            shapes = [(count, *case.shape[1:]) for count in self.counts]
        moves_bits = not ("reduce" in case.op or case.op.startswith("fused"))
        self.inputs = [
            self._bits(shape) if moves_bits else self._addends(shape) for shape in shapes
        ]
        self.weights = [[self._normal((width,)) for width in case.widths] for _ in range(ranks)]
        self.params = self._fusion_params() if case.op in _FUSION_OPS else []
        if has_values:
            self.refresh()

    def refresh(self) -> None:
        """Fresh values in the same tensors, as a replayed graph needs."""
        for fill in self._fills:
            fill()

    def _new(self, shape: tuple[int, ...], fill: Any, dtype: torch.dtype | None = None) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype or self.case.dtype, device=self._device)
        self._fills.append(lambda: fill(tensor))
        return tensor

    def _normal(self, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        return self._new(shape, lambda x: x.normal_(generator=self._generator), dtype)

    def _integers(self, shape: tuple[int, ...], low: int, high: int, dtype: Any = None) -> Tensor:
        return self._new(shape, lambda x: x.random_(low, high, generator=self._generator), dtype)

    def _addends(self, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        whole = self._any_order or not self.case.dtype.is_floating_point
        return self._integers(shape, -2, 3, dtype) if whole else self._normal(shape, dtype)

    def _bits(self, shape: tuple[int, ...]) -> Tensor:
        def fill(x: Tensor) -> None:
            data = as_bytes(x).random_(
                0, 2 if x.dtype == torch.bool else 256, generator=self._generator
            )
            if x.dtype != torch.bool and not self._any_order:
                data[:7], data[8:9], data[9:12] = 0xFF, 0xFE, 0xFF  # the kernels' own markers

        return self._new(shape, fill)

    def _moe(self) -> MoeReduce | MoeFinalize | None:
        (tokens, hidden), experts = self.case.shape, self.case.experts
        if self.case.moe == "reduce":
            scales = self._addends((experts, tokens), torch.float32)
            return MoeReduce(self._addends((experts, tokens, hidden)), scales)
        if self.case.moe == "finalize":
            indices = self._integers((tokens, experts), -1, max(1, tokens * experts), torch.int32)
            rows, weights = (
                self._addends((max(1, tokens * experts), hidden)),
                self._addends(indices.shape),
            )
            return MoeFinalize(rows, indices, weights, 1.0 if self._any_order else 2.5)
        return None

    def _fusion_params(self) -> list[FusionParams]:
        case, (tokens, hidden) = self.case, self.case.shape
        base = replace(FusionParams(_FUSION_OPS[case.op], quant=case.quant), **case.options)
        if base.fusion_op == FusionOp.NONE:
            return [replace(base, moe=self._moe()) for _ in range(self.ranks)]
        if case.op == "fused_all_gather":
            q, kv = self.weights[0]
            return [
                replace(base, norm_weight=q, norm_weight_2=kv, total_num_tokens=tokens)
            ] * self.ranks
        weight, residual = self._normal((hidden,)), self._normal((tokens, hidden))
        add_in = self._normal((tokens, hidden)) if case.add_in else None
        split = case.op == "fused_reduce_scatter" or base.residual_reduce_scattered

        def own(whole: Tensor | None, rank: int) -> Tensor | None:
            return whole.split(list(self.counts))[rank] if split and whole is not None else whole

        return [
            replace(
                base,
                norm_weight=weight,
                residual=own(residual, r),
                add_in=own(add_in, r),
                moe=self._moe(),
            )
            for r in range(self.ranks)
        ]

    def q_and_k(self, qkv: Tensor) -> tuple[Tensor, Tensor]:
        q, k = self.case.widths
        return qkv[:, :q], qkv[:, q : q + k]

    def run(self, rank: int, group: Any = None, backend: Any = None, in_place: bool = False) -> Any:
        """Through the public API. QK-norm works on a copy unless `in_place`."""
        op, x = self.case.op, self.inputs[rank]
        function = getattr(ops, op)
        if op == "fused_parallel_qknorm":
            qkv = x if in_place else x.clone()
            function(*self.q_and_k(qkv), *self.weights[rank], group, backend=backend)
            return qkv
        if self.params:
            return function(x, rank, group, backend=backend, fusion_params=self.params[rank])
        if op.startswith("token_"):
            return function(x, group, self.counts, backend)
        if op == "all_gather":
            return function(x, group, self.case.dim, backend)
        if op in ("all_gather_into_tensor", "all_to_all_single"):
            times = self.ranks if op == "all_gather_into_tensor" else 1
            function(out := x.new_empty((times * len(x), *x.shape[1:])), x, group, backend)
            return out
        return function(x, group, backend)

    def expected(self, rank: int) -> Any:
        op = self.case.op
        function = getattr(reference, op)
        if op == "fused_parallel_qknorm":
            columns = zip(*map(self.q_and_k, self.inputs), strict=True)
            q, k = function(*columns, *zip(*self.weights, strict=True))[rank]
            return torch.cat([q, k, self.inputs[rank][:, sum(self.case.widths) :]], 1)
        if self.params:
            return function(self.inputs, self.params)[rank]
        details = {"all_gather": (self.case.dim,), "token_reduce_scatter": (self.counts,)}
        result = function(self.inputs, *details.get(op, ()))
        return result[rank] if isinstance(result, list) else result

    def check(self, rank: int, result: Any) -> None:
        """Raises AssertionError unless `result` is within the contract."""
        expected = self.expected(rank)
        if self.case.op == "fused_parallel_qknorm":
            require_close_norm(f"{self.case}", result, expected)
        elif isinstance(expected, Tensor):
            require_same_bits(f"{self.case}", result, expected)
        else:
            self._check_fused(result, expected)

    def _check_fused(self, result: FusedOutput, expected: FusedOutput) -> None:
        if self.case.quant and result.norm is not None:  # of the kernel's own norm
            expected.quant, expected.scale = reference.quantise(result.norm, self.case.quant)
        for name, wanted in vars(expected).items():
            got, label = getattr(result, name), f"{name} of {self.case}"
            if got is None or wanted is None:
                if got is not wanted:
                    raise AssertionError(f"{label} is {'missing' if got is None else 'not None'}")
            elif name.startswith("norm"):
                require_close_norm(label, got, wanted)
            else:
                require_same_bits(label, got, wanted)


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
