"""Check and time an op over message sizes, beside torch.distributed."""

import argparse
import importlib.util
import json
from pathlib import Path

from tqdm import tqdm

from commkit.cases.problem import EXAMPLES
from commkit.cli import options, workloads
from commkit.cli.options import Row
from commkit.cli.world import hardware, open_world
from commkit.core.catalog import CATALOG
from commkit.selection.registry import parse_backend

_COLUMNS = "{:>7} {:>11}  {:<20} {:>10} {:>11} {:>10} {:>9}  {}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    help = f"one of {', '.join(CATALOG)} (default: all_reduce)"
    parser.add_argument("--op", choices=CATALOG, default="all_reduce", metavar="OP", help=help)
    options.add_sweep(parser)
    parser.add_argument("--backend", help="a provider, or provider:algorithm (default: automatic)")
    parser.add_argument("--json", type=options.output_path, metavar="FILE", help="write the rows")
    parser.add_argument("--plot", type=options.output_path, metavar="FILE", help="draw them")


def run(args: argparse.Namespace) -> int:
    parse_backend(args.backend)
    if args.plot and not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib; install commkit[plot]")
    rows = []
    with open_world(args.ranks) as world:
        machine, baseline = world.run(hardware), world.run(workloads.baseline_name)
        for tokens in tqdm(
            world.tokens(args.tokens), args.op, leave=False, disable=not world.speaks
        ):
            case = EXAMPLES[args.op].workload(
                tokens, args.hidden, options.DTYPES[args.dtype], world.size
            )
            row = {"op": args.op, "ranks": world.size, "tokens": tokens, "hidden": args.hidden}
            row |= {"dtype": args.dtype, **world.run(workloads.measure, case, args.backend)}
            rows.append(
                row | {"torch_us": world.run(workloads.measure_torch, case), "hardware": machine}
            )
    if world.speaks:
        title = f"{args.op}, {args.dtype}, hidden {args.hidden}: {machine}"
        # gloo takes CUDA tensors through the host, and nobody chooses it for them.
        is_fair = baseline == "NCCL" or not world.on_gpu
        _print_table(f"{title}; torch.distributed on {baseline}", rows, is_fair)
        if args.json:
            args.json.write_text(json.dumps(rows, indent=1) + "\n")
        if args.plot:
            _plot(title, rows, args.plot)
    return 0 if all(row["correct"] for row in rows) else 1


def _print_table(title: str, rows: list[Row], shows_speed_up: bool) -> None:
    print(title)
    print(
        _COLUMNS.format(
            "tokens", "bytes", "provider", "us", "busbw GB/s", "torch us", "speed-up", "result"
        )
    )
    for row in rows:
        print(
            _COLUMNS.format(
                row["tokens"],
                f"{row['bytes']:,}",
                f"{row['backend']}:{row['algorithm']}",
                f"{row['us']:.1f}",
                f"{row['busbw_gbps']:.2f}",
                f"{row['torch_us']:.1f}",
                f"{row['torch_us'] / row['us']:.2f}x" if shows_speed_up else "-",
                "correct" if row["correct"] else "WRONG",
            )
        )


def _plot(title: str, rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    for label, key in (("commkit", "us"), ("torch.distributed", "torch_us")):
        axes.loglog([row["tokens"] for row in rows], [row[key] for row in rows], "o-", label=label)
    axes.set(xlabel="tokens", ylabel="µs")
    axes.set_title(title, wrap=True)
    axes.legend()
    figure.savefig(path)
