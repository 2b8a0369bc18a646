"""`start` and `Pending`."""

import gc
import time

import pytest
import torch
import torch.distributed as dist
from helpers import captured, configured, device, full, rank, size
from integrations.torch_backend.groups import ours, rank_1_comes_late

import commkit
from commkit import start
from commkit.cases.problem import EXAMPLES, Problem


def every_op():
    def started(function):
        def run(*args, **kwargs):
            time.sleep(0.01 * rank())
            return start(function, *args, **kwargs).wait()

        return run

    for examples in EXAMPLES.values():
        problem = Problem(examples.workload(4, 128, torch.bfloat16, size()), size(), device())
        problem.check(rank(), examples.perform(problem, rank(), started(examples.function), None))


def test_every_op_can_be_started(ranks):
    ranks(2).run(every_op)


def beside_the_caller():
    x = commkit.all_reduce(full(1))
    assert (x * 2)[0] == 4  # loading this kernel later would wait for the running one
    with rank_1_comes_late():
        pending = start(commkit.all_reduce, x, out=x)
        assert rank() == 1 or ((full(1) * 2)[0] == 2 and not pending.done())
    total = commkit.all_reduce(x)  # which must follow it
    assert pending.wait() is x and pending.wait() is x
    return total[0].item(), pending.done()


def test_it_waits_for_no_peer_and_keeps_its_place(ranks):
    assert ranks(2).run(beside_the_caller) == [(8, True)] * 2


def mixed_with_torch():
    with ours() as (group, _):
        x, backend = full(1), commkit.get_global_backend()
        time.sleep(0.1 * rank())
        dist.all_reduce(x, group=group, async_op=True)
        if rank():
            start(backend.all_reduce, x, group, out=x)
        else:
            commkit.all_reduce(x, group, out=x)
        dist.all_reduce(x, group=group)
        return x[0].item()


def test_one_queue_serves_started_plain_and_torch_calls(ranks):
    assert ranks(2).run(mixed_with_torch) == [8, 8]


def around_a_ring():
    with configured():
        pending = start(commkit.send, full(rank(), 1 << 20), (rank() + 1) % size())
        got = commkit.recv(full(9, 1 << 20), (rank() - 1) % size())
        pending.wait()
        return got.unique().item()


@pytest.mark.parametrize("count", [2, 3])
def test_all_ranks_start_a_send_at_first_use(ranks, count):
    assert ranks(count).run(around_a_ring) == [(each - 1) % count for each in range(count)]


def dropped():
    commkit.token_all_gather(full(0, 1 << 20), None, [1 << 20] * 2)
    counts = [1 << 20] * 2
    time.sleep(0.1 * rank())
    start(commkit.all_reduce, full(5, 1 << 20))
    pending = start(commkit.token_all_gather, full(rank() + 1, 1 << 20), None, counts)
    counts.clear()
    gc.collect()
    _reusing_their_memory = [full(-1, 1 << 20) for _ in range(4)]
    return pending.wait().unique().tolist()


def test_inputs_and_a_pending_may_be_dropped(ranks):
    assert ranks(2).run(dropped) == [[1, 2]] * 2


def mistakes():
    with pytest.raises(ValueError, match="out must have shape"):
        start(commkit.all_reduce, full(1), out=full(1, 3))
    with pytest.raises(ValueError, match="dst must be another rank"):
        start(commkit.send, full(1), 7)
    with pytest.raises(ValueError, match="is no provider"):
        start(commkit.all_reduce, full(1), backend="ncl")
    for other in (commkit.prepare, lambda: None):
        with pytest.raises(TypeError, match="one of commkit's ops"):
            start(other)
    return start(commkit.all_reduce, full(1)).wait()[0].item()


def test_mistakes_raise_at_once(ranks):
    assert ranks(2).run(mistakes) == [2, 2]


def mismatched():
    with configured():
        pending = start(commkit.all_reduce, full(1, 8 + rank()))
        for _ in range(2):
            with pytest.raises(commkit.MismatchError):
                pending.wait()


def test_wait_raises_what_the_op_raised(cpu):
    cpu(2).run(mismatched)


def layer(x):
    first, second = (start(commkit.all_reduce, half * 2) for half in x.chunk(2))
    return torch.cat([first.wait(), second.wait()]) + 1


def compiled_and_captured():
    x = full(1)
    results = [layer(x), torch.compile(layer, fullgraph=True, backend="aot_eager")(x)]
    if x.is_cuda:
        graph, out = captured(lambda: layer(x))
        x *= 2
        graph.replay()
        results.append(out - 4)
    return torch.cat(results).unique().tolist()


def test_in_compiled_code_and_in_a_graph(ranks):
    assert ranks(2).run(compiled_and_captured) == [[5]] * 2
