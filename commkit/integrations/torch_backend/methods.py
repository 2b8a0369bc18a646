"""Every collective method of ProcessGroup, in torch 2.11 to 2.16, and how to read its arguments."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch.distributed import ReduceOp
from torch.utils._python_dispatch import TorchDispatchMode

from commkit.core import torch_private
from commkit.core.tensors import tensors_in
from commkit.integrations.torch_backend import collectives

_REDUCE_OPS = {op.value: name for name, op in ReduceOp.RedOpType.__members__.items()}


class Method(NamedTuple):
    function: str  # its name in torch.distributed
    perform: Callable[..., None] | None  # from a Context and the operands; None leaves it to gloo
    operands: int  # the arguments before the options. The first holds the results.
    takes_many: bool = False  # its lists hold several calls' tensors, and not several devices'
    reduces: bool = False
    has_root: bool = False


_ALL_GATHER_SINGLE = Method("all_gather_into_tensor", collectives.all_gather_single, 2)
_ALL_GATHER_EACH = Method("all_gather_into_tensor", collectives.all_gather_each, 2, takes_many=True)
_SCATTER_SINGLE = Method(
    "reduce_scatter_tensor", collectives.reduce_scatter_single, 2, reduces=True
)
_SCATTER_EACH = Method(
    "reduce_scatter_tensor", collectives.reduce_scatter_each, 2, takes_many=True, reduces=True
)
_ALL_TO_ALL_SINGLE = Method("all_to_all_single", collectives.all_to_all_single, 4)
_GATHER_SINGLE = Method("gather_single", collectives.gather_single, 2, has_root=True)
METHODS = {
    "allreduce": Method("all_reduce", collectives.all_reduce, 1, reduces=True),
    "allreduce_coalesced": Method(
        "all_reduce", collectives.all_reduce, 1, takes_many=True, reduces=True
    ),
    "broadcast": Method("broadcast", collectives.broadcast, 1, has_root=True),
    "reduce": Method("reduce", collectives.reduce, 1, reduces=True, has_root=True),
    "allgather": Method("all_gather", collectives.all_gather, 2),
    "allgather_coalesced": Method(
        "all_gather", collectives.all_gather_coalesced, 2, takes_many=True
    ),
    "all_gather_single": _ALL_GATHER_SINGLE,
    "_allgather_base": _ALL_GATHER_SINGLE,
    "all_gather_single_coalesced": _ALL_GATHER_EACH,
    "allgather_into_tensor_coalesced": _ALL_GATHER_EACH,
    "gather": Method("gather", collectives.gather, 2, has_root=True),
    "gather_single": _GATHER_SINGLE,
    "gather_into_tensor": _GATHER_SINGLE,
    "scatter": Method("scatter", collectives.scatter, 2, has_root=True),
    "reduce_scatter": Method("reduce_scatter", collectives.reduce_scatter, 2, reduces=True),
    "reduce_scatter_single": _SCATTER_SINGLE,
    "_reduce_scatter_base": _SCATTER_SINGLE,
    "reduce_scatter_single_coalesced": _SCATTER_EACH,
    "reduce_scatter_tensor_coalesced": _SCATTER_EACH,
    "alltoall": Method("all_to_all", collectives.all_to_all, 2, takes_many=True),
    "all_to_all_single": _ALL_TO_ALL_SINGLE,
    "alltoall_base": _ALL_TO_ALL_SINGLE,
    "barrier": Method("barrier", None, 0),
}


class Request(NamedTuple):
    """A call's arguments, whichever overload they were given to."""

    operands: Sequence[Any]
    reduce_op: str
    root: int
    is_async: bool
    seconds: float  # the call's own time-out, if positive


def usual_request(method: Method, args: Sequence[Any]) -> Request | None:
    """Reads the form that torch.distributed's functions use: the operands, and then options."""
    if len(args) != method.operands + 1 or not hasattr(args[-1], "asyncOp"):
        return None
    options = args[-1]
    reduce_op = _REDUCE_OPS[options.reduceOp.op.value] if method.reduces else "SUM"
    root = options.rootRank if method.has_root else 0
    return Request(args[:-1], reduce_op, root, options.asyncOp, options.timeout.total_seconds())


class Reader(TorchDispatchMode):
    """Lies beneath the caller's modes, and reads the operator that a plain group's method calls.

    So torch parses its own overloads, and its tools see the call. Nothing is sent, unless the
    tensors are fake or being traced: then the operator goes on, and `request` stays None.
    """

    request: Request | None = None

    def __torch_dispatch__(
        self,
        operator: Any,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        if operator.namespace != "c10d" or torch_private.is_only_traced(tensors_in(args)):
            return operator(*args, **kwargs or {})
        parameters, returns = torch_private.schema_of(operator)
        given = parameters | dict(zip(parameters, args, strict=False)) | (kwargs or {})
        operands = list(args[: list(parameters).index("process_group")])
        operands += [given[name] for name in parameters if name.endswith("_split_sizes")]
        self.request = Request(
            operands,
            reduce_op=_REDUCE_OPS[given["reduce_op"].op()] if "reduce_op" in given else "SUM",
            root=given.get("root_rank", 0),
            is_async=given.get("async_op", True),
            seconds=given.get("timeout", 0) / 1e3,
        )
        work = torch_private.finished_work()
        return work if returns == 1 else (args[0], work)
