"""Which of an engine's plain calls commkit takes, on hosts that are only described."""

import pytest
import torch

from commkit.group.described import TOPOLOGIES, DescribedGroup
from commkit.integrations.engine import provider_for

NO_PEER_ACCESS, NVLINK, NETWORK = "2xRTX4090-no-p2p", "4xA100-nvlink", "2x8xH100-network"


def providers(host, splits_batches, op="all_reduce"):
    """For one token, and for a long prompt."""
    group = DescribedGroup(host, TOPOLOGIES[host])
    return [
        provider_for(group, op, tokens * 4096, torch.bfloat16, splits_batches=splits_batches)
        for tokens in (1, 2000)
    ]


@pytest.mark.parametrize("op", ["all_reduce", "all_gather", "reduce_scatter"])
def test_a_split_batchs_long_messages_through_host_memory_stay_the_engines(op):
    assert providers(NO_PEER_ACCESS, False, op) == ["pinned", "pinned"]
    assert providers(NO_PEER_ACCESS, True, op) == ["pinned", None]
    assert providers(NVLINK, True, op) == ["ipc", "ipc"]


@pytest.mark.parametrize(
    ("variable", "value"), [("WIRE", "int8"), ("DETERMINISTIC", "1"), ("BACKEND", "pinned")]
)
def test_unless_the_user_has_asked_for_commkits(monkeypatch, variable, value):
    monkeypatch.setenv(f"COMMKIT_{variable}", value)
    assert providers(NO_PEER_ACCESS, True) == ["pinned", "pinned"]


def test_commkit_does_not_wrap_nccl():
    assert providers(NETWORK, False, "all_gather") == ["hierarchical", None]
