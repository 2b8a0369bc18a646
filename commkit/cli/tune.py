"""Measure every provider and algorithm on this machine, for COMMKIT_TUNING_FILE."""

import argparse
import itertools
import os

from tqdm import tqdm

from commkit.backends.built_in import Admission, BuiltIn
from commkit.cases.case import Case
from commkit.cases.problem import EXAMPLES, Problem
from commkit.cli import options, workloads
from commkit.cli.options import Row
from commkit.cli.world import open_world, world_group
from commkit.core.catalog import CATALOG
from commkit.core.config import read_config
from commkit.errors import CommError
from commkit.selection import tuning
from commkit.selection.measuring import Rounds, fair_times, is_busy
from commkit.selection.router import router_of

_LOOKS = 5
TUNABLE = [name for name, traits in CATALOG.items() if not traits.on_pairs]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        type=options.output_path,
        metavar="FILE",
        help="default: COMMKIT_TUNING_FILE, or commkit-tuning.json; other tables in it are kept",
    )
    parser.add_argument(
        "--op", nargs="+", choices=TUNABLE, default=TUNABLE, metavar="OP", help="default: all"
    )
    options.add_sweep(parser)


def _topology() -> str:
    return str(world_group().topology)


def _measure_all(case: Case) -> list[Row]:
    group = world_group()
    router, rounds = router_of(group), {}
    call = Problem(case, group.size, "meta").call
    for name in router.availability.usable():
        provider = router.availability.providers[name]
        if (
            isinstance(provider, BuiltIn)
            and provider.policy(group).admission is Admission.WHEN_NAMED
        ):
            continue
        for option in router.ranking.options(call, name):
            if option.refusal or not router.availability.set_up(name):
                continue
            result = workloads.measure(case, option.label)
            if not result["correct"]:
                raise CommError(f"{option.label} gave a wrong result for {case}")
            rounds[option.label] = Rounds(result["best_us"], result["worst_us"])
    times = fair_times(rounds, router.ranking.modelled(call).label)
    row = {"op": call.op, "bytes": call.nbytes}
    return [row | {"backend": label, "us": round(us, 3)} for label, us in times.items()]


def _require_an_idle_host() -> None:
    """One busy moment may be chance."""
    if all(is_busy(world_group()) for _ in range(_LOOKS)):
        raise CommError(
            "other work takes this host's cores, so its times would mislead; nothing was written"
        )


def run(args: argparse.Namespace) -> int:
    configured = read_config().tuning_file
    path = args.output or options.output_path(str(configured or "commkit-tuning.json"))
    if path.exists():
        tuning.read_tables(path)  # refuse before measuring, and never overwrite what is not ours
    os.environ.pop("COMMKIT_TUNING_FILE", None)  # it may not exist yet
    with open_world(args.ranks) as world:
        topology, dtype = world.run(_topology), options.DTYPES[args.dtype]
        # The crossovers lie between a sweep's usual sizes.
        tokens = args.tokens or ([1 << n for n in range(12)] if world.on_gpu else [1, 8, 64])
        cases = {}  # one for each op and size, which is all that a row tells apart
        for op, count in itertools.product(args.op, tokens):
            case = EXAMPLES[op].workload(count, args.hidden, dtype, world.size)
            call = Problem(case, world.size, "meta").call
            cases[call.op, call.nbytes] = case
        progress = tqdm(cases.values(), "tuning", leave=False, disable=not world.speaks)
        world.run(_require_an_idle_host)
        rows = [row for case in progress for row in world.run(_measure_all, case)]
        world.run(_require_an_idle_host)
    if world.speaks:
        tuning.store(path, topology, rows)
        print(f"Wrote {len(rows)} timings for {topology}. To use them, on every rank:")
        print(f"export COMMKIT_TUNING_FILE={path.resolve()}")
    return 0
