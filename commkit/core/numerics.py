"""Reductions in rank order, in plain torch: for CPU tensors, and dtypes that no kernel takes."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from commkit.core.call import FLOATS
from commkit.core.config import WIRES

ReduceOpLike = ReduceOp | ReduceOp.RedOpType | None
_COMBINE: dict[str, Callable[..., Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)
# torch has no arithmetic on these, but it has on their signed twins.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def reduce_op_name(op: object) -> str:
    """The name of a ReduceOp. None means SUM."""
    name = "SUM" if op is None else getattr(getattr(op, "op", op), "name", None)
    if name not in _COMBINE:
        raise ValueError(f"op must be a ReduceOp among {', '.join(_COMBINE)}, not {op!r}")
    return str(name)


def check_wire(wire: object, dtype: torch.dtype, reduce_op: str = "SUM") -> None:
    if wire is not None and wire not in WIRES:
        raise ValueError(f'wire must be "int8", "full" or None, not {wire!r}')
    if wire == "int8" and (dtype not in FLOATS or reduce_op != "SUM"):
        raise ValueError(
            f'wire="int8" takes sums of bf16, fp16 and fp32, not {reduce_op} of {dtype}'
        )


def check_reducible(dtype: torch.dtype, op: str) -> None:
    if dtype.is_floating_point:
        defined = op[0] != "B" and dtype != torch.float4_e2m1fn_x2
    elif dtype.is_complex:
        defined = op in ("SUM", "AVG", "PRODUCT")
    else:
        defined = dtype in _INTEGERS or (op != "AVG" and (dtype == torch.bool or dtype in _SIGNED))
    if not defined:
        raise ValueError(f"op {op} is not defined for a tensor of {dtype}")


@torch.no_grad()
def reduce_in_order(terms: Sequence[Tensor], op: str = "SUM") -> Tensor:
    """Floats below fp32 are combined in fp32 and rounded once; all else in its own type."""
    dtype = terms[0].dtype
    if dtype.is_complex and op != "PRODUCT":  # torch's sum puts a NaN beside an infinite part
        return torch.view_as_complex(reduce_in_order([torch.view_as_real(x) for x in terms], op))
    if signed := _SIGNED.get(dtype):
        flip = torch.iinfo(signed).min if op in ("MIN", "MAX") else 0  # keeps the order
        return (reduce_in_order([x.view(signed) ^ flip for x in terms], op) ^ flip).view(dtype)
    wide = torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype
    total = terms[0].to(wide, copy=True)
    if op in ("SUM", "AVG") and dtype.is_floating_point:
        total += 0.0  # the sum starts at +0, so it is never -0
    for term in terms[1:]:
        _COMBINE[op](total, term.to(wide), out=total)
    if op == "AVG":
        total = total.div(len(terms), rounding_mode=None if dtype.is_floating_point else "trunc")
    return total.to(dtype)
