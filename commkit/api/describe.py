"""Checks the arguments of the plain ops, and says what call they make. Nothing here sends."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from commkit.call import Call, Kind
from commkit.numerics import REDUCE_OPS, can_reduce

Shape = tuple[int, ...]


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
    if shape is not None and value.shape != shape:
        sizes = zip(shape, value.shape, strict=False)
        if len(shape) != value.dim() or any(not isinstance(a, str) and a != b for a, b in sizes):
            expected = ", ".join(str(size) for size in shape)
            raise ValueError(f"{name} must have shape [{expected}], not {list(value.shape)}")
    return value


def reduce_op_name(op: Any) -> str:
    name = getattr(getattr(op, "op", op), "name", None)
    if name not in REDUCE_OPS:
        raise ValueError(f"op must be a ReduceOp among {', '.join(REDUCE_OPS)}, not {op!r}")
    return str(name)


def whole_number(name: str, value: Any) -> Any:
    try:
        return value if isinstance(value, torch.SymInt) else operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None


def check_shape(shape: Any) -> Shape:
    """A shape that a caller has written down, or a single size."""
    given = shape if isinstance(shape, Iterable) else (shape,)
    sizes = tuple(whole_number("each size in shape", size) for size in given)
    if any(size < 0 for size in sizes):
        raise ValueError(f"shape must not hold a negative size, and is {list(sizes)}")
    return sizes


def token_counts(counts: Any) -> tuple[int, ...]:
    if isinstance(counts, set | frozenset | dict):
        raise TypeError(
            f"scattered_num_tokens must be in rank order, not a {type(counts).__name__}"
        )
    try:
        return tuple(counts.tolist() if isinstance(counts, Tensor) else counts)
    except TypeError:
        raise TypeError(f"scattered_num_tokens must list integers, not {counts!r}") from None


def _counts(counts: Sequence[int], ranks: int) -> tuple[int, ...]:
    checked = tuple(whole_number("each of scattered_num_tokens", count) for count in counts)
    if len(checked) != ranks or any(count < 0 for count in checked):
        raise ValueError(
            f"scattered_num_tokens must have {ranks} entries, one a rank and none negative, "
            f"not {list(checked)}"
        )
    return checked


def describe(
    op: str, shape: Shape, dtype: torch.dtype, detail: Any, rank: int, ranks: int
) -> tuple[Call, Shape]:
    """The call, and its result's shape. `detail` is the reduce op, the dim or the token counts."""
    if op == "all_reduce":
        _check_reducible(dtype, detail)
        return Call(op, Kind.REDUCE, dtype, 1, math.prod(shape), reduce_op=detail), shape
    if op in ("all_gather", "all_gather_into_tensor"):
        shape, dim = shape or (1,), whole_number("dim", detail)
        if not -len(shape) <= dim < len(shape):
            raise ValueError(f"dim must lie in [{-len(shape)}, {len(shape)}), not {dim}")
        dim %= len(shape)
        result = (*shape[:dim], ranks * shape[dim], *shape[dim + 1 :])
        run = math.prod(shape[dim:]) if dim and math.prod(shape[:dim]) > 1 else 0
        return Call(op, Kind.GATHER, dtype, ranks, math.prod(shape), (1,) * ranks, dim, run), result

    name = "input" if op == "all_to_all_single" else "tensor"
    if not shape:
        raise ValueError(f"{name} must have a dimension 0 to split, and is a scalar")
    rows, columns = shape[0], math.prod(shape[1:])
    if op.startswith("token_"):
        counts = _counts(detail, ranks)
    elif rows % ranks:
        raise ValueError(
            f"{name} has size {rows} in dimension 0, which {ranks} ranks do not divide"
        )
    else:
        counts = (rows // ranks,) * ranks

    total = sum(counts)
    if op == "token_all_gather":
        if rows != counts[rank]:
            raise ValueError(
                f"tensor has {rows} rows, but scattered_num_tokens[{rank}] is {counts[rank]}"
            )
        return Call(op, Kind.GATHER, dtype, total, columns, counts), (total, *shape[1:])
    if rows != total:
        raise ValueError(f"tensor has {rows} rows, but the sum of scattered_num_tokens is {total}")
    if op == "all_to_all_single":
        return Call(op, Kind.ALL_TO_ALL, dtype, rows, columns, counts), shape
    _check_reducible(dtype, "SUM")
    return Call(op, Kind.SCATTER, dtype, rows, columns, counts), (counts[rank], *shape[1:])


def check_output(op: str, out: object, shape: Shape, x: Tensor, ranks: int) -> Tensor:
    if op not in ("all_gather_into_tensor", "all_to_all_single"):
        return check_tensor("out", out, shape=shape, dtypes=(x.dtype,), device=x.device)
    if op == "all_gather_into_tensor" and getattr(out, "shape", None) == (ranks, *x.shape):
        shape = (ranks, *x.shape)  # torch.distributed takes the stacked form too
    return check_tensor("output", out, shape=shape, dtypes=(x.dtype,), device=x.device)


def _check_reducible(dtype: torch.dtype, op: str) -> None:
    if not can_reduce(dtype, op):
        raise ValueError(f"op {op} is not defined for a tensor of {dtype}")
