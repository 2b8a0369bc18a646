"""torch.compile."""

import random

import pytest
import torch
from helpers import bare_group, device, fused_cases, rank, run_on_two_ranks, size

import commkit
from commkit.cases.problem import EXAMPLES, Problem
from commkit.core.op import OPS
from commkit.dispatch import traced
from commkit.fusions.operands import flatten
from commkit.ops.all_gather import GatherOptions
from commkit.ops.qk_norm import QkOptions
from commkit.ops.reduce_scatter import ScatterOptions


def every_op_traces():
    plain = [
        op.workload(6, 16, torch.bfloat16, size())
        for op in EXAMPLES.values()
        if not op.traits.needs_rows
    ]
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
    x = torch.arange(128.0, device=device()).view(4, 32)
    quant = commkit.NVFP4(1.0, commkit.ScaleLayout.SWIZZLED_8x4)
    norm = commkit.FusionParams(1, residual=x.clone(), norm_weight=x[1].clone(), quant=quant)
    for op, (inputs, options) in {
        "all_gather": ((x,), GatherOptions(-1)),
        "token_reduce_scatter": ((x,), ScatterOptions((4, 0))),
        "fused_all_reduce": flatten(x, norm, rank(), None),
        "fused_parallel_qknorm": ((x, x.clone(), x[1].clone(), x[1].clone()), QkOptions(1e-6)),
    }.items():
        node = traced.node_arguments(OPS[op], None, None, inputs, options)
        results = torch.library.opcheck(torch.ops.commkit.op.default, node)
        assert set(results.values()) == {"SUCCESS"}


def test_opcheck(ranks):
    ranks(2).run(opcheck)


def two_groups_through_one_function():
    compiled = torch.compile(commkit.all_gather, fullgraph=True, backend="aot_eager")
    x, same_order = torch.full((1,), rank(), device=device()), torch.distributed.new_group()
    return [compiled(x, group).tolist() for group in (same_order, bare_group(), (1, 0), (0, 1))]


def test_a_graph_is_never_reused_for_another_group(cpu):
    assert cpu(2).run(two_groups_through_one_function)[0] == [[0, 1], [1, 0], [1, 0], [0, 1]]


def sums_of_other_local_sizes(seed, count):
    """Inductor orders independent work by its memory, which here differs between the ranks."""
    torch._dynamo.reset()
    draw = random.Random(seed * 2 + rank())
    rows = [[16, 8], [8, 16]][rank()] if count == 2 else draw.sample(range(8, 200, 8), count)
    with torch.device(device()):
        xs = [torch.full((n, 4), 10.0 ** (2 * i / (count - 1))).round() for i, n in enumerate(rows)]
        ones = [torch.ones(64, n) for n in rows]
        up, down = torch.full((4, 32), 1 / 4), torch.full((32, 2), 1 / 32)

    def program(xs, ones):
        sums = [commkit.all_reduce(g @ (x @ up)) for x, g in zip(xs, ones, strict=True)]
        return [total @ down for total in sums]

    results = torch.compile(program, fullgraph=True)(xs, ones), program(xs, ones)
    return [[total[0, 0].item() for total in totals] for totals in results]


def test_inductor_keeps_the_programs_order(ranks):
    assert ranks(2).run(sums_of_other_local_sizes, 0, 2) == [[[24, 2400]] * 2] * 2
    for seed in range(4):
        for compiled, eager in ranks(2).run(sums_of_other_local_sizes, seed, 3 + seed):
            assert compiled == eager


ANOTHER_WORLD = """
class Sum(torch.nn.Module):
    def __init__(self, group):
        super().__init__()
        self.groups = [group]

    def forward(self, x):
        return commkit.all_reduce(x, self.groups[0])

def outcome(program):
    try:
        return program.module()(x).item()
    except commkit.CommError as error:
        return "again" in str(error)

x = torch.full((1,), 2.0**rank)
"""


def test_a_graph_follows_a_new_world_or_says_that_it_cannot(tmp_path):
    program = """
start(0)
compiled = torch.compile(commkit.all_reduce, fullgraph=True, backend="aot_eager")
exported = torch.export.export(Sum(None), (x,))
print(compiled(x).item(), outcome(exported))
dist.destroy_process_group()
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
print(compiled(x).item(), outcome(exported))
"""
    printed = [output for _, output, _ in run_on_two_ranks(ANOTHER_WORLD + program, tmp_path)]
    assert printed == ["3.0 3.0\n1.0 True\n", "3.0 3.0\n2.0 True\n"]


def test_an_exported_graph_means_the_same_group_in_another_process(tmp_path):
    save = "start(0); torch.export.save(torch.export.export(Sum(dist.new_group()), (x,)), path)"
    load = """
start(1)
made = dist.new_group([0])  # it has the exported group's name
print(outcome(torch.export.load(path)))
dist.destroy_process_group()
start(2)
made = dist.new_group()
print(outcome(torch.export.load(path)))
"""
    common = ANOTHER_WORLD + 'path = f"{folder}/{rank}.pt2"\n'
    assert [status for status, _, _ in run_on_two_ranks(common + save, tmp_path)] == [0, 0]
    assert [ended[1] for ended in run_on_two_ranks(common + load, tmp_path)] == ["True\n3.0\n"] * 2
