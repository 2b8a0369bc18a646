"""Show the topology, which providers work here and why others do not, and the routes."""

import argparse
import dataclasses
import itertools
import json
import os
import platform
from functools import partial
from pathlib import Path

import torch

from commkit.cases.case import Case
from commkit.cases.problem import EXAMPLES, Problem
from commkit.cli import options, qualify
from commkit.cli.options import Row
from commkit.cli.world import hardware, open_world, world_group
from commkit.core.catalog import CATALOG
from commkit.errors import UnsupportedError
from commkit.selection.router import router_of
from commkit.testing.conformance import check_cases
from commkit.version import __version__

_HIDDEN = 7168
_TOKENS = (1, 8, 64, 512, 4096)
_REPORT = "commkit-report.json"
_QUALIFY_TIMEOUT = "60"  # a provider that hangs should fail, not wait ten minutes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_ranks(parser)
    help = "print JSON for a bug report, or write it to FILE"
    parser.add_argument(
        "--json", nargs="?", const=True, type=options.output_path, metavar="FILE", help=help
    )
    help = f"also test and time every provider, and write the report (default: {_REPORT})"
    parser.add_argument("--qualify", action="store_true", help=help)


def _try_provider(name: str) -> Row:
    group = world_group()
    router, case = router_of(group), Case("all_reduce", (4, 1024))
    call = Problem(case, group.size, "meta").call
    usable = [option for option in router.ranking.options(call, name) if not option.refusal]
    if not router.availability.unavailable[name] and all(option.us is None for option in usable):
        return {"works": None, "failed": False, "status": "available when named; not tested"}
    is_present = not router.availability.unavailable[name]
    if not router.availability.set_up(name):
        return {
            "works": False,
            "failed": is_present,
            "status": f"unavailable: {router.availability.unavailable[name]}",
        }
    try:
        for option in usable:
            group.bootstrap.vote(
                option.label, partial(check_cases, [case], option.label, exact=False)
            )
    except UnsupportedError as error:
        return {"works": False, "failed": True, "status": f"WRONG: {error}"}
    return {"works": True, "failed": False, "status": "works"}


def _route(op: str, tokens: int) -> str:
    group = world_group()
    case = EXAMPLES[op].workload(tokens, _HIDDEN, torch.bfloat16, group.size)
    call = Problem(case, group.size, "meta").call
    try:
        return router_of(group).choose(call).label
    except UnsupportedError:
        return "none"


def _examine() -> Row:
    group = world_group()
    providers = {
        name: _try_provider(name) for name in list(router_of(group).availability.unavailable)
    }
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
        "routes": {op: {tokens: _route(op, tokens) for tokens in _TOKENS} for op in CATALOG},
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
        print(f"  rank {rank}: {member['host_name']}, {gpu}")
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
    path = args.json if isinstance(args.json, Path) else None
    if args.qualify:
        os.environ.setdefault("COMMKIT_TIMEOUT", _QUALIFY_TIMEOUT)
        path = path if args.json else options.output_path(_REPORT)
    with open_world(args.ranks) as world:
        report = world.run(_examine)
        if args.qualify:
            report["qualification"] = qualify.qualify(world, report["providers"])
    results = report.get("qualification", {})
    if world.speaks and args.json is True:
        print(json.dumps(report, indent=1))
    elif world.speaks:
        _print(report)
        if results:
            qualify.print_results(results)
        if path:
            path.write_text(json.dumps(report, indent=1) + "\n")
            print(f"\nWrote {path}, for a bug report.")
    has_failed = any(result["verdict"] == "fail" for result in results.values())
    return int(has_failed or report["self_test"] != "passed")
