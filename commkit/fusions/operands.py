"""FusionParams and FusedOutput as the flat operands and options that all ops take, and back."""

import operator
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NamedTuple

import torch
from torch import Tensor

from commkit.core.call import Call
from commkit.core.checks import HALF_FLOATS, as_flag, row_counts, whole_number
from commkit.core.shapes import Shape
from commkit.fusions.params import FusedOutput, FusionOp, FusionParams
from commkit.fusions.quantisers import Quantiser
from commkit.fusions.sources import NO_EXPERTS, SOURCES, Experts, Source


class FusedInputs(NamedTuple):
    tensor: Tensor | None = None
    moe_rows: Tensor | None = None
    moe_weights: Tensor | None = None
    moe_indices: Tensor | None = None
    residual: Tensor | None = None
    add_in: Tensor | None = None
    norm_weight: Tensor | None = None
    norm_weight_2: Tensor | None = None
    inner_norm_weight: Tensor | None = None
    quant_scale: Tensor | None = None


class FusedOptions(NamedTuple):
    """The fields of FusionParams that are no tensors, and the op's other arguments."""

    fusion_op: int = 0
    eps: float = 1e-6
    weight_bias: float = 0.0
    quant: Quantiser | None = None  # without its tensor
    early_signal: bool | None = None
    rank: int | None = None  # as the caller gave it, for a function that takes one
    eps_2: float = 1e-6
    residual_reduce_scattered: bool = False
    total_num_tokens: int = 0
    scattered_num_tokens: Shape | None = None
    keep_norm: bool = True
    keep_reduced: bool = False
    moe: str | None = None  # the name of its class
    routed_scale: float = 1.0
    wire: str | None = "full"


OUTPUT_FIELDS = tuple(each.name for each in fields(FusedOutput))
OUTPUT_NAMES = tuple(f"out.{name}" for name in OUTPUT_FIELDS)
OPERAND_NAMES = (*FusedInputs._fields, *OUTPUT_NAMES)
_INPUT_COUNT = len(FusedInputs._fields)
_NO_OUTS = (None,) * len(OUTPUT_FIELDS)


def options_of(call: Call) -> FusedOptions:
    options = call.own.fusion_options
    return options if isinstance(options, FusedOptions) else FusedOptions()


def fusion_number(params: FusionParams) -> int:
    """The fusion as an integer. Dynamo miscompares symbolic integers with enumerations."""
    given = params.fusion_op
    try:
        return operator.index(given._value_ if isinstance(given, FusionOp) else given)
    except TypeError:
        raise TypeError(f"fusion_op must be a FusionOp, not {given!r}") from None


def split_quant(quant: object) -> tuple[Quantiser | None, Tensor | None]:
    """A quantiser without its tensor, and that tensor."""
    if quant is None:
        return None, None
    if not isinstance(quant, Quantiser):
        raise TypeError(f"quant must be a quantiser such as FP8PerToken(), not {quant!r}")
    return quant.split()


def alike(first: Any, second: Any) -> tuple[Any, Any]:
    """Two weights of one kernel, which takes both as fp32 if either is."""
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return first, second
    if first.dtype == torch.float32 and second.dtype in HALF_FLOATS:
        return first, second.float()
    if second.dtype == torch.float32 and first.dtype in HALF_FLOATS:
        return first.float(), second
    return first, second


def flatten(
    tensor: Tensor | None,
    params: FusionParams,
    rank: int | None,
    early_signal: bool | None,
    wire: str | None = "full",
) -> tuple[FusedInputs, FusedOptions]:
    if not isinstance(params, FusionParams):
        raise TypeError(f"fusion_params must be a FusionParams, not {type(params).__name__}")
    moe = params.moe
    if moe is not None and not isinstance(moe, Source):
        raise TypeError(f"moe must be a source such as MoeReduce, not {type(moe).__name__}")
    moe_rows, moe_weights, moe_indices, routed_scale = NO_EXPERTS if moe is None else moe.flatten()
    quant, quant_scale = (None, None) if params.quant is None else split_quant(params.quant)
    norm_weight, norm_weight_2 = params.norm_weight, params.norm_weight_2
    inner_norm_weight = params.inner_norm_weight
    if norm_weight_2 is not None:
        norm_weight, norm_weight_2 = alike(norm_weight, norm_weight_2)
    if inner_norm_weight is not None:
        norm_weight, inner_norm_weight = alike(norm_weight, inner_norm_weight)
    counts = params.scattered_num_tokens
    # In the fields' order, since keywords would cost a tenth of a small call's time.
    inputs = FusedInputs(
        tensor,
        moe_rows,
        moe_weights,
        moe_indices,
        params.residual,
        params.add_in,
        norm_weight,
        norm_weight_2,
        inner_norm_weight,
        quant_scale,
    )
    options = FusedOptions(
        fusion_number(params),
        params.eps,
        params.weight_bias,
        quant,
        early_signal,
        rank,
        params.eps_2,
        as_flag("residual_reduce_scattered", params.residual_reduce_scattered),
        whole_number("total_num_tokens", params.total_num_tokens),
        None if counts is None else row_counts(counts),
        as_flag("keep_norm", params.keep_norm),
        as_flag("keep_reduced", params.keep_reduced),
        None if moe is None else moe.name,
        routed_scale,
        wire,
    )
    return inputs, options


def source_of(inputs: FusedInputs, options: FusedOptions) -> Source | None:
    if options.moe is None:
        return None
    experts = Experts(inputs.moe_rows, inputs.moe_weights, inputs.moe_indices, options.routed_scale)
    return SOURCES[options.moe].unflatten(experts)


def quantiser_of(inputs: FusedInputs, options: FusedOptions) -> Quantiser | None:
    if options.quant is None or inputs.quant_scale is None:
        return options.quant
    return options.quant.with_scale(inputs.quant_scale)


def params_of(inputs: FusedInputs, options: FusedOptions) -> FusionParams:
    """Undoes `flatten`."""
    return FusionParams(
        FusionOp(options.fusion_op),
        residual=inputs.residual,
        norm_weight=inputs.norm_weight,
        eps=options.eps,
        norm_weight_2=inputs.norm_weight_2,
        eps_2=options.eps_2,
        add_in=inputs.add_in,
        residual_reduce_scattered=options.residual_reduce_scattered,
        weight_bias=options.weight_bias,
        total_num_tokens=options.total_num_tokens,
        quant=quantiser_of(inputs, options),
        moe=source_of(inputs, options),
        keep_norm=options.keep_norm,
        keep_reduced=options.keep_reduced,
        scattered_num_tokens=options.scattered_num_tokens,
        inner_norm_weight=inputs.inner_norm_weight,
    )


def flat_outs(out: FusedOutput | None) -> tuple[Tensor | None, ...]:
    """Its fields, in the order in which FusedOutput takes them."""
    if out is None:
        return _NO_OUTS
    if not isinstance(out, FusedOutput):
        raise TypeError(f"out must be a FusedOutput, not {type(out).__name__}")
    return out.norm, out.residual, out.reduced, out.quant, out.scale, out.gathered, out.norm_2


def named_operands(operands: Sequence[Tensor | None]) -> tuple[FusedInputs, FusedOutput]:
    """What a fused op's runner is given, by name."""
    return FusedInputs._make(operands[:_INPUT_COUNT]), FusedOutput(*operands[_INPUT_COUNT:])


def _rows(x: Tensor | None) -> Tensor | None:
    return x if x is None or x.dim() == 2 else x.view(-1, x.shape[-1])


def as_arguments(
    call: Call, operands: Sequence[Tensor | None]
) -> tuple[Tensor | None, FusionParams, FusedOutput]:
    """A runner's operands as the public function takes them, with all rows in matrices."""
    inputs, out = named_operands(operands)
    inputs = inputs._replace(residual=_rows(inputs.residual), add_in=_rows(inputs.add_in))
    for name in OUTPUT_FIELDS:
        if name != "scale":
            setattr(out, name, _rows(getattr(out, name)))
    return _rows(inputs.tensor), params_of(inputs, options_of(call)), out


def own_add_in(call: Call, rank: int, add_in: Tensor | None) -> Tensor | None:
    """This rank's rows of an `add_in` that may have every rank's."""
    if add_in is None or not call.counts or add_in.dim() != 2 or len(add_in) == call.counts[rank]:
        return add_in
    return add_in.narrow(0, sum(call.counts[:rank]), call.counts[rank])
