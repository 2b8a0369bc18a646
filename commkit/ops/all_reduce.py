"""all_reduce."""

from typing import NamedTuple

from torch import Tensor
from torch.distributed import ReduceOp

from commkit.backends.base import BackendLike
from commkit.core.call import Call, Own, Place, Shared
from commkit.core.checks import check_signal, check_tensor
from commkit.core.numerics import ReduceOpLike, check_reducible, check_wire, reduce_op_name
from commkit.core.op import Composition, Described, InPlace, Inputs, Op, Output, Traffic
from commkit.core.shapes import as_matrix
from commkit.core.wire import as_it_travels
from commkit.dispatch.entry import run
from commkit.group.membership import GroupLike
from commkit.ops.int8_wire import over_an_int8_wire

_SUM = ReduceOp.SUM


class ReduceOptions(NamedTuple):
    reduce_op: str = "SUM"
    early_signal: bool | None = None
    wire: str | None = "full"


_USUAL = ReduceOptions(wire=None)


def all_reduce(
    tensor: Tensor,
    group: GroupLike = None,
    backend: BackendLike = None,
    op: ReduceOpLike = _SUM,
    *,
    out: Tensor | None = None,
    early_signal: bool | None = None,
    wire: str | None = None,
) -> Tensor:
    """Returns the sum, or `op`, of every rank's tensor.

    Args:
        tensor: any shape and any dtype with arithmetic, the same on all ranks. It is not changed.
        group: a tuple of global ranks, a ProcessGroup, or None for the world.
        backend: None to select automatically, "provider", "provider:algorithm" or a CommBackend.
        op: any ReduceOp but PREMUL_SUM. None means SUM.
        out: where to write, with the shape and dtype of `tensor`. `out=tensor` works in place.
        early_signal: lets the next kernel start while this one runs, which is safe only if it
            waits before it reads. None follows COMMKIT_PDL.
        wire: "int8" sends a sum of bf16, fp16 or fp32 as blocks of 128 bytes with a scale, which
            loses precision; "full" sends it as it is. None follows COMMKIT_WIRE.
    """
    options = _USUAL
    if op is not _SUM or early_signal is not None or wire is not None:
        options = ReduceOptions(reduce_op_name(op), check_signal(early_signal), wire)
    return run(ALL_REDUCE, group, backend, (tensor,), (out,), options)[0]


class AllReduce(Op[ReduceOptions]):
    options_type = ReduceOptions

    def describe(self, place: Place, inputs: Inputs, options: ReduceOptions) -> Described:
        (x,) = inputs
        shape = tuple(check_tensor("tensor", x).shape)
        check_reducible(x.dtype, options.reduce_op)
        check_wire(options.wire, x.dtype, options.reduce_op)
        rows, columns = as_matrix(shape)
        own = Own(early_signal=options.early_signal)
        call = Call(
            self.name,
            x.dtype,
            place.size,
            rows,
            columns,
            reduce_op=options.reduce_op,
            shared=Shared(shape, wire=options.wire),
            own=own,
        )
        return call, (Output(shape, x.dtype, in_place=InPlace(0)),)

    def traffic(self, call: Call) -> Traffic:
        return Traffic(2, 2 * call.nbytes * (call.ranks - 1) / call.ranks, fans_out=True)

    def compositions(self, call: Call) -> list[Composition]:
        return []

    def direct_operands(self, inputs: Inputs, outs: Inputs, options: ReduceOptions) -> Inputs:
        return inputs + outs


class AllReduceInt8(AllReduce):
    """What a sum becomes whose wire is int8. Its rows matter, since blocks end with them."""

    def traffic(self, call: Call) -> Traffic:
        return super().traffic(as_it_travels(call))

    def compositions(self, call: Call) -> list[Composition]:
        return [over_an_int8_wire(call)]


ALL_REDUCE = AllReduce("all_reduce")
ALL_REDUCE_INT8 = AllReduceInt8("all_reduce_int8", "all_reduce")
