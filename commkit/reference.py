"""Every op defined in plain torch, on a list of all ranks' inputs.

An op whose result is the same on all ranks returns it once; the others return a list by rank.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from commkit import numerics
from commkit.call import split_evenly
from commkit.fusion import FusedOutput, FusionOp, FusionParams
from commkit.numerics import quantise

__all__ = [
    "all_gather",
    "all_gather_into_tensor",
    "all_reduce",
    "all_to_all_single",
    "fused_all_gather",
    "fused_all_reduce",
    "fused_parallel_qknorm",
    "fused_reduce_scatter",
    "quantise",
    "reduce_scatter",
    "token_all_gather",
    "token_reduce_scatter",
]


def all_reduce(inputs: Sequence[Tensor], op: ReduceOp.RedOpType = ReduceOp.SUM) -> Tensor:
    return numerics.reduce_in_order(inputs, op.name)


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


def reduce_scatter(inputs: Sequence[Tensor]) -> list[Tensor]:
    return token_reduce_scatter(inputs, split_evenly(len(inputs[0]), len(inputs)))


def all_to_all_single(inputs: Sequence[Tensor]) -> list[Tensor]:
    parts = [x.tensor_split(len(inputs)) for x in inputs]
    return [torch.cat(received) for received in zip(*parts, strict=True)]


def _reduced(inputs: Sequence[Tensor | None], params: Sequence[FusionParams]) -> Tensor:
    pairs = zip(inputs, params, strict=True)
    terms = [numerics.combine_experts(p.moe, x) if p.moe else x for x, p in pairs]
    return all_reduce([term for term in terms if term is not None])


def _residual_norm(reduced: Tensor, p: FusionParams, add_in: Tensor | None) -> FusedOutput:
    assert p.norm_weight is not None
    residual = numerics.add_residual(reduced, add_in, p.residual)
    norm = numerics.rms_norm(residual, p.norm_weight, p.eps, p.weight_bias)
    return FusedOutput(norm, residual, reduced)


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
        if add_in is not None and len(add_in) == len(reduced):
            add_in = add_in.tensor_split(len(inputs))[rank]
        shards.append(_residual_norm(reduced.tensor_split(len(inputs))[rank], p, add_in))
    norm = torch.cat([shard.norm for shard in shards if shard.norm is not None])
    pairs = zip(shards, params, strict=True)
    return [_kept(FusedOutput(norm, shard.residual, reduced), p) for shard, p in pairs]


def fused_reduce_scatter(
    inputs: Sequence[Tensor | None], params: Sequence[FusionParams]
) -> list[Tensor] | list[FusedOutput]:
    shards = list(_reduced(inputs, params).tensor_split(len(inputs)))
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
        norm = numerics.rms_norm(rows[:, :q], p.norm_weight, p.eps, p.weight_bias)
        norm_2 = numerics.rms_norm(rows[:, q : q + kv], p.norm_weight_2, p.eps_2, p.weight_bias)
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
        whole = numerics.rms_norm(torch.cat(list(parts), -1), torch.cat(list(weights)), eps, 0.0)
        return whole.tensor_split(len(parts), -1)

    return list(zip(normed(q, q_weight), normed(k, k_weight), strict=True))
