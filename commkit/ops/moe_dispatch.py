"""moe_dispatch."""

from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from commkit.backends.base import BackendLike
from commkit.core.call import NO_SOURCE, PACKET_BYTES, Call, Fusion, Own, Place, Runner, Shared
from commkit.core.checks import (
    INDEX_DTYPES,
    REAL_DTYPES,
    as_flag,
    check_tensor,
    check_width,
    whole_number,
)
from commkit.core.experts import Dispatched, experts_of, token_packets
from commkit.core.op import Composition, Described, Inputs, Op, Output, Site, Traffic
from commkit.core.packing import gather_of_rows, packed_width
from commkit.dispatch.entry import run
from commkit.fusions.epilogues import QUANTISE
from commkit.fusions.operands import FusedOptions, split_quant
from commkit.fusions.quantisers import (
    MXFP8,
    NVFP4,
    FP8PerGroup,
    Quantiser,
    ScaleLayout,
)
from commkit.group.membership import GroupLike
from commkit.ops.by_expert import sorting_step
from commkit.ops.moe_exchanges import by_a_gather

_MAX_EXPERTS = (1 << 31) - 1
_MAX_TOP_K = 32


class DispatchOptions(NamedTuple):
    num_experts: int
    max_tokens: int
    quant: Quantiser | None  # without its tensor, which takes the place of `scale`
    out_rows: int = 0  # by expert, those of the caller's `out`


def moe_dispatch(
    tensor: Tensor,
    expert_ids: Tensor,
    weights: Tensor | None = None,
    group: GroupLike = None,
    *,
    num_experts: int,
    max_tokens: int,
    scale: Tensor | None = None,
    quant: Quantiser | None = None,
    by_expert: bool = False,
    backend: BackendLike = None,
    out: Dispatched | None = None,
) -> Dispatched:
    """Delivers each of this rank's tokens once to each rank that holds any of its experts.

    Args:
        tensor: [T, H], of any dtype. T may differ between the ranks.
        expert_ids: int32 or int64 [T, K], with K up to 32, and -1 for none. A token with an id
            outside [-1, num_experts) is not delivered.
        weights: fp32 [T, K], or None.
        num_experts: they lie in rank order, `E // W + (r < E % W)` on rank r.
        max_tokens: M, the same on all ranks, and at least each one's T.
        scale: [T, S], which travels with the tokens.
        quant: any quantiser with linear scales, which then have a row for each token.
        by_expert: gives a row for each token and expert of this rank's L, ordered by expert, as a
            grouped matmul takes them. `offsets` is int32 [L], where each expert's rows end.
        out: its given fields are written. By expert it may have more rows than are needed.

    Each field of the result has W * M rows, or by expert W * M * min(K, L), of which only those
    with an id above -1 mean anything. All ranks give the same H, K, dtypes and keywords.
    `group` and `backend` are as in `all_reduce`.
    """
    if out is not None and not isinstance(out, Dispatched):
        raise TypeError(f"out must be a Dispatched, not {type(out).__name__}")
    given = (None,) * 4 if out is None else (out.expert_ids, out.weights, out.scale, out.tensor)
    sent_quant, quant_scale = _by_rows(quant)
    if quant is not None and scale is not None:
        raise ValueError("scale has no meaning with quant, which makes the scales")
    options = DispatchOptions(
        whole_number("num_experts", num_experts), whole_number("max_tokens", max_tokens), sent_quant
    )
    inputs = expert_ids, weights, scale if quant is None else quant_scale, tensor
    offsets, places = None if out is None else out.offsets, None
    if as_flag("by_expert", by_expert):
        if out is not None:
            out_rows = check_tensor("out.tensor", out.tensor, shape="RH").shape[0]
            options = options._replace(out_rows=out_rows)
        *results, offsets, places = run(
            _BY_EXPERT, group, backend, inputs, (*given, None, None, offsets, None), options
        )
    elif offsets is not None:
        raise ValueError("out.offsets is given, but only by_expert=True makes offsets")
    else:
        results = run(_DISPATCH, group, backend, inputs, (*given, None, None), options)
    ids, weights, scales, rows, received, sent = results
    if isinstance(quant, FP8PerGroup) and quant.column_major and (out is None or out.scale is None):
        strides = Output(tuple(scales.shape), scales.dtype, column_major=True).strides
        scales = scales.new_empty_strided(scales.shape, strides).copy_(scales)
    if out is not None:
        out._received, out._sent, out._places, out._group = received, sent, places, group
    tables = {"_received": received, "_sent": sent, "_places": places}
    return Dispatched(rows, ids, weights, scales, offsets, **tables, _group=group)


def _by_rows(quant: object) -> tuple[Quantiser | None, Tensor | None]:
    """The quantiser with row-major scales, since they travel with their rows, and its tensor."""
    if isinstance(quant, FP8PerGroup) and quant.column_major:
        quant = FP8PerGroup(quant.group_size, quant.power_of_two)
    if isinstance(quant, (NVFP4, MXFP8)) and quant.layout != ScaleLayout.LINEAR:
        raise ValueError("quant.layout must be LINEAR, since scales travel with their rows")
    return split_quant(quant)


def _quantised(quant: Quantiser, rows: int, hidden: int) -> tuple[Output, Output | None]:
    """The rows, and their scales if there are any."""
    row, *scales = quant.describe((1,), hidden)
    if not scales:
        return Output((rows, row.shape[1]), row.dtype), None
    return Output((rows, row.shape[1]), row.dtype), Output(
        (rows, scales[0].shape[-1]), scales[0].dtype
    )


class MoeDispatch(Op[DispatchOptions]):
    """The call has `max_tokens` rows, and its one width is what travels beside a row."""

    options_type = DispatchOptions
    size_options: ClassVar[tuple[str, ...]] = ("max_tokens",)
    output_names: ClassVar[tuple[str, ...]] = (
        "out.expert_ids",
        "out.weights",
        "out.scale",
        "out.tensor",
        "received",
        "sent",
    )

    def describe(self, place: Place, inputs: Inputs, options: DispatchOptions) -> Described:
        _, weights, scale, x = inputs
        tokens, hidden, top_k = _checked_sizes(inputs, options)
        most, quant = options.max_tokens, options.quant
        rows = place.size * most
        if quant is None:
            row, fusion = Output((rows, hidden), x.dtype), None
            scales = None if scale is None else Output((rows, scale.shape[1]), scale.dtype)
        else:
            fusion = Fusion(NO_SOURCE, QUANTISE.name, quant.kernel_part(hidden, x.dtype))
            row, scales = _quantised(quant, rows, hidden)
        beside = (
            Output((rows, top_k), torch.int32),
            None if weights is None else Output((rows, top_k), torch.float32),
            scales,
        )
        packed = tuple([(y.dtype, y.shape[1:]) for y in beside if y is not None])
        beside_bytes = packed_width([width * dtype.itemsize for dtype, (width,) in packed])
        call = Call(
            self.name,
            x.dtype,
            place.size,
            most,
            hidden,
            widths=(beside_bytes // x.itemsize,),
            fusion=fusion,
            shared=Shared((most, hidden), num_experts=options.num_experts, packed=packed),
            own=Own(fusion_options=None if quant is None else FusedOptions(quant=quant)),
        )
        received = Output((most, place.size), torch.uint8)
        sent = Output((tokens, place.size), torch.uint8)
        return call, (*beside, row._replace(mostly_unwritten=True), received, sent)

    def traffic(self, call: Call) -> Traffic:
        return Traffic(1, call.rows * token_packets(call) * PACKET_BYTES * (call.ranks - 1))

    def compositions(self, call: Call) -> list[Composition]:
        widths = call.widths[0] * call.dtype.itemsize, token_packets(call) * PACKET_BYTES
        part = gather_of_rows(widths, (call.rows,) * call.ranks)
        return [Composition([part], partial(by_a_gather, call), passes=40)]

    def first_tensor(self, inputs: Inputs, outs: Inputs) -> Tensor:
        _, _, _, x = inputs
        return x

    def direct_operands(self, inputs: Inputs, outs: Inputs, options: DispatchOptions) -> Inputs:
        """Peers write every field of the result."""
        _, weights, scale, _ = inputs
        ids_out, weights_out, scale_out, rows_out, _, _ = outs
        written = [ids_out, rows_out]
        if weights is not None:
            written.append(weights_out)
        if "scale" in options.quant.outputs if options.quant else scale is not None:
            written.append(scale_out)
        return tuple(written)


class MoeDispatchByExpert(MoeDispatch):
    """The plain dispatch, and then one local step."""

    size_options = ("max_tokens", "out_rows")
    output_names = (*MoeDispatch.output_names, "out.offsets", "places")

    def describe(self, place: Place, inputs: Inputs, options: DispatchOptions) -> Described:
        call, (ids, _, scales, row, received, sent) = super().describe(place, inputs, options)
        assert ids and row
        tokens, top_k = ids.shape
        experts = len(experts_of(place.rank, options.num_experts, place.size))
        needed = tokens * min(top_k, experts)
        if 0 < options.out_rows < needed:
            raise ValueError(
                f"out must have at least W * max_tokens * min(K, L) = {needed} rows, "
                f"not {options.out_rows}"
            )
        rows = options.out_rows or needed
        return call, (
            Output((rows, 1), torch.int32),
            Output((rows, 1), torch.float32),
            None if scales is None else Output((rows, scales.shape[1]), scales.dtype),
            row._replace(shape=(rows, row.shape[1])),
            received,
            sent,
            Output((experts,), torch.int32),
            ids,
        )

    def compositions(self, call: Call) -> list[Composition]:
        def build(site: Site, dispatch: Runner) -> Runner:
            sort = sorting_step(call, site)

            def run(*operands: Any) -> None:
                inputs, (ids_out, weights_out, scale_out, rows_out, *tables) = (
                    operands[:4],
                    operands[4:],
                )
                (_, weights, _, _), (received, sent, offsets, places) = inputs, tables
                plain = Dispatched(
                    rows_out.new_empty((len(places), rows_out.shape[1])),
                    torch.empty_like(places),
                    None if weights is None else torch.empty_like(places, dtype=torch.float32),
                    None
                    if scale_out is None
                    else scale_out.new_empty((len(places), scale_out.shape[1])),
                )
                dispatch(
                    *inputs,
                    plain.expert_ids,
                    plain.weights,
                    plain.scale,
                    plain.tensor,
                    received,
                    sent,
                )
                sort(
                    plain,
                    Dispatched(rows_out, ids_out, weights_out, scale_out, offsets, _places=places),
                )

            return run

        return [Composition([call._replace(op="moe_dispatch")], build, passes=1)]

    def direct_operands(self, inputs: Inputs, outs: Inputs, options: DispatchOptions) -> Inputs:
        return ()


def _checked_sizes(inputs: Inputs, options: DispatchOptions) -> tuple[int, int, int]:
    """T, H and K."""
    ids, weights, scale, x = inputs
    dtypes = () if options.quant is None else REAL_DTYPES
    tokens, hidden = check_tensor("tensor", x, shape="TH", dtypes=dtypes).shape
    check_width("tensor", hidden)
    check_tensor("expert_ids", ids, shape=(tokens, "K"), dtypes=INDEX_DTYPES, device=x.device)
    top_k = ids.shape[1]
    if not 0 < top_k <= _MAX_TOP_K:
        raise ValueError(f"expert_ids must have 1 to {_MAX_TOP_K} columns, not {top_k}")
    if not 0 < options.num_experts <= _MAX_EXPERTS:
        raise ValueError(f"num_experts must lie in [1, 2**31), not {options.num_experts}")
    if options.max_tokens < tokens:
        raise ValueError(f"max_tokens is {options.max_tokens}, but tensor has {tokens} rows")
    if weights is not None:
        check_tensor("weights", weights, shape=ids.shape, dtypes=(torch.float32,), device=x.device)
    if options.quant is not None:
        (options.quant if scale is None else options.quant.with_scale(scale)).check_scale(x.device)
    elif scale is not None:
        check_tensor("scale", scale, shape=(tokens, "S"), device=x.device)
    return tokens, hidden, top_k


_DISPATCH = MoeDispatch("moe_dispatch")
_BY_EXPERT = MoeDispatchByExpert("moe_dispatch_by_expert", "moe_dispatch")
