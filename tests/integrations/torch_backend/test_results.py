"""Calls that gloo takes, with the values that they must give."""

import time

import pytest
import torch
import torch.distributed as dist
from helpers import device, rank
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor.debug import CommDebugMode

import commkit
from commkit.integrations.torch_backend.methods import METHODS
from commkit.integrations.torch_backend.process_group import REFUSED, CommkitProcessGroup
from integrations.torch_backend.groups import numbers, ours, rank_1_comes_late


def after_an_async_sum(kind):
    with ours() as (group, _):
        dist.all_reduce(numbers(0), group=group)
        x, out, is_root = numbers(1), numbers(0), rank() == 0
        time.sleep(0.3 * rank())
        dist.all_reduce(x, group=group, async_op=True)
        if kind == "scatter":
            dist.scatter(out, [x, x] if is_root else None, 0, group)
        elif kind == "gather":
            dist.gather(x, [out, numbers(0)] if is_root else None, 0, group)
        elif kind == "reduce":
            dist.reduce(out := x, 0, dist.ReduceOp.MIN, group)
        elif kind == "sparse":  # which gloo runs
            dist.all_reduce(torch.ones(1).to_sparse(), group=group)
            out = x
        else:
            out = commkit.all_reduce(x, group, op=dist.ReduceOp.MIN)
        return out.item()


@pytest.mark.parametrize("kind", ["scatter", "gather", "reduce", "commkit's own"])
def test_no_call_overtakes_the_queue(ranks, kind):
    assert ranks(2).run(after_an_async_sum, kind)[0] == 2


def test_nor_does_one_that_gloo_runs(cpu):
    assert cpu(2).run(after_an_async_sum, "sparse") == [2, 2]


def coalesced():
    with ours() as (group, _):
        where = torch.device(device(), 0 if device() == "cuda" else None)
        sums, message = [numbers(1), numbers(1)], numbers(2 * rank())
        time.sleep(0.3 * rank())
        with dist._coalescing_manager(group, where, async_ops=True) as block:
            for x in sums:
                dist.all_reduce(x, group=group)
        block.wait()
        totals = [x.item() for x in sums]
        time.sleep(0.3 * rank())
        with dist._coalescing_manager(group, where, async_ops=True) as block:
            work = (dist.isend if rank() else dist.irecv)(message, 1 - rank(), group)
        block.wait()
        del work
        return *totals, message.item()


def test_a_coalescing_blocks_wait_waits(ranks):
    assert ranks(2).run(coalesced) == [(2, 2, 2)] * 2


def strided():
    with ours() as (group, _):
        table = numbers(1, -1, 2, -2, 3, -3).view(3, 2) * (rank() + 1)
        dist.reduce(table[:, 0], 0, group=group)
        shard = numbers(0, 0, 0, 0)[::2] if rank() else numbers(0, 0)
        dist.reduce_scatter_tensor(shard, numbers(1, 2, 3, 4), group=group)
        gathered = numbers(9, 9, 9, 9)
        dist.all_gather_into_tensor(gathered[::2], numbers(rank()), group)
        return table.t().tolist(), shard.tolist(), gathered.tolist()


def test_strided_tensors(ranks):
    assert ranks(2).run(strided) == [
        ([[3, 6, 9], [-1, -2, -3]], [2, 4], [0, 9, 1, 9]),
        ([[2, 4, 6], [-2, -4, -6]], [6, 8], [0, 9, 1, 9]),
    ]


def large_averages():
    with ours() as (group, _):
        average = {"op": dist.ReduceOp.AVG, "group": group}
        x = numbers(40000, 40000, dtype=torch.float16)
        results = [x[:1].clone(), x[:1].clone(), x.clone(), x.clone()]
        dist.reduce_scatter_tensor(results[0], x, **average)
        dist.reduce_scatter(results[1], list(x.split(1)), **average)
        dist.all_reduce(results[2], **average)
        dist.reduce(results[3], 0, **average)
        return torch.cat(results).unique().tolist()


def test_an_average_is_rounded_once(ranks):
    assert ranks(2).run(large_averages) == [[40000]] * 2


def from_a_callback():
    with ours() as (group, _):

        def again(future):
            x = future.value()[0]
            return dist.all_reduce(x, group=group, async_op=True).get_future().wait()[0]

        time.sleep(0.2 * rank())
        work = dist.all_reduce(numbers(1), group=group, async_op=True)
        return work.get_future().then(again).wait().item()


def test_a_callback_may_make_and_await_a_call(ranks):
    assert ranks(2).run(from_a_callback) == [4, 4]


def async_barrier():
    with ours() as (group, _):
        with rank_1_comes_late():
            work = dist.barrier(group, async_op=True)
            assert rank() == 1 or not work.is_completed()
        assert work.wait() and work.is_success()


def test_an_async_barrier_returns_at_once(ranks):
    ranks(2).run(async_barrier)


def overloads():
    with ours() as (group, _):
        x, y, z = numbers(1), numbers(rank()), numbers(rank())
        group.allreduce(x).wait()
        group.allreduce([y], dist.ReduceOp.MAX).wait()
        group.broadcast(z, 1).wait()
        with torch.inference_mode():
            inferred = numbers(1)
        dist.all_reduce(inferred, group=group)
        dist.all_reduce(inferred, group=group, async_op=True).wait()
        return [each.item() for each in (x, y, z, inferred)]


def test_a_groups_own_methods_and_inference_tensors(ranks):
    assert ranks(2).run(overloads) == [[2, 1, 1, 4]] * 2


def odd_all_to_alls():
    with ours() as (group, _):
        empty = torch.zeros(0, 4, 3, device=device())
        block = torch.full((1, 3, 4), 7.0 * rank(), device=device())
        if rank() == 0:
            dist.all_to_all_single(block, empty, [0, 1], [0, 0], group)
        else:
            dist.all_to_all_single(empty, block, [0, 0], [1, 0], group)
        reshaped = numbers(0, 0, 0, 0).view(4, 1)
        dist.all_to_all_single(reshaped, numbers(1, 2, 3, 4).view(2, 2), group=group)
        splits = ([1, 1], [1, 1]) if rank() else (None, None)
        dist.all_to_all_single(pair := numbers(0, 0), numbers(5, 6), *splits, group)
        return block.unique().item(), reshaped.flatten().tolist(), pair.tolist()


def test_all_to_all_counts_elements_alone(ranks):
    assert ranks(2).run(odd_all_to_alls) == [(7, [1, 2, 1, 2], [5, 5]), (7, [3, 4, 3, 4], [6, 6])]


def watched():
    with ours() as (group, _):
        x = numbers(1, 2, 3)
        with CommDebugMode() as mode:
            dist.all_reduce(x, group=group)
        assert mode.get_total_counts() == 1 == group._get_sequence_number_for_group()
        with torch.profiler.profile(record_shapes=True) as profile:
            dist.all_reduce(x, group=group, async_op=True).wait()
        events = [event for event in profile.events() if event.name == "commkit:all_reduce"]
        assert events[0].input_shapes == [[3]]
        if rank() == 0:  # alone, since nothing is sent
            with FakeTensorMode():
                dist.all_reduce(torch.ones(2, device=device()), group=group)
        return x.tolist()


def test_torchs_tools_see_the_calls(ranks):
    assert ranks(2).run(watched) == [[4, 8, 12]] * 2


def answered_later():
    """Rank 1 posts a receive and its first send together; rank 0 answers only after that send."""
    with ours() as (group, _):
        x, y = numbers(rank() + 1), numbers(0)
        if rank() == 0:
            dist.send(x, 1, group)
            dist.recv(y, 1, group)
            dist.send(y * 10, 1, group)
        elif rank() == 1:
            dist.recv(y, 0, group)
            batch = [dist.P2POp(dist.irecv, y, 0, group), dist.P2POp(dist.isend, x, 0, group)]
            for work in dist.batch_isend_irecv(batch):
                work.wait()
        return y.item()


def test_a_first_send_does_not_wait_behind_a_receive(ranks):
    assert ranks(2).run(answered_later) == [2, 20]


def relayed():
    """Rank 0's receive waits on a pair in use while it sets another up, which the answer needs."""
    with ours() as (group, _):
        x = numbers(rank())
        (numbers(1) + 1).item()  # loading this kernel later would wait for a running one
        if rank() < 2:
            (dist.recv, dist.send)[rank()](numbers(0), 1 - rank(), group)
        if rank() == 0:
            batch = [(dist.irecv, x, 1), (dist.isend, numbers(5), 2)]
            for work in dist.batch_isend_irecv([dist.P2POp(*op, group) for op in batch]):
                work.wait()
        else:
            dist.recv(x, (rank() + 1) % 3, group)
            dist.send(x + 1, rank() - 1, group)
        return x.item()


def test_nor_behind_a_receive_from_a_third_rank(ranks):
    assert ranks(3).run(relayed) == [7, 6, 5]


# These read or set what the group is, or reach gloo, which is right for them.
INHERITED = {
    *("BackendType", *dist.ProcessGroup.BackendType.__members__, "_pybind11_conduit_v1_"),
    *("rank", "size", "name", "_id", "boxed", "unbox", "bound_device_id", "_device_types"),
    *("group_name", "_set_group_name", "group_desc", "_set_group_desc"),
    *("get_backend", "_get_backend", "_get_backend_name", "_backend_id", "_register_backend"),
    *("_set_default_backend", "_set_sequence_number_for_group", "use_pg_for_symm_mem_rendezvous"),
    *("supports_reconfigure", "supports_window", "recv_anysource", "_has_hooks"),
    *("unregister_abort_hook", "unregister_post_hook", "unregister_pre_hook"),
}


def test_every_method_of_torchs_group_is_accounted_for():
    theirs = {name for name in vars(dist.ProcessGroup) if not name.startswith("__")}
    assert theirs - set(vars(CommkitProcessGroup)) <= INHERITED
    assert not set(METHODS) & set(REFUSED)


def refused():
    with ours() as (group, _):
        for name in set(REFUSED) & set(dir(group)):
            with pytest.raises(commkit.UnsupportedError, match=name):
                getattr(group, name)()


def test_what_is_not_supported_says_so(cpu):
    cpu(2).run(refused)
