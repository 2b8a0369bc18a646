"""How near calibration comes to the best routes, from a cost model that is wrong on purpose.

python benchmarks/calibrate.py --ranks 4
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from unittest import mock

import torch
from compare import shared_gpu_env

import commkit
from commkit.cases.case import Case
from commkit.cases.problem import EXAMPLES, Problem
from commkit.cli.timing import time_eager, time_in_turns
from commkit.cli.world import hardware, world_group
from commkit.selection import calibration, choice
from commkit.selection.router import router_of
from commkit.testing import Ranks

# What the wrong model makes of each estimate.
ERRORS = {"ipc:one_shot": 0.1, "ipc:two_shot": 2, "ipc:staged": 4, "shm:default": 1000}
ROUNDS = 3


def wrongly(*args: object, weigh: Callable[..., choice.Option] = choice.weigh) -> choice.Option:
    option = weigh(*args)
    if option.measured or option.us is None:
        return option
    return replace(option, us=option.us * ERRORS.get(option.label, 1))


def start(calibrate: str, cases: list[Case]) -> tuple[float, list[str]]:
    """The seconds of a new group's first call, and its routes."""
    commkit.shutdown()
    os.environ["COMMKIT_CALIBRATE"], began = calibrate, time.monotonic()
    group = world_group()
    commkit.all_reduce(torch.ones(8, device=group.device))
    commkit.synchronize()
    calls = [Problem(case, group.size, "meta").call for case in cases]
    return time.monotonic() - began, [router_of(group).choose(call).label for call in calls]


def times_of(case: Case) -> dict[str, float]:
    """Of every route that could win, by the benchmarks' own timer."""
    group = world_group()
    problem, router = Problem(case, group.size, group.device), router_of(group)
    labels = [
        o.label
        for o in router.ranking.contenders(problem.call)
        if router.availability.set_up(o.backend)
    ]
    runs = {label: partial(problem.run, group.rank, None, label) for label in labels}
    if group.topology.on_gpu:
        return {label: statistics.median(us) for label, us in time_in_turns(runs, ROUNDS).items()}
    return {label: time_eager(run, on_gpu=False).us for label, run in runs.items()}


@mock.patch.object(choice, "weigh", wrongly)
def measure() -> list[str]:
    group = world_group()
    counts = (2, 8, 32, 128, 512, 2048)[: 5 + group.topology.on_gpu]
    cases = [
        EXAMPLES[op].workload(n, 7168, torch.bfloat16, group.size)
        for op in calibration._OPS
        for n in counts
    ]
    (_, modelled), (first, _), (second, found) = (
        start(mode, cases) for mode in ("off", "on", "on")
    )
    lines = [f"{hardware()}: the first start took {first:.1f} s, and the second {second:.2f} s"]
    lines += ["| Op | Tokens | The wrong model, over the best | Calibrated |", "| --- " * 4 + "|"]
    for case, *routes in zip(cases, modelled, found, strict=True):
        times = times_of(case)
        best = min(times.values())
        shown = [f"{r} {times[r] / best:.2f}" if r in times else f"{r}, not timed" for r in routes]
        lines.append(f"| {case.op} | {case.shape[0]} | {' | '.join(shown)} |")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:  # so the first start also compiles
        env = shared_gpu_env(args.ranks) | {"COMMKIT_CACHE_DIR": cache}
        with Ranks(args.ranks, env=env) as ranks:
            print("\n".join(ranks.run(measure)[0]))


if __name__ == "__main__":
    main()
