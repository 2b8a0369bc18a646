import json
import os
import shutil
import socket
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import configured

from commkit.backends.distributed import DistributedBackend
from commkit.cases.problem import EXAMPLES
from commkit.cli import qualify, tune, workloads
from commkit.cli.main import main
from commkit.cli.world import World
from commkit.group.described import TOPOLOGIES
from commkit.selection import tuning

ROOT = Path(__file__).parents[2]
SMALL = ["--tokens", "1,5", "--hidden", "64"]


def test_bench(tmp_path, capsys):
    rows, plot = tmp_path / "rows.json", tmp_path / "plot.png"
    assert main(["bench", "--ranks", "3", *SMALL, "--json", str(rows), "--plot", str(plot)]) == 0
    found = [(r["op"], r["ranks"], r["tokens"], r["correct"]) for r in json.loads(rows.read_text())]
    assert found == [("all_reduce", 3, 1, True), ("all_reduce", 3, 5, True)]
    assert "3 ranks" in capsys.readouterr().out and plot.read_bytes().startswith(b"\x89PNG")


def bench_every_op():
    cases = [op.workload(4, 64, torch.float16, 3) for op in EXAMPLES.values()]
    return [workloads.measure(c, None)["correct"] and workloads.measure_torch(c) > 0 for c in cases]


def test_bench_covers_every_op(cpu):
    assert all(cpu(3).run(bench_every_op)[0])


def test_bench_joins_two_torchrun_hosts(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {port}"
    hosts = [
        subprocess.Popen(
            [
                sys.executable,
                *torchrun.split(),
                "--node-rank",
                node,
                "-m",
                "commkit",
                "bench",
                *SMALL,
            ],
            env=os.environ
            | {"COMMKIT_HOST_ID": node, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
            stdout=subprocess.PIPE,
            text=True,
        )
        for node in "01"
    ]
    first, second = (host.communicate(timeout=200)[0] for host in hosts)
    assert [host.returncode for host in hosts] == [0, 0]
    assert "2 ranks on 2 hosts" in first and first.count("correct") == 2 and second == ""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--backend", "glo"], "Did you mean gloo"), (["--backend", "local"], "groups of one rank")],
)
def test_errors_are_one_line(capsys, arguments, message):
    assert main(["bench", *SMALL, *arguments]) == 1
    printed = capsys.readouterr().err
    assert message in printed and "Traceback" not in printed


def on_a_busy_host():
    with mock.patch.object(tune, "is_busy", return_value=True):
        tune._require_an_idle_host()


def test_tune_writes_nothing_on_a_busy_host(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("COMMKIT_TUNING_FILE", str(tmp_path / "t.json"))
    monkeypatch.setattr(tune, "_require_an_idle_host", on_a_busy_host)
    assert main(["tune", "--op", "all_reduce", *SMALL]) == 1
    assert "other work takes this host's cores" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_tune_then_doctor(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tune, "_require_an_idle_host", os.getpid)  # other jobs share a CI host
    monkeypatch.setenv("COMMKIT_TUNING_FILE", str(path := tmp_path / "t.json"))
    assert main(["tune", "--op", "all_reduce", *SMALL]) == 0
    ((topology, rows),) = tuning.read_tables(path).items()
    assert {"gloo:native", "gloo:ordered"} <= {row["backend"] for row in rows}

    tuning.store(path, topology, [row for row in rows if row["backend"] == "gloo:ordered"])
    monkeypatch.setenv("COMMKIT_TUNING_FILE", str(path))
    capsys.readouterr()
    assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert set(report["routes"]["all_reduce"].values()) == {"gloo:ordered"}
    assert report["providers"]["gloo"]["status"] == "works" and report["self_test"] == "passed"


def test_tune_times_ops_that_share_a_row_once(tmp_path, monkeypatch):
    monkeypatch.setattr(tune, "_require_an_idle_host", os.getpid)
    ops, path = ["fused_all_reduce", "all_reduce_rms_norm"], tmp_path / "t.json"
    assert main(["tune", "-o", str(path), "--op", *ops, "--tokens", "1", "--hidden", "64"]) == 0
    (rows,) = tuning.read_tables(path).values()
    backends = [row["backend"] for row in rows]
    assert backends and len(backends) == len(set(backends))


def test_qualify(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("COMMKIT_TIMEOUT", "60")
    path = tmp_path / "report.json"
    assert main(["doctor", "--qualify", "--json", str(path)]) == 0
    results = json.loads(path.read_text())["qualification"]
    assert results["gloo"]["verdict"] == "pass" and results["local"]["verdict"] == "not tested"
    assert results["gloo"]["soak"]["collectives"] >= 2000
    assert "torch.distributed on" in capsys.readouterr().out


def qualify_a_wrong_provider():
    def first_only(link, call, in_order, x, out):
        out.copy_(x)

    world = World(2, False, False, lambda function, *args: function(*args))
    with configured(), mock.patch.dict(DistributedBackend.natives, broadcast=first_only):
        found = {"gloo": {"works": True, "failed": False, "status": "works"}}
        return qualify.qualify(world, found)["gloo"]


def test_qualify_fails_a_provider_with_one_wrong_op(cpu):
    for result in cpu(2).run(qualify_a_wrong_provider):
        assert result["verdict"] == "fail" and "broadcast" in result["reason"]


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_explain_covers_every_op(tmp_path, topology):
    path = tmp_path / "rows.json"
    for op in EXAMPLES:
        command = ["explain", "--topology", topology.upper(), "--op", op, "--tokens", "1,512"]
        assert main([*command, "--json", str(path)]) == 0
        rows = json.loads(path.read_text())
        assert [(row["op"], row["tokens"]) for row in rows] == [(op, 1), (op, 512)]
        on_kernels = "ipc:", "pinned:one_shot", "pinned:two_shot"
        assert all(bool(row["blocks"]) == row["backend"].startswith(on_kernels) for row in rows)


def test_tune_does_not_overwrite_another_file(tmp_path, capsys):
    (path := tmp_path / "notes.json").write_text("{}")
    assert main(["tune", "-o", str(path)]) == 1
    assert path.read_text() == "{}" and "notes.json" in capsys.readouterr().err


def test_a_wheel_builds_kernels_outside_the_checkout(tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    build = ["-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation", "--no-index", "-w"]
    subprocess.run([sys.executable, *build, tmp_path, source], check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site := tmp_path / "site")
    assert (site / "commkit/csrc/core/ptx.cuh").exists()

    command = [sys.executable, "-m", "commkit", "build", "--arch=sm_80", "--ranks=2", "--hidden=64"]
    command.append("--tokens=64")
    env = os.environ | {"COMMKIT_CACHE_DIR": str(tmp_path / "cache")}
    printed = subprocess.run(command, cwd=site, env=env, check=True, capture_output=True, text=True)
    assert int(printed.stdout.split()[0]) == len(list((tmp_path / "cache").glob("sm_80-*"))) > 5
