"""Tensors as runners want them. A local stride or alignment costs a copy, and nothing else."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from commkit.api.describe import check_tensor
from commkit.fusion import NVFP4, FP8Static, FusionParams
from commkit.kernels.kernel import PACKET_BYTES


def is_dense(x: Tensor) -> bool:
    """Whether its address is all that a kernel needs."""
    try:
        address = x.data_ptr()
    except RuntimeError:  # sparse tensors have none
        return False
    aligned = not address % PACKET_BYTES if address else not x.numel()
    return aligned and x.is_contiguous() and not x.is_conj() and not x.is_neg()


def _require_memory(name: str, x: Tensor) -> Tensor:
    """Wrappers such as DTensor have the address 0, which would cost a kernel its context."""
    if not x.data_ptr() and x.numel():
        raise ValueError(
            f"{name} must have memory of its own, and this {type(x).__name__} has none"
        )
    return x


def _is_expanded(x: Tensor) -> bool:
    steps = zip(x.shape, x.stride(), strict=True)
    return x.numel() > 0 and any(size > 1 and not stride for size, stride in steps)


def require_writable(name: str, x: Tensor) -> None:
    """torch would refuse these too, but only after the exchange, and a kernel not at all."""
    _require_memory(name, x)
    if 0 in x.stride() and _is_expanded(x):
        raise ValueError(f"{name} is written to, so it must not be an expanded view")
    if x.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(f"{name} was made in inference mode, and cannot be written outside it")


def dense(x: Tensor) -> Tensor:
    if x.requires_grad:
        x = x.detach()
    if is_dense(x):
        return x
    copy = check_tensor("tensor", x).clone(memory_format=torch.contiguous_format)
    return _require_memory("every tensor", copy)


def has_dense_rows(x: Tensor) -> bool:
    aligned = not (x.data_ptr() | x.stride(0) * x.itemsize) % PACKET_BYTES
    return aligned and x.stride(1) == 1 and x.stride(0) >= x.shape[1] and not x.is_neg()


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
