"""Providers from other packages, starting with the example in the docs."""

import re
import sys
from pathlib import Path

import pytest
import torch
from helpers import check, configured, full, rank

import commkit
from commkit.call import OPS
from commkit.cases import Case
from commkit.selection import registry
from commkit.testing import Ranks, check_backend

EXAMPLE = re.search(
    r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/providers.md").read_text(), re.S
)[1]


class Forgetful(commkit.CommBackend):
    name = "forgetful"

    def why_unavailable(self, group):
        return None

    def all_reduce(self, tensor, group):
        return tensor.clone()


class FailsOnOneRank(Forgetful):
    name = "flaky"

    def estimate_us(self, call, algorithm, group):
        return 0.0

    def set_up(self, group):
        group.bootstrap.vote("mapping", lambda: 1 / (1 - group.rank))


def test_the_example_in_the_docs_passes(tmp_path):
    import subprocess

    (script := tmp_path / "example.py").write_text(EXAMPLE)
    printed = subprocess.run([sys.executable, script], check=True, capture_output=True, text=True)
    assert printed.stdout.strip() == str(sorted(OPS))


def third_parties():
    with pytest.raises(AssertionError, match="bytes differ"):
        check_backend(Forgetful())
    with pytest.raises(commkit.UnsupportedError, match="does not define all_gather"):
        commkit.all_gather(full(1), backend=Forgetful())

    commkit.shutdown()
    commkit.register_backend("flaky", FailsOnOneRank)
    if rank() == 0:
        commkit.register_backend("lonely", Forgetful)
    assert commkit.explain("all_reduce", (64,), torch.bfloat16).backend == "flaky"
    assert commkit.all_reduce(full(1))[0] == 2
    assert commkit.available_backends() == ["gloo"]
    return commkit.explain("all_reduce", (64,), torch.bfloat16).reasons["flaky:default"]


def test_wrong_missing_and_failing_providers():
    with Ranks(2, device="cpu") as ranks:
        assert set(ranks.run(third_parties)) == {
            "cannot: mapping failed on rank 1: division by zero"
        }


def test_entry_points(tmp_path, monkeypatch, caplog):
    (info := tmp_path / "other-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: other\nVersion: 1.0\n")
    entries = "[commkit.backends]\nforgetful = test_providers:Forgetful\nbroken = nowhere:Nothing\n"
    (info / "entry_points.txt").write_text(entries)
    monkeypatch.syspath_prepend(tmp_path)
    found = registry.providers.__wrapped__()
    assert isinstance(found["forgetful"], Forgetful) and "broken" not in found
    assert "ignores the provider broken" in caplog.text


def test_registering_badly():
    with pytest.raises(TypeError, match="subclass of CommBackend"):
        commkit.register_backend("x", dict)
    with pytest.raises(ValueError, match="taken"):
        commkit.register_backend("gloo", Forgetful)


def two_hosts():
    with configured(host_id=rank() % 2):
        cases = [Case("all_reduce", (n,)) for n in (1, 4099)] + [Case("fused_all_reduce", (3, 64))]
        check(cases, "hierarchical", exact=False)


def test_hierarchical_all_reduce(cpu):
    cpu(4).run(two_hosts)
