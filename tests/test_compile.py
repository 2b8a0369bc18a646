"""torch.compile."""

import pytest
import torch
from helpers import bare_group, device, rank, size

import commkit
from commkit.api import traced
from commkit.testing.cases import Case, Problem
from commkit.testing.conformance import fused_cases


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def ranks(request):
    return request.getfixturevalue(request.param)


def every_op_traces():
    plain = ("all_reduce", "all_gather", "all_gather_into_tensor", "reduce_scatter")
    plain += ("all_to_all_single", "token_all_gather", "token_reduce_scatter")
    for case in [Case(op, (6, 16)) for op in plain] + fused_cases(size()):
        torch._dynamo.reset()
        problem, own = Problem(case, size(), device(), any_order=True), rank()
        compiled = torch.compile(
            lambda p=problem, r=own: p.run(r), fullgraph=True, dynamic=True, backend="aot_eager"
        )
        problem.check(own, compiled())


def test_every_op_and_fusion_traces(ranks):
    ranks(2).run(every_op_traces)


def new_token_counts(kind):
    torch._dynamo.reset()
    own = rank()
    group = {"world": lambda: None, "tuple": lambda: (1, 0), "bare": bare_group}[kind]()
    within = own if group is None else 1 - own

    def layer(x, weight, counts):
        params = commkit.FusionParams(
            commkit.FusionOp.RESIDUAL_RMS_NORM,
            residual=x,
            norm_weight=weight,
            quant=commkit.FP8PerGroup(16, column_major=True),
        )
        out = commkit.fused_all_reduce(x * 2, within, group, fusion_params=params)
        rows = commkit.token_reduce_scatter(out.residual, group, counts)
        qk = commkit.token_all_gather(rows, group, counts)
        commkit.fused_parallel_qknorm(qk[:, :16], qk[:, 16:], weight[:16], weight[16:], group)
        total = commkit.all_reduce(out.scale, group, "auto", commkit.ReduceOp.MAX)
        return commkit.all_gather(qk, group), total

    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for counts in ([2, 3], [7, 4], [40, 90]):
        torch.manual_seed(0)
        inputs = (
            torch.randn(sum(counts), 32, device=device()),
            torch.randn(32, device=device()),
            counts,
        )
        with torch._dynamo.config.patch(error_on_recompile=True):
            torch.testing.assert_close(compiled(*inputs), layer(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["world", "tuple", "bare"])
def test_a_new_token_count_does_not_recompile(ranks, kind):
    ranks(2).run(new_token_counts, kind)


def with_idle_ranks():
    def scatter(x):
        return commkit.token_reduce_scatter(x + 1, None, [3, 0, 0, 1]) * 2

    x = torch.full((4, 8), float(rank()), device=device())
    return torch.compile(scatter, fullgraph=True, dynamic=True)(x)[:, 0].tolist()


def test_a_rank_without_rows_still_takes_part(ranks):
    assert ranks(4).run(with_idle_ranks) == [[20] * 3, [], [], [20]]


def opcheck():
    ops, x = torch.ops.commkit, torch.arange(128.0, device=device()).view(4, 32)
    where, weight = (*traced.place(None), "auto"), x[1].clone()
    fusion = (
        x.clone(),
        None,
        weight,
        *[None] * 5,
        1.0,
        1.0,
        1e-6,
        1e-6,
        0.0,
        1,
        0,
        "nvfp4",
        [1, 0, 0],
        False,
        True,
        True,
    )
    for op, args in [
        (ops.collective, (x, "all_gather", *where, "SUM", -1, [])),
        (ops.collective, (x, "token_reduce_scatter", *where, "SUM", 0, [4, 0])),
        (ops.fused, (x, "fused_all_reduce", *where, *fusion)),
        (ops.qk_norm, (x, x.clone(), weight, weight.clone(), 1e-6, *where)),
    ]:
        assert set(torch.library.opcheck(op.default, args).values()) == {"SUCCESS"}


def test_opcheck(ranks):
    ranks(2).run(opcheck)


def two_groups_through_one_function():
    compiled = torch.compile(commkit.all_gather, fullgraph=True, backend="aot_eager")
    x, same_order = torch.full((1,), rank(), device=device()), torch.distributed.new_group()
    return [compiled(x, group).tolist() for group in (same_order, bare_group(), (1, 0), (0, 1))]


def test_a_graph_is_never_reused_for_another_group(cpu):
    assert cpu(2).run(two_groups_through_one_function)[0] == [[0, 1], [1, 0], [1, 0], [0, 1]]
