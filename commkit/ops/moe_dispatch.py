"""moe_dispatch."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from commkit.backends.base import BackendLike
from commkit.core.call import NO_SOURCE, PACKET_BYTES, Call, Fusion, Own, Place, Runner, Shared
from commkit.core.checks import INDEX_DTYPES, REAL_DTYPES, check_tensor, check_width, whole_number
from commkit.core.experts import Dispatched, destinations_of, token_packets
from commkit.core.op import Composition, Described, Inputs, Op, Output, Site, Traffic
from commkit.core.packing import gather_of_rows, gather_rows, packed_width
from commkit.dispatch.entry import run
from commkit.fusions.epilogues import QUANTISE
from commkit.fusions.operands import FusedInputs, FusedOptions
from commkit.fusions.params import FusedOutput
from commkit.fusions.quantisers import FP8PerGroup, FP8PerToken, Quantiser
from commkit.fusions.steps import local_step
from commkit.group.membership import GroupLike

_MAX_EXPERTS = (1 << 31) - 1
_MAX_TOP_K = 32


class DispatchOptions(NamedTuple):
    num_experts: int
    max_tokens: int
    quant: Quantiser | None


def moe_dispatch(
    tensor: Tensor,
    expert_ids: Tensor,
    weights: Tensor | None = None,
    group: GroupLike = None,
    *,
    num_experts: int,
    max_tokens: int,
    scale: Tensor | None = None,
    quant: FP8PerGroup | FP8PerToken | None = None,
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
        quant: makes the tokens FP8, with scales, on the way.
        out: its given fields are written.

    Each field of the result has W * M rows, of which only those with an id above -1 mean anything.
    `group` and `backend` are as in `all_reduce`.
    """
    if out is not None and not isinstance(out, Dispatched):
        raise TypeError(f"out must be a Dispatched, not {type(out).__name__}")
    given = (None,) * 4 if out is None else (out.expert_ids, out.weights, out.scale, out.tensor)
    options = DispatchOptions(
        num_experts=whole_number("num_experts", num_experts),
        max_tokens=whole_number("max_tokens", max_tokens),
        quant=None if quant is None else _by_rows(quant),
    )
    inputs = expert_ids, weights, scale, tensor
    ids, weights, scales, rows, received, sent = run(
        _DISPATCH, group, backend, inputs, (*given, None, None), options
    )
    if isinstance(quant, FP8PerGroup) and quant.column_major and (out is None or out.scale is None):
        strides = Output(tuple(scales.shape), scales.dtype, column_major=True).strides
        scales = scales.new_empty_strided(scales.shape, strides).copy_(scales)
    if out is not None:
        out._received, out._sent, out._group = received, sent, group
    return Dispatched(rows, ids, weights, scales, _received=received, _sent=sent, _group=group)


def _by_rows(quant: object) -> Quantiser:
    """The quantiser with row-major scales, since they travel with their rows."""
    if not isinstance(quant, (FP8PerGroup, FP8PerToken)):
        raise TypeError(f"quant must be FP8PerGroup or FP8PerToken, not {quant!r}")
    if isinstance(quant, FP8PerGroup) and quant.column_major:
        return FP8PerGroup(quant.group_size, quant.power_of_two).split()[0]
    return quant.split()[0]


class MoeDispatch(Op[DispatchOptions]):
    """The call has `max_tokens` rows, and its one width is what travels beside a row."""

    options_type = DispatchOptions
    size_options = ("max_tokens",)
    output_names = ("out.expert_ids", "out.weights", "out.scale", "out.tensor", "received", "sent")

    def describe(self, place: Place, inputs: Inputs, options: DispatchOptions) -> Described:
        _, weights, scale, x = inputs
        tokens, hidden, top_k = _checked_sizes(inputs, options)
        most, quant = options.max_tokens, options.quant
        rows = place.size * most
        row, fusion = Output((rows, hidden), x.dtype), None
        scales = None if scale is None else Output((rows, scale.shape[1]), scale.dtype)
        if quant is not None:
            fusion = Fusion(NO_SOURCE, QUANTISE.name, quant.kernel_part(hidden, x.dtype))
            row, scales = quant.describe((rows,), hidden)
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
        return call, (*beside, row, received, sent)

    def traffic(self, call: Call) -> Traffic:
        return Traffic(1, call.rows * token_packets(call) * PACKET_BYTES * (call.ranks - 1))

    def compositions(self, call: Call) -> list[Composition]:
        widths = call.widths[0] * call.dtype.itemsize, token_packets(call) * PACKET_BYTES
        part = gather_of_rows(widths, (call.rows,) * call.ranks)
        return [Composition([part], partial(_by_a_gather, call), passes=40)]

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
        if scale is not None or options.quant is not None:
            written.append(scale_out)
        return tuple(written)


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
    if scale is not None:
        if options.quant is not None:
            raise ValueError("scale has no meaning with quant, which makes the scales")
        check_tensor("scale", scale, shape=(tokens, "S"), device=x.device)
    return tokens, hidden, top_k


def _by_a_gather(call: Call, site: Site, gather: Runner) -> Runner:
    """Every rank gathers all tokens, and hides those that are not for it."""
    most, ranks, experts = call.rows, call.ranks, call.shared.num_experts
    quantise = call.fusion and local_step(call._replace(widths=()), site, most, call.fusion)

    def dispatch(
        ids: Tensor, weights: Tensor | None, scale: Tensor | None, x: Tensor, *outputs: Any
    ) -> None:
        *targets, received, sent = outputs
        ids_out, _, scale_out, rows_out = targets
        if quantise:
            padded = torch.nn.functional.pad(x, (0, 0, 0, most - len(x)))
            x = rows_out.new_empty((most, rows_out.shape[1]))
            scale = scale_out.new_empty((most, scale_out.shape[1]))
            quantise(FusedInputs(padded), FusedOutput(quant=x, scale=scale))
        sent.copy_(destinations_of(ids, experts, ranks))
        narrow = ids.int().masked_fill((sent != 1).all(1, keepdim=True), -1)
        own = [each for each in (narrow, weights, scale, x) if each is not None]
        gather_rows(gather, most, own, [each for each in targets if each is not None])
        comes = destinations_of(ids_out, experts, ranks)[:, site.rank]
        ids_out.masked_fill_(comes[:, None] == 0, -1)
        received.copy_(comes.view(ranks, most).T)

    return dispatch


_DISPATCH = MoeDispatch("moe_dispatch")
