"""Calls whose sizes change from one to the next are right, and each is checked."""

import dataclasses
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from helpers import configured, rank

import commkit
from commkit import reference
from commkit.cases.case import Case
from commkit.cases.problem import EXAMPLES, Problem

SWIZZLED = commkit.ScaleLayout.SWIZZLED_128x4


def norms_of_many_sizes(quant, into):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(128, generator=generator).bfloat16()
    with configured():
        for rows in (1, 5, 2, 130, 5):
            *inputs, residual = torch.randn(3, rows, 128, generator=generator).bfloat16()
            wanted = reference.all_reduce_rms_norm(inputs, weight, residual, quant=quant)
            out = commkit.FusedOutput(residual=residual) if into else None
            got = commkit.all_reduce_rms_norm(
                inputs[rank()], weight, residual, quant=quant, out=out
            )
            assert (got.residual is residual) == into
            assert torch.equal(got.residual, wanted.residual) and torch.equal(got.norm, wanted.norm)
            assert quant is None or torch.equal(got.scale, wanted.scale)


@pytest.mark.parametrize("into", [False, True])
@pytest.mark.parametrize("quant", [None, commkit.MXFP8(SWIZZLED)])
def test_a_norm_takes_all_token_counts(cpu, quant, into):
    cpu(2).run(norms_of_many_sizes, quant, into)


def norms_unlike_the_first():
    x, weight = torch.arange(64.0).view(4, 16), torch.ones(16)
    norm = commkit.all_reduce_rms_norm
    norm(x[:1], weight, x[:1]), norm(x[:1], weight, x[:1], out=commkit.FusedOutput(x[:1].clone()))
    for name, arguments in {
        "residual must have shape": (x, weight, x[:1]),
        "residual must have dtype": (x, weight, x.half()),
        "norm_weight must have shape": (x, weight[:8], x),
        "residual must be on cpu": (x, weight, x.to("meta")),
    }.items():
        with pytest.raises(ValueError, match=name):
            norm(*arguments)
    with pytest.raises(ValueError, match=r"out\.norm must have shape"):
        norm(x, weight, x, out=commkit.FusedOutput(x[:1].clone()))
    with pytest.raises(ValueError, match="eps must be finite and not negative"):
        norm(x, weight, x, eps=-1e-6)
    same_values = (
        x.repeat(1, 2)[:, :16],
        torch.cat([weight[:1], x.flatten()])[1:].view(4, 16),
        torch._neg_view(-x),
    )
    for residual in same_values:
        assert torch.equal(norm(x, weight, residual).residual, 3 * x)


def test_a_norm_that_differs_in_more_than_its_rows_is_checked(cpu):
    cpu(2).run(norms_unlike_the_first)


def norms_of_other_dimensions():
    generator, quant = torch.Generator().manual_seed(0), commkit.FP8PerToken()
    weight = torch.randn(8, generator=generator)
    for shape in ((2, 3, 8), (5, 3, 8), (5, 4, 8), (8,)):
        inputs = torch.randn(2, *shape, generator=generator).unbind()
        wanted = reference.all_reduce_rms_norm(inputs, weight, quant=quant)
        got = commkit.all_reduce_rms_norm(inputs[rank()], weight, quant=quant)
        assert torch.equal(got.norm, wanted.norm) and torch.equal(got.scale, wanted.scale)
    with pytest.raises(ValueError, match="norm_weight must have shape"):
        commkit.all_reduce_rms_norm(torch.ones(16), weight, quant=quant)


def test_only_a_leading_dimension_counts_a_norms_rows(cpu):
    cpu(2).run(norms_of_other_dimensions)


def token_ops_of_many_sizes():
    generator = torch.Generator().manual_seed(0)
    with configured():
        for counts in ([1, 2], [40, 3], [0, 7], [2, 1], [0, 0], [40, 3]):
            inputs = torch.randn(2, sum(counts), 8, generator=generator)
            x, total = inputs[rank()].clone(), reference.all_reduce(inputs.unbind())
            own = inputs[0].split(counts)[rank()].clone()
            assert torch.equal(commkit.all_reduce(x), total)
            assert torch.equal(commkit.all_reduce(x, out=torch.empty_like(x)), total)
            assert torch.equal(commkit.all_gather(x), torch.cat(inputs.unbind(), -1))
            scattered = commkit.token_reduce_scatter(x, None, counts)
            assert torch.equal(scattered, total.split(counts)[rank()])
            assert torch.equal(commkit.token_all_gather(own, None, counts), inputs[0])
            rows, signs = commkit.token_all_gather((own, own[:, 0] > 0), None, counts)
            assert torch.equal(rows, inputs[0]) and torch.equal(signs, inputs[0, :, 0] > 0)


def test_token_ops_take_all_token_counts(cpu):
    cpu(2).run(token_ops_of_many_sizes)


def split_fusions_of_many_sizes(quant):
    generator, ops = torch.Generator().manual_seed(0), commkit.FusionOp
    weight = torch.randn(16, generator=generator)
    base = commkit.FusionParams(ops.RESIDUAL_RMS_NORM, norm_weight=weight, quant=quant)
    dual = {"norm_weight": weight[:8], "norm_weight_2": weight[:4]}
    with configured():
        for counts in ([2, 1], [1, 2], [0, 9], [30, 3], [2, 1]):
            *inputs, residual = torch.randn(3, sum(counts), 16, generator=generator)
            own = [
                replace(base, residual=r, scattered_num_tokens=counts)
                for r in residual.split(counts)
            ]
            gather = replace(
                base, fusion_op=ops.AG_DUAL_RMS_NORM, **dual, scattered_num_tokens=counts
            )
            for name, tensors, params in (
                (
                    "fused_all_reduce",
                    inputs,
                    [replace(p, residual_reduce_scattered=True) for p in own],
                ),
                (
                    "fused_reduce_scatter",
                    inputs,
                    [replace(p, fusion_op=ops.RS_RESIDUAL_RMS_NORM) for p in own],
                ),
                (
                    "fused_all_gather",
                    inputs[0].split(counts),
                    [replace(gather, total_num_tokens=np.int64(sum(counts)))] * 2,
                ),
            ):
                wanted = getattr(reference, name)(tensors, params)[rank()]
                got = getattr(commkit, name)(
                    tensors[rank()], rank(), None, fusion_params=params[rank()]
                )
                torch.testing.assert_close(vars(got), vars(wanted), rtol=0, atol=0)


@pytest.mark.parametrize("quant", [None, commkit.FP8PerToken()])
def test_split_fusions_take_all_count_lists(cpu, quant):
    cpu(2).run(split_fusions_of_many_sizes, quant)


def fusions_of_many_sizes(name, details, form, where):
    """The token counts start at none, whose tensors are dense whatever their strides."""
    problems = [Problem(Case(name, (n, 128), **details), 2, where) for n in (0, 3, 1, 130, 9, 3)]
    with configured():
        for problem in problems:
            x, params, out = problem.inputs[rank()], problem.params[rank()], None
            if form == "strided":
                x, params = strided(x), map_tensors(params, strided)
            elif form == "out":
                out = map_tensors(problem.expected(rank()), torch.empty_like)
            got = getattr(commkit, name)(x, rank(), None, fusion_params=params, out=out)
            problem.check(rank(), got)
            assert out is None or got.norm is out.norm


def map_tensors(record, change):
    def changed(value):
        if isinstance(value, torch.Tensor):
            return change(value)
        return map_tensors(value, change) if dataclasses.is_dataclass(value) else value

    return replace(record, **{name: changed(value) for name, value in vars(record).items()})


def strided(x):
    return torch.stack([x, torch.zeros_like(x)], -1)[..., 0] if x.dim() > 1 else x


FUSIONS = [
    ("fused_all_reduce", {}),
    ("fused_all_reduce", {"add_in": True, "quant": commkit.FP8PerGroup(32, column_major=True)}),
    ("fused_all_reduce", {"bias": True, "quant": commkit.NVFP4(2.0, SWIZZLED)}),
    ("fused_all_reduce", {"add_in": True, "options": {"residual_reduce_scattered": True}}),
    ("fused_all_reduce", {"moe": commkit.MoeReduce}),
    ("fused_reduce_scatter", {"moe": commkit.MoeFinalize}),
    ("fused_all_gather", {"widths": (64, 32), "quant": commkit.FP8PerToken()}),
]
FORMS = "dense", "strided", "out"


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("name", "details"), FUSIONS)
def test_every_form_of_a_fusion_takes_new_sizes(cpu, name, details, form):
    cpu(2).run(fusions_of_many_sizes, name, details, form, "cpu")


def sharded_norms_with_either_add_in():
    generator, weight = torch.Generator().manual_seed(0), torch.ones(8)
    for rows, is_whole in ((4, False), (4, True), (7, True), (7, False)):
        *inputs, add_in = torch.randn(3, rows, 8, generator=generator)
        base = commkit.FusionParams(1, norm_weight=weight, residual_reduce_scattered=True)
        params = [replace(base, add_in=own) for own in add_in.tensor_split(2)]
        given = replace(base, add_in=add_in) if is_whole else params[rank()]
        got = commkit.fused_all_reduce(inputs[rank()], rank(), None, None, given)
        assert torch.equal(got.norm, reference.fused_all_reduce(inputs, params)[rank()].norm)


def test_add_in_may_be_whole_or_a_ranks_own_from_call_to_call(cpu):
    cpu(2).run(sharded_norms_with_either_add_in)


def values_in_tensors():
    x, rows = torch.ones(4, 8), []
    params = commkit.FusionParams(commkit.FusionOp.RS_RESIDUAL_RMS_NORM, norm_weight=x[0])
    scatter = partial(commkit.fused_reduce_scatter, x, rank(), None, None)
    for counts in ([1, 3], [3, 1]):
        rows.append(len(scatter(replace(params, scattered_num_tokens=torch.tensor(counts))).norm))
    scatter(replace(params, fusion_op=torch.tensor(2)))
    with pytest.raises(ValueError, match="takes fusion_op NONE or RS_RESIDUAL_RMS_NORM"):
        scatter(replace(params, fusion_op=torch.tensor(3)))
    return rows


def test_a_fusion_reads_counts_from_a_tensor_at_every_call(cpu):
    assert cpu(2).run(values_in_tensors) == [[1, 3], [3, 1]]


def bad_rows_after_good_ones():
    x, ops = torch.ones(4, 8), commkit.FusionOp

    def scatter(residual=x[:2], counts=(2, 2), total=0):
        sizes = {"scattered_num_tokens": counts, "total_num_tokens": total}
        params = commkit.FusionParams(
            ops.RS_RESIDUAL_RMS_NORM, residual=residual, norm_weight=x[0], **sizes
        )
        commkit.fused_reduce_scatter(x, rank(), None, None, params)

    def gather(total):
        weights = {"norm_weight": x[0, :4], "norm_weight_2": x[0, :4]}
        params = commkit.FusionParams(ops.AG_DUAL_RMS_NORM, **weights, total_num_tokens=total)
        commkit.fused_all_gather(x, rank(), None, fusion_params=params)

    def qk(rows):
        commkit.fused_parallel_qknorm(x.clone(), x[:rows].clone(), x[0], x[0])

    def moe(tensor=x, add_in=x, scales=x[:2, :4], experts=x.repeat(2, 1, 1), out=x):  # noqa: B008
        source = commkit.MoeReduce(experts.contiguous(), scales.contiguous())
        params = commkit.FusionParams(1, norm_weight=x[0], add_in=add_in, moe=source)
        commkit.fused_all_reduce(
            tensor, rank(), None, None, params, out=commkit.FusedOutput(out.clone())
        )

    scatter(), gather(8), qk(4), moe()
    for message, call in (
        (r"residual must have shape \[2, 8\]", lambda: scatter(x[:3])),
        ("sum of scattered_num_tokens is 5", lambda: scatter(counts=(2, 3))),
        ("total_num_tokens is 6", lambda: scatter(total=6)),
        ("total_num_tokens=6 gives rank", lambda: gather(6)),
        ("total_num_tokens=-8 gives rank", lambda: gather(-8)),
        (r"tensor must have shape \[4, 8\]", lambda: moe(tensor=x[:3])),
        (r"add_in must have shape \[4, 8\]", lambda: moe(add_in=x[:3])),
        (r"moe.scales must have shape \[2, 4\]", lambda: moe(scales=x[:2, :3])),
        (r"tensor must have shape \[4, 4\]", lambda: moe(experts=torch.ones(2, 4, 4))),
        (r"out.norm must have shape \[4, 8\]", lambda: moe(out=x[:3])),
        (r"k must have shape \[4, K\]", lambda: qk(3)),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_a_fusions_new_rows_are_checked_before_anything_is_sent(cpu):
    cpu(2).run(bad_rows_after_good_ones)


def dispatches_of_many_sizes():
    generator, sizes = torch.Generator().manual_seed(0), {"num_experts": 4, "max_tokens": 6}
    with configured():
        for counts in ([2, 1], [6, 0], [0, 5], [2, 1]):
            x = torch.randn(sum(counts), 8, generator=generator).split(counts)[rank()].clone()
            ids = torch.tensor([[0, 3]]).repeat(len(x), 1)  # an expert of each rank
            got = commkit.moe_dispatch(x, ids, **sizes)
            assert torch.equal(commkit.moe_combine(got.tensor, got), 2 * x)
        x, ids = torch.ones(7, 8), torch.zeros(7, 2, dtype=torch.int64)
        with pytest.raises(ValueError, match="max_tokens is 6, but tensor has 7 rows"):
            commkit.moe_dispatch(x, ids, **sizes)
        with pytest.raises(ValueError, match=r"expert_ids must have shape \[3, K\]"):
            commkit.moe_dispatch(x[:3], ids[:2], **sizes)
        with pytest.raises(ValueError, match="tensor must be a tensor"):
            commkit.moe_dispatch(None, x[:2], ids[:2], **sizes)


def test_dispatch_and_combine_take_all_token_counts(cpu):
    cpu(2).run(dispatches_of_many_sizes)


def dispatches_of_many_limits(quant, where):
    cases = [
        EXAMPLES["moe_dispatch"].workload(n, 128, torch.bfloat16, 2) for n in (3, 1, 10, 0, 70, 3)
    ]
    problems = [Problem(replace(case, quant=quant), 2, where) for case in cases]
    with configured():
        for problem in problems:
            problem.check(rank(), got := problem.run(rank()))
            assert quant is None or got.scale.stride() == (1, -(-len(got.scale) // 4) * 4)


LIMIT_QUANTS = None, commkit.FP8PerGroup(32, column_major=True)


@pytest.mark.parametrize("quant", LIMIT_QUANTS)
def test_a_dispatch_takes_every_max_tokens(cpu, quant):
    cpu(2).run(dispatches_of_many_limits, quant, "cpu")


def decode_ops_of_many_sizes(name, where):
    op = EXAMPLES[name]
    cases = [op.workload(rows, 1024, torch.bfloat16, 2) for rows in (3, 1, 0, 70, 3)]
    problems = [Problem(case, 2, where) for case in cases]
    with configured():
        for problem in problems:
            problem.check(rank(), problem.run(rank()))
        if name == "merge_attention":
            output, lse = problems[0].inputs[rank()], problems[0].params[rank()]
            with pytest.raises(ValueError, match=r"lse must have shape \[3, "):
                commkit.merge_attention(output, lse[:2])


DECODE_OPS = "merge_attention", "sharded_argmax"


@pytest.mark.parametrize("name", DECODE_OPS)
def test_a_decode_op_takes_all_token_counts(cpu, name):
    cpu(2).run(decode_ops_of_many_sizes, name, "cpu")


def bad_sizes_after_good_ones():
    x, gather, scatter = torch.ones(4, 8), commkit.token_all_gather, commkit.token_reduce_scatter
    nested = torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged)
    scatter(x, None, [2, 2]), gather((x, x), None, [4, 4])
    commkit.all_reduce(x), commkit.all_reduce(x, out=x.clone())
    for message, call in (
        ("sum of scattered_num_tokens is 5", lambda: scatter(x, None, [2, 3])),
        ("none negative", lambda: scatter(x, None, [5, -1])),
        ("must have 2 entries", lambda: gather((x, x), None, [4, 4, 4])),
        (r"tensor\[0\] has 4 rows", lambda: gather((x, x), None, [3, 3])),
        (r"tensor\[1\] has 3 rows", lambda: gather((x, x[:3]), None, [4, 4])),
        (r"out must have shape \[4, 8\]", lambda: commkit.all_reduce(x, out=x[:3].clone())),
        ("must be dense, not nested", lambda: commkit.all_reduce(nested)),
        ("must be dense, not torch.sparse_coo", lambda: commkit.all_reduce(x.to_sparse())),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    assert torch.equal(commkit.all_reduce(x), 2 * x)


def test_a_new_size_is_checked_before_anything_is_sent(cpu):
    cpu(2).run(bad_sizes_after_good_ones)
