"""Tables and a plot from the rows that compare.py writes.

python benchmarks/report.py results.json [--plot results.svg]
"""

import argparse
import json
import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

Row = dict[str, Any]
Cell = dict[str, Row]  # by library
RIVALS = ("sglang", "flashinfer", "torch", "nccl", "sglang push", "nccl window")


def by_cell(rows: list[Row]) -> dict[tuple[str, int, str], dict[tuple[int, int], Cell]]:
    tables: Any = defaultdict(lambda: defaultdict(dict))
    for row in rows:
        table = tables[row["op"], row["hidden"], row["dtype"]]
        table[row["ranks"], row["tokens"]][row["library"]] = row
    return tables  # type: ignore[no-any-return]


def time_of(cell: Cell, library: str) -> float | None:
    return cell.get(library, {}).get("us")


def is_on_registered_memory(rival: Row) -> bool:
    return rival["library"] == "nccl window" or rival["op"].startswith("moe_round_trip")


def speed_up(cell: Cell, library: str = "commkit") -> float | None:
    """The least over the rivals that ran. One on memory of its own meets tensors from `empty`."""
    ratios = []
    for rival in cell.keys() & RIVALS:
        met_by = "commkit.empty" if is_on_registered_memory(cell[rival]) else library
        theirs, ours = time_of(cell, rival), time_of(cell, met_by)
        if theirs and ours:
            ratios.append(theirs / ours)
    return min(ratios) if ratios and time_of(cell, library) else None


def over_composition(cell: Cell) -> float | None:
    composed = time_of(cell, "commkit gather + scatter") or time_of(cell, "commkit gather + torch")
    ours = time_of(cell, "commkit")
    return composed / ours if composed and ours else None


def cost_of_choosing(cell: Cell) -> float | None:
    """The time of the algorithm that commkit chose over that of its best, both run by name."""
    named = [us for name in cell if name.startswith("commkit ") and (us := time_of(cell, name))]
    chosen = time_of(cell, f"commkit {cell.get('commkit', {}).get('backend')}")
    return chosen / min(named) if chosen and len(named) > 1 else None


def triton_over_ipc(cell: Cell) -> float | None:
    triton, ipc = time_of(cell, "commkit triton_rsag"), time_of(cell, "commkit")
    return triton / ipc if triton and ipc else None


RATIOS: dict[str, Callable[[Cell], float | None]] = {
    "Speed-up over the fastest rival": speed_up,
    "The same with an early signal": lambda cell: speed_up(cell, "commkit, early"),
    "Speed-up over commkit's plain ops": over_composition,
    "The automatic choice over commkit's best": cost_of_choosing,
    "triton_rsag over the automatic choice": triton_over_ipc,
}


def shown(row: Row | None) -> str:
    if row is None:
        return ""
    return row["note"].split(":")[0] if row["us"] is None else f"{row['us']:.{row['us'] < 100:d}f}"


def print_report(rows: list[Row]) -> None:
    where = "on one {gpu} under MPS" if rows[0]["shared_gpu"] else "with one {gpu} each"
    if rows[0].get("link") == "host":
        where += ", through host memory"
    print(f"Microseconds a call, W ranks {where.format(**rows[0]['versions'])}.")
    for (op, hidden, dtype), cells in by_cell(rows).items():
        libraries = list(dict.fromkeys(name for cell in cells.values() for name in cell))
        print(f"\n### {op}, H={hidden}, {dtype}\n")
        print("| W | tokens | " + " | ".join(libraries) + " | speed-up |")
        print("| --: " * (len(libraries) + 3) + "|")
        for (ranks, tokens), cell in cells.items():
            times = " | ".join(shown(cell.get(name)) for name in libraries)
            ratio = speed_up(cell)
            print(f"| {ranks} | {tokens} | {times} | {f'{ratio:.2f}' if ratio else ''} |")
        print()
        for name, ratio_in in RATIOS.items():
            if ratios := [ratio for cell in cells.values() if (ratio := ratio_in(cell))]:
                mean = statistics.geometric_mean(ratios)
                print(f"{name}: geometric mean {mean:.2f}, {min(ratios):.2f} to {max(ratios):.2f}.")
        if timed := [row for cell in cells.values() for row in cell.values() if row["us"]]:
            spreads = [(row["high"] - row["low"]) / row["us"] for row in timed]
            median = statistics.median(spreads)
            print(f"Spread of repeats: median {median:.1%}, largest {max(spreads):.0%}.")


def plot(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    tables = list(by_cell(rows).items())[:2]
    sizes = sorted({row["ranks"] for row in rows})
    figure = Figure(figsize=(3.6 * len(sizes), 3 * len(tables)), layout="constrained")
    grid = figure.subplots(len(tables), len(sizes), sharey=True, sharex=True, squeeze=False)
    for axes_row, ((op, _, _), cells) in zip(grid, tables, strict=True):
        for axes, size in zip(axes_row, sizes, strict=True):
            for color, name in enumerate(("commkit", *RIVALS, "commkit.empty")):
                times = {t: c[name]["us"] for (w, t), c in cells.items() if w == size and name in c}
                if points := {tokens: us for tokens, us in times.items() if us}:
                    axes.loglog(
                        list(points), list(points.values()), "o-", c=f"C{color}", ms=3, label=name
                    )
            axes.set(title=f"{op}, W={size}", xlabel="tokens", ylabel="µs")
            axes.label_outer()
            axes.grid(alpha=0.3)
        axes_row[0].legend(fontsize="small")
    where = "on one {gpu} under MPS" if rows[0]["shared_gpu"] else "with one {gpu} each"
    figure.suptitle(f"W ranks {where.format(**rows[0]['versions'])}; lower is better")
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    results = json.loads(args.json.read_text())
    print_report(results)
    if args.plot:
        plot(results, args.plot)
