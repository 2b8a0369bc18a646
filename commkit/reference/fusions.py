"""The fused ops."""

import functools
import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from commkit.fusions.params import FusedOutput, FusionOp, FusionParams, NormOutput
from commkit.fusions.quantisers import Quantiser
from commkit.fusions.sources import MoeFinalize, MoeReduce
from commkit.reference.collectives import (
    all_gather,
    all_reduce,
)
from commkit.reference.quantisers import by_class, quantise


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
    total = by_class(moe, _SOURCES)(moe)
    like = next(iter(vars(moe).values()))
    return (total if shared is None else total + shared.float()).to(like.dtype)


def _reduced(
    inputs: Sequence[Tensor | None], params: Sequence[FusionParams], wire: str = "full"
) -> Tensor:
    pairs = zip(inputs, params, strict=True)
    terms = [_with_experts(p.moe, x) if p.moe else x for x, p in pairs]
    return all_reduce([term for term in terms if term is not None], wire=wire)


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
    inputs: Sequence[Tensor | None], params: Sequence[FusionParams], *, wire: str = "full"
) -> list[Tensor] | list[FusedOutput]:
    reduced = _reduced(inputs, params, wire)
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
    wire: str = "full",
) -> NormOutput:
    p = FusionParams(
        residual=residual, norm_weight=norm_weight, eps=eps, weight_bias=weight_bias, quant=quant
    )
    return NormOutput(**vars(_kept(_residual_norm(all_reduce(inputs, wire=wire), p, None), p)))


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
