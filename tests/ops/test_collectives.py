"""The contract of the public functions, with literal values."""

import itertools
import math
import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import bare_group, configured, device, full, rank

import commkit
from commkit import FusionOp, FusionParams, ReduceOp
from commkit.cases.comparisons import require_close_norm
from commkit.core.config import log
from commkit.core.tensors import _warn_of_gradients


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
    assert f"rank {rank()}: token_all_gather([3, 3], torch.float32, counts=[0, 1, 2])" in line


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
    for dtype in (torch.complex64, torch.complex128):  # one part's infinity stays out of the other
        value = complex(math.inf if r == 1 else 1, 2)
        totals = [reduced(value, dtype, op) for op in (ReduceOp.SUM, ReduceOp.AVG)]
        assert totals == [complex(math.inf, 6), complex(math.inf, 2)]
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
