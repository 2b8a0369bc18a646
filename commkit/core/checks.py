"""Checks of single arguments."""

import math
import operator
from collections.abc import Iterable, Sequence
from functools import partial
from numbers import Real
from typing import SupportsIndex

import numpy as np
import torch
from torch import Tensor

from commkit.core.call import FLOATS
from commkit.core.shapes import Shape

HALF_FLOATS = (torch.bfloat16, torch.float16)
REAL_DTYPES = (*FLOATS, torch.float64)
INDEX_DTYPES = (torch.int32, torch.int64)
MAX_HIDDEN = 1 << 24
_is_negative = partial(operator.gt, 0)  # min() would tie a compiled graph to the counts' order


def check_tensor(
    name: str,
    value: object,
    *,
    shape: Sequence[int | str] | None = None,
    dtypes: Sequence[torch.dtype] = (),
    device: torch.device | None = None,
) -> Tensor:
    """The one validator. A string in `shape` stands for any size."""
    if not isinstance(value, Tensor):
        error = ValueError if value is None else TypeError
        raise error(f"{name} must be a tensor, not {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise ValueError(
            f"{name} must be dense, not {'nested' if value.is_nested else value.layout}"
        )
    if value.is_quantized:
        raise ValueError(f"{name} must not be of {value.dtype}; pass its int_repr()")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device}, not on {value.device}")
    if dtypes and value.dtype not in dtypes:
        expected = " or ".join(str(dtype) for dtype in dtypes)
        raise ValueError(f"{name} must have dtype {expected}, not {value.dtype}")
    if shape is not None:
        require_shape(name, value.shape, shape)
    return value


def require_shape(name: str, given: Shape, shape: Sequence[int | str]) -> None:
    if given == shape:
        return
    if len(shape) == len(given):
        for wanted, size in zip(shape, given, strict=True):
            if not isinstance(wanted, str) and wanted != size:
                break
        else:
            return
    expected = ", ".join(str(size) for size in shape)
    raise ValueError(f"{name} must have shape [{expected}], not {list(given)}")


def check_number(name: str, value: object, least: float = -math.inf) -> None:
    if not isinstance(value, (float, Real)):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not (math.isfinite(value) and float(value) >= least):
        expected = "finite and not negative" if least == 0 else "finite"
        raise ValueError(f"{name} must be {expected}, not {value}")


def check_signal(value: object) -> bool | None:
    if value is None or isinstance(value, bool):
        return value
    raise TypeError(f"early_signal must be True, False or None, not {value!r}")


def as_flag(name: str, value: object) -> bool:
    """A flag as a bool. One in a tensor is refused, since reading it could wait for a device."""
    if type(value) is bool:
        return value
    if not isinstance(value, int | np.bool_ | np.integer):
        raise TypeError(f"{name} must be a bool, not {type(value).__name__}")
    return bool(value)


def check_width(name: str, width: int) -> None:
    if not 0 < width <= MAX_HIDDEN:
        raise ValueError(f"{name} must have 1 to {MAX_HIDDEN} columns, not {width}")


def check_dtype(dtype: object) -> None:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, not {dtype!r}")


def whole_number(name: str, value: SupportsIndex) -> int:
    if type(value) is int or type(value) is torch.SymInt:
        return value  # type: ignore[return-value]
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None


def check_shape(shape: Sequence[int] | int) -> Shape:
    """A shape that a caller has written down, or a single size."""
    given = shape if isinstance(shape, Iterable) else (shape,)
    sizes = tuple(whole_number("each size in shape", size) for size in given)
    if any(size < 0 for size in sizes):
        raise ValueError(f"shape must not hold a negative size, and is {list(sizes)}")
    return sizes


def check_root(name: str, rank: int, size: int) -> None:
    if not 0 <= rank < size:
        raise ValueError(f"{name} must be a rank within the group, below {size}, not {rank}")


def check_dim(dim: int, shape: Shape) -> int:
    if not -len(shape) <= dim < len(shape):
        raise ValueError(f"dim must lie in [{-len(shape)}, {len(shape)}), not {dim}")
    return dim % len(shape)


def row_counts(counts: Sequence[int], name: str = "scattered_num_tokens") -> Shape:
    """The counts as plain integers, so that 4.0 never finds the route of 4."""
    if type(counts) not in (list, tuple):
        if isinstance(counts, set | frozenset | dict):
            raise TypeError(f"{name} must be in rank order, not a {type(counts).__name__}")
        if not isinstance(counts, Iterable):
            raise TypeError(f"{name} must list integers, not {counts!r}")
        counts = counts.tolist() if isinstance(counts, Tensor) else list(counts)
    for count in counts:
        if type(count) is not int:
            return tuple([whole_number(f"each of {name}", each) for each in counts])
    return tuple(counts)


def rows_of(name: str, shape: Shape) -> int:
    if not shape:
        raise ValueError(f"{name} must have a dimension 0 to split, and is a scalar")
    return shape[0]


def equal_parts(name: str, size: int, dim: int, ranks: int) -> int:
    """The size of each rank's part."""
    if size % ranks:
        raise ValueError(
            f"{name} has size {size} in dimension {dim}, which {ranks} ranks do not divide"
        )
    return size // ranks


def check_own_rows(name: str, shape: Shape, counts: Shape, rank: int) -> None:
    if rows_of(name, shape) != counts[rank]:
        raise ValueError(
            f"{name} has {shape[0]} rows, but scattered_num_tokens[{rank}] is {counts[rank]}"
        )


def check_counts(counts: Shape, ranks: int, name: str = "scattered_num_tokens") -> None:
    if len(counts) != ranks or any(map(_is_negative, counts)):
        raise ValueError(
            f"{name} must have {ranks} entries, one a rank and none negative, not {list(counts)}"
        )
