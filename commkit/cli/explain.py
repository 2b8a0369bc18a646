"""Show the routes on a host that need not be this one. It needs no GPU."""

import argparse
import json

from commkit.backends.pinned import COPIES, PinnedBackend
from commkit.backends.windowed import WindowedBackend
from commkit.cases.problem import EXAMPLES, Problem
from commkit.cli import options
from commkit.cli.options import Row
from commkit.core.call import Call
from commkit.core.catalog import CATALOG
from commkit.group.described import TOPOLOGIES, DescribedGroup
from commkit.kernels.launcher import launcher_of
from commkit.kernels.plans import Plan, WindowView
from commkit.selection import registry
from commkit.selection.recipes import Recipe, recipe_for
from commkit.selection.router import router_of

_TOKENS = 1, 2, 8, 32, 128, 512, 2048, 8192
_COLUMNS = "{:>7} {:>13}  {:<21} {:>6} {:>10}  {}"


def _topology(text: str) -> str:
    names = {name.lower(): name for name in TOPOLOGIES}
    return names.get(text.strip().lower(), text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    help = f"one of {', '.join(TOPOLOGIES)}"
    parser.add_argument(
        "--topology", type=_topology, choices=TOPOLOGIES, required=True, metavar="NAME", help=help
    )
    help = f"one of {', '.join(CATALOG)} (default: all_reduce)"
    parser.add_argument("--op", choices=CATALOG, default="all_reduce", metavar="OP", help=help)
    options.add_numbers(parser, "--tokens", _TOKENS, "rows (default: 1 to 8192)")
    parser.add_argument("--hidden", type=options.positive, default=7168, help="default: 7168")
    options.add_dtype(parser)
    parser.add_argument("--json", type=options.output_path, metavar="FILE", help="write the rows")


def _blocks(call: Call, backend: str, algorithm: str, group: DescribedGroup) -> int | None:
    """Of the largest launch that exchanges data. None for copies, and for another library."""
    provider = registry.providers()[backend]
    if not isinstance(provider, (WindowedBackend, PinnedBackend)) or algorithm == COPIES:
        return None
    recipe, launches = recipe_for(provider, algorithm, call, group), []
    assert isinstance(recipe, Recipe)
    for part in recipe.leaves():
        plan = provider.plan(part, algorithm, launcher_of(group).target)
        assert isinstance(plan, Plan)
        launches.append(plan.set_sizes(plan.arguments(WindowView(0, (0,) * group.size)), part))
    return max(launches)


def _row(args: argparse.Namespace, tokens: int, group: DescribedGroup) -> Row:
    case = EXAMPLES[args.op].workload(tokens, args.hidden, options.DTYPES[args.dtype], group.size)
    call = Problem(case, group.size, "meta").call
    chosen = router_of(group).choose(call)
    return {
        "op": args.op,
        "tokens": tokens,
        "bytes": call.nbytes,
        "backend": chosen.label,
        "blocks": _blocks(call, chosen.backend, chosen.algorithm, group),
        "us": chosen.us,
        "measured": chosen.measured,
        "in_steps": chosen.in_steps,
    }


def run(args: argparse.Namespace) -> int:
    topology = TOPOLOGIES[args.topology]
    group = DescribedGroup(
        args.topology, topology.among([0, 1]) if CATALOG[args.op].on_pairs else topology
    )
    rows = [_row(args, tokens, group) for tokens in args.tokens]
    print(f"{args.op}, {args.dtype}, hidden {args.hidden}: {group.topology}")
    print(_COLUMNS.format("tokens", "bytes", "route", "blocks", "us", "").rstrip())
    for row in rows:
        us = "-" if row["us"] is None else f"{row['us']:.1f}"
        notes = "measured" if row["measured"] else "modelled"
        if row["in_steps"]:
            notes += ", in steps"
        cells = row["tokens"], f"{row['bytes']:,}", row["backend"], row["blocks"] or "-"
        print(_COLUMNS.format(*cells, us, notes))
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1) + "\n")
    return 0
