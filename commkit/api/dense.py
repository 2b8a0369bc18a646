"""Tensors as runners want them. A local stride or alignment costs a copy, and nothing else."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from commkit.api.describe import check_tensor
from commkit.fusion import NVFP4, FP8Static, FusionParams
from commkit.kernels.kernel import PACKET_BYTES


def is_dense(x: Tensor) -> bool:
    return x.is_contiguous() and not x.data_ptr() % PACKET_BYTES and not x.is_conj()


def dense(x: Tensor) -> Tensor:
    if x.requires_grad:
        x = x.detach()
    if is_dense(x):
        return x
    return check_tensor("tensor", x).clone(memory_format=torch.contiguous_format)


def has_dense_rows(x: Tensor) -> bool:
    aligned = not (x.data_ptr() | x.stride(0) * x.itemsize) % PACKET_BYTES
    return aligned and x.stride(1) == 1 and x.stride(0) >= x.shape[1]


def overlap(a: Tensor, b: Tensor) -> bool:
    return a.data_ptr() < b.data_ptr() + b.nbytes and b.data_ptr() < a.data_ptr() + a.nbytes


def as_matrix(x: Tensor | None) -> Any:
    return x if x is None or x.dim() == 2 else x.view(-1, x.shape[-1])


def _with(value: Any, changed: dict[str, Any]) -> Any:
    same = all(new is getattr(value, name) for name, new in changed.items())
    return value if same else replace(value, **changed)


def _dense_fields(value: Any) -> dict[str, Any]:
    return {name: dense(x) for name, x in vars(value).items() if isinstance(x, Tensor)}


def dense_params(params: FusionParams, own_rows: slice | None) -> FusionParams:
    """`own_rows` picks this rank's part of an `add_in` that has every row."""
    changed = _dense_fields(params)
    if own_rows and params.add_in is not None:
        changed["add_in"] = dense(params.add_in[own_rows])
    for name in changed.keys() & {"residual", "add_in"}:
        changed[name] = as_matrix(changed[name])
    if params.moe is not None:
        changed["moe"] = _with(params.moe, _dense_fields(params.moe))
    if isinstance(params.quant, FP8Static | NVFP4):
        scales = {name: x.float() for name, x in _dense_fields(params.quant).items()}
        changed["quant"] = _with(params.quant, scales)
    return _with(params, changed)  # type: ignore[no-any-return]
