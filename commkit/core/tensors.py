"""Tensors as runners want them: dense, which is contiguous, aligned and otherwise plain."""

import operator
import warnings
from collections.abc import Callable, Iterable
from dataclasses import is_dataclass
from functools import cache
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from commkit.core import torch_private
from commkit.core.call import PACKET_BYTES
from commkit.core.shapes import Shape

CPU = torch.device("cpu")
Allocator = Callable[[Shape, Shape, torch.dtype], Tensor]  # from a shape, strides and a dtype


def tensors_in(values: Iterable[object]) -> list[Tensor]:
    """Also those in lists, tuples and dataclasses."""
    found = []
    for value in values:
        if isinstance(value, (list, tuple)):
            found += tensors_in(value)
        elif isinstance(value, Tensor):
            found.append(value)
        elif is_dataclass(value):
            found += tensors_in(vars(value).values())
    return found


def is_dense(x: Tensor) -> bool:
    """Whether its address is all that a kernel needs."""
    try:
        address = x.data_ptr()
    except RuntimeError:  # sparse tensors have none
        return False
    aligned = not address % PACKET_BYTES if address else not x.numel()
    return aligned and x.is_contiguous() and not x.is_conj() and not x.is_neg()


def _require_memory(name: str, x: Tensor) -> Tensor:
    """Refuses wrappers such as DTensor, whose address 0 would cost a kernel its context."""
    if not x.data_ptr() and x.numel():
        raise ValueError(
            f"{name} must have memory of its own, and this {type(x).__name__} has none"
        )
    return x


def require_writable(name: str, x: Tensor) -> None:
    """Refuses what torch would, but only after the exchange, and a kernel not at all."""
    _require_memory(name, x)
    if 0 not in x.stride():
        return
    steps = zip(x.shape, x.stride(), strict=True)
    if x.numel() and any(size > 1 and not stride for size, stride in steps):
        raise ValueError(f"{name} is written to, so it must not be an expanded view")


@cache
def _warn_of_gradients() -> None:
    text = 'the results of commkit calls have no gradient; to train, use the backend "commkit"'
    warnings.warn(text, stacklevel=2)


def dense(x: Tensor) -> Tensor:
    """The tensor without its gradient, and copied if it is not dense."""
    if x.requires_grad:
        if torch.is_grad_enabled():
            _warn_of_gradients()
        x = x.detach()
    if is_dense(x):
        return x
    return _require_memory("every tensor", x.clone(memory_format=torch.contiguous_format))


def has_dense_rows(x: Tensor) -> bool:
    """Whether it is a matrix that would be dense but for gaps between its rows."""
    if x.dim() != 2 or x.is_neg():
        return False
    address, (pitch, step) = x.data_ptr(), x.stride()
    is_aligned = address != 0 and not (address | pitch * x.itemsize) % PACKET_BYTES
    return is_aligned and step == 1 and pitch >= x.shape[1]


def span(x: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    if x.is_contiguous():
        return x.nbytes
    strides = x.stride()
    last = sum(map(operator.mul, x.shape, strides)) - sum(strides)
    return (last + 1) * x.itemsize


def overlap(a: Tensor, b: Tensor) -> bool:
    """Whether they share a byte. Column slices of one matrix do not."""
    distance = b.data_ptr() - a.data_ptr()
    if a.is_contiguous() and b.is_contiguous():
        return -b.nbytes < distance < a.nbytes and a.nbytes > 0 and b.nbytes > 0
    if a.dim() == b.dim() == 2 and a.stride() == b.stride() and a.itemsize == b.itemsize:
        pitch = a.stride(0) * a.itemsize
        if (
            a.stride(1) == 1
            and pitch
            and a.shape[1] * a.itemsize <= distance % pitch <= pitch - b.shape[1] * b.itemsize
        ):
            return False  # b's rows lie in the gaps between a's
    return bool(np.shares_memory(_addresses_of(a), _addresses_of(b)))


def _addresses_of(x: Tensor) -> np.ndarray:
    """An array that is never read, since the memory may be a GPU's."""
    interface = {
        "shape": tuple(x.shape),
        "strides": tuple(stride * x.itemsize for stride in x.stride()),
        "typestr": f"V{x.itemsize}",
        "data": (x.data_ptr() or 1, True),
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def as_bytes(x: Tensor) -> Tensor:
    """The bytes of a contiguous tensor, whose strides may be anything if it has one element."""
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8)


@cache
def allocate_on(device: torch.device) -> Allocator:
    if device.type == "cpu":
        return torch_private.empty_on_cpu
    index = device.index if device.type == "cuda" else None
    on_current_gpu = torch_private.empty_on_current_gpu
    current_device = torch_private.current_device

    def allocate(shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
        if index is not None and current_device() == index:
            return on_current_gpu(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return allocate
