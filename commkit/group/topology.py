"""The hardware of a group. GPUs are known by UUID, never by index."""

import contextlib
import os
import socket
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from commkit.core.config import log


@dataclass(frozen=True)
class Member:
    """What one rank knows of itself. `uuid` is empty in a group of CPU tensors."""

    host: str
    uuid: str = ""
    gpu: str = "CPU"
    capability: int = 0
    sms: int = 0
    nvswitch: bool = False
    nvlink_to: tuple[str, ...] = ()
    no_access_to: tuple[str, ...] = ()  # one out of sight is tried, and the self-test decides
    clique: str = ""  # the NVLink domain, where it may span hosts
    host_name: str = ""  # for people; `host` decides
    p2p_off_by: str = ""  # the variable with which the user has turned NCCL's peer access off
    nvls_is_off: bool = False  # as users set where multicast is broken,
    mnnvl_is_off: bool = False  # or the fabric between hosts

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Member":
        lists: dict[str, Any] = {
            name: tuple(fields[name]) for name in ("nvlink_to", "no_access_to")
        }
        return cls(**fields | lists)


@dataclass(frozen=True)
class Topology:
    members: tuple[Member, ...]

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def on_gpu(self) -> bool:
        return bool(self.members[0].uuid)

    @cached_property
    def hosts(self) -> list[list[int]]:
        """The group ranks on each host."""
        hosts: dict[str, list[int]] = {}
        for rank, member in enumerate(self.members):
            hosts.setdefault(member.host, []).append(rank)
        return list(hosts.values())

    @cached_property
    def ranks_per_gpu(self) -> int:
        return max(Counter(m.uuid for m in self.members).values()) if self.on_gpu else 0

    @property
    def capability(self) -> int:
        return min(member.capability for member in self.members)

    @property
    def sms(self) -> int:
        return min(member.sms for member in self.members)

    @cached_property
    def peer_access(self) -> bool:
        uuids = {member.uuid for member in self.members}
        return not any(uuids.intersection(member.no_access_to) for member in self.members)

    @property
    def p2p_off_by(self) -> str:
        return max(member.p2p_off_by for member in self.members)

    @property
    def crosses_host_memory(self) -> bool:
        """Whether the GPUs of one host can reach each other only through its memory."""
        has_no_access = bool(self.p2p_off_by) or not self.peer_access
        return self.on_gpu and len(self.hosts) == 1 and has_no_access

    @property
    def multicast_off_by(self) -> str:
        if any(member.nvls_is_off for member in self.members):
            return "NCCL_NVLS_ENABLE=0"
        if len(self.hosts) > 1 and any(member.mnnvl_is_off for member in self.members):
            return "NCCL_MNNVL_ENABLE=0"
        return ""

    @cached_property
    def link(self) -> str:
        """The slowest link between two members."""
        if not self.on_gpu:
            return "cpu"
        uuids, cliques = {m.uuid for m in self.members}, {m.clique for m in self.members}
        if len(self.hosts) > 1:
            return "nvswitch" if len(cliques) == 1 and "" not in cliques else "network"
        if len(uuids) == 1:
            return "shared"
        if all(member.nvswitch for member in self.members):
            return "nvswitch"
        joined = all(uuids <= {member.uuid, *member.nvlink_to} for member in self.members)
        return "nvlink" if joined else "pcie"

    def among(self, ranks: list[int]) -> "Topology":
        return Topology(tuple(self.members[rank] for rank in ranks))

    def __str__(self) -> str:
        """Also the key of a tuning table, so the wording is part of that format."""
        gpus = " + ".join(sorted({member.gpu for member in self.members}))
        ranks = f"{self.size} ranks" if self.size > 1 else "1 rank"
        hosts = f" on {len(self.hosts)} hosts" if len(self.hosts) > 1 else ""
        if self.link == "shared":
            return f"{ranks} on one {gpus}"
        return f"{ranks}{hosts}, {gpus}" + (f", {self.link}" if self.on_gpu else "")


def _this_host() -> str:
    """The same for processes that can pass each other descriptors: one kernel, one network.

    Containers share or change the host's name, so that serves only where there is no /proc.
    """
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.readlink('/proc/self/ns/net')}"
    except OSError:
        return socket.gethostname()


def _p2p_off_by() -> str:
    meaning_off = {"NCCL_P2P_DISABLE": ("1",), "NCCL_P2P_LEVEL": ("LOC", "0")}
    given = {name: os.environ.get(name, "").strip().upper() for name in meaning_off}
    return " ".join(
        f"{name}={value}" for name, value in given.items() if value in meaning_off[name]
    )


def describe_member(host_id: str, device: torch.device) -> Member:
    host, host_name = host_id or _this_host(), host_id or socket.gethostname()
    if device.type != "cuda":
        return Member(host, host_name=host_name)
    everyone = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    ours = everyone[device.index]
    unreachable = [
        f"GPU-{other.uuid}"
        for index, other in enumerate(everyone)
        if index != device.index and not torch.cuda.can_device_access_peer(device, index)
    ]
    uuid = f"GPU-{ours.uuid}"
    return Member(
        host,
        uuid,
        ours.name,
        ours.major * 10 + ours.minor,
        ours.multi_processor_count,
        no_access_to=tuple(unreachable),
        host_name=host_name,
        p2p_off_by=_p2p_off_by(),
        nvls_is_off=os.environ.get("NCCL_NVLS_ENABLE", "").strip() == "0",
        mnnvl_is_off=os.environ.get("NCCL_MNNVL_ENABLE", "").strip() == "0",
        **_nvlink_facts(uuid),
    )


def _nvlink_facts(uuid: str) -> dict[str, Any]:
    try:
        import pynvml as nvml

        nvml.nvmlInit()
    except Exception as error:
        log.warning("NVML is unusable, so links are taken for PCIe: %s", error)
        return {}
    facts, linked = dict[str, object](), list[str]()
    # A query that the GPU does not support means that it lacks the feature.
    optional = contextlib.suppress(nvml.NVMLError, AttributeError)
    with optional:
        ours = nvml.nvmlDeviceGetHandleByUUID(uuid)
        for index in range(nvml.nvmlDeviceGetCount()):
            with optional:
                other = nvml.nvmlDeviceGetHandleByIndex(index)
                status = nvml.nvmlDeviceGetP2PStatus(ours, other, nvml.NVML_P2P_CAPS_INDEX_NVLINK)
                if status == nvml.NVML_P2P_STATUS_OK:
                    linked.append(nvml.nvmlDeviceGetUUID(other))
        for link in range(nvml.NVML_NVLINK_MAX_LINKS):
            with optional:
                remote = nvml.nvmlDeviceGetNvLinkRemoteDeviceType(ours, link)
                if remote == nvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
                    facts["nvswitch"] = True
        fabric = nvml.c_nvmlGpuFabricInfoV_t()
        nvml.nvmlDeviceGetGpuFabricInfoV(ours, nvml.byref(fabric))
        cluster = bytes(fabric.clusterUuid)
        if fabric.state == nvml.NVML_GPU_FABRIC_STATE_COMPLETED and any(cluster):
            facts["clique"] = f"{cluster.hex()}/{fabric.cliqueId}"
    nvml.nvmlShutdown()
    return facts | {"nvlink_to": tuple(linked)}


def under_mps() -> bool:
    pipes = os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps")
    return os.path.exists(os.path.join(pipes, "control"))
