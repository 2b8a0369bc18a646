"""How a result is held to the reference's. Each function raises AssertionError."""

import torch
from torch import Tensor

from commkit.core.tensors import as_bytes

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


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


def require_same_numbers(label: str, got: Tensor, wanted: Tensor) -> None:
    """The same bits, but that all NaNs are one."""
    require_same_bits(label, *(x.masked_fill(x.isnan(), torch.nan) for x in (got, wanted)))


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
