"""Tables and a plot from the rows that compare.py writes.

python benchmarks/report.py results.json [--plot results.svg]
"""

import argparse
import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

Row = dict[str, Any]
PEERS = ("sglang", "flashinfer", "torch", "nccl")


def by_cell(rows: list[Row]) -> dict[tuple[str, int, str], dict[tuple[int, int], dict[str, Row]]]:
    tables: Any = defaultdict(lambda: defaultdict(dict))
    for row in rows:
        table = tables[row["op"], row["hidden"], row["dtype"]]
        table[row["ranks"], row["tokens"]][row["library"]] = row
    return tables  # type: ignore[no-any-return]


def speed_up(cell: dict[str, Row]) -> float | None:
    """Against the fastest peer that ran."""
    peers = [cell[name]["us"] for name in PEERS if name in cell and cell[name]["us"]]
    ours = cell.get("commkit", {}).get("us")
    return min(peers) / ours if peers and ours else None


def shown(row: Row | None) -> str:
    if row is None:
        return ""
    return row["note"].split(":")[0] if row["us"] is None else f"{row['us']:.{row['us'] < 100:d}f}"


def print_report(rows: list[Row]) -> None:
    where = "on one {gpu} under MPS" if rows[0]["shared_gpu"] else "with one {gpu} each"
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
        timed = [row for cell in cells.values() for row in cell.values() if row["us"]]
        if ratios := [ratio for cell in cells.values() if (ratio := speed_up(cell))]:
            spreads = [(row["high"] - row["low"]) / row["us"] for row in timed]
            print(
                f"\nSpeed-up over the fastest peer: geometric mean "
                f"{statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}. Spread of "
                f"repeats: median {statistics.median(spreads):.1%}, largest {max(spreads):.0%}."
            )


def plot(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    tables = list(by_cell(rows).items())[:2]
    sizes = sorted({row["ranks"] for row in rows})
    figure = Figure(figsize=(3.6 * len(sizes), 3 * len(tables)), layout="constrained")
    grid = figure.subplots(len(tables), len(sizes), sharey=True, sharex=True, squeeze=False)
    for axes_row, ((op, _, _), cells) in zip(grid, tables, strict=True):
        for axes, size in zip(axes_row, sizes, strict=True):
            for color, name in enumerate(("commkit", *PEERS)):
                times = {t: c[name]["us"] for (w, t), c in cells.items() if w == size and name in c}
                if points := {tokens: us for tokens, us in times.items() if us}:
                    axes.loglog(
                        list(points), list(points.values()), "o-", c=f"C{color}", ms=3, label=name
                    )
            axes.set(title=f"{op}, W={size}", xlabel="tokens", ylabel="µs")
            axes.label_outer()
            axes.grid(alpha=0.3)
    grid[0][0].legend()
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
