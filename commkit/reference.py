"""Every op defined in plain torch, on a list of all ranks' inputs.

An op whose result is the same on all ranks returns it once; the others return a list by rank.
This module shares no arithmetic with the code that it checks: of commkit it uses only the fields of
the records that callers pass.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from commkit.experts import Dispatched
from commkit.fusions.params import FusedOutput, FusionOp, FusionParams, NormOutput
from commkit.fusions.quantisers import MXFP8, NVFP4, FP8PerGroup, FP8PerToken, FP8Static, Quantiser
from commkit.fusions.sources import MoeFinalize, MoeReduce

__all__ = [
    "all_gather",
    "all_gather_into_tensor",
    "all_reduce",
    "all_reduce_rms_norm",
    "all_to_all_single",
    "broadcast",
    "fused_all_gather",
    "fused_all_reduce",
    "fused_parallel_qknorm",
    "fused_reduce_scatter",
    "gather",
    "merge_attention",
    "moe_combine",
    "moe_dispatch",
    "quantise",
    "recv",
    "reduce_scatter",
    "sharded_argmax",
    "token_all_gather",
    "token_reduce_scatter",
]

T = TypeVar("T")
Quantised = tuple[Tensor, Tensor | None]
_BITWISE = {"BAND": operator.and_, "BOR": operator.or_, "BXOR": operator.xor}
_ARITHMETIC = {"SUM": operator.add, "AVG": operator.add, "PRODUCT": operator.mul}
_ORDERS = {"MIN": torch.minimum, "MAX": torch.maximum}


def all_reduce(inputs: Sequence[Tensor], op: ReduceOp.RedOpType = ReduceOp.SUM) -> Tensor:
    dtype, combine = inputs[0].dtype, (_BITWISE | _ARITHMETIC | _ORDERS)[op.name]
    terms, is_whole = (
        [x.detach() for x in inputs],
        not (dtype.is_floating_point or dtype.is_complex),
    )
    if dtype in (torch.uint16, torch.uint32, torch.uint64):  # torch has no arithmetic on these
        shift = -(2**63) if op.name in _ORDERS else 0
        wide = [(x.view(torch.int64) if x.itemsize == 8 else x.long()) + shift for x in terms]
        total = functools.reduce(combine, wide) + shift
        return total.view(dtype) if dtype.itemsize == 8 else (total % 256**dtype.itemsize).to(dtype)
    if dtype.is_floating_point and dtype != torch.float64:
        terms = [x.float() for x in terms]
    start = [torch.zeros_like(terms[0])] if combine is operator.add else []
    total = functools.reduce(combine, start + terms)
    if op.name == "AVG":
        total = torch.div(total, len(terms), rounding_mode="trunc" if is_whole else None)
    return total.to(dtype, copy=True)


def all_gather(inputs: Sequence[Tensor], dim: int = -1) -> Tensor:
    return torch.cat([torch.atleast_1d(x) for x in inputs], dim)


def all_gather_into_tensor(inputs: Sequence[Tensor]) -> Tensor:
    return all_gather(inputs, 0)


def token_all_gather(inputs: Sequence[Tensor]) -> Tensor:
    return all_gather(inputs, 0)


def token_reduce_scatter(
    inputs: Sequence[Tensor], scattered_num_tokens: Sequence[int]
) -> list[Tensor]:
    return list(all_reduce(inputs).split(list(scattered_num_tokens)))


def reduce_scatter(inputs: Sequence[Tensor], dim: int = 0) -> list[Tensor]:
    return list(all_reduce(inputs).tensor_split(len(inputs), dim))


def gather(inputs: Sequence[Tensor], dst: int, dim: int = -1) -> list[Tensor | None]:
    return [all_gather(inputs, dim) if rank == dst else None for rank in range(len(inputs))]


def recv(inputs: Sequence[Tensor], src: int) -> Tensor:
    """What a rank gets whose peer `src` sends it its input."""
    return inputs[src].clone()


def broadcast(inputs: Sequence[Tensor], src: int) -> Tensor:
    return inputs[src].clone()


def all_to_all_single(
    inputs: Sequence[Tensor], input_split_sizes: Sequence[Sequence[int]] | None = None
) -> list[Tensor]:
    """`input_split_sizes` has each rank's."""
    sizes = input_split_sizes or [[len(x) // len(inputs)] * len(inputs) for x in inputs]
    parts = [x.split(list(each)) for x, each in zip(inputs, sizes, strict=True)]
    return [torch.cat(received) for received in zip(*parts, strict=True)]


def merge_attention(
    outputs: Sequence[Tensor], lses: Sequence[Tensor], *, scatter_heads: bool = False
) -> list[tuple[Tensor, Tensor]]:
    largest, dtype = functools.reduce(torch.maximum, lses), outputs[0].dtype
    weighted = torch.zeros_like(outputs[0], dtype=dtype if dtype.itemsize == 8 else torch.float32)
    total = torch.zeros_like(largest)
    for output, lse in zip(outputs, lses, strict=True):
        weight, adds = torch.exp((lse - largest).double()).float(), ~lse.isneginf()
        total = torch.where(adds, total + weight, total)
        term = weight.unsqueeze(2) * output.to(weighted.dtype)
        weighted = torch.where(adds.unsqueeze(2), weighted + term, weighted)
    merged = torch.where(largest.isneginf().unsqueeze(2), 0, weighted / total.unsqueeze(2))
    results = merged.to(dtype), largest + torch.log(total.double()).float()
    if not scatter_heads:
        return [results] * len(outputs)
    return list(zip(*(x.tensor_split(len(outputs), 1) for x in results), strict=True))  # type: ignore[arg-type]


def sharded_argmax(logits: Sequence[Tensor], vocab_starts: Sequence[int]) -> tuple[Tensor, Tensor]:
    shards = sorted(zip(vocab_starts, logits, strict=True), key=lambda shard: shard[0])
    indices = torch.cat([start + torch.arange(x.shape[1], device=x.device) for start, x in shards])
    values, columns = torch.cat([x for _, x in shards], 1).max(1)
    return values.float(), indices[columns]


def _holders(ids: Tensor, num_experts: int, ranks: int) -> tuple[Tensor, Tensor]:
    """Whether each token goes to each rank, and whether it has an id that is no expert's."""
    held = torch.arange(num_experts, device=ids.device).tensor_split(ranks)
    is_bad = ~(torch.isin(ids, torch.cat(held)) | (ids == -1)).all(1)
    return torch.stack([torch.isin(ids, own).any(1) & ~is_bad for own in held], 1), is_bad


def moe_dispatch(
    inputs: Sequence[Tensor],
    expert_ids: Sequence[Tensor],
    weights: Sequence[Tensor] | None = None,
    *,
    num_experts: int,
    max_tokens: int,
    scales: Sequence[Tensor] | None = None,
    quant: Quantiser | None = None,
) -> list[Dispatched]:
    """What is unspecified is zero."""
    ranks, ids = len(inputs), [each.int() for each in expert_ids]
    routes = [_holders(each, num_experts, ranks) for each in expert_ids]
    if quant:
        inputs, scales = zip(*(quantise(x, quant) for x in inputs), strict=True)

    def delivered(rank: int, tensors: Sequence[Tensor], rest: int = 0) -> Tensor:
        rows = tensors[0].new_full((ranks, max_tokens, tensors[0].shape[1]), rest)
        for sender, (goes, _) in enumerate(routes):
            for token in goes[:, rank].nonzero()[:, 0].tolist():
                rows[sender, token] = tensors[sender][token]
        return rows.flatten(0, 1)

    def on_rank(rank: int) -> Dispatched:
        (goes, is_bad), own_ids = routes[rank], delivered(rank, ids, -1)
        return Dispatched(
            delivered(rank, inputs),
            own_ids,
            delivered(rank, weights) if weights else None,
            delivered(rank, scales) if scales else None,
            _received=(own_ids != -1).any(1).view(ranks, max_tokens).T.byte(),
            _sent=goes.byte() + 2 * is_bad.byte().unsqueeze(1),
        )

    return [on_rank(rank) for rank in range(ranks)]


def moe_combine(
    expert_outputs: Sequence[Tensor], expert_ids: Sequence[Tensor], *, num_experts: int
) -> list[Tensor]:
    """`expert_ids` are those that each rank gave to `moe_dispatch`."""
    ranks, results = len(expert_outputs), []
    for rank, ids in enumerate(expert_ids):
        goes, is_bad = _holders(ids, num_experts, ranks)
        rows = [x.tensor_split(ranks)[rank][: len(ids)] for x in expert_outputs]
        total = all_reduce([torch.where(goes[:, [r]], x, 0) for r, x in enumerate(rows)])
        results.append(torch.where(is_bad.unsqueeze(1), torch.nan, total))
    return results


def _rms_norm(x: Tensor, weight: Tensor, eps: float, bias: float) -> Tensor:
    mean_square = torch.einsum("...h,...h->...", x.double(), x.double()) / x.shape[-1]
    factor = (1 / (mean_square + eps).sqrt()).float().unsqueeze(-1)
    return (x.float() * factor * (weight.float() + bias)).to(x.dtype)


def _moe_reduce(moe: MoeReduce) -> Tensor:
    products = moe.scales.float().unsqueeze(-1) * moe.expert_outputs.float()
    return sum(products, products.new_zeros(products.shape[1:]))


def _moe_finalize(moe: MoeFinalize) -> Tensor:
    """Two more rows stand for a skipped index and for a bad one."""
    rows, (count, hidden) = moe.expert_rows.float(), moe.expert_rows.shape
    table = torch.cat([rows, rows.new_full((1, hidden), torch.nan), rows.new_zeros((1, hidden))])
    indices = moe.indices.long().masked_fill((moe.indices < -1) | (moe.indices >= count), count)
    weights = moe.weights.float().masked_fill(indices == -1, 0)
    products = (weights[:, k, None] * table[indices[:, k]] for k in range(indices.shape[1]))
    return sum(products, rows.new_zeros((len(indices), hidden))) * moe.routed_scale


_SOURCES: dict[type, Callable[..., Tensor]] = {MoeReduce: _moe_reduce, MoeFinalize: _moe_finalize}


def _with_experts(moe: object, shared: Tensor | None) -> Tensor:
    total = _by_class(moe, _SOURCES)(moe)
    like = next(iter(vars(moe).values()))
    return (total if shared is None else total + shared.float()).to(like.dtype)


def _by_class(value: object, table: dict[type, Callable[..., T]]) -> Callable[..., T]:
    for cls in type(value).__mro__:
        if cls in table:
            return table[cls]
    raise TypeError(f"expected one of {', '.join(cls.__name__ for cls in table)}, not {value!r}")


def _reduced(inputs: Sequence[Tensor | None], params: Sequence[FusionParams]) -> Tensor:
    pairs = zip(inputs, params, strict=True)
    terms = [_with_experts(p.moe, x) if p.moe else x for x, p in pairs]
    return all_reduce([term for term in terms if term is not None])


def _residual_norm(reduced: Tensor, p: FusionParams, add_in: Tensor | None) -> FusedOutput:
    assert p.norm_weight is not None
    inner = p.inner_norm_weight
    first = reduced if inner is None else _rms_norm(reduced, inner, p.eps, p.weight_bias)
    terms = [x.detach().float() for x in (first, add_in, p.residual) if x is not None]
    residual = functools.reduce(operator.add, terms).to(reduced.dtype)
    norm = _rms_norm(residual, p.norm_weight, p.eps, p.weight_bias)
    return FusedOutput(norm, residual, reduced)


def _shards(x: Tensor, params: Sequence[FusionParams]) -> list[Tensor]:
    counts = params[0].scattered_num_tokens
    return list(x.tensor_split(len(params)) if counts is None else x.split(list(counts)))


def _kept(output: FusedOutput, p: FusionParams) -> FusedOutput:
    assert output.norm is not None
    if p.quant:
        output.quant, output.scale = quantise(output.norm, p.quant)
        output.norm = output.norm if p.keep_norm else None
    output.reduced = output.reduced if p.keep_reduced else None
    return output


def fused_all_reduce(
    inputs: Sequence[Tensor | None], params: Sequence[FusionParams]
) -> list[Tensor] | list[FusedOutput]:
    reduced = _reduced(inputs, params)
    if params[0].fusion_op == FusionOp.NONE:
        return [reduced] * len(inputs)
    if not params[0].residual_reduce_scattered:
        return [_kept(_residual_norm(reduced, p, p.add_in), p) for p in params]

    shards = []
    for rank, p in enumerate(params):
        add_in = p.add_in
        if add_in is not None and add_in.shape == reduced.shape:
            add_in = _shards(add_in, params)[rank]
        shards.append(_residual_norm(_shards(reduced, params)[rank], p, add_in))
    norm = torch.cat([shard.norm for shard in shards if shard.norm is not None])
    pairs = zip(shards, params, strict=True)
    return [_kept(FusedOutput(norm, shard.residual, reduced), p) for shard, p in pairs]


def all_reduce_rms_norm(
    inputs: Sequence[Tensor],
    norm_weight: Tensor,
    residual: Tensor | None = None,
    *,
    eps: float = 1e-6,
    weight_bias: float = 0.0,
    quant: Quantiser | None = None,
) -> NormOutput:
    p = FusionParams(
        residual=residual, norm_weight=norm_weight, eps=eps, weight_bias=weight_bias, quant=quant
    )
    return NormOutput(**vars(_kept(_residual_norm(all_reduce(inputs), p, None), p)))


def fused_reduce_scatter(
    inputs: Sequence[Tensor | None], params: Sequence[FusionParams]
) -> list[Tensor] | list[FusedOutput]:
    shards = _shards(_reduced(inputs, params), params)
    if params[0].fusion_op == FusionOp.NONE:
        return shards
    pairs = zip(shards, params, strict=True)
    return [_kept(_residual_norm(shard, p, p.add_in), p) for shard, p in pairs]


def fused_all_gather(
    inputs: Sequence[Tensor], params: Sequence[FusionParams], dim: int = -1
) -> list[Tensor] | list[FusedOutput]:
    if params[0].fusion_op == FusionOp.NONE:
        return [all_gather(inputs, dim)] * len(inputs)
    rows = all_gather(inputs, 0)

    def on_rank(p: FusionParams) -> FusedOutput:
        assert p.norm_weight is not None and p.norm_weight_2 is not None
        q, kv = len(p.norm_weight), len(p.norm_weight_2)
        norm = _rms_norm(rows[:, :q], p.norm_weight, p.eps, p.weight_bias)
        norm_2 = _rms_norm(rows[:, q : q + kv], p.norm_weight_2, p.eps_2, p.weight_bias)
        return _kept(FusedOutput(norm, gathered=rows, norm_2=norm_2), p)

    return [on_rank(p) for p in params]


def fused_parallel_qknorm(
    q: Sequence[Tensor],
    k: Sequence[Tensor],
    q_weight: Sequence[Tensor],
    k_weight: Sequence[Tensor],
    eps: float = 1e-6,
) -> list[tuple[Tensor, Tensor]]:
    def normed(parts: Sequence[Tensor], weights: Sequence[Tensor]) -> tuple[Tensor, ...]:
        whole = _rms_norm(torch.cat(list(parts), -1), torch.cat(list(weights)), eps, 0.0)
        return whole.tensor_split(len(parts), -1)

    return list(zip(normed(q, q_weight), normed(k, k_weight), strict=True))


def _nearest(x: Tensor, magnitudes: Tensor, sign_bit: int) -> Tensor:
    """The code of the nearest magnitude, the even one at a tie. NaN gets all bits but the sign."""
    halfway = ((magnitudes[:-1] + magnitudes[1:]) / 2).to(x.device)
    low, high = (torch.bucketize(x.abs().contiguous(), halfway, right=r) for r in (False, True))
    codes = torch.where(low % 2 == 0, low, high) + sign_bit * x.signbit()
    return codes.masked_fill(x.isnan(), sign_bit - 1).to(torch.uint8)


def _e4m3(x: Tensor) -> Tensor:
    finite = torch.arange(127, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).float()
    return _nearest(x, finite, 128).view(torch.float8_e4m3fn)


def _over(x: Tensor | float, divisor: Tensor | float, like: Tensor) -> Tensor:
    """A correctly rounded fp32 quotient on any device: fp64 has over twice the precision."""
    a, b = (torch.as_tensor(v, dtype=torch.float32, device=like.device) for v in (x, divisor))
    return (a.double() / b.double()).float()


def _amax(x: Tensor, block: int) -> Tensor:
    return x.abs().reshape(len(x), x.shape[1] // block, block).max(-1).values


def _fp8_static(x: Tensor, quantiser: FP8Static) -> Quantised:
    return _e4m3(x * _over(1.0, quantiser.scale, x).reshape(())), None


def _fp8_scaled(x: Tensor, scale: Tensor) -> Quantised:
    return _e4m3(x / scale.repeat_interleave(x.shape[1] // scale.shape[1], 1)), scale


def _fp8_per_token(x: Tensor, quantiser: FP8PerToken) -> Quantised:
    return _fp8_scaled(x, _over(_amax(x, x.shape[1]), 448.0, x).clamp_min(1 / (448 * 512)))


def _ceil_log2(x: Tensor) -> Tensor:
    mantissa, exponent = torch.frexp(x.double())
    return exponent - (mantissa == 0.5).int()


def _fp8_per_group(x: Tensor, quantiser: FP8PerGroup) -> Quantised:
    scale = _over(_amax(x, quantiser.group_size), 448.0, x).clamp_min(1e-10)
    if quantiser.power_of_two:
        scale = torch.where(scale.isfinite(), _ceil_log2(scale).double().exp2().float(), scale)
    if quantiser.column_major:
        padded = scale.new_zeros((scale.shape[1], -(-len(x) // 4) * 4))
        scale = padded.T[: len(x)].copy_(scale)
    return _fp8_scaled(x, scale)


def _laid_out(scale: Tensor, layout: int) -> Tensor:
    """By the byte offsets of docs/fused-ops.md."""
    (rows, blocks), tile = scale.shape, (1, 128, 8)[layout]
    if tile == 1:
        return scale.reshape(-1)
    m, k = (torch.arange(n, device=scale.device) for n in (rows, blocks))
    quads, inner = -(-blocks // 4), m % 32 * 16 + m % 128 // 32 * 4 if tile == 128 else m % 8 * 4
    offsets = (m // tile * quads * tile * 4 + inner)[:, None] + k // 4 * tile * 4 + k % 4
    flat = offsets.new_zeros(-(-rows // tile) * tile * quads * 4, dtype=torch.uint8)
    flat[offsets] = scale.view(torch.uint8)
    return flat.view(scale.dtype)


def _nvfp4(x: Tensor, quantiser: NVFP4) -> Quantised:
    global_scale = _over(quantiser.global_scale, 1.0, x).reshape(())
    scale = _e4m3(global_scale * _over(_amax(x, 16), 6.0, x))
    stored = scale.float().repeat_interleave(16, 1)
    magnitudes = x.new_tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = _nearest(x * _over(global_scale, stored, x), magnitudes, 8) * (stored != 0)
    return codes[:, 0::2] + 16 * codes[:, 1::2], _laid_out(scale, quantiser.layout)


def _mxfp8(x: Tensor, quantiser: MXFP8) -> Quantised:
    amax = _amax(x, 32).double()
    exponent = (
        _ceil_log2(amax / 448).masked_fill(amax == 0, -127).masked_fill(~amax.isfinite(), 127)
    )
    exponent = exponent.clamp(-127, 127).double()
    scaled = x.double() * (-exponent).exp2().repeat_interleave(32, 1)
    return _e4m3(scaled.float()), _laid_out((exponent + 127).to(torch.uint8), quantiser.layout)


_QUANTISERS: dict[type, Callable[..., Quantised]] = {
    FP8Static: _fp8_static,
    FP8PerToken: _fp8_per_token,
    FP8PerGroup: _fp8_per_group,
    NVFP4: _nvfp4,
    MXFP8: _mxfp8,
}


def quantise(norm: Tensor, quantiser: object) -> Quantised:
    """The quantised rows of a [..., H] tensor, and their scales."""
    rows = norm.detach().float().reshape(-1, norm.shape[-1])
    quant, scale = _by_class(quantiser, _QUANTISERS)(rows, quantiser)
    return quant.view(*norm.shape[:-1], quant.shape[1]), scale
