"""Several hosts, played by COMMKIT_HOST_ID."""

import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import configured, rank, size

import commkit
from commkit.cases.case import Case
from commkit.cases.problem import EXAMPLES
from commkit.core import torch_private
from commkit.group.communicators import GlooCommunicator
from commkit.testing import check_backend
from commkit.testing.conformance import check_cases

COLUMNS = 1031


def conform():
    with configured(host_id=rank() % 2):
        return check_backend("hierarchical")


def test_it_serves_every_op_that_has_peers_on_both_hosts(cpu):
    assert set(EXAMPLES) - set(cpu(4).run(conform)[0]) <= {"send", "recv"}


def bytes_to_other_hosts(case, per_host, backend):
    """All that leaves a host goes through these two calls of gloo."""
    sent, trade, gather = [], dist.all_to_all_single, torch_private.all_gather_single

    def count(peers, sizes):
        known = (x for x in gc.get_objects() if type(x) is GlooCommunicator)
        ranks = next(x.group.ranks for x in known if getattr(x, "peers", None) is peers)
        pairs = zip(ranks, sizes, strict=True)
        sent.extend(n for peer, n in pairs if peer // per_host != rank() // per_host)

    def trading(out, x, to_us, from_us, peers):
        count(peers, from_us)
        trade(out, x, to_us, from_us, peers)

    def gathering(out, x, peers):
        count(peers, [x.nbytes] * peers.size())
        gather(out, x, peers)

    with (
        mock.patch.object(dist, "all_to_all_single", trading),
        mock.patch.object(torch_private, "all_gather_single", gathering),
    ):
        check_cases([case], backend, exact=False)
    return sum(sent)


def traffic_beside_a_rings(per_host):
    ratios, hosts = {None: [], "gloo": []}, size() // per_host
    splits = [(3,) * size(), tuple(range(size())), (0,) * (size() - 1) + (200,)]
    with configured(host_id=rank() // per_host):
        for op in ("token_all_gather", "token_reduce_scatter"):
            for counts in splits:
                case = Case(op, (sum(counts), COLUMNS), counts=counts)
                ring = (hosts - 1) * sum(counts) * COLUMNS * 2  # each byte reaches each host once
                for backend, found in ratios.items():
                    found.append(bytes_to_other_hosts(case, per_host, backend) / ring)
    return ratios


@pytest.mark.parametrize(("ranks", "per_host"), [(4, 2), (8, 4), (8, 2)])
def test_token_ops_send_a_rings_bytes_between_hosts(cpu, ranks, per_host):
    results = cpu(ranks).run(traffic_beside_a_rings, per_host)
    for backend, expected in ((None, 1), ("gloo", per_host)):
        totals = torch.tensor([result[backend] for result in results]).sum(0)
        assert totals.tolist() == pytest.approx([expected] * 6), backend


def on_renamed_hosts():
    with configured(), mock.patch("socket.gethostname", lambda: f"container{rank()}"):
        return commkit.explain("all_reduce", (8,), torch.float32).backend


def on_hosts_of_one_name():
    with configured(), mock.patch("pathlib.Path.read_text", lambda *_, **__: f"boot{rank()}"):
        return commkit.explain("all_reduce", (8,), torch.float32).backend


def test_a_host_is_known_by_its_kernel_and_not_by_its_name(cpu):
    assert cpu(2).run(on_renamed_hosts) == ["shm"] * 2
    assert cpu(2).run(on_hosts_of_one_name) == ["gloo"] * 2
