"""The kernels that exchange nothing, inside the ops that they serve."""

import math

import pytest
import torch
from helpers import check, configured, rank

from commkit.cases.case import Case
from commkit.cases.problem import EXAMPLES, Problem
from sim.steps import simulated_steps


def every_case(op):
    with configured(), simulated_steps() as ran:
        check(EXAMPLES[op].cases(3))
    return ran


@pytest.mark.parametrize(
    ("op", "steps"),
    [
        ("moe_dispatch_by_expert", {"sort_by_expert"}),
        ("moe_combine_by_expert", {"weigh_experts"}),
        ("all_reduce_int8", {"int8_encode", "int8_add", "int8_decode"}),
        ("sharded_topk", {"topk_candidates", "topk_merge"}),
    ],
)
def test_they_equal_the_reference(cpu, op, steps):
    assert cpu(3).run(every_case, op) == [steps] * 3


def hard_rows():
    """In the first, the best columns lie with so few threads that the list overflows."""
    problem = Problem(Case("sharded_topk", (6, 0), torch.float32, widths=(120_000, 9)), 2, "cpu")
    wide, narrow = problem.inputs
    wide[0] += 20 * (torch.arange(120_000) % 2048 < 4 * 49)
    wide[1], narrow[1] = -math.inf, -math.inf
    wide[2, 7], narrow[2, 3] = math.inf, math.inf
    wide[3, 90_000], narrow[3, 0] = math.nan, math.inf
    wide[4], narrow[4] = -0.0, 0.0
    wide[5] = torch.arange(120_000.0)
    with configured(), simulated_steps():
        problem.check(rank(), problem.run(rank()))
    with configured():
        problem.check(rank(), problem.run(rank()))


def test_topk_on_ties_infinities_and_nans(cpu):
    cpu(2).run(hard_rows)
