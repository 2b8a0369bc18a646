"""The Op of all fused collectives: a source, a plain collective, an epilogue and a quantiser."""

import math
from functools import partial

import torch
from torch import Tensor

from commkit.core.call import NO_QUANTISER, NO_SOURCE, Call, Fusion, Own, Place, Runner, Shared
from commkit.core.catalog import family_of
from commkit.core.checks import REAL_DTYPES, check_counts, check_tensor, check_width
from commkit.core.numerics import check_wire
from commkit.core.op import (
    OPS,
    Composition,
    Described,
    InPlace,
    Inputs,
    Op,
    Output,
    Outputs,
    Site,
    Traffic,
)
from commkit.core.shapes import Shape, as_matrix, split_evenly
from commkit.core.wire import as_it_travels
from commkit.fusions.epilogues import FUSION_OF, epilogue_for, is_wide
from commkit.fusions.operands import (
    OUTPUT_FIELDS,
    OUTPUT_NAMES,
    FusedInputs,
    FusedOptions,
    params_of,
)
from commkit.fusions.params import FusionOp, FusionParams
from commkit.fusions.sources import Source
from commkit.fusions.steps import in_steps

_RESIDUAL_IN_PLACE = InPlace(FusedInputs._fields.index("residual"))


def _counts(rows: int, ranks: int, given: Shape | None) -> Shape:
    if given is None:
        return split_evenly(rows, ranks)
    check_counts(given, ranks)
    if sum(given) != rows:
        raise ValueError(
            f"there are {rows} rows, but the sum of scattered_num_tokens is {sum(given)}"
        )
    return given


def _rows_to_exchange(x: Tensor | None, moe: Source | None) -> tuple[Tensor, Shape]:
    """A tensor with the rows' width, dtype and device, and the rows' shape."""
    if moe is None:
        like = check_tensor("tensor", x, dtypes=REAL_DTYPES)
        return like, tuple(like.shape)
    shape, like = moe.checked_shape(), moe.flatten().rows
    if x is not None:
        check_tensor("tensor", x, shape=shape, dtypes=(like.dtype,), device=like.device)
    return like, shape


class FusedOp(Op[FusedOptions]):
    options_type = FusedOptions
    size_options = ("total_num_tokens",)
    output_names = OUTPUT_NAMES

    def __init__(self, name: str, plain: str) -> None:
        """`plain` is the collective in the middle."""
        super().__init__(name)
        self.family = family_of(name)
        self.plain = plain
        self.scatters = plain == "token_reduce_scatter"  # the results have this rank's rows alone
        self.gathers = plain == "token_all_gather"  # and here the input has

    def checked_params(
        self, place: Place, inputs: FusedInputs, options: FusedOptions
    ) -> FusionParams:
        """The params as the caller gave them, after the checks that need no tensor."""
        if options.rank is not None and options.rank != place.rank:
            raise ValueError(
                f"rank must be the caller's rank within the group, {place.rank}, not {options.rank}"
            )
        number, own = options.fusion_op, FUSION_OF[self.family]
        if number not in (0, own.value):
            shown = FusionOp(number).name if 0 <= number < len(FusionOp) else number
            raise ValueError(f"{self.name} takes fusion_op NONE or {own.name}, not {shown}")
        params = params_of(inputs, options)
        epilogue_for(params).refuse_unread_fields(params)
        if params.moe is not None and self.gathers:
            raise ValueError(f"moe has no meaning in {self.name}")
        if params.scattered_num_tokens is not None and not self._splits_rows(options):
            raise ValueError("scattered_num_tokens has no meaning where no fusion splits the rows")
        return params

    def _splits_rows(self, options: FusedOptions) -> bool:
        if self.gathers:
            return options.fusion_op != 0
        return self.scatters or self._is_sharded(options)

    def _is_sharded(self, options: FusedOptions) -> bool:
        return options.residual_reduce_scattered and not self.scatters

    def describe(self, place: Place, inputs: Inputs, options: FusedOptions) -> Described:
        named = FusedInputs._make(inputs)
        params = self.checked_params(place, named, options)
        like, shape = _rows_to_exchange(named.tensor, params.moe)
        whole, own, counts = self._shapes(place, shape, options)
        rows, columns = as_matrix(whole)
        check_width("tensor", columns)
        epilogue = epilogue_for(params)
        widths = epilogue.widths(params, columns)
        epilogue.check(params, like, whole, own)
        quantiser = NO_QUANTISER
        if params.quant is not None:
            quantiser = params.quant.kernel_part(widths[0] if widths else columns, like.dtype)
            params.quant.check_scale(like.device)
        check_wire(options.wire, like.dtype)
        sharded = self._is_sharded(options)
        fusion = Fusion(
            source=params.moe.kernel_part() if params.moe else NO_SOURCE,
            epilogue=epilogue.name,
            quantiser=quantiser,
            sharded=sharded,
            keep_reduced=sharded and options.keep_reduced,
        )
        shared = Shared(
            whole,
            eps=options.eps,
            eps_2=options.eps_2 if widths else 0.0,
            weight_bias=options.weight_bias,
            wire=options.wire,
        )
        call = Call(
            self.family,
            like.dtype,
            place.size,
            rows,
            columns,
            counts,
            widths=widths,
            fusion=fusion,
            wide_weights=is_wide(like.dtype, params.norm_weight),
            shared=shared,
            own=Own(early_signal=options.early_signal, fusion_options=options),
        )
        return call, _outputs(call, params, (own if self.scatters else whole)[:-1], own)

    def _shapes(
        self, place: Place, shape: Shape, options: FusedOptions
    ) -> tuple[Shape, Shape, Shape]:
        """The shape of all rows, that of those which this rank finishes, and each rank's rows."""
        is_split = self._splits_rows(options)
        if not shape or (is_split and len(shape) != 2):
            raise ValueError(f"tensor must have shape [T, H], not {list(shape)}")
        total, given = options.total_num_tokens, options.scattered_num_tokens
        rows = (total or sum(given or ())) if self.gathers else math.prod(shape[:-1])
        if total and total != rows:
            raise ValueError(f"total_num_tokens is {total}, but tensor has {rows} rows")
        if not is_split:
            return shape, shape, ()
        counts = _counts(rows, place.size, given)
        own = counts[place.rank], shape[1]
        if self.gathers and (total < 0 or shape != own):
            source = f"total_num_tokens={total}" if given is None else "scattered_num_tokens"
            raise ValueError(
                f"{source} gives rank {place.rank} {own[0]} rows, but tensor has {shape[0]}"
            )
        return (rows, shape[1]), own, counts

    def traffic(self, call: Call) -> Traffic:
        return OPS[self.plain].traffic(as_it_travels(call))

    def compositions(self, call: Call) -> list[Composition]:
        assert call.fusion
        rows = call.counts if call.counts and not self.gathers else (call.rows,) * call.ranks
        exchange, build = call.part(self.plain), partial(in_steps, call, rows)
        if call.fusion.int8_wire:
            exchange = call.part("all_reduce_int8", counts=())
            build = partial(_on_own_rows, call) if call.fusion.sharded else build
        elif call.fusion.sharded:
            exchange = call.part("token_reduce_scatter")
        parts = [exchange, call.part("token_all_gather")] if call.fusion.sharded else [exchange]
        return [Composition(parts, build, passes=2)]


def _on_own_rows(call: Call, site: Site, all_reduce: Runner, gather: Runner) -> Runner:
    """A sharded fusion whose sum is one of all rows, which gives an int8 wire's bits."""

    def scatter(x: Tensor, own: Tensor) -> None:
        total = torch.empty_like(x)
        all_reduce(x, total)
        own.copy_(total.split(list(call.counts))[site.rank])

    return in_steps(call, call.counts, site, scatter, gather)


def _outputs(call: Call, params: FusionParams, leading: Shape, own: Shape) -> Outputs:
    shapes = epilogue_for(params).shapes(call, params, leading, own)
    outputs = {name: Output(shape, call.dtype) for name, shape in shapes.items()}
    if "residual" in outputs:
        outputs["residual"] = Output(own, call.dtype, in_place=_RESIDUAL_IN_PLACE)
    if params.quant is not None:
        quantised = params.quant.describe(leading, call.widths[0] if call.widths else call.columns)
        outputs.update(zip(params.quant.outputs, quantised, strict=True))
    return tuple(map(outputs.get, OUTPUT_FIELDS))


FUSED_ALL_REDUCE = FusedOp("fused_all_reduce", plain="all_reduce")
ALL_REDUCE_RMS_NORM = FusedOp("all_reduce_rms_norm", plain="all_reduce")
FUSED_REDUCE_SCATTER = FusedOp("fused_reduce_scatter", plain="token_reduce_scatter")
FUSED_ALL_GATHER = FusedOp("fused_all_gather", plain="token_all_gather")
