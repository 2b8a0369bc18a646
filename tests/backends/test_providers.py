"""Providers from other packages, starting with the example in the docs."""

import itertools
import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import full, rank

import commkit
from commkit.cases.problem import EXAMPLES, Problem
from commkit.core.op import OPS
from commkit.selection import registry
from commkit.testing import Ranks, check_backend

EXAMPLE = re.search(
    r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/providers.md").read_text(), re.S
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
    assert printed.stdout.strip() == str(sorted(EXAMPLES))


class ClearsItsOutput(Forgetful):
    def token_all_gather(self, tensor, group, counts, *, out):
        out.zero_().split(counts)[group.rank].copy_(tensor)
        torch.distributed.all_reduce(out, group=group.process_group)
        return out


def gathers_in_place():
    for backend, counts in itertools.product(("shm", "gloo", ClearsItsOutput()), ([2, 2], [1, 3])):
        out = torch.zeros(4, 8)
        own = out.split(counts)[rank()].fill_(rank() + 1)
        commkit.token_all_gather(own, None, counts, backend, out=out)
        assert out[:, -1].tolist() == [1] * counts[0] + [2] * counts[1]
    with mock.patch.object(torch.Tensor, "clone", side_effect=AssertionError("copied")):
        commkit.token_all_gather(own, None, counts, out=out)


def test_a_gather_may_start_from_its_output(cpu):
    cpu(2).run(gathers_in_place)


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
    assert commkit.available_backends() == ["shm", "gloo"]
    return commkit.explain("all_reduce", (64,), torch.bfloat16).reasons["flaky:default"]


def test_wrong_missing_and_failing_providers():
    with Ranks(2, device="cpu") as ranks:
        assert set(ranks.run(third_parties)) == {
            "cannot: mapping failed on rank 1: division by zero"
        }


def test_entry_points(tmp_path, monkeypatch, caplog):
    (info := tmp_path / "other-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: other\nVersion: 1.0\n")
    entries = f"[commkit.backends]\nforgetful = {__name__}:Forgetful\nbroken = nowhere:Nothing\n"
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


class Eager(Forgetful):
    """Wrong, and claims to be the fastest."""

    name = "eager"

    def estimate_us(self, call, algorithm, group):
        return 0.0


class Right(Eager):
    name, calls = "right", 0

    def all_reduce(self, tensor, group):
        Right.calls += 1
        torch.distributed.all_reduce(total := tensor.clone(), group=group.process_group)
        return total


class Declines(Forgetful):
    def all_reduce(self, tensor, group):
        return super(Forgetful, self).all_reduce(tensor, group)


def latecomers():
    def route():
        assert commkit.all_reduce(full(1))[0] == 2
        return commkit.explain("all_reduce", (64,), torch.bfloat16)

    first = route().backend
    commkit.register_backend("eager", Eager)
    assert route().backend == first and "known-answer test" in route().reasons["eager:default"]
    commkit.register_backend("right", Right)
    assert route().backend == "right" and Right.calls == 2
    with pytest.raises(commkit.UnsupportedError, match="does not define all_reduce"):
        commkit.all_reduce(full(1), backend=Declines())


def test_a_late_provider_is_seen_and_must_pass_the_known_answer_test():
    with Ranks(2, device="cpu") as ranks:
        ranks.run(latecomers)


def through_methods():
    gloo = registry.providers()["gloo"]
    for provider in (gloo, type(gloo)(), commkit.get_global_backend()):
        for op in EXAMPLES.values():
            problem = Problem(op.workload(3, 64, torch.float32, 2), 2, "cpu", any_order=True)
            problem.check(
                rank(), op.perform(problem, rank(), getattr(provider, OPS[op.name].function), None)
            )


def test_every_method_of_a_built_in_provider_works(cpu):
    cpu(2).run(through_methods)
