"""Epilogues: what a fused op does with the rows that it has exchanged."""

from abc import ABC, abstractmethod
from ctypes import Structure
from dataclasses import fields
from typing import ClassVar

import torch
from torch import Tensor

from commkit.call import Call, Shape
from commkit.checks import check_number, check_tensor, require_shape
from commkit.dense import address
from commkit.fusions.params import FusedOutput, FusionOp, FusionParams

WEIGHTS = "norm_weight", "norm_weight_2", "inner_norm_weight"
_ROWS = {"total_num_tokens", "scattered_num_tokens"}
_NORM = _ROWS | {"norm_weight", "eps", "weight_bias", "quant", "keep_norm"}


class Epilogue(ABC):
    """Each has one instance. `out.reduced` and `out.gathered` take the rows as they arrived."""

    name: ClassVar[str]  # of its header in csrc/epilogue
    reads: ClassVar[set[str]] = set()  # the fields of FusionParams that it gives a meaning
    norms: ClassVar[int] = 1  # each is a reduction over the row

    def __init__(self) -> None:
        others = [field for field in fields(FusionParams)[1:] if field.name not in self.reads]
        self.unused = [(field.name, field.default) for field in others]

    def __repr__(self) -> str:
        return self.name

    def variant(self, params: FusionParams) -> "Epilogue":
        """The one that serves these params, where a FusionOp has several."""
        return self

    def widths(self, params: FusionParams, columns: int) -> Shape:
        """Of a row's parts, where it has several. The first is the one that is quantised."""
        return ()

    def check(self, params: FusionParams, like: Tensor) -> None:  # noqa: B027
        """All but the shapes of tensors with rows. `like` has the rows' width, dtype and device."""

    def check_rows(self, params: FusionParams, whole: Shape, own: Shape) -> None:  # noqa: B027
        """`whole` is the shape of all rows, and `own` of those that this rank finishes."""

    @abstractmethod
    def outputs(self, params: FusionParams) -> list[str]:
        """The fields of FusedOutput that it fills, beside the quantiser's. Dynamo traces this."""

    @abstractmethod
    def shapes(self, call: Call, leading: Shape, own: Shape) -> dict[str, Shape]:
        """Of each output that it may have."""

    @abstractmethod
    def set_arguments(self, args: Structure, call: Call, p: FusionParams, out: FusedOutput) -> None:
        """All but its quantiser's."""

    @abstractmethod
    def in_torch(self, x: Tensor, params: FusionParams, out: FusedOutput) -> Tensor:
        """Fills `out`, and returns the rows to quantise."""


def sum_of_squares(x: Tensor) -> Tensor:
    """In fp64, so that the order in which torch adds does not show in fp32."""
    return x.double().square().sum(-1, keepdim=True)


def scale_rows(x: Tensor, mean: Tensor, weight: Tensor, eps: float, bias: float = 0.0) -> Tensor:
    return (x.float() * (mean + eps).rsqrt().float() * (bias + weight.float())).to(x.dtype)


def _rms_norm(
    x: Tensor, weight: Tensor | None, eps: float, bias: float, out: Tensor | None
) -> Tensor:
    assert weight is not None
    norm = scale_rows(x, sum_of_squares(x) / x.shape[-1], weight, eps, bias)
    return norm if out is None else out.copy_(norm)


def check_weight(name: str, weight: object, shape: Shape, like: Tensor) -> None:
    dtypes = tuple(dict.fromkeys((like.dtype, torch.float32)))
    check_tensor(name, weight, shape=shape, dtypes=dtypes, device=like.device)


def are_wide(dtype: torch.dtype, *weights: object) -> bool:
    """Whether kernels take the weights of such rows as fp32, which all are then made."""
    return dtype.itemsize == 2 and any(getattr(w, "dtype", 0) == torch.float32 for w in weights)


def _norm_if_kept(params: FusionParams) -> list[str]:
    return ["norm"] if params.keep_norm or params.quant is None else []


class Store(Epilogue):
    name, reads = "store", {"moe", "scattered_num_tokens"}

    def outputs(self, params: FusionParams) -> list[str]:
        return ["reduced"]

    def shapes(self, call: Call, leading: Shape, own: Shape) -> dict[str, Shape]:
        return {"reduced": (*leading, call.columns)}

    def set_arguments(self, args: Structure, call: Call, p: FusionParams, out: FusedOutput) -> None:
        args.output = address(out.reduced)

    def in_torch(self, x: Tensor, params: FusionParams, out: FusedOutput) -> Tensor:
        return x if out.reduced is None else out.reduced.copy_(x)


class Quantise(Store):
    """The quantiser alone, as a step of a composition."""

    name = "quantise"

    def set_arguments(self, args: Structure, call: Call, p: FusionParams, out: FusedOutput) -> None:
        pass


class ResidualRmsNorm(Epilogue):
    name = "rms_norm"
    reads = _NORM | {"residual", "add_in", "moe", "keep_reduced", "residual_reduce_scattered"}

    def variant(self, params: FusionParams) -> Epilogue:
        return _RESIDUAL_NORM if params.inner_norm_weight is None else _SANDWICH_NORM

    def check(self, params: FusionParams, like: Tensor) -> None:
        check_weight("norm_weight", params.norm_weight, like.shape[-1:], like)
        for name in ("residual", "add_in"):
            if (x := getattr(params, name)) is not None:
                check_tensor(name, x, dtypes=(like.dtype,), device=like.device)
        check_number("eps", params.eps, 0)
        check_number("weight_bias", params.weight_bias)

    def check_rows(self, params: FusionParams, whole: Shape, own: Shape) -> None:
        if params.residual is not None:
            require_shape("residual", params.residual.shape, own)
        if params.add_in is not None:
            shape = params.add_in.shape
            rows = whole if params.residual_reduce_scattered and shape != own else own
            require_shape("add_in", shape, whole[-1:] if len(shape) == 1 else rows)

    def outputs(self, params: FusionParams) -> list[str]:
        return [*_norm_if_kept(params), "residual", *(["reduced"] if params.keep_reduced else [])]

    def shapes(self, call: Call, leading: Shape, own: Shape) -> dict[str, Shape]:
        shape = (*leading, call.columns)
        return {"norm": shape, "residual": own, "reduced": shape}

    def set_arguments(self, args: Structure, call: Call, p: FusionParams, out: FusedOutput) -> None:
        args.residual, args.add_in = address(p.residual), address(p.add_in)
        args.adds_one_row = p.add_in is not None and len(p.add_in) == 1
        args.weight, args.output = address(p.norm_weight), address(out.reduced)
        args.residual_out, args.norm = address(out.residual), address(out.norm)
        args.inverse_width, args.eps, args.weight_bias = 1 / call.columns, p.eps, p.weight_bias

    def in_torch(self, x: Tensor, params: FusionParams, out: FusedOutput) -> Tensor:
        assert out.residual is not None
        total = x.float()
        for term in (params.add_in, params.residual):
            total = total if term is None else total + term.float()
        residual = out.residual.copy_(total)
        return _rms_norm(residual, params.norm_weight, params.eps, params.weight_bias, out.norm)


class SandwichNorm(ResidualRmsNorm):
    """Gemma's: the sum is normed before the residual joins it."""

    name, reads, norms = "sandwich_norm", ResidualRmsNorm.reads | {"inner_norm_weight"}, 2

    def check(self, params: FusionParams, like: Tensor) -> None:
        super().check(params, like)
        check_weight("inner_norm_weight", params.inner_norm_weight, like.shape[-1:], like)

    def set_arguments(self, args: Structure, call: Call, p: FusionParams, out: FusedOutput) -> None:
        super().set_arguments(args, call, p, out)
        args.inner_weight = address(p.inner_norm_weight)

    def in_torch(self, x: Tensor, params: FusionParams, out: FusedOutput) -> Tensor:
        inner = _rms_norm(x, params.inner_norm_weight, params.eps, params.weight_bias, None)
        return super().in_torch(inner, params, out)


class DualRmsNorm(Epilogue):
    """For rows of [q | kv | rest]: a norm of q, and one of kv."""

    name, reads, norms = "dual_rms_norm", _NORM | {"norm_weight_2", "eps_2"}, 2

    def widths(self, params: FusionParams, columns: int) -> Shape:
        q = check_tensor("norm_weight", params.norm_weight, shape=["Q"]).shape[0]
        kv = check_tensor("norm_weight_2", params.norm_weight_2, shape=["KV"]).shape[0]
        if q < 1 or kv < 1 or q + kv > columns:
            raise ValueError(
                f"norm_weight and norm_weight_2 have widths {q, kv}: each must be positive, and "
                f"together at most the tensor's {columns}"
            )
        return q, kv

    def check(self, params: FusionParams, like: Tensor) -> None:
        for name, eps in (("norm_weight", "eps"), ("norm_weight_2", "eps_2")):
            check_weight(name, weight := getattr(params, name), weight.shape, like)
            check_number(eps, getattr(params, eps), 0)
        check_number("weight_bias", params.weight_bias)

    def outputs(self, params: FusionParams) -> list[str]:
        return [*_norm_if_kept(params), "gathered", "norm_2"]

    def shapes(self, call: Call, leading: Shape, own: Shape) -> dict[str, Shape]:
        widths = zip(("norm", "norm_2", "gathered"), (*call.widths, call.columns), strict=True)
        return {name: (*leading, width) for name, width in widths}

    def set_arguments(self, args: Structure, call: Call, p: FusionParams, out: FusedOutput) -> None:
        args.weight, args.weight_2 = address(p.norm_weight), address(p.norm_weight_2)
        args.output, args.norm = address(out.gathered), address(out.norm)
        args.norm_2, args.weight_bias = address(out.norm_2), p.weight_bias
        args.width, args.width_2 = q, kv = call.widths
        args.inverse_width, args.inverse_width_2 = 1 / q, 1 / kv
        args.eps, args.eps_2 = p.eps, p.eps_2

    def in_torch(self, x: Tensor, params: FusionParams, out: FusedOutput) -> Tensor:
        (q, kv), bias = self.widths(params, x.shape[1]), params.weight_bias
        _rms_norm(x[:, q : q + kv], params.norm_weight_2, params.eps_2, bias, out.norm_2)
        return _rms_norm(x[:, :q], params.norm_weight, params.eps, bias, out.norm)


STORE, QUANTISE = Store(), Quantise()
_RESIDUAL_NORM, _SANDWICH_NORM = ResidualRmsNorm(), SandwichNorm()
# For each fused op, the epilogue of each FusionOp that it takes beside NONE.
EPILOGUES: dict[str, dict[int, Epilogue]] = {
    "fused_all_reduce": {FusionOp.RESIDUAL_RMS_NORM.value: _RESIDUAL_NORM},
    "fused_reduce_scatter": {FusionOp.RS_RESIDUAL_RMS_NORM.value: _RESIDUAL_NORM},
    "fused_all_gather": {FusionOp.AG_DUAL_RMS_NORM.value: DualRmsNorm()},
}
