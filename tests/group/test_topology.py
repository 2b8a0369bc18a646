"""What a rank finds out about its GPU and its software, against stand-ins for both."""

import contextlib

import pynvml
import pytest
import torch

from commkit.cases.case import Case
from commkit.cases.problem import Problem
from commkit.core import cuda
from commkit.group import topology
from commkit.group.described import TOPOLOGIES, DescribedGroup
from commkit.kernels import compiler, loader
from commkit.kernels.launcher import launcher_of
from commkit.selection.router import router_of


def test_an_nvlink_domain_keeps_every_byte_of_its_id(monkeypatch):
    def fabric(handle, pointer):
        info = pointer._obj
        info.clusterUuid[:] = [0, 255, *range(14)]
        info.state, info.cliqueId = pynvml.NVML_GPU_FABRIC_STATE_COMPLETED, 7

    answers = {"Init": None, "Shutdown": None, "DeviceGetHandleByUUID": 1, "DeviceGetCount": 0}
    answers["DeviceGetNvLinkRemoteDeviceType"] = pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", lambda *_, answer=answer: answer)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetGpuFabricInfoV", fabric)
    facts = topology._nvlink_facts("GPU-0")
    assert facts["nvswitch"] and facts["clique"] == "00ff000102030405060708090a0b0c0d/7"


@pytest.mark.parametrize(
    ("name", "value", "is_off"),
    [
        ("DISABLE", "1", True),
        ("DISABLE", "0", False),
        ("LEVEL", "loc", True),
        ("LEVEL", "NVL", False),
    ],
)
def test_nccls_switches_for_peer_access(monkeypatch, name, value, is_off):
    monkeypatch.setenv(f"NCCL_P2P_{name}", value)
    assert bool(topology._p2p_off_by()) == is_off


@pytest.mark.parametrize("lack", [None, "architecture", "cuFuncLoad"])
def test_nccl_and_torch_serve_where_no_kernel_loads(monkeypatch, tmp_path, lack):
    def driver(function, *args):
        if function == lack:
            raise RuntimeError(f'Function "{function}" not found')

    monkeypatch.setenv("COMMKIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cuda, "call", driver)
    monkeypatch.setattr(cuda, "context", lambda device: contextlib.nullcontext())
    monkeypatch.setattr(loader, "_refusals", {})
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    if lack == "architecture":
        monkeypatch.setattr(compiler, "arch_of", lambda capability: "sm_999")
    group = DescribedGroup("g", TOPOLOGIES["4xA100-nvlink"])
    group.is_described = False
    norm = Problem(Case("fused_all_reduce", (4, 7168)), 4, "meta").call
    assert ("ipc" in router_of(group).availability.usable()) == (lack is None)
    if lack:
        assert "update NVRTC or the driver" in router_of(group).availability.unavailable["ipc"]
        assert router_of(group).choose(norm, "nccl").in_steps
        assert launcher_of(group).local(norm) is None
