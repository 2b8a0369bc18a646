"""The launches on whole GPUs."""

import pytest
import torch

from commkit.cases.case import Case
from commkit.cases.problem import EXAMPLES, Problem
from commkit.core.shapes import ceil_div
from commkit.group.described import TOPOLOGIES, DescribedGroup
from commkit.kernels.launcher import launcher_of
from commkit.kernels.plans import WindowView
from commkit.selection import registry
from commkit.selection.recipes import recipe_for
from commkit.selection.router import router_of

SMS = 132
# Both ends of every size class.
TOKENS = {n for top in (4, 5, 6, 7) for s in range(13) for n in (top << s, (top << s) + 1)}
TOKENS = sorted({1, 2, 3} | {n for n in TOKENS if n <= 16384})
SHARDED = {"residual_reduce_scattered": True}


def launches(name, ops=(*EXAMPLES, "sharded"), backend=None, tokens=TOKENS):
    """The case, plan, rows and blocks of each of commkit's kernels that a route launches."""
    group = DescribedGroup(name, TOPOLOGIES[name])
    for op in ops:
        for count in tokens:
            if op == "sharded":
                case = Case("fused_all_reduce", (count, 7168), options=SHARDED)
            else:
                case = EXAMPLES[op].workload(count, 7168, torch.bfloat16, group.size)
            call = Problem(case, group.size, "meta").call
            chosen = router_of(group).choose(call, backend)
            if chosen.backend in ("ipc", "mnnvl"):
                provider = registry.providers()[chosen.backend]
                for part in recipe_for(provider, chosen.algorithm, call, group).leaves():
                    plan = provider.plan(part, chosen.algorithm, launcher_of(group).target)
                    args = plan.arguments(WindowView(0, (0,) * group.size))
                    blocks = plan.set_sizes(args, part)
                    yield case, plan, args.rows * plan.kernel.tiling.cluster, blocks


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_no_launch_idles_the_gpu_or_fills_it(ranks):
    seen = set()
    for case, plan, rows, blocks in launches(f"{ranks}xH100-nvswitch"):
        seen.add(case.op)
        assert blocks >= min(rows, SMS // 2), f"{case} leaves most SMs idle"
        assert rows >= 0.9 * blocks * ceil_div(rows, blocks), f"{case} has a thin last wave"
        assert blocks < SMS * plan.kernel.tiling.blocks_per_sm, f"{case} shuts another group out"
    assert seen == set(EXAMPLES)


@pytest.mark.parametrize("ranks", [2, 8])
def test_a_sum_that_one_wave_can_hold_takes_one(ranks):
    tokens = [n for n in TOKENS if n <= 448]
    for case, _, rows, blocks in launches(f"{ranks}xH100-nvswitch", ["all_reduce"], None, tokens):
        assert rows == blocks, case


def test_on_pcie_few_blocks_send_in_turns():
    found = list(launches("4xL40S-pcie", backend="ipc", tokens=[1, 64, 4096]))
    assert len(found) > len(EXAMPLES)
    assert all(blocks <= 16 and plan.kernel.paced for _, plan, _, blocks in found)


@pytest.mark.parametrize(
    ("name", "most"), [("4xH100-nvswitch", 32), ("8xH100-nvswitch", 16), ("GB200-nvl72", 16)]
)
def test_in_switch_sums_take_few_blocks(name, most):
    found = launches(name, ["all_reduce", "fused_all_reduce"], "mnnvl:two_shot", [128, 16384])
    assert all(most * 0.8 <= blocks <= most for *_, blocks in found)
