"""The fused collectives' public functions. docs/fused-ops.md defines their arithmetic."""

from typing import cast

from torch import Tensor

from commkit.backends.base import BackendLike
from commkit.core.checks import check_signal, check_tensor, rows_of, whole_number
from commkit.core.shapes import split_evenly
from commkit.dispatch.entry import place_in, run
from commkit.fusions.operands import (
    OUTPUT_FIELDS,
    FusedInputs,
    FusedOptions,
    flat_outs,
    flatten,
    split_quant,
)
from commkit.fusions.params import FusedOutput, FusionOp, FusionParams, NormOutput
from commkit.fusions.quantisers import Quantiser
from commkit.group.membership import GroupLike
from commkit.ops.all_gather import ALL_GATHER, GatherOptions
from commkit.ops.all_reduce import ALL_REDUCE, ReduceOptions
from commkit.ops.fused_op import (
    ALL_REDUCE_RMS_NORM,
    FUSED_ALL_GATHER,
    FUSED_ALL_REDUCE,
    FUSED_REDUCE_SCATTER,
    FusedOp,
)
from commkit.ops.reduce_scatter import TOKEN_REDUCE_SCATTER, ScatterOptions

_NORM = FusionOp.RESIDUAL_RMS_NORM.value


def all_reduce_rms_norm(
    tensor: Tensor,
    norm_weight: Tensor,
    residual: Tensor | None = None,
    group: GroupLike = None,
    *,
    eps: float = 1e-6,
    weight_bias: float = 0.0,
    quant: Quantiser | None = None,
    backend: BackendLike = None,
    out: FusedOutput | None = None,
    early_signal: bool | None = None,
    wire: str | None = None,
) -> NormOutput:
    """Returns, from one launch, what this program would:

        result.residual = all_reduce(tensor, group) + residual
        result.norm = rms_norm(result.residual, weight_bias + norm_weight, eps)
        result.quant, result.scale = quant(result.norm)

    Args:
        tensor: [..., H] floats.
        norm_weight: [H], of the tensor's dtype or fp32.
        residual: like `tensor`, or None.
        quant: a quantiser such as FP8PerToken(), or None.
        out: its given fields are written. `out.residual` may be `residual`, but no two of its
            fields may overlap.

    `group`, `backend`, `early_signal` and `wire` are as in `all_reduce`.
    """
    quant, quant_scale = split_quant(quant)
    inputs = FusedInputs(
        tensor, residual=residual, norm_weight=norm_weight, quant_scale=quant_scale
    )
    options = FusedOptions(
        _NORM,
        eps=eps,
        weight_bias=weight_bias,
        quant=quant,
        early_signal=check_signal(early_signal),
        wire=wire,
    )
    return NormOutput(*run(ALL_REDUCE_RMS_NORM, group, backend, inputs, flat_outs(out), options))


def fused_all_reduce(
    tensor: Tensor | None,
    rank: int,
    group: GroupLike,
    backend: BackendLike = None,
    fusion_params: FusionParams | None = None,
    *,
    out: FusedOutput | None = None,
    early_signal: bool | None = None,
    wire: str | None = None,
) -> Tensor | FusedOutput:
    """Returns an all-reduce, with MoE before it and residual, RMSNorm and a quantiser after it.

    Args:
        tensor: [..., H] floats. With `fusion_params.moe` it is the shared expert's output, or None.
        rank: the caller's rank within the group.
        fusion_params: with FusionOp.RESIDUAL_RMS_NORM the result is a FusedOutput, and with NONE
            the sum. A field that the fusion would ignore is a ValueError.

    The other arguments are as in `all_reduce_rms_norm`.
    """
    return _run(
        FUSED_ALL_REDUCE, tensor, rank, group, backend, fusion_params, out, early_signal, wire=wire
    )


def fused_reduce_scatter(
    tensor: Tensor | None,
    rank: int,
    group: GroupLike,
    backend: BackendLike = None,
    fusion_params: FusionParams | None = None,
    *,
    out: FusedOutput | None = None,
    early_signal: bool | None = None,
) -> Tensor | FusedOutput:
    """Returns this rank's rows of what `fused_all_reduce` would, for a [T, H] tensor.

    The fusion is FusionOp.RS_RESIDUAL_RMS_NORM, and its `residual` and `add_in` have this rank's
    rows: `scattered_num_tokens[rank]`, or by default `T // W + (rank < T % W)`.
    """
    return _run(
        FUSED_REDUCE_SCATTER, tensor, rank, group, backend, fusion_params, out, early_signal
    )


def fused_all_gather(
    tensor: Tensor,
    rank: int,
    group: GroupLike,
    dim: int = -1,
    backend: BackendLike = None,
    fusion_params: FusionParams | None = None,
    *,
    out: FusedOutput | None = None,
    early_signal: bool | None = None,
) -> Tensor | FusedOutput:
    """Returns every rank's rows `[q | kv | rest]`, with an RMSNorm of q and one of kv.

    With FusionOp.AG_DUAL_RMS_NORM, `tensor` is this rank's part of `total_num_tokens` rows, and
    the two weights give the widths. The result has `gathered`, `norm` for q and `norm_2` for kv.
    With NONE it is `all_gather` along `dim`.
    """
    return _run(
        FUSED_ALL_GATHER, tensor, rank, group, backend, fusion_params, out, early_signal, dim
    )


def _run(
    op: FusedOp,
    tensor: Tensor | None,
    rank: int,
    group: GroupLike,
    backend: BackendLike,
    params: FusionParams | None,
    out: FusedOutput | None,
    early_signal: bool | None,
    dim: int = -1,
    wire: str | None = "full",
) -> Tensor | FusedOutput:
    params = FusionParams() if params is None else params
    inputs, options = flatten(
        tensor, params, whole_number("rank", rank), check_signal(early_signal), wire
    )
    if not options.fusion_op and options.moe is None:
        return _unfused(op, inputs, options, group, backend, out, dim)
    results = FusedOutput(*run(op, group, backend, inputs, flat_outs(out), options))
    return results if options.fusion_op else cast(Tensor, results.reduced)


def _unfused(
    op: FusedOp,
    inputs: FusedInputs,
    options: FusedOptions,
    group: GroupLike,
    backend: BackendLike,
    out: FusedOutput | None,
    dim: int,
) -> Tensor:
    """Runs the plain op, under the name that the caller used."""
    place = place_in(group)
    op.checked_params(place, inputs, options)
    x, field = check_tensor("tensor", inputs.tensor), "gathered" if op.gathers else "reduced"
    for name, given in zip(OUTPUT_FIELDS, flat_outs(out), strict=True):
        if given is not None and name != field:
            raise ValueError(f"out.{name} is given, but this call makes only {field}")
    outs = (None if out is None else getattr(out, field),)
    if op.gathers:
        return run(
            _PLAIN_GATHER, group, backend, (x,), outs, GatherOptions(whole_number("dim", dim))
        )[0]
    if op.scatters:
        rows = rows_of("tensor", tuple(x.shape))
        counts = options.scattered_num_tokens or split_evenly(rows, place.size)
        return run(_PLAIN_SCATTER, group, backend, (x,), outs, ScatterOptions(counts))[0]
    return run(
        _PLAIN_SUM,
        group,
        backend,
        (x,),
        outs,
        ReduceOptions("SUM", options.early_signal, options.wire),
    )[0]


_PLAIN_SUM = ALL_REDUCE.called("fused_all_reduce")
_PLAIN_SCATTER = TOKEN_REDUCE_SCATTER.called("fused_reduce_scatter")
_PLAIN_GATHER = ALL_GATHER.called("fused_all_gather")
