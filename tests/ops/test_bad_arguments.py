"""Each mistake is named before anything is sent, and the group stays usable."""

from dataclasses import replace

import pytest
import torch
from helpers import full, rank
from torch.testing._internal.two_tensor import TwoTensor

import commkit
from commkit import FusionOp, FusionParams, ReduceOp


def norm_params(x):
    return FusionParams(FusionOp.RESIDUAL_RMS_NORM, residual=x, norm_weight=x[0])


def dual_params(x):
    weights = {"norm_weight": x[0], "norm_weight_2": x[0]}
    return FusionParams(FusionOp.AG_DUAL_RMS_NORM, **weights, total_num_tokens=8)


def fused(x, **changes):
    return commkit.fused_all_reduce(x, rank(), None, None, replace(norm_params(x), **changes))


def quantised():
    return torch.quantize_per_tensor(torch.ones(4), 0.1, 0, torch.qint8)


MISTAKES = [
    (TypeError, "tensor must be a tensor", lambda x: commkit.all_reduce([1.0])),
    (TypeError, "group must be", lambda x: commkit.all_reduce(x, "tp")),
    (TypeError, "backend must be", lambda x: commkit.all_reduce(x, None, ReduceOp.MAX)),
    (ValueError, "distinct ranks below 2", lambda x: commkit.all_reduce(x, (0, 1, 5))),
    (ValueError, "does not include this rank", lambda x: commkit.all_reduce(x, (1 - rank(),))),
    (ValueError, "Did you mean nccl", lambda x: commkit.all_reduce(x, backend="ncl")),
    (ValueError, "Did you mean one_shot", lambda x: commkit.all_reduce(x, backend="ipc:oneshot")),
    (ValueError, "op must be", lambda x: commkit.all_reduce(x, op="sum")),
    (ValueError, "op BOR is not defined", lambda x: commkit.all_reduce(x, op=ReduceOp.BOR)),
    (ValueError, "op AVG is not", lambda x: commkit.all_reduce(x.bool(), op=ReduceOp.AVG)),
    (ValueError, "op SUM is not", lambda x: commkit.reduce_scatter(x.view(torch.bits16))),
    (ValueError, "op SUM is not", lambda x: commkit.all_reduce(x.view(torch.float4_e2m1fn_x2))),
    (ValueError, "int_repr", lambda x: commkit.all_gather(quantised())),
    (TypeError, "group must be in rank order", lambda x: commkit.all_reduce(x, {0, 1})),
    (TypeError, "in rank order", lambda x: commkit.token_reduce_scatter(x, None, {3, 1})),
    (TypeError, "size in shape must be", lambda x: commkit.empty(None, x.dtype)),
    (ValueError, "negative size", lambda x: commkit.explain("all_reduce", (-5,), x.dtype)),
    (ValueError, "out must have shape", lambda x: commkit.all_reduce(x, out=x[0])),
    (ValueError, "out must have dtype", lambda x: commkit.all_gather(x, out=x.float())),
    (ValueError, "must be dense", lambda x: commkit.all_reduce(x.to_sparse())),
    (ValueError, "src must be a rank", lambda x: commkit.broadcast(x, 2)),
    (ValueError, "dst must be another rank", lambda x: commkit.send(x, rank())),
    (ValueError, "dst must be a rank", lambda x: commkit.gather(x, -1)),
    (
        ValueError,
        "sum of input_split",
        lambda x: commkit.all_to_all_single(x, x, input_split_sizes=[2, 1]),
    ),
    (ValueError, "dim must lie", lambda x: commkit.all_gather(x, dim=2)),
    (ValueError, "do not divide", lambda x: commkit.reduce_scatter(x[:3])),
    (ValueError, "output must have shape", lambda x: commkit.all_gather_into_tensor(x, x)),
    (ValueError, "must have 2 entries", lambda x: commkit.token_all_gather(x, None, [4])),
    (ValueError, "none negative", lambda x: commkit.token_reduce_scatter(x, None, [5, -1])),
    (ValueError, "sum of scattered", lambda x: commkit.token_reduce_scatter(x, None, [1, 1])),
    (TypeError, "must be an integer", lambda x: commkit.token_all_gather(x, None, [4.5, 4])),
    (ValueError, "rank must be", lambda x: commkit.fused_all_reduce(x, 1 - rank(), None)),
    (
        ValueError,
        "rank must be",
        lambda x: commkit.fused_all_reduce(x, 1 - rank(), None, None, norm_params(x)),
    ),
    (
        TypeError,
        "must be a FusionParams",
        lambda x: commkit.fused_all_reduce(x, rank(), None, None, 1),
    ),
    (TypeError, "fusion_op must be a FusionOp", lambda x: fused(x, fusion_op="RESIDUAL_RMS_NORM")),
    (TypeError, "residual must be a tensor", lambda x: fused(x, residual=0)),
    (TypeError, "early_signal must be", lambda x: commkit.all_reduce(x, early_signal=1)),
    (TypeError, "must be an integer", lambda x: commkit.token_all_gather(x, None, [4.0, 4.0])),
    (TypeError, "dim must be an integer", lambda x: commkit.all_gather(x, dim=-1.0)),
    (TypeError, "group must be", lambda x: commkit.all_reduce(x, (0.0, 1.0))),
    (ValueError, "residual must have shape", lambda x: fused(x, residual=x[:2])),
    (ValueError, "norm_weight must have dtype", lambda x: fused(x, norm_weight=x[0].double())),
    (ValueError, "takes fusion_op", lambda x: fused(x, fusion_op=FusionOp.AG_DUAL_RMS_NORM)),
    (ValueError, "residual has no meaning", lambda x: fused(x, fusion_op=FusionOp.NONE)),
    (ValueError, "block of 16", lambda x: fused(x, quant=commkit.NVFP4(1.0))),
    (ValueError, "group_size", lambda x: fused(x, quant=commkit.FP8PerGroup())),
    (TypeError, "keep_norm must be a bool", lambda x: fused(x, keep_norm=torch.tensor(True))),
    (TypeError, "total_num_tokens must be an", lambda x: fused(x, total_num_tokens=4.0)),
    (TypeError, "group_size must be an", lambda x: fused(x, quant=commkit.FP8PerGroup(8.0))),
    (ValueError, "residual must be dense", lambda x: fused(x, residual=x.to_sparse())),
    (ValueError, "eps must be", lambda x: fused(x, eps=-1.0)),
    (ValueError, "moe.scales must", lambda x: fused(x, moe=commkit.MoeReduce(x[None], x))),
    (
        ValueError,
        "together at most",
        lambda x: commkit.fused_all_gather(x, rank(), None, fusion_params=dual_params(x)),
    ),
    (ValueError, "k_weight must", lambda x: commkit.fused_parallel_qknorm(x, x, x[0], x[0, :3])),
    (
        commkit.UnsupportedError,
        "groups of one rank",
        lambda x: commkit.all_reduce(x, backend="local"),
    ),
]


def make_valid_twins(x):
    """They come first, so that a remembered route cannot let a mistake through."""
    fused(x), fused(x, total_num_tokens=4), fused(x, quant=commkit.FP8PerGroup(8))
    commkit.all_reduce(x), commkit.all_reduce(x, (0, 1)), commkit.all_reduce(x, early_signal=True)
    commkit.all_gather(x), commkit.all_gather_into_tensor(x.repeat(2, 1), x)
    commkit.token_all_gather(x, None, [4, 4])
    commkit.fused_parallel_qknorm(x.clone(), x.clone(), x[0], x[0])


def make_mistake(index):
    x = full(1, 4 * 24).view(4, 24)
    error, message, mistake = MISTAKES[index]
    make_valid_twins(x)
    with pytest.raises(error, match=message):
        mistake(x)
    return commkit.all_reduce(x)[0, 0].item()


@pytest.mark.parametrize("index", range(len(MISTAKES)), ids=[text for _, text, _ in MISTAKES])
def test_a_bad_argument(ranks, index):
    assert ranks(2).run(make_mistake, index) == [2, 2]


def unusual_tensors():
    """Only rank 0 makes the mistakes, so one that sent anything would break the last sum."""
    x = full(1, 4 * 24, torch.float32).view(4, 24)
    weight, expanded = x[0], x[0].clone().expand(4, 24)
    with torch.inference_mode():
        frozen = x.clone()

    def fused(residual):
        params = FusionParams(FusionOp.RESIDUAL_RMS_NORM, residual=residual, norm_weight=weight)
        return commkit.fused_all_reduce(x, rank(), None, None, params)

    def qk_norm(q):
        commkit.fused_parallel_qknorm(q, x.clone(), weight, weight)

    def into(out):
        commkit.all_reduce(x, out=out)

    for call in (commkit.all_reduce, fused, qk_norm, into):
        call(x.clone())
    with torch.inference_mode():
        into(frozen)
    unreadable = {
        "must be dense, not torch.sparse_csr": x.to_sparse_csr(),
        "must be dense, not nested": torch.nested.nested_tensor([x, x[:2]]),
        "this TwoTensor has none": TwoTensor(x.clone(), x.clone()),
    }
    unwritable = {"expanded view": expanded, "inference mode": frozen}
    if rank() == 0:
        for call in (commkit.all_reduce, fused, qk_norm, into):
            for message, bad in (
                unreadable | unwritable if call in (qk_norm, into) else unreadable
            ).items():
                with pytest.raises(ValueError, match=message):
                    call(bad)
    commkit.all_reduce_rms_norm(x, weight)
    for bad in list(unreadable.values())[:2]:
        with pytest.raises(ValueError, match="norm_weight must be dense"):
            commkit.all_reduce_rms_norm(x, bad)
    return commkit.all_reduce(x * 2)[0, 0].item()


def test_unusual_tensors_are_refused_before_anything_is_sent(ranks):
    assert ranks(2).run(unusual_tensors) == [4, 4]
