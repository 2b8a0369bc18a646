import json
import re
from pathlib import Path

import pytest
import torch
from helpers import call_of

from commkit import ConfigError
from commkit.core.config import read_config
from commkit.group.topology import Member, Topology
from commkit.selection import registry, tuning

TWO_CPUS = Topology((Member("a"), Member("a")))
ROWS = [
    {"op": "all_reduce", "backend": "gloo:native", "bytes": 100, "us": 10},
    {"op": "all_reduce", "backend": "gloo:native", "bytes": 300, "us": 20.0},
]
VERSION_1 = json.dumps(
    {"format": "commkit-tuning", "version": 1, "topologies": {"2 ranks, CPU": ROWS}}, indent=1
)


def test_values_are_read_as_people_type_them(monkeypatch):
    typed = {
        "BACKEND": " IPC : One_Shot , nccl,",
        "ALL_GATHER_BACKEND": "Auto",
        "CHECK": " Yes",
        "PDL": "OFF",
        "TIMEOUT": "2.5",
        "WORKSPACE_MB": "",
        "ON_TIMEOUT": "Abort",
    }
    for name, value in typed.items():
        monkeypatch.setenv(f"COMMKIT_{name}", value)
    config = read_config()
    assert config.preference("all_reduce") == ("COMMKIT_BACKEND", ("ipc:one_shot", "nccl"))
    assert config.preference("all_gather") == ("COMMKIT_ALL_GATHER_BACKEND", ())
    assert (config.check, config.pdl, config.timeout) == (True, False, 2.5)
    assert (config.workspace_mb, config.on_failure) == (120, "abort")


@pytest.mark.parametrize(
    ("value", "pdl", "early"), [("", True, False), ("1", True, False), (" Early", True, True)]
)
def test_only_those_who_ask_get_an_early_signal(monkeypatch, value, pdl, early):
    monkeypatch.setenv("COMMKIT_PDL", value)
    assert (read_config().pdl, read_config().signals_early) == (pdl, early)


@pytest.mark.parametrize(
    ("name", "value", "valid"),
    [
        ("CHECK", "maybe", "1, true"),
        ("TIMEOUT", "nan", "number"),
        ("TIMEOUT", "0", "0.001"),
        ("WORKSPACE_MB", "1e9", "8 to 2048"),
        ("MAX_SMS", "1.5", "whole"),
        ("ON_TIMEOUT", "exit", "raise, abort"),
        ("CACHE_DIR", "~nobody-here/x", "names a user"),
        ("LOG", "loud", "debug"),
    ],
)
def test_a_bad_value_names_the_variable_and_the_valid_ones(monkeypatch, name, value, valid):
    monkeypatch.setenv(f"COMMKIT_{name}", value)
    with pytest.raises(ConfigError, match=f"COMMKIT_{name}=.*{valid}"):
        read_config()


def test_an_unknown_name_gets_one_warning(monkeypatch, caplog):
    monkeypatch.setenv("COMMKIT_TIMOUT", "3")
    read_config(), read_config()
    assert caplog.messages == ["commkit ignores COMMKIT_TIMOUT. Did you mean COMMKIT_TIMEOUT?"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_version_1_file_opens_however_it_was_saved(tmp_path, encoding):
    (path := tmp_path / "t.json").write_bytes(VERSION_1.replace("\n", "\r\n").encode(encoding))
    timings = tuning.load(path, TWO_CPUS)
    calls = [call_of("all_reduce", (n,), torch.uint8, 2) for n in (1, 100, 200, 300, 600)]
    assert [timings.lookup_us(call, "gloo:native") for call in calls] == [10, 10, 15, 20, 40]


def test_a_file_that_the_first_release_wrote_opens_whole(caplog):
    path = Path(__file__).parents[1] / "data" / "tuning-v1.json"
    rows = json.loads(path.read_text())["topologies"]["2 ranks, CPU"]
    curves = tuning.load(path, TWO_CPUS, registry.labels()).curves
    kept = [(*key, *point) for key, curve in curves.items() for point in curve]
    assert sorted(kept) == sorted((r["op"], r["backend"], r["bytes"], r["us"]) for r in rows)
    assert len(kept) == 44 and not caplog.messages


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        (VERSION_1[:70], "line"),
        ("", "line 1"),
        ("[]", "format"),
        ("[" * 100_000, "recursion"),
        (" " * (tuning.MAX_BYTES + 1), "larger than 16 MiB"),
        (VERSION_1.replace('"version": 1', '"version": 2'), "version"),
        (VERSION_1.replace("20.0", "NaN"), 'row 2 .* "us"'),
        (VERSION_1.replace("all_reduce", "allreduce"), "Did you mean all_reduce"),
        (VERSION_1.replace("gloo:native", "gloo"), "provider:algorithm"),
    ],
    ids=range(9),
)
def test_a_damaged_file_is_named_with_its_fault(tmp_path, text, fault):
    (path := tmp_path / "t.json").write_text(text)
    with pytest.raises(ConfigError, match=f"{re.escape(str(path))}: .*{fault}"):
        tuning.load(path, TWO_CPUS)


def test_other_hardware_is_ignored_with_a_warning_and_kept(tmp_path, caplog):
    (path := tmp_path / "t.json").write_text(VERSION_1)
    assert not tuning.load(path, Topology((Member("a"),))).curves
    assert "it covers 2 ranks, CPU" in caplog.text
    tuning.store(path, "1 rank, CPU", ROWS[:1])
    assert tuning.read_tables(path) == {"2 ranks, CPU": ROWS, "1 rank, CPU": ROWS[:1]}


@pytest.mark.parametrize("typed", ["Gloo:Native", " gloo: native"])
def test_a_backend_is_read_as_it_is_typed(tmp_path, typed, caplog):
    text = VERSION_1.replace("gloo:native", typed).replace("all_reduce", "All_Reduce")
    (path := tmp_path / "t.json").write_text(text)
    timings = tuning.load(path, TWO_CPUS, registry.labels())
    assert list(timings.curves) == [("all_reduce", "gloo:native")] and not caplog.text


def test_an_unknown_backend_gets_a_warning_with_the_nearest(tmp_path, caplog):
    (path := tmp_path / "t.json").write_text(VERSION_1.replace("native", "orderd"))
    tuning.load(path, TWO_CPUS, registry.labels())
    assert "gloo:orderd, which is unknown. Did you mean gloo:ordered?" in caplog.text
