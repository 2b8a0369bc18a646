"""The int8 wire."""

import math
from dataclasses import replace

import pytest
import torch
from helpers import call_of, check, configured, device, rank, size
from integrations.torch_backend.groups import ours
from sim.steps import simulated_steps

import commkit
from commkit.cases.case import Case
from commkit.cases.problem import EXAMPLES
from commkit.core.wire import has_int8_wire
from commkit.group.described import TOPOLOGIES, DescribedGroup
from commkit.selection.wire import on_its_wire


def literal():
    """Rank 0's scale is 2, so that 5 and 7 are ties. The others send zeros."""
    x = torch.zeros(3, 130, device=device())
    if rank() == 0:
        x[0, :4] = x.new_tensor([254, 5, 7, -0.9])
        x[0, 128:] = x.new_tensor([-127, 0.6])
        x[1, 129], x[2, 0] = math.inf, math.nan
    total = commkit.all_reduce(x, wire="int8")
    assert total[1, 128:].isnan().all() and total[2, :128].isnan().all()
    assert not total[1, :128].any() and not total[2, 128:].any()
    return total[0, :4].tolist(), total[0, 128:].tolist()


def simulated():
    with configured(), simulated_steps():
        return literal()


@pytest.mark.parametrize("count", [2, 3])
def test_rounding_short_blocks_zeros_and_infinities(ranks, count):
    assert ranks(count).run(literal) == [([254, 4, 8, 0], [-127, 1])] * count


def test_the_same_in_the_simulator(cpu):
    assert cpu(2).run(simulated) == [([254, 4, 8, 0], [-127, 1])] * 2


def every_fusion():
    check([replace(case, wire="int8") for case in EXAMPLES["fused_all_reduce"].cases(size())])


@pytest.mark.parametrize("count", [1, 2, 3])
def test_every_fusion_of_the_all_reduce(ranks, count):
    ranks(count).run(every_fusion)


def on_each_kernel():
    cases = [Case("all_reduce_int8", (tokens, 7168)) for tokens in (1, 30, 700)]
    cases += [Case("fused_all_reduce", (tokens, 2880), wire="int8") for tokens in (3, 150, 900)]
    for provider in ("ipc", "pinned"):
        for algorithm in ("one_shot", "two_shot"):
            check(cases, f"{provider}:{algorithm}")


@pytest.mark.gpu
@pytest.mark.parametrize("count", [2, 3, 8])
def test_the_kernels_that_quantise_as_they_send(gpu, count):
    gpu(count).run(on_each_kernel)


def errors_with_the_variable():
    """Over two hosts, which is a slow link."""
    torch.manual_seed(0)
    x = torch.randn(256, 1024)
    with configured(wire="INT8 ", host_id=rank()):
        sums = [
            commkit.all_reduce(x),
            commkit.all_reduce(x[1:]),
            commkit.all_reduce(x, wire="full"),
        ]
        with ours() as (group, _):
            torch.distributed.all_reduce(gradient := x.clone(), group=group)
        assert "over an int8 wire" in str(commkit.explain("all_reduce", x.shape, x.dtype))
    return [bool((total != 2 * x[-len(total) :]).any()) for total in (*sums, gradient)]


def test_the_variable_reaches_only_large_sums_of_commkits_own(cpu):
    assert cpu(2).run(errors_with_the_variable) == [[True, False, False, False]] * 2


@pytest.mark.parametrize(
    ("host", "applies"),
    [("8xH100-nvswitch", False), ("4xL40S-pcie", True), ("2x8xH100-network", True)],
)
def test_the_variable_needs_a_slow_link(monkeypatch, host, applies):
    monkeypatch.setenv("COMMKIT_WIRE", "int8")
    group = DescribedGroup(host, TOPOLOGIES[host])
    call = call_of("all_reduce", (512, 4096), torch.bfloat16, group.size)
    assert has_int8_wire(on_its_wire(call, group)) == applies
    assert not has_int8_wire(on_its_wire(call._replace(dtype=torch.int32), group))


def mistakes():
    x = torch.ones(4)
    for text, keywords in {
        "wire must be": {"tensor": x, "wire": "fp8"},
        "not SUM of torch.float64": {"tensor": x.double(), "wire": "int8"},
        "not MAX of": {"tensor": x, "op": commkit.ReduceOp.MAX, "wire": "int8"},
    }.items():
        with pytest.raises(ValueError, match=text):
            commkit.all_reduce(**keywords)
    with configured(deterministic=1):
        assert commkit.all_reduce(x, wire="int8")[0] == 2
        with pytest.raises(commkit.MismatchError, match="wire=int8"):
            commkit.all_reduce(x, wire=["int8", "full"][rank()])
    with (
        configured(deterministic=1, wire="int8"),
        pytest.raises(commkit.ConfigError, match="batch"),
    ):
        commkit.all_reduce(x)


def test_mistakes(cpu):
    cpu(2).run(mistakes)
