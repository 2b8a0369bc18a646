"""The evidence for a host: each provider's conformance, a short soak, and timings."""

import contextlib
from collections.abc import Callable
from functools import partial

import torch
from tqdm import tqdm

import commkit
from commkit.cases.case import Case
from commkit.cases.problem import EXAMPLES, Problem
from commkit.cli import workloads
from commkit.cli.options import Row
from commkit.cli.soak import FAULTS, soak
from commkit.cli.world import World, world_group
from commkit.errors import CommError, UnsupportedError
from commkit.kernels import loader
from commkit.selection import choice, registry
from commkit.selection.router import router_of
from commkit.testing import RankError
from commkit.testing.conformance import check_cases

_HIDDEN, _TIMED_TOKENS = 7168, (1, 32, 512)
_SOAK_TOKENS, _SOAK_GRAPHS, _SOAK_REPLAYED, _SOAK_EAGER = (1, 5, 300), 2, 50_000, 2000


def _sample(ranks: int) -> list[Case]:
    """Of each op, its first and last conformance case and one of an engine's size."""
    return [
        case
        for op in EXAMPLES.values()
        if not op.traits.on_pairs  # a pair has a group, and so providers, of its own
        for cases in [op.cases(ranks)]
        for case in (cases[0], cases[-1], op.workload(33, _HIDDEN, torch.bfloat16, ranks))
    ]


def _labels(name: str, case: Case) -> list[str]:
    """The provider's algorithms that take the case, less other names for one of them."""
    group = world_group()
    call = Problem(case, group.size, "meta").call_on(group.rank)
    usable = [o for o in router_of(group).ranking.options(call, name) if not o.refusal]
    return list({o.label if o.us is None else o.us: o.label for o in usable[::-1]}.values())[::-1]


def _can_capture(name: str) -> bool:
    return world_group().topology.on_gpu and name != "gloo"


def _conformance(name: str) -> Row:
    group, provider = world_group(), registry.providers()[name]
    runs = []
    router_of(group).availability.set_up(name)
    with loader.together(group):
        for case in _sample(group.size):
            call = Problem(case, group.size, "meta").call_on(group.rank)
            for label in _labels(name, case):
                router_of(group).bind(call, label)
                runs.append(
                    (case, label, choice.is_exact(provider, label.split(":")[1], call, group))
                )
    failures = []
    for case, label, exact in runs:
        check = partial(check_cases, [case], label, exact=exact, replay=_can_capture(name))
        try:
            group.bootstrap.vote(label, check)
        except UnsupportedError as error:
            group.require_healthy()
            failures.append(str(error))
    return {"cases": len(runs), "failures": failures}


def _soak(name: str) -> Row:
    labels = _labels(name, Case("all_reduce", (1, _HIDDEN)))
    graphs = _SOAK_GRAPHS if _can_capture(name) else 0
    found = soak(labels, _SOAK_TOKENS, _SOAK_REPLAYED if graphs else _SOAK_EAGER, graphs)
    return found | {"failures": [f"{found[what]} {what}" for what in FAULTS if found[what] > 0]}


def _timings(name: str) -> Row:
    rows = []
    for tokens in _TIMED_TOKENS:
        case = Case("all_reduce", (tokens, _HIDDEN))
        known = {"op": case.op, "tokens": tokens, "torch_us": workloads.measure_torch(case)}
        rows += [known | workloads.measure(case, label) for label in _labels(name, case)]
    failures = [f"wrong at {row['tokens']} tokens" for row in rows if not row["correct"]]
    return {"rows": rows, "baseline": workloads.baseline_name(), "failures": failures}


_STEPS: dict[str, Callable[[str], Row]] = {
    "conformance": _conformance,
    "soak": _soak,
    "timings": _timings,
}


def _take(step: str, name: str) -> Row:
    """A provider that breaks the group leaves a fresh one to the next."""
    try:
        return _STEPS[step](name)
    except CommError as error:
        commkit.shutdown()
        return {"failures": [str(error)]}


def qualify(world: World, providers: dict[str, Row]) -> dict[str, Row]:
    """`providers` is what the doctor found. All is returned even if a rank dies."""
    results: dict[str, Row] = {
        name: {"verdict": "fail" if found["failed"] else "not tested", "reason": found["status"]}
        for name, found in providers.items()
    }
    working = [name for name, found in providers.items() if found["works"]]
    working.sort(key=lambda name: name == "nvshmem")  # last, as it can end the process
    steps = len(working) * len(_STEPS)
    progress = tqdm(total=steps, leave=False, disable=not world.speaks)
    with progress, contextlib.suppress(RankError):
        for name in working:
            result = results[name]
            for step in _STEPS:
                progress.set_description(f"{name}: {step}")
                result |= {"verdict": "fail", "reason": f"{step}: a rank crashed"}
                try:
                    result[step] = world.run(_take, step, name)
                except RankError as error:
                    result[step] = {"failures": [str(error)]}
                    raise
                progress.update()
                if failures := result[step]["failures"]:
                    result["reason"] = f"{step}: {failures[0]}"
                    break
            else:
                counts = result["conformance"]["cases"], result["soak"]["collectives"]
                result |= {
                    "verdict": "pass",
                    "reason": "{} cases, {:,} calls in the soak".format(*counts),
                }
    return results


def print_results(results: dict[str, Row]) -> None:
    print("\nQualification:")
    for name, result in results.items():
        print(f"  {name:<13} {result['verdict']:<10} {result['reason']}")
    timed = [result["timings"] for result in results.values() if result["verdict"] == "pass"]
    table: dict[str, dict[int, float]] = {}
    for row in (row for timings in timed for row in timings["rows"]):
        table.setdefault(f"torch.distributed on {timed[0]['baseline']}", {})[row["tokens"]] = row[
            "torch_us"
        ]
        table.setdefault(f"{row['backend']}:{row['algorithm']}", {})[row["tokens"]] = row["us"]
    print(f"\nall_reduce in us, for {', '.join(map(str, _TIMED_TOKENS))} bf16 rows of {_HIDDEN}:")
    for label, times in table.items():
        print(f"  {label:<27}", *(f"{us:>10.1f}" for us in times.values()))
