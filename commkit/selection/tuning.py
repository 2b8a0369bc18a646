"""Tuning files: times by topology, op, size and provider. docs/selection.md has the format."""

import bisect
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from commkit.core.call import Call
from commkit.core.catalog import CATALOG
from commkit.core.config import did_you_mean, log
from commkit.errors import ConfigError
from commkit.group.bootstrap import Json
from commkit.group.topology import Topology
from commkit.kernels.compiler import publish
from commkit.selection.registry import as_typed

FORMAT, VERSION = "commkit-tuning", 1
MAX_BYTES = 16 << 20

Rows = list[dict[str, Json]]  # of op, backend, bytes and us
Tables = dict[str, Rows]  # by topology


@dataclass(frozen=True)
class Timings:
    curves: dict[tuple[str, str], list[tuple[int, float]]] = field(default_factory=dict)
    is_finished: bool = True  # or else it says nothing beyond its sizes

    @classmethod
    def of(cls, rows: Rows, is_finished: bool = True) -> "Timings":
        curves: dict[tuple[str, str], list[tuple[int, float]]] = {}
        for row in rows:
            key = as_typed(row["op"]), as_typed(row["backend"])
            curves.setdefault(key, []).append((row["bytes"], float(row["us"])))
        return cls({key: sorted(curve) for key, curve in curves.items()}, is_finished)

    def winners(self, margin: float) -> set[str]:
        """The providers that, at some op and size, are `margin` times as fast as every other."""
        cells: dict[tuple[str, int], dict[str, float]] = {}
        for (op, label), curve in self.curves.items():
            for nbytes, us in curve:
                times, provider = cells.setdefault((op, nbytes), {}), label.partition(":")[0]
                times[provider] = min(us, times.get(provider, us))
        found = set()
        for times in cells.values():
            first, *others = sorted(times, key=times.__getitem__)
            if others and times[first] * margin < times[others[0]]:
                found.add(first)
        return found

    @property
    def digest(self) -> str:
        text = repr(sorted(self.curves.items()))
        return hashlib.sha256(text.encode()).hexdigest()[:12] if self.curves else ""

    def lookup_us(self, call: Call, backend: str) -> float | None:
        """Linear between the measured sizes, flat below them, proportional above."""
        curve = self.curves.get((call.op, backend))
        if not curve:
            return None
        above = bisect.bisect_left(curve, (call.nbytes, 0.0))
        if above == 0:
            return curve[0][1]
        low_bytes, low_us = curve[above - 1]
        if above == len(curve):
            return low_us * call.nbytes / low_bytes if self.is_finished else None
        high_bytes, high_us = curve[above]
        return low_us + (high_us - low_us) * (call.nbytes - low_bytes) / (high_bytes - low_bytes)


def load(path: Path | None, topology: Topology, labels: Sequence[str] = ()) -> Timings:
    """`labels` are the backends that exist. Another may be registered later, so it only warns."""
    if path is None:
        return Timings()
    tables = read_tables(path)
    if str(topology) not in tables:
        covered = "; ".join(tables) or "nothing"
        log.warning(
            "commkit ignores the tuning file %s for %s: it covers %s", path, topology, covered
        )
    timings = Timings.of(tables.get(str(topology), []))
    for label in sorted({label for _, label in timings.curves} - set(labels)) if labels else ():
        hint = did_you_mean(label, labels)
        log.warning("the tuning file %s has times for %s, which is unknown.%s", path, label, hint)
    return timings


def store(path: Path, topology: str, rows: Rows) -> None:
    """Replaces these ops' rows for this topology, and keeps all else that the file holds."""
    tables = read_tables(path) if path.exists() else {}
    measured = {row["op"] for row in rows}
    tables[topology] = [
        row for row in tables.get(topology, ()) if as_typed(row["op"]) not in measured
    ] + rows
    write_tables(path, tables)


def write_tables(path: Path, tables: Tables) -> None:
    content = {"format": FORMAT, "version": VERSION, "topologies": tables}
    publish(path, json.dumps(content, indent=1).encode() + b"\n")


def read_tables(path: Path) -> Tables:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        return _checked(json.loads(raw))  # from bytes, json detects a BOM and UTF-16
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"cannot use the tuning file {path}: {error}") from None


def _checked(content: object) -> Tables:
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError(f'it lacks "format": "{FORMAT}"; `commkit tune` writes such files')
    if content.get("version") != VERSION:
        raise ValueError(
            f'its "version" is {content.get("version")!r}, and commkit reads {VERSION}'
        )
    tables = content.get("topologies")
    if not isinstance(tables, dict) or not all(isinstance(rows, list) for rows in tables.values()):
        raise ValueError('"topologies" must map each topology to a list of rows')
    for topology, rows in tables.items():
        for number, row in enumerate(rows, 1):
            if fault := _fault_in(row):
                raise ValueError(f"row {number} of {topology!r}: {fault}")
    return tables


def _fault_in(row: object) -> str | None:
    if not isinstance(row, dict):
        return "expected an object with op, backend, bytes and us"
    if as_typed(str(row.get("op"))) not in CATALOG:
        return (
            f'"op" is {row.get("op")!r}, which is no op.{did_you_mean(str(row.get("op")), CATALOG)}'
        )
    if not isinstance(row.get("backend"), str) or row["backend"].count(":") != 1:
        return f'"backend" must be "provider:algorithm", not {row.get("backend")!r}'
    for key in ("bytes", "us"):
        if type(row.get(key)) not in (int, float) or not 0 < row[key] < 2**63:
            return f'"{key}" must be a positive number, not {row.get(key)!r}'
    return None
