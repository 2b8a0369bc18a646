import json

import pytest

from commkit.cli.main import main
from commkit.cli.tune import TUNABLE
from commkit.selection import tuning
from commkit.selection.ranking import CLEAR_WIN

pytestmark = pytest.mark.gpu
SWEEP = ["--ranks", "2", "--tokens", "1,512"]


def test_bench_runs_our_kernels(tmp_path):
    path = tmp_path / "rows.json"
    assert main(["bench", *SWEEP, "--json", str(path)]) == 0
    rows = json.loads(path.read_text())
    assert [row["correct"] for row in rows] == [True, True]
    assert rows[0]["backend"] in ("ipc", "mnnvl")


def test_routes_follow_what_tune_measured(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("COMMKIT_TUNING_FILE", str(path := tmp_path / "tuning.json"))
    assert main(["tune", *SWEEP]) == 0
    (rows,) = tuning.read_tables(path).values()
    ops = set(TUNABLE) - {"all_reduce_rms_norm"}  # which is timed as fused_all_reduce
    assert {row["op"] for row in rows if row["backend"] == "ipc:one_shot"} == ops

    monkeypatch.setenv("COMMKIT_TUNING_FILE", str(path))  # tune unsets it
    capsys.readouterr()
    assert main(["doctor", "--ranks", "2", "--json"]) == 0
    routes = json.loads(capsys.readouterr().out)["routes"]
    for op in ops:
        measured = sorted((r["bytes"], r["us"], r["backend"]) for r in rows if r["op"] == op)
        smallest, best_us, _ = measured[0]
        times = {backend: us for nbytes, us, backend in measured if nbytes == smallest}
        assert times[routes[op]["1"]] <= CLEAR_WIN * best_us, op  # or else the model's choice stays


def test_qualify(tmp_path):
    path = tmp_path / "report.json"
    assert main(["doctor", "--ranks", "2", "--qualify", "--json", str(path)]) == 0
    assert json.loads(path.read_text())["qualification"]["ipc"]["verdict"] == "pass"
