"""torch.compile."""

import pytest
import torch
from helpers import bare_group, device, fused_cases, rank, size

import commkit
from commkit.call import OPS
from commkit.cases import Problem
from commkit.dispatch import traced
from commkit.records import Flat


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def ranks(request):
    return request.getfixturevalue(request.param)


def every_op_traces():
    plain = [op.workload(6, 16, torch.bfloat16, size()) for op in OPS.values() if not op.needs_rows]
    for case in plain + fused_cases(size()):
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
    x, where = torch.arange(128.0, device=device()).view(4, 32), (*traced.locate(None), "auto")
    quant = commkit.NVFP4(1.0, commkit.ScaleLayout.SWIZZLED_8x4)
    norm = commkit.FusionParams(1, residual=x.clone(), norm_weight=x[1].clone(), quant=quant)
    for op, args in {
        "all_gather": (x, -1, None),
        "token_reduce_scatter": (x, (4, 0), None),
        "fused_all_reduce": (x, rank(), norm, None),
        "fused_parallel_qknorm": (x, x.clone(), x[1].clone(), x[1].clone(), 1e-6),
    }.items():
        flat = Flat([], [], [], [])
        for value in args:
            flat.add(value)
        node = (None, flat.tensors, flat.sizes, flat.numbers, " ".join(flat.words), op, *where)
        results = torch.library.opcheck(torch.ops.commkit.call_after.default, node)
        assert set(results.values()) == {"SUCCESS"}


def test_opcheck(ranks):
    ranks(2).run(opcheck)


def two_groups_through_one_function():
    compiled = torch.compile(commkit.all_gather, fullgraph=True, backend="aot_eager")
    x, same_order = torch.full((1,), rank(), device=device()), torch.distributed.new_group()
    return [compiled(x, group).tolist() for group in (same_order, bare_group(), (1, 0), (0, 1))]


def test_a_graph_is_never_reused_for_another_group(cpu):
    assert cpu(2).run(two_groups_through_one_function)[0] == [[0, 1], [1, 0], [1, 0], [0, 1]]
