"""The choice of provider on hardware that is described, not present."""

from types import SimpleNamespace

import pytest
import torch
from helpers import call_of

from commkit import ConfigError, FusionOp, FusionParams, cuda
from commkit.backends.nvshmem import NvshmemBackend
from commkit.call import OPS
from commkit.cases import Problem
from commkit.config import read_config
from commkit.group.topology import Member, Topology
from commkit.selection.router import Router


def gpus(count, per_host=8, **facts):
    facts = {"gpu": "H100", "capability": 90, "sms": 132} | facts
    return Topology(
        tuple(Member(f"host{i // per_host}", f"GPU-{i}", **facts) for i in range(count))
    )


FOUR = tuple(f"GPU-{i}" for i in range(4))
MACHINES = {
    "nvswitch": gpus(8, nvswitch=True),
    "bridge": gpus(2, nvlink_to=FOUR),
    "pcie": gpus(4, capability=89),
    "pcie, no peer access": gpus(4, capability=89, no_access_to=FOUR),
    "infiniband": gpus(16, nvswitch=True),
    "nvl72": gpus(72, 4, nvswitch=True, clique="c/1", capability=100, sms=148),
    "shared": Topology((Member("host", "GPU-0", "H100", 90, 32),) * 4),
    "shared, 8 ranks": Topology((Member("host", "GPU-0", "H100", 90, 14),) * 8),
    "cpu": Topology((Member("host"),) * 4),
    "cpu, two hosts": Topology((Member("a"), Member("b")) * 2),
}


@pytest.fixture
def router(monkeypatch):
    def on(machine, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"COMMKIT_{name.upper()}", value)
        topology = MACHINES[machine]
        monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: topology.on_gpu)
        monkeypatch.setattr(cuda, "attribute", lambda *_: topology.members[0].nvswitch)

        def agree(topic, settings, own, error):
            if error:
                raise ConfigError(error)
            return [own] * topology.size

        facts = {"topology": topology, "size": topology.size, "ranks": range(topology.size)}
        facts |= {"is_link": False}
        facts |= {"find": (kept := {}).get, "keep": kept.setdefault, "agree": agree}
        return Router(SimpleNamespace(name="g", rank=0, device=None, config=read_config(), **facts))

    return on


def call(machine, op, tokens, dtype=torch.bfloat16):
    params = FusionParams(FusionOp.RESIDUAL_RMS_NORM) if op == "fused_all_reduce" else None
    return call_of(op, (tokens, 7168), dtype, MACHINES[machine].size, params=params)


@pytest.mark.parametrize(
    ("machine", "op", "tokens", "expected"),
    [
        ("nvswitch", "all_reduce", 1, "mnnvl:one_shot"),
        ("nvswitch", "all_reduce", 16, "ipc:two_shot"),
        ("nvswitch", "all_reduce", 4096, "mnnvl:two_shot"),
        ("nvswitch", "fused_all_reduce", 4096, "mnnvl:two_shot"),
        ("nvswitch", "token_reduce_scatter", 512, "ipc:one_shot"),
        ("nvswitch", "all_gather", 8, "mnnvl:one_shot"),
        ("bridge", "all_reduce", 1, "ipc:one_shot"),
        ("bridge", "all_reduce", 4096, "ipc:one_shot"),
        ("pcie", "all_reduce", 1, "ipc:one_shot"),
        ("pcie", "all_reduce", 8, "ipc:two_shot"),
        ("pcie, no peer access", "all_reduce", 1, "nccl:native"),
        ("pcie, no peer access", "fused_all_reduce", 64, "nccl:native"),
        ("infiniband", "all_reduce", 1, "hierarchical:default"),
        ("infiniband", "all_reduce", 256, "nccl:native"),
        ("infiniband", "all_reduce", 8192, "nccl:native"),
        ("infiniband", "token_all_gather", 8, "nccl:native"),
        ("nvl72", "all_reduce", 1, "mnnvl:one_shot"),
        ("nvl72", "fused_all_reduce", 128, "mnnvl:two_shot"),
        ("nvl72", "all_to_all_single", 72, "mnnvl:one_shot"),
        ("shared", "all_reduce", 1, "ipc:one_shot"),
        ("shared", "all_reduce", 32, "ipc:two_shot"),
        ("shared", "all_reduce", 128, "ipc:two_shot"),
        ("shared", "all_reduce", 192, "ipc:staged"),
        ("shared", "all_reduce", 2048, "ipc:staged"),
        ("shared, 8 ranks", "all_reduce", 72, "ipc:two_shot"),
        ("shared, 8 ranks", "all_reduce", 96, "ipc:staged"),
        ("shared, 8 ranks", "all_to_all_single", 128, "ipc:one_shot"),
        ("shared, 8 ranks", "all_to_all_single", 160, "ipc:staged"),
        ("shared", "all_to_all_single", 32, "ipc:one_shot"),
        ("shared", "all_to_all_single", 2048, "ipc:staged"),
        ("nvswitch", "all_to_all_single", 2048, "ipc:one_shot"),
        ("cpu", "all_reduce", 2048, "shm:default"),
        ("cpu", "fused_all_reduce", 1, "shm:default"),
        ("cpu, two hosts", "all_reduce", 2048, "gloo:native"),
        ("cpu, two hosts", "fused_all_reduce", 1, "gloo:ordered"),
    ],
)
def test_the_automatic_choice(router, machine, op, tokens, expected):
    assert router(machine).choose(call(machine, op, tokens)).label == expected


@pytest.mark.parametrize(
    ("machine", "variables", "expected"),
    [
        ("nvswitch", {"deterministic": "1"}, "ipc:two_shot"),
        ("infiniband", {"deterministic": "1"}, "nccl:ordered"),
        ("nvswitch", {"disable": "MNNVL, ipc"}, "nccl:native"),
        ("pcie", {"backend": "mnnvl, triton_rsag, ipc"}, "triton_rsag:rsag"),
        ("pcie", {"backend": "nccl", "all_reduce_backend": "ipc:one_shot"}, "ipc:one_shot"),
    ],
)
def test_overrides(router, machine, variables, expected):
    assert router(machine, **variables).choose(call(machine, "all_reduce", 4096)).label == expected


def test_calls_that_an_override_does_not_cover_go_to_nccl(router):
    chosen = router("nvswitch", backend="ipc").choose(
        call("nvswitch", "all_reduce", 1, torch.int64)
    )
    assert chosen.backend == "nccl"


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"backend": "ipc,mnnvl"}, "nothing that can run.*ipc: it needs CUDA.*mnnvl"),
        ({"all_gather_backend": "glo"}, "COMMKIT_ALL_GATHER_BACKEND.*Did you mean gloo"),
        ({"disable": "ipc:one_shot"}, "without an algorithm"),
    ],
)
def test_overrides_that_cannot_be_met(router, variables, message):
    with pytest.raises(ConfigError, match=message):
        router("cpu", **variables)


def test_explain_says_why_each_other_lost(router):
    reasons = router("bridge").explain(call("bridge", "all_reduce", 1)).reasons
    assert reasons["ipc:one_shot"].startswith("chosen")
    assert reasons["nccl:native"].startswith("no faster")
    assert "no multicast support" in reasons["mnnvl:one_shot"]


def test_a_tuning_file_wins_but_never_over_exactness(router, tmp_path):
    from commkit.selection import tuning

    times = {"nccl:native": 1.0, "triton_rsag:rsag": 50.0, "ipc:one_shot": 60.0}
    rows = [{"op": "all_reduce", "backend": b, "bytes": 14336, "us": us} for b, us in times.items()]
    tuning.store(path := tmp_path / "t.json", "2 ranks, H100, nvlink", rows)
    small = call("bridge", "all_reduce", 1)
    assert router("bridge", tuning_file=str(path)).choose(small).backend == "nccl"
    assert router("bridge", deterministic="1").choose(small).backend == "triton_rsag"


def test_a_provider_that_can_end_the_process_is_no_fallback(router, monkeypatch):
    monkeypatch.setattr(NvshmemBackend, "why_unavailable", lambda *_: None)
    without, small = router("bridge", disable="ipc,triton_rsag"), call("bridge", "all_reduce", 1)
    assert without.choose(small).backend == "nccl"
    assert without.explain(small).reasons["nvshmem:one_shot"] == "runs only when named"
    assert without.choose(small, "nvshmem").label == "nvshmem:one_shot"


@pytest.mark.parametrize("algorithm", ["one_shot", "two_shot", "staged"])
def test_a_named_algorithm_of_ipc_serves_every_op(router, algorithm):
    shared, label = router("shared"), f"ipc:{algorithm}"
    for op in OPS.values():
        problem = Problem(op.workload(8, 7168, torch.bfloat16, 4), 4, "meta")
        assert shared.choose(problem.call, label).label == label, op.name


def test_tuning_picks_such_a_provider_only_while_no_other_has_failed(router, monkeypatch, tmp_path):
    from commkit.selection import tuning

    monkeypatch.setattr(NvshmemBackend, "why_unavailable", lambda *_: None)
    row = {"op": "all_reduce", "backend": "nvshmem:native", "bytes": 14336, "us": 1}
    tuning.store(path := tmp_path / "t.json", "2 ranks, H100, nvlink", [row])
    fresh, hurt = (router("bridge", tuning_file=str(path)) for _ in range(2))
    hurt._has_lost_one, small = True, call("bridge", "all_reduce", 1)
    assert [each.choose(small).backend for each in (fresh, hurt)] == ["nvshmem", "ipc"]


def test_a_composition_is_exact_only_if_all_its_parts_are(router):
    params = FusionParams(FusionOp.RESIDUAL_RMS_NORM, residual_reduce_scattered=True)
    halves = call_of("fused_all_reduce", (16, 64), torch.bfloat16, 16, params=params)
    assert router("infiniband", deterministic="1").choose(halves).label == "nccl:ordered"
