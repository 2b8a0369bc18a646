"""Epilogues: what a fused op does with the rows that it has exchanged."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from ctypes import Structure
from dataclasses import fields
from typing import ClassVar

import torch
from torch import Tensor

from commkit.core.call import Call
from commkit.core.checks import HALF_FLOATS, check_number, check_tensor, require_shape
from commkit.core.shapes import Shape
from commkit.fusions.params import FusedOutput, FusionOp, FusionParams

_ROWS = {"total_num_tokens", "scattered_num_tokens"}
_NORM = _ROWS | {"norm_weight", "eps", "weight_bias", "quant", "keep_norm"}


class Epilogue(ABC):
    """Each has one instance. `out.reduced` and `out.gathered` take the rows as they arrived."""

    name: ClassVar[str]  # of its header in csrc/epilogue
    reads: ClassVar[set[str]]  # the fields of FusionParams that it gives a meaning
    pointers: ClassVar[dict[str, str]]  # the kernel's argument for each operand that it takes
    norms: ClassVar[int] = 1  # each is a reduction over the row

    def __init__(self) -> None:
        self._unread = {
            each.name: each.default
            for each in fields(FusionParams)
            if each.name not in {"fusion_op", *self.reads}
        }

    def refuse_unread_fields(self, params: FusionParams) -> None:
        for name, default in self._unread.items():
            value = getattr(params, name)
            if value is not default and (default is None or value != default):
                fusion = FusionOp(params.fusion_op).name
                raise ValueError(f"{name} has no meaning with fusion_op {fusion}")

    def widths(self, params: FusionParams, columns: int) -> Shape:
        """The widths of a row's parts, where it has several. The first is the one quantised."""
        return ()

    @abstractmethod
    def check(self, params: FusionParams, like: Tensor, whole: Shape, own: Shape) -> None:
        """`like` has the rows' width, dtype and device. `whole` is the shape of all rows, and
        `own` of those that this rank finishes.
        """

    @abstractmethod
    def shapes(
        self, call: Call, params: FusionParams, leading: Shape, own: Shape
    ) -> dict[str, Shape]:
        """The shape of each field of FusedOutput that it fills, beside the quantiser's."""

    @abstractmethod
    def set_numbers(self, args: Structure, call: Call) -> None:
        """Sets the kernel's arguments that are no pointers, but for the quantiser's."""

    @abstractmethod
    def in_torch(self, x: Tensor, params: FusionParams, out: FusedOutput) -> Tensor:
        """Fills `out`, and returns the rows to quantise."""


def sum_of_squares(x: Tensor) -> Tensor:
    """Each row's, in fp64, so that the order in which torch adds does not show in fp32."""
    return x.double().square().sum(-1, keepdim=True)


def scale_rows(x: Tensor, mean: Tensor, weight: Tensor, eps: float, bias: float = 0.0) -> Tensor:
    return (x.float() * (mean + eps).rsqrt().float() * (bias + weight.float())).to(x.dtype)


def _rms_norm(
    x: Tensor, weight: Tensor | None, eps: float, bias: float, out: Tensor | None
) -> Tensor:
    assert weight is not None
    norm = scale_rows(x, sum_of_squares(x) / x.shape[-1], weight, eps, bias)
    return norm if out is None else out.copy_(norm)


def check_weight(name: str, weight: object, shape: Sequence[int | str], like: Tensor) -> None:
    dtypes = (like.dtype,) if like.dtype == torch.float32 else (like.dtype, torch.float32)
    check_tensor(name, weight, shape=shape, dtypes=dtypes, device=like.device)


def is_wide(dtype: torch.dtype, weight: Tensor | None) -> bool:
    """Whether rows of `dtype` have 16 bits and their norm's weight 32."""
    return dtype in HALF_FLOATS and weight is not None and weight.dtype == torch.float32


def _keeps_norm(params: FusionParams) -> bool:
    return params.keep_norm or params.quant is None


class Store(Epilogue):
    name = "store"
    reads = {"moe", "scattered_num_tokens"}
    pointers = {"out.reduced": "output"}

    def check(self, params: FusionParams, like: Tensor, whole: Shape, own: Shape) -> None:
        pass

    def shapes(
        self, call: Call, params: FusionParams, leading: Shape, own: Shape
    ) -> dict[str, Shape]:
        return {"reduced": (*leading, call.columns)}

    def set_numbers(self, args: Structure, call: Call) -> None:
        pass

    def in_torch(self, x: Tensor, params: FusionParams, out: FusedOutput) -> Tensor:
        return x if out.reduced is None else out.reduced.copy_(x)


class Quantise(Store):
    """The quantiser alone, as a step of a composition."""

    name = "quantise"
    pointers = {}


class ResidualRmsNorm(Epilogue):
    name = "rms_norm"
    reads = _NORM | {"residual", "add_in", "moe", "keep_reduced", "residual_reduce_scattered"}
    pointers = {
        "residual": "residual",
        "add_in": "add_in",
        "norm_weight": "weight",
        "out.reduced": "output",
        "out.residual": "residual_out",
        "out.norm": "norm",
    }

    def check(self, params: FusionParams, like: Tensor, whole: Shape, own: Shape) -> None:
        check_weight("norm_weight", params.norm_weight, whole[-1:], like)
        dtypes, device = (like.dtype,), like.device
        if params.residual is not None:
            check_tensor("residual", params.residual, shape=own, dtypes=dtypes, device=device)
        if params.add_in is not None:
            shape = check_tensor("add_in", params.add_in, dtypes=dtypes, device=device).shape
            rows = whole if params.residual_reduce_scattered and shape != own else own
            require_shape("add_in", shape, whole[-1:] if len(shape) == 1 else rows)
        check_number("eps", params.eps, least=0)
        check_number("weight_bias", params.weight_bias)

    def shapes(
        self, call: Call, params: FusionParams, leading: Shape, own: Shape
    ) -> dict[str, Shape]:
        shapes = {"residual": own}
        if _keeps_norm(params):
            shapes["norm"] = (*leading, call.columns)
        if params.keep_reduced:
            shapes["reduced"] = (*leading, call.columns)
        return shapes

    def set_numbers(self, args: Structure, call: Call) -> None:
        args.inverse_width = 1 / call.columns
        args.eps = call.shared.eps
        args.weight_bias = call.shared.weight_bias

    def in_torch(self, x: Tensor, params: FusionParams, out: FusedOutput) -> Tensor:
        assert out.residual is not None
        total = x.float()
        for term in (params.add_in, params.residual):
            total = total if term is None else total + term.float()
        residual = out.residual.copy_(total)
        return _rms_norm(residual, params.norm_weight, params.eps, params.weight_bias, out.norm)


class SandwichNorm(ResidualRmsNorm):
    """Gemma's: the sum is normed before the residual joins it."""

    name = "sandwich_norm"
    reads = ResidualRmsNorm.reads | {"inner_norm_weight"}
    pointers = ResidualRmsNorm.pointers | {"inner_norm_weight": "inner_weight"}
    norms = 2

    def check(self, params: FusionParams, like: Tensor, whole: Shape, own: Shape) -> None:
        super().check(params, like, whole, own)
        check_weight("inner_norm_weight", params.inner_norm_weight, whole[-1:], like)

    def in_torch(self, x: Tensor, params: FusionParams, out: FusedOutput) -> Tensor:
        inner = _rms_norm(x, params.inner_norm_weight, params.eps, params.weight_bias, None)
        return super().in_torch(inner, params, out)


class DualRmsNorm(Epilogue):
    """For rows of [q | kv | rest]: a norm of q, and one of kv."""

    name = "dual_rms_norm"
    reads = _NORM | {"norm_weight_2", "eps_2"}
    pointers = {
        "norm_weight": "weight",
        "norm_weight_2": "weight_2",
        "out.gathered": "output",
        "out.norm": "norm",
        "out.norm_2": "norm_2",
    }
    norms = 2

    def widths(self, params: FusionParams, columns: int) -> Shape:
        q = check_tensor("norm_weight", params.norm_weight, shape=["Q"]).shape[0]
        kv = check_tensor("norm_weight_2", params.norm_weight_2, shape=["KV"]).shape[0]
        if q < 1 or kv < 1 or q + kv > columns:
            raise ValueError(
                f"norm_weight and norm_weight_2 have widths {q, kv}: each must be positive, and "
                f"together at most the tensor's {columns}"
            )
        return q, kv

    def check(self, params: FusionParams, like: Tensor, whole: Shape, own: Shape) -> None:
        check_weight("norm_weight", params.norm_weight, ["Q"], like)
        check_weight("norm_weight_2", params.norm_weight_2, ["KV"], like)
        check_number("eps", params.eps, least=0)
        check_number("eps_2", params.eps_2, least=0)
        check_number("weight_bias", params.weight_bias)

    def shapes(
        self, call: Call, params: FusionParams, leading: Shape, own: Shape
    ) -> dict[str, Shape]:
        q, kv = call.widths
        shapes = {"gathered": (*leading, call.columns), "norm_2": (*leading, kv)}
        if _keeps_norm(params):
            shapes["norm"] = (*leading, q)
        return shapes

    def set_numbers(self, args: Structure, call: Call) -> None:
        q, kv = call.widths
        args.width, args.width_2 = q, kv
        args.inverse_width, args.inverse_width_2 = 1 / q, 1 / kv
        args.eps, args.eps_2 = call.shared.eps, call.shared.eps_2
        args.weight_bias = call.shared.weight_bias

    def in_torch(self, x: Tensor, params: FusionParams, out: FusedOutput) -> Tensor:
        (q, kv), bias = self.widths(params, x.shape[1]), params.weight_bias
        _rms_norm(x[:, q : q + kv], params.norm_weight_2, params.eps_2, bias, out.norm_2)
        return _rms_norm(x[:, :q], params.norm_weight, params.eps, bias, out.norm)


STORE = Store()
QUANTISE = Quantise()
RESIDUAL_NORM = ResidualRmsNorm()
SANDWICH_NORM = SandwichNorm()
DUAL_NORM = DualRmsNorm()
EPILOGUES = {each.name: each for each in (STORE, QUANTISE, RESIDUAL_NORM, SANDWICH_NORM, DUAL_NORM)}

# The one FusionOp that each fused op takes beside NONE.
FUSION_OF = {
    "fused_all_reduce": FusionOp.RESIDUAL_RMS_NORM,
    "fused_reduce_scatter": FusionOp.RS_RESIDUAL_RMS_NORM,
    "fused_all_gather": FusionOp.AG_DUAL_RMS_NORM,
}


def epilogue_for(params: FusionParams) -> Epilogue:
    if params.fusion_op == FusionOp.NONE:
        return STORE
    if params.fusion_op == FusionOp.AG_DUAL_RMS_NORM:
        return DUAL_NORM
    return RESIDUAL_NORM if params.inner_norm_weight is None else SANDWICH_NORM
