"""The contract of the public functions, with literal values."""

import itertools
import subprocess
import sys
import weakref
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import bare_group, configured, device, full, rank, size
from torch.testing._internal.two_tensor import TwoTensor

import commkit
from commkit import FusionOp, FusionParams, ReduceOp
from commkit.cases import require_close_norm
from commkit.config import log
from commkit.dense import _warn_of_gradients


def test_importing_starts_no_cuda_and_no_optional_package():
    optional = (
        "cuda",
        "triton",
        "pynvml",
        "flashinfer",
        "nvshmem",
        "vllm",
        "sglang",
        "torch._dynamo",
    )
    program = (
        "import sys, torch; before = set(sys.modules); import commkit;"
        f"assert not set({optional}) & (set(sys.modules) - before), set(sys.modules) - before;"
        "assert not torch.cuda.is_initialized(); assert 'gloo' in commkit.available_backends()"
    )
    subprocess.run([sys.executable, "-W", "error", "-c", program], check=True)


def test_a_call_before_init_says_what_to_do():
    with pytest.raises(commkit.CommError, match="init_process_group"):
        commkit.all_reduce(torch.ones(1))


def aliasing():
    x = full(rank() + 1)
    first, second = commkit.all_reduce(x), commkit.all_reduce(x * 2)
    assert (x[0].item(), first[0].item(), second[0].item()) == (rank() + 1, 6, 12)
    assert commkit.all_reduce(x, out=x) is x and x.tolist() == [6] * 64

    both = full(-1, 3 * 8).view(3, 8)
    commkit.all_gather_into_tensor(both, both[rank()].fill_(rank()))
    assert both[:, 0].tolist() == [0, 1, 2]
    both += 10 * rank()
    commkit.all_to_all_single(both, both)
    assert both[:, 0].tolist() == [rank(), 10 + rank(), 20 + rank()]

    assert commkit.broadcast(full(rank()), 0, (2, 0, 1)).tolist() == [2] * 64
    assert commkit.broadcast(x.fill_(rank() + 1), 1, out=x) is x and x.tolist() == [2] * 64

    _warn_of_gradients.cache_clear()
    with pytest.warns(UserWarning, match="no gradient") as warned:
        for _ in range(2):
            assert not commkit.all_reduce(full(1).requires_grad_()).requires_grad
    assert len(warned) == 1
    with torch.inference_mode():
        assert commkit.get_global_backend().all_reduce(full(1), (0, 1, 2))[0] == 3


def test_inputs_stay_and_results_are_new_or_out(ranks):
    ranks(3).run(aliasing)


def roots_and_dimensions():
    x = torch.arange(6.0, device=device()).view(2, 3) + rank()
    whole = commkit.gather(x, 0, (2, 0, 1), dim=0)
    assert whole is None if rank() != 2 else whole[::2, 0].tolist() == [2, 0, 1]
    columns = commkit.reduce_scatter(x, dim=-1)
    assert columns.tolist() == [[3 + 3 * rank()], [12 + 3 * rank()]] and columns.is_contiguous()
    assert torch.equal(commkit.reduce_scatter(x, dim=1, out=x.new_empty(2, 1)), columns)
    assert commkit.all_reduce(x, op=None)[0, 0] == 3
    commkit.barrier()

    rows = full(1, 2 * 8).view(2, 8)
    moe = commkit.MoeFinalize(
        rows, torch.tensor([[-1], [2], [1]], device=device()), full(1, 3)[:, None]
    )
    total = commkit.fused_all_reduce(None, rank(), None, "gloo", FusionParams(moe=moe))
    assert total[:, 0].nan_to_num(-1).tolist() == [0, -1, 3]

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        commkit.all_gather(x)
    assert "commkit::all_gather" in {event.name for event in profile.events()}
    with mock.patch.object(log, "isEnabledFor"), mock.patch.object(log, "debug") as debug:
        commkit.token_all_gather(x[: rank()], None, [0, 1, 2])
    line = debug.call_args.args[0] % debug.call_args.args[1:]
    assert f"rank {rank()}: token_all_gather of [[{rank()}, 3]]" in line


def test_roots_dimensions_profiles_and_logs(ranks):
    ranks(3).run(roots_and_dimensions)


def views_on_one_rank():
    base = torch.arange(200.0, device=device())
    x = [base[:48].view(6, 8), base[1:49].view(6, 8), base[:48].view(8, 6).T][rank()]
    expected = base[:48].view(6, 8) + base[1:49].view(6, 8) + base[:48].view(8, 6).T
    out = torch.zeros(6, 16, device=device())[:, ::2] if rank() else torch.empty_like(x)
    assert torch.equal(commkit.all_reduce(x, out=out), expected)
    assert torch.equal(commkit.reduce_scatter(x), expected.chunk(3)[rank()])
    assert commkit.all_gather(base[rank()]).tolist() == [0, 1, 2]
    assert commkit.all_reduce(base[2]).shape == ()
    assert commkit.all_gather(base[4::7][:1]).tolist() == [4] * 3
    assert commkit.all_reduce(base[:1].expand(2, 3) + 0, out=base.new_empty(3, 2).T).shape == (2, 3)
    assert commkit.reduce_scatter(base[:3], out=base.clone()[::5][:1]).item() == 3 * rank()
    assert commkit.all_gather(base[:0].view(2, 0)).shape == (2, 0)
    negated = (base[:4] * 1j).conj().imag.as_strided((2,), (1,), 0)  # its memory holds +0, +0
    assert commkit.all_gather(negated).signbit().all()


def test_strided_unaligned_scalar_and_empty_tensors(ranks):
    ranks(3).run(views_on_one_rank)


def other_ops_and_dtypes():
    def reduced(value, dtype, op=ReduceOp.SUM):
        return commkit.all_reduce(full(value, 3, dtype), op=op)[0].item()

    r = rank()
    assert [reduced(r + 2, torch.float32, op) for op in (ReduceOp.MIN, ReduceOp.MAX)] == [2, 4]
    assert [reduced(r + 2, torch.bfloat16, op) for op in (ReduceOp.PRODUCT, ReduceOp.AVG)] == [
        24,
        3,
    ]
    bitwise = (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR)
    assert [reduced(8 | 1 << r, torch.int32, op) for op in bitwise] == [8, 15, 15]
    assert reduced(-(r == 0) - 1, torch.int32, ReduceOp.AVG) == -1  # -4 / 3, towards zero
    assert reduced(2**60 + r, torch.int64) == 3 * 2**60 + 3
    assert reduced(1 + 2**-40, torch.float64) == 3 + 3 * 2**-40
    assert [reduced(5, dtype) for dtype in (torch.int8, torch.uint8, torch.int16)] == [15] * 3
    assert reduced(r == 1, torch.bool) is True
    assert reduced(1 + 2j, torch.complex64) == 3 + 6j
    assert reduced(2, torch.float8_e4m3fn) == 6
    for dtype, top in ((torch.uint16, 2**15), (torch.uint32, 2**31), (torch.uint64, 2**63)):
        x = torch.tensor([[1, top + 1, 2][r]], dtype=dtype).to(device())
        ops = (ReduceOp.SUM, ReduceOp.MIN, ReduceOp.MAX)
        assert [commkit.all_reduce(x, op=op).item() for op in ops] == [top + 4, 1, top + 1]


def test_every_reduce_op_and_dtype(ranks):
    ranks(3).run(other_ops_and_dtypes)


def drifting_sum():
    with configured(deterministic=1):
        return commkit.all_reduce(full([256, 1, 1, 0][rank()]))[0].item()


def test_sums_do_not_drift(ranks):
    assert ranks(4).run(drifting_sum) == [258] * 4


def subgroups():
    with configured(workspace_mb=8):
        sums = [
            commkit.all_reduce(full(10 ** rank(), dtype=torch.float32), g)[0].item()
            for g in ((0, 1), (1, 2), (3, 1, 2))
            if rank() in g
        ]
        if rank():
            assert commkit.all_gather(full(rank(), 1), [3, 1, 2]).tolist() == [3, 1, 2]
        made, bare = dist.new_group([1, 3]), bare_group()
        if rank() % 2:
            assert commkit.all_reduce(full(rank()), made)[0] == 4
        assert commkit.all_gather(full(rank(), 1), bare).tolist() == [3, 2, 1, 0]
        assert commkit.all_reduce(full(-0.0), (rank(),))[0].signbit() == 0
        return sums


def test_overlapping_groups_and_process_groups(ranks):
    assert ranks(4).run(subgroups) == [[11], [11, 110, 1110], [110, 1110], [1110]]


def leading_dimensions():
    x, weight = full(1, 2 * 3 * 32).view(2, 3, 32), full(2, 32)
    params = FusionParams(
        FusionOp.RESIDUAL_RMS_NORM,
        residual=x,
        norm_weight=weight,
        quant=commkit.FP8PerToken(),
        keep_norm=False,
    )
    out = commkit.fused_all_reduce(x, rank(), None, fusion_params=params)
    assert out.norm is None and out.reduced is None and out.scale.shape == (6, 1)
    assert torch.equal(out.residual, x * 3) and torch.equal(out.quant.float(), x.float() * 448)

    rows = x[0]
    sharded = replace(
        params,
        residual=rows.tensor_split(2)[rank()],
        add_in=rows.cumsum(0),
        residual_reduce_scattered=True,
    )
    out = commkit.fused_all_reduce(rows, rank(), None, fusion_params=sharded)
    assert out.residual[:, 0].tolist() == [[4, 5], [6]][rank()]
    assert commkit.fused_reduce_scatter(rows, rank(), None).shape == (2 - rank(), 32)
    assert commkit.fused_all_gather(rows, rank(), None).shape == (3, 64)


def test_fused_shapes(ranks):
    ranks(2).run(leading_dimensions)


def one_shape_in_many_guises():
    base = torch.arange(65.0, device=device()) % 7
    guises = [base[:64].view(8, 8), base[1:].view(8, 8), base[:64].view(8, 8).T]
    guises.append(guises[0].clone().requires_grad_())
    for x, residual, eps in itertools.product(guises, guises, (1e-6, 50.0)):
        params = FusionParams(
            FusionOp.RESIDUAL_RMS_NORM, residual=residual, norm_weight=x[0], eps=eps
        )
        out = commkit.fused_all_reduce(x, rank(), None, fusion_params=params)
        wanted = commkit.reference.fused_all_reduce([x, x], [params, params])[0]
        assert torch.equal(out.residual, wanted.residual) and not out.norm.requires_grad
        require_close_norm("norm", out.norm, wanted.norm.detach())

    x = base[:40].view(5, 8).clone()
    commkit.fused_all_reduce(x, rank(), None, None, replace(params, residual=x))
    held = weakref.ref(x)
    del x
    assert held() is None


def test_a_remembered_route_follows_its_arguments_and_holds_none(ranks):
    ranks(2).run(one_shape_in_many_guises)


def bad_arguments():
    x, r = full(1, 4 * 24).view(4, 24), rank()
    good = FusionParams(FusionOp.RESIDUAL_RMS_NORM, residual=x, norm_weight=x[0])

    def fused(**changes):
        return commkit.fused_all_reduce(x, r, None, fusion_params=replace(good, **changes))

    dual = FusionParams(
        FusionOp.AG_DUAL_RMS_NORM, norm_weight=x[0], norm_weight_2=x[0], total_num_tokens=8
    )
    quantised = torch.quantize_per_tensor(torch.ones(4), 0.1, 0, torch.qint8)
    mistakes = [
        (TypeError, "tensor must be a tensor", lambda: commkit.all_reduce([1.0])),
        (TypeError, "group must be", lambda: commkit.all_reduce(x, "tp")),
        (TypeError, "backend must be", lambda: commkit.all_reduce(x, None, ReduceOp.MAX)),
        (ValueError, "distinct ranks below 2", lambda: commkit.all_reduce(x, (0, 1, 5))),
        (ValueError, "does not include this rank", lambda: commkit.all_reduce(x, (1 - r,))),
        (ValueError, "Did you mean nccl", lambda: commkit.all_reduce(x, backend="ncl")),
        (ValueError, "Did you mean one_shot", lambda: commkit.all_reduce(x, backend="ipc:oneshot")),
        (ValueError, "op must be", lambda: commkit.all_reduce(x, op="sum")),
        (ValueError, "op BOR is not defined", lambda: commkit.all_reduce(x, op=ReduceOp.BOR)),
        (ValueError, "op AVG is not", lambda: commkit.all_reduce(x.bool(), op=ReduceOp.AVG)),
        (ValueError, "op SUM is not", lambda: commkit.reduce_scatter(x.view(torch.bits16))),
        (ValueError, "op SUM is not", lambda: commkit.all_reduce(x.view(torch.float4_e2m1fn_x2))),
        (ValueError, "int_repr", lambda: commkit.all_gather(quantised)),
        (TypeError, "group must be in rank order", lambda: commkit.all_reduce(x, {0, 1})),
        (TypeError, "in rank order", lambda: commkit.token_reduce_scatter(x, None, {3, 1})),
        (TypeError, "size in shape must be", lambda: commkit.empty(None, x.dtype)),
        (ValueError, "negative size", lambda: commkit.explain("all_reduce", (-5,), x.dtype)),
        (ValueError, "out must have shape", lambda: commkit.all_reduce(x, out=x[0])),
        (ValueError, "out must have dtype", lambda: commkit.all_gather(x, out=x.float())),
        (ValueError, "must be dense", lambda: commkit.all_reduce(x.to_sparse())),
        (ValueError, "src must be a rank", lambda: commkit.broadcast(x, 2)),
        (ValueError, "dst must be another rank", lambda: commkit.send(x, r)),
        (ValueError, "dst must be a rank", lambda: commkit.gather(x, -1)),
        (
            ValueError,
            "sum of input_split",
            lambda: commkit.all_to_all_single(x, x, input_split_sizes=[2, 1]),
        ),
        (ValueError, "dim must lie", lambda: commkit.all_gather(x, dim=2)),
        (ValueError, "do not divide", lambda: commkit.reduce_scatter(x[:3])),
        (ValueError, "output must have shape", lambda: commkit.all_gather_into_tensor(x, x)),
        (ValueError, "must have 2 entries", lambda: commkit.token_all_gather(x, None, [4])),
        (ValueError, "none negative", lambda: commkit.token_reduce_scatter(x, None, [5, -1])),
        (ValueError, "sum of scattered", lambda: commkit.token_reduce_scatter(x, None, [1, 1])),
        (TypeError, "must be an integer", lambda: commkit.token_all_gather(x, None, [4.5, 4])),
        (ValueError, "rank must be", lambda: commkit.fused_all_reduce(x, 1 - r, None)),
        (ValueError, "rank must be", lambda: commkit.fused_all_reduce(x, 1 - r, None, None, good)),
        (
            TypeError,
            "must be a FusionParams",
            lambda: commkit.fused_all_reduce(x, r, None, None, 1),
        ),
        (TypeError, "fusion_op must be a FusionOp", lambda: fused(fusion_op="RESIDUAL_RMS_NORM")),
        (TypeError, "residual must be a tensor", lambda: fused(residual=0)),
        (TypeError, "early_signal must be", lambda: commkit.all_reduce(x, early_signal=1)),
        (TypeError, "must be an integer", lambda: commkit.token_all_gather(x, None, [4.0, 4.0])),
        (TypeError, "dim must be an integer", lambda: commkit.all_gather(x, dim=-1.0)),
        (TypeError, "group must be", lambda: commkit.all_reduce(x, (0.0, 1.0))),
        (ValueError, "residual must have shape", lambda: fused(residual=x[:2])),
        (ValueError, "norm_weight must have dtype", lambda: fused(norm_weight=x[0].double())),
        (ValueError, "takes fusion_op", lambda: fused(fusion_op=FusionOp.AG_DUAL_RMS_NORM)),
        (ValueError, "residual has no meaning", lambda: fused(fusion_op=FusionOp.NONE)),
        (ValueError, "block of 16", lambda: fused(quant=commkit.NVFP4(1.0))),
        (ValueError, "group_size", lambda: fused(quant=commkit.FP8PerGroup())),
        (TypeError, "keep_norm must be a bool", lambda: fused(keep_norm=torch.tensor(True))),
        (TypeError, "total_num_tokens must be an", lambda: fused(total_num_tokens=4.0)),
        (TypeError, "group_size must be an", lambda: fused(quant=commkit.FP8PerGroup(8.0))),
        (ValueError, "residual must be dense", lambda: fused(residual=x.to_sparse())),
        (ValueError, "eps must be", lambda: fused(eps=-1.0)),
        (ValueError, "moe.scales must", lambda: fused(moe=commkit.MoeReduce(x[None], x))),
        (
            ValueError,
            "together at most",
            lambda: commkit.fused_all_gather(x, r, None, fusion_params=dual),
        ),
        (ValueError, "k_weight must", lambda: commkit.fused_parallel_qknorm(x, x, x[0], x[0, :3])),
        (
            commkit.UnsupportedError,
            "groups of one rank",
            lambda: commkit.all_reduce(x, backend="local"),
        ),
    ]
    # The valid twins come first, so that a remembered route cannot let a mistake through.
    fused(), fused(total_num_tokens=4), fused(quant=commkit.FP8PerGroup(8))
    commkit.all_reduce(x), commkit.all_gather(x), commkit.all_gather_into_tensor(x.repeat(2, 1), x)
    commkit.token_all_gather(x, None, [4, 4]), commkit.all_reduce(x, (0, 1), early_signal=True)
    commkit.all_reduce(x, (0, 1)), commkit.all_reduce(x, early_signal=True)
    commkit.fused_parallel_qknorm(x.clone(), x.clone(), x[0], x[0])
    for error, message, mistake in mistakes:
        with pytest.raises(error, match=message):
            mistake()
    return commkit.all_reduce(x)[0, 0].item()


def test_bad_arguments_are_named_and_the_group_stays_usable(ranks):
    assert ranks(2).run(bad_arguments) == [2, 2]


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


def lifetime():
    with configured():
        assert commkit.memory_usage() == 0
        commkit.prepare(max_tokens=np.int64(3), hidden_size=64, dtype=torch.float32)
        x = commkit.empty((np.int64(4), 8), torch.float32).fill_(1)
        assert commkit.all_reduce(x, out=x)[0, 0] == size()
        with pytest.raises(commkit.MismatchError, match="shape"):
            commkit.empty((rank() + 1,), torch.float32)
        commkit.suspend()
        assert commkit.memory_usage() == 0
        with pytest.raises(commkit.CommError, match="resume"):
            commkit.all_reduce(full(1))
        commkit.resume()
        assert commkit.all_reduce(full(1))[0] == size()
        commkit.shutdown()
        commkit.shutdown()
        return commkit.all_reduce(full(1))[0].item()


def test_lifetime(ranks):
    assert ranks(2).run(lifetime) == [2, 2]
