"""Runners that call a third party's methods, whose signatures are the public functions'."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.distributed import ReduceOp

from commkit.core.call import Call, Runner
from commkit.core.tensors import overlap
from commkit.errors import UnsupportedError
from commkit.fusions.operands import as_arguments, own_add_in
from commkit.fusions.params import FusedOutput
from commkit.group.group import Group

Method = Callable[..., Any]
Adapter = Callable[[Method, Call, Group], Runner]


def _returning(invoke: Callable[..., Tensor]) -> Adapter:
    """For a method that returns one tensor. It is given `out=` if it takes that."""

    def adapter(method: Method, call: Call, group: Group) -> Runner:
        takes_out = "out" in inspect.signature(method).parameters

        def run(x: Tensor, out: Tensor) -> None:
            given = partial(method, out=out) if takes_out else method
            result = invoke(given, call, _apart(call, x, out), group)
            if result is not out:
                out.copy_(result.view(out.shape))

        return run

    return adapter


def _apart(call: Call, x: Tensor, out: Tensor) -> Tensor:
    """A provider need not gather in place."""
    return x.clone() if call.counts and overlap(x, out) else x


def _all_reduce(method: Method, call: Call, x: Tensor, group: Group) -> Tensor:
    if call.reduce_op == "SUM":
        return method(x, group)
    return method(x, group, getattr(ReduceOp, call.reduce_op))


def _with_counts(method: Method, call: Call, x: Tensor, group: Group) -> Tensor:
    return method(x, group, list(call.counts))


def _into_output(method: Method, call: Call, group: Group) -> Runner:
    if call.has_splits:
        sent, received = list(call.own.sent), list(call.own.received)
        method = partial(method, input_split_sizes=sent, output_split_sizes=received)
    return lambda x, out: method(out, _apart(call, x, out), group)


def _fused(method: Method, call: Call, group: Group) -> Runner:
    def run(*operands: Tensor | None) -> None:
        x, params, out = as_arguments(call, operands)
        add_in = own_add_in(call, group.rank, params.add_in)
        if add_in is not None and out.residual is not None:
            params.add_in = add_in.expand_as(out.residual).contiguous()
        result = method(x, group.rank, group, fusion_params=params)
        result = FusedOutput(reduced=result) if isinstance(result, Tensor) else result
        for name, target in vars(out).items():
            if target is not None:
                target.copy_(getattr(result, name))

    return run


def _qk_norm(method: Method, call: Call, group: Group) -> Runner:
    def run(
        q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, q_out: Tensor, k_out: Tensor
    ) -> None:
        method(q_out.copy_(q), k_out.copy_(k), q_weight, k_weight, group, call.shared.eps)

    return run


def _merge_attention(method: Method, call: Call, group: Group) -> Runner:
    def run(x: Tensor, lse: Tensor, out: Tensor, lse_out: Tensor) -> None:
        merged, merged_lse = method(x, lse, group, scatter_heads=out.shape != x.shape)
        out.copy_(merged)
        lse_out.copy_(merged_lse)

    return run


def _sharded_argmax(method: Method, call: Call, group: Group) -> Runner:
    def run(logits: Tensor, values_out: Tensor, indices_out: Tensor) -> None:
        values, indices = method(logits, call.own.vocab_start, group)
        values_out.copy_(values)
        indices_out.copy_(indices)

    return run


# The other ops are always composed.
_ADAPTERS: dict[str, Adapter] = {
    "all_reduce": _returning(_all_reduce),
    "all_gather": _returning(lambda method, call, x, group: method(x, group, call.shared.dim)),
    "all_gather_into_tensor": _into_output,
    "token_all_gather": _returning(_with_counts),
    "reduce_scatter": _returning(lambda method, call, x, group: method(x, group)),
    "token_reduce_scatter": _returning(_with_counts),
    "all_to_all_single": _into_output,
    "broadcast": _returning(lambda method, call, x, group: method(x, call.shared.root, group)),
    "fused_all_reduce": _fused,
    "fused_reduce_scatter": _fused,
    "fused_all_gather": _fused,
    "fused_parallel_qknorm": _qk_norm,
    "merge_attention": _merge_attention,
    "sharded_argmax": _sharded_argmax,
}


def can_adapt(call: Call) -> bool:
    """Whether a method can stand for the call. Only that of all_reduce takes an `op`."""
    return call.op in _ADAPTERS and (call.reduce_op == "SUM" or call.op == "all_reduce")


def adapt(provider: object, call: Call, group: Group) -> Runner:
    if not can_adapt(call):
        raise UnsupportedError(f"no provider's method can stand for this {call.op}")
    return _ADAPTERS[call.op](getattr(provider, call.op), call, group)
