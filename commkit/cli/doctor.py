"""Show the topology, which providers work here and why others do not, and the routes."""

import argparse
import dataclasses
import itertools
import json
import os
import platform
from functools import partial

import torch

from commkit.call import OPS
from commkit.cases import Case, Problem
from commkit.cli import options
from commkit.cli.options import Row
from commkit.cli.world import hardware, open_world, world_group
from commkit.errors import UnsupportedError
from commkit.selection.router import router_of
from commkit.testing.conformance import check_cases
from commkit.version import __version__

_HIDDEN = 7168
_TOKENS = (1, 8, 64, 512, 4096)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_ranks(parser)
    parser.add_argument("--json", action="store_true", help="print JSON, for a bug report")


def _try_provider(name: str) -> Row:
    group = world_group()
    router, case = router_of(group), Case("all_reduce", (4, 1024))
    call = Problem(case, group.size, "meta").call
    usable = [option for option in router.options(call, name) if not option.refusal]
    if not router.unavailable[name] and all(option.us is None for option in usable):
        return {"works": None, "status": "available when named; not tested"}
    if not router.set_up(name):
        return {"works": False, "status": f"unavailable: {router.unavailable[name]}"}
    try:
        for option in usable:
            group.bootstrap.vote(
                option.label, partial(check_cases, [case], option.label, exact=False)
            )
    except UnsupportedError as error:
        return {"works": False, "status": f"WRONG: {error}"}
    return {"works": True, "status": "works"}


def _route(op: str, tokens: int) -> str:
    group = world_group()
    case = OPS[op].workload(tokens, _HIDDEN, torch.bfloat16, group.size)
    call = Problem(case, group.size, "meta").call
    try:
        return router_of(group).choose(call).label
    except UnsupportedError:
        return "none"


def _examine() -> Row:
    group = world_group()
    providers = {name: _try_provider(name) for name in list(router_of(group).unavailable)}
    verdicts = [provider["status"] for provider in providers.values()]
    passed = "works" in verdicts and not any(verdict.startswith("WRONG") for verdict in verdicts)
    return {
        "versions": {
            "commkit": __version__,
            "torch": str(torch.__version__),
            "python": platform.python_version(),
        },
        "topology": hardware(),
        "members": [dataclasses.asdict(member) for member in group.topology.members],
        "environment": {k: v for k, v in os.environ.items() if k.startswith("COMMKIT_")},
        "providers": providers,
        "self_test": "passed" if passed else "failed",
        "routes": {op: {tokens: _route(op, tokens) for tokens in _TOKENS} for op in OPS},
    }


def _print(report: Row) -> None:
    print(", ".join(f"{name} {version}" for name, version in report["versions"].items()))
    print(f"\nTopology: {report['topology']}")
    for rank, member in enumerate(report["members"]):
        gpu = (
            "{gpu}, sm_{capability}, {sms} SMs, {uuid}".format(**member)
            if member["uuid"]
            else "CPU"
        )
        print(f"  rank {rank}: {member['host']}, {gpu}")
    for name, value in report["environment"].items():
        print(f"  {name}={value}")
    print("\nProviders:")
    for name, provider in report["providers"].items():
        print(f"  {name:<13} {provider['status']}")
    print(f"\nSelf-test: {report['self_test']}")
    print(f"\nRoutes for bf16 rows of {_HIDDEN}, by tokens:")
    for op, routes in report["routes"].items():
        spans = itertools.groupby(routes, routes.get)
        print(f"  {op:<23}", "; ".join(f"from {next(span)}: {label}" for label, span in spans))


def run(args: argparse.Namespace) -> int:
    with open_world(args.ranks) as world:
        report = world.run(_examine)
    if world.speaks and args.json:
        print(json.dumps(report, indent=1))
    elif world.speaks:
        _print(report)
    return 0 if report["self_test"] == "passed" else 1
