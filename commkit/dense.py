"""Tensors as runners want them. A local stride or alignment costs a copy, and nothing else."""

import warnings
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from commkit import _torch
from commkit.call import PACKET_BYTES, Shape
from commkit.checks import check_tensor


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


@cache
def _warn_of_gradients() -> None:
    text = 'the results of commkit calls have no gradient; to train, use the backend "commkit"'
    warnings.warn(text, stacklevel=2)


def dense(x: Tensor) -> Tensor:
    if x.requires_grad:
        if torch.is_grad_enabled():
            _warn_of_gradients()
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


def address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def as_bytes(x: Tensor) -> Tensor:
    """Of a contiguous tensor, whose strides may be anything if it has one element or none."""
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8)


@cache
def allocate_on(device: torch.device) -> Callable[[Shape, Shape, torch.dtype], Tensor]:
    index = device.index if device.type == "cuda" else None
    here, current_device = _torch.empty_on_current_gpu, _torch.current_device

    def allocate(shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
        if index is not None and current_device() == index:
            return here(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return allocate
