"""What is remembered of a call, and what is looked at again."""

import weakref
from unittest import mock

import pytest
import torch
from helpers import configured, rank

import commkit
from commkit.cli.world import world_group
from commkit.dispatch import eager
from commkit.group.membership import live_groups
from commkit.memory.heap import Heap
from commkit.selection.router import Router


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


def tensors_of_first_calls():
    x, scale = torch.ones(2, 16), torch.ones(1)
    with configured():
        commkit.all_reduce(x, out=x)
        commkit.token_all_gather((x, x), None, [2, 2])
        commkit.all_reduce_rms_norm(x, x[0], x, quant=commkit.FP8Static(scale))
        left = weakref.ref(x), weakref.ref(scale)
        del x, scale
        assert len(eager.routes) == 3 and [each() for each in left] == [None, None]


def test_routes_hold_no_tensor(cpu):
    cpu(2).run(tensors_of_first_calls)


def empty_call_first():
    with configured():
        commkit.all_reduce(torch.ones(0))
        with (
            mock.patch.object(Router, "set_up", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            commkit.all_reduce(torch.ones(3))
        assert not live_groups()


def test_a_set_up_that_follows_an_empty_call_is_undone_if_interrupted(cpu):
    cpu(2).run(empty_call_first)


def more_sizes_than_fit():
    with configured(), mock.patch.object(eager, "MAX_ROUTES", 5):
        for count in range(1, 20):
            logits = torch.ones(count, count)  # each width takes a route of its own
            assert commkit.sharded_argmax(logits, rank() * count)[1].tolist() == [0] * count
            assert 0 < len(eager.routes) <= 5
    assert not eager.routes
    with configured(), mock.patch("commkit.ops.plain.MAX_SIZES", 2):
        recorder = Recorder()
        for count in (1, 2, 1, 3, 1, 2):
            commkit.all_reduce(torch.ones(count), backend=recorder)
        assert len(recorder.bound) == 4  # 3 displaced 2


def test_routes_are_bounded_and_go_with_their_group(cpu):
    cpu(2).run(more_sizes_than_fit)
