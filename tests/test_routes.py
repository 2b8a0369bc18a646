"""What is remembered of a call, and what is looked at again."""

from unittest import mock

import pytest
import torch
from helpers import configured, rank

import commkit
from commkit import reference
from commkit.call import OPS
from commkit.cli.world import world_group
from commkit.dispatch import eager
from commkit.memory.heap import Heap
from commkit.ops.fused_base import FusedOp


class HeapOf(Heap):
    """Takes one CPU tensor for the memory of `commkit.empty`."""

    def __init__(self, memory):
        super().__init__(None)
        self.start, self.nbytes = memory.data_ptr(), memory.nbytes

    def locate(self, address):
        return (0, address - self.start) if 0 <= address - self.start < self.nbytes else None


class Recorder(commkit.CommBackend):
    name = "recorder"

    def __init__(self):
        self.bound, self.ran = [], []

    def why_unavailable(self, group):
        return None

    def why_unsupported(self, call, algorithm, group):
        return None

    def bind(self, call, algorithm, group):
        self.bound.append(call.direct)
        return lambda x, out: self.ran.append(call.direct)


def direct_and_staged_in_turn():
    memory, plain = torch.zeros(128), torch.zeros(64)
    first, second, shifted = memory[:64], memory[64:], memory[16:80]
    direct = [(first, second), (first, first)]
    staged = [(first, plain), (plain, first), (first, None), (first, shifted)]
    for pairs in (direct + staged, staged + direct):
        with configured():
            world_group().resource(Heap, lambda: HeapOf(memory))
            recorder = Recorder()
            for x, out in pairs * 2:
                commkit.all_reduce(x, backend=recorder, out=out)
        assert recorder.ran == [any(pair is each for each in direct) for pair in pairs * 2]
        assert sorted(recorder.bound) == [False, False, True]  # with and without out=, and direct


def test_one_shape_is_direct_only_between_tensors_of_the_heap(cpu):
    cpu(2).run(direct_and_staged_in_turn)


def every_op_twice():
    x = torch.ones(2, 16)
    norm = commkit.FusionParams(commkit.FusionOp.RESIDUAL_RMS_NORM, residual=x, norm_weight=x[0])

    def call_each(group):
        commkit.all_reduce(x, group, out=torch.empty(2, 16))
        commkit.all_gather(x, group)
        commkit.all_gather_into_tensor(torch.empty(2, 2, 16), x, group)
        commkit.all_to_all_single(torch.empty(2, 16), x, group)
        commkit.reduce_scatter(x, group, out=torch.empty(1, 16))
        commkit.token_all_gather(x, group, [2, 2], out=torch.empty(4, 16))
        commkit.fused_parallel_qknorm(x.clone(), x.clone(), x[0], x[0], group)
        return commkit.fused_all_reduce(x, rank(), group, None, norm).residual

    for group in (None, (0, 1), torch.distributed.group.WORLD):
        earlier = call_each(group)
        with mock.patch.object(eager, "identify", side_effect=AssertionError("checked again")):
            later = call_each(group)
        assert later.data_ptr() != earlier.data_ptr() and torch.equal(later, x * 3)


def fused_ops_twice_on_a_list():
    x = torch.ones(2, 24)
    norm = commkit.FusionParams(commkit.FusionOp.RESIDUAL_RMS_NORM, residual=x, norm_weight=x[0])
    with configured(), mock.patch.object(eager, "identify", wraps=eager.identify) as identify:
        for _ in range(2):
            commkit.fused_all_reduce(x, rank(), [0, 1], None, norm)
            commkit.fused_parallel_qknorm(x.clone(), x.clone(), x[0], x[0], [0, 1])
    return identify.call_count


def test_fused_ops_on_a_list_of_ranks_are_described_once(cpu):
    assert cpu(2).run(fused_ops_twice_on_a_list) == [2] * 2


def test_a_repeated_call_is_not_described_again(cpu):
    cpu(2).run(every_op_twice)


def norms_of_many_sizes(quant, into):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(128, generator=generator).bfloat16()
    op = type(OPS["all_reduce_rms_norm"])
    with configured(), mock.patch.object(op, "describe", autospec=True) as spy:
        spy.side_effect = FusedOp.describe
        for rows in (1, 5, 2, 130, 5):
            *inputs, residual = torch.randn(3, rows, 128, generator=generator).bfloat16()
            wanted = reference.all_reduce_rms_norm(inputs, weight, residual, quant=quant)
            out = commkit.FusedOutput(residual=residual) if into else None
            got = commkit.all_reduce_rms_norm(
                inputs[rank()], weight, residual, quant=quant, out=out
            )
            assert (got.residual is residual) == into
            assert torch.equal(got.residual, wanted.residual) and torch.equal(got.norm, wanted.norm)
            assert quant is None or torch.equal(got.scale, wanted.scale)
    return spy.call_count


@pytest.mark.parametrize("into", [False, True])
@pytest.mark.parametrize("quant", [None, commkit.MXFP8(commkit.ScaleLayout.SWIZZLED_128x4)])
def test_a_norm_is_checked_once_for_all_token_counts(cpu, quant, into):
    assert cpu(2).run(norms_of_many_sizes, quant, into) == [1, 1]


def norms_unlike_the_first():
    x, weight = torch.arange(64.0).view(4, 16), torch.ones(16)
    norm = commkit.all_reduce_rms_norm
    norm(x[:1], weight, x[:1]), norm(x[:1], weight, x[:1], out=commkit.FusedOutput(x[:1].clone()))
    for name, arguments in {
        "residual must have shape": (x, weight, x[:1]),
        "residual must have dtype": (x, weight, x.half()),
        "norm_weight must have shape": (x, weight[:8], x),
        "residual must be on cpu": (x, weight, x.to("meta")),
    }.items():
        with pytest.raises(ValueError, match=name):
            norm(*arguments)
    with pytest.raises(ValueError, match=r"out\.norm must have shape"):
        norm(x, weight, x, out=commkit.FusedOutput(x[:1].clone()))
    with pytest.raises(ValueError, match="eps must be finite and not negative"):
        norm(x, weight, x, eps=-1e-6)
    same_values = (
        x.repeat(1, 2)[:, :16],
        torch.cat([weight[:1], x.flatten()])[1:].view(4, 16),
        torch._neg_view(-x),
    )
    for residual in same_values:
        assert not OPS["all_reduce_rms_norm"].kinds.of(
            x, commkit.FusionParams(1, residual=residual, norm_weight=weight), None
        )
        assert torch.equal(norm(x, weight, residual).residual, 3 * x)


def test_a_norm_that_differs_in_more_than_its_rows_is_checked(cpu):
    cpu(2).run(norms_unlike_the_first)


def more_sizes_than_fit():
    with configured(), mock.patch.object(eager, "MAX_ROUTES", 5):
        for count in range(1, 20):
            assert commkit.all_reduce(torch.ones(count)).tolist() == [2] * count
            assert 0 < len(eager.routes) <= 5
    assert not eager.routes


def test_routes_are_bounded_and_go_with_their_group(cpu):
    cpu(2).run(more_sizes_than_fit)
