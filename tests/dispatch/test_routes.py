"""What is remembered of a call, and what is looked at again."""

import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import call_of, configured, rank

import commkit
from commkit.cases.problem import EXAMPLES, Problem
from commkit.cli.world import world_group
from commkit.core.config import log
from commkit.core.tensors import overlap
from commkit.dispatch import eager
from commkit.group.bootstrap import Bootstrap
from commkit.memory.heap import Heap
from commkit.selection.router import router_of


class HeapOf(Heap):
    """Takes one CPU tensor for the memory of `commkit.empty`."""

    def __init__(self, memory):
        super().__init__(None)
        self.start, self.nbytes = memory.data_ptr(), memory.nbytes

    def place_of(self, address):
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
        self.bound.append(call.op)
        return lambda *operands: self.ran.append((call.direct, operands))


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
        expected = [any(pair is each for each in direct) for pair in pairs * 2]
        assert [is_direct for is_direct, _ in recorder.ran] == expected


def test_one_shape_is_direct_only_between_tensors_of_the_heap(cpu):
    cpu(2).run(direct_and_staged_in_turn)


def scatter_into_its_own_input():
    memory, recorder = torch.zeros(4, 16), Recorder()
    with configured():
        world_group().resource(Heap, lambda: HeapOf(memory))
        commkit.token_reduce_scatter(memory, None, [2, 2], recorder, out=memory[1:3])
    ((is_direct, (x, out)),) = recorder.ran
    assert is_direct and x is memory and not overlap(x, out)


def test_no_copy_stands_for_a_tensor_that_peers_read(cpu):
    cpu(2).run(scatter_into_its_own_input)


def every_op_twice():
    for group in (None, (0, 1), [0, 1], dist.group.WORLD):
        recorder = Recorder()
        for examples in EXAMPLES.values():
            problem = Problem(examples.workload(4, 64, torch.float32, 2), 2, "cpu")
            problem.run(rank(), group, recorder)
            bound = len(recorder.bound)
            problem.run(rank(), group, recorder)
            assert len(recorder.bound) == bound, examples.name
        assert len(recorder.ran) == 2 * len(EXAMPLES)


def test_a_repeated_call_is_not_bound_again(cpu):
    cpu(2).run(every_op_twice)


def forgetting_at_different_times():
    with configured(), mock.patch.object(eager.routes, "most", [3, 100][rank()]):
        commkit.all_reduce(torch.ones(1))
        with mock.patch.object(Bootstrap, "exchange", side_effect=AssertionError("it was sent")):
            for count in [*range(1, 20)] * 2:
                assert commkit.all_reduce(torch.ones(count)).tolist() == [2] * count
        kept = len(eager.routes)
    return kept, len(eager.routes)


def test_routes_are_bounded_need_no_peer_and_go_with_their_group(cpu):
    assert cpu(2).run(forgetting_at_different_times) == [(3, 0), (19, 0)]


def tensors_of_first_calls():
    x, scale = torch.ones(2, 16), torch.ones(1)
    with configured():
        commkit.all_reduce(x, out=x)
        commkit.token_all_gather((x, x), None, [2, 2])
        commkit.all_reduce_rms_norm(x, x[0], x, quant=commkit.FP8Static(scale))
        left = weakref.ref(x), weakref.ref(scale)
        del x, scale
        assert [each() for each in left] == [None, None]


def test_routes_hold_no_tensor(cpu):
    cpu(2).run(tensors_of_first_calls)


def many_fused_widths():
    with configured(), mock.patch.object(eager.routes, "most", 50):
        sizes = []
        for first in (8, 5000, 10_000):
            for width in range(first, first + 4500):
                x = torch.empty(1, width)
                commkit.all_reduce_rms_norm(x.fill_(1), x[0])
            gc.collect()
            sizes.append(len(gc.get_objects()))
        return sizes[2] - sizes[1]


def test_distinct_widths_leave_memory_level(cpu):
    assert cpu(1).run(many_fused_widths)[0] < 500


def prepared_at_the_second_try():
    with configured():
        router, calls = router_of(world_group()), [call_of("all_reduce", (3, 72), torch.half, 2)]
        router.expect(rows=8, elements=512)
        with mock.patch.object(router, "prepare", side_effect=[MemoryError, None]) as prepare:
            with pytest.raises(MemoryError):
                router.prepare_like(calls)
            for _ in range(2):
                router.prepare_like(calls)
        return prepare.call_count


def test_a_kind_counts_as_prepared_only_once_it_is(cpu):
    assert cpu(2).run(prepared_at_the_second_try) == [2, 2]


def logged_call():
    with configured(log="debug"), mock.patch.object(log, "debug") as debug:
        commkit.merge_attention(torch.ones(3, 2, 8), torch.ones(3, 2))
    return [call.args[0] % call.args[1:] for call in debug.call_args_list][-1]


def test_the_debug_log_has_the_callers_shape_and_the_route(cpu):
    line = cpu(2).run(logged_call)[1]
    assert "rank 1: merge_attention([3, 2, 8], torch.float32" in line
    assert line.endswith("runs on shm:default")
