"""torch.distributed and its clients on the backend "commkit"."""

import functools
import itertools
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import captured, device, rank, size

import commkit
from commkit.dispatch import eager
from commkit.testing import Ranks
from integrations.torch_backend.groups import numbers, ours


def every_call(async_op):
    r = rank()
    with ours() as (group, seen):

        def call(function, *args, **keywords):
            work = function(*args, group=group, async_op=async_op, **keywords)
            assert (work.wait() and work.get_future().done()) if async_op else work is None
            return args[0]

        assert call(dist.all_reduce, numbers(r, 1)).tolist() == [3, 3]
        assert call(dist.all_reduce, numbers(r), dist.ReduceOp.MAX).tolist() == [2]
        assert call(dist.all_reduce, numbers(r).requires_grad_(), dist.ReduceOp.AVG).tolist() == [1]
        assert call(dist.broadcast, numbers(r), 2).tolist() == [2]
        parts = call(
            dist.all_gather, [numbers(*[0] * (n + 1)) for n in range(3)], numbers(*[r] * (r + 1))
        )
        assert [part.tolist() for part in parts] == [[0], [1, 1], [2, 2, 2]]
        assert call(dist.all_gather_into_tensor, numbers(0, 0, 0), numbers(r)).tolist() == [0, 1, 2]
        assert call(dist.reduce_scatter_tensor, numbers(0), numbers(1, 2, 3)).item() == 3 * (r + 1)
        assert (
            call(
                dist.reduce_scatter, numbers(0), list(numbers(1, 2, r).split(1)), dist.ReduceOp.MIN
            ).item()
            == [1, 2, 0][r]
        )
        assert call(dist.all_to_all_single, numbers(0, 0, 0), numbers(r, r, r)).tolist() == [
            0,
            1,
            2,
        ]
        uneven = call(
            dist.all_to_all_single, numbers(0, 0, 0), numbers(*[r] * 3 * r), [0, 1, 2], [r] * 3
        )
        assert uneven.tolist() == [1, 2, 2]
        parts = call(
            dist.all_to_all, list(numbers(0, 0, 0).split(1)), list(numbers(r, r, r).split(1))
        )
        assert torch.cat(parts).tolist() == [0, 1, 2]
        assert commkit.all_reduce(numbers(1), group).item() == 3
        dist.barrier(group)

        total, share = torch.ones(1), torch.zeros(1)
        dist.reduce(total, 1, group=group)
        dist.scatter(share, list(torch.arange(3.0).split(1)) if r == 0 else None, 0, group)
        assert (r != 1 or total == 3) and share == r

        objects = [None] * 3
        dist.all_gather_object(objects, {"rank": "x" * r}, group)
        assert objects == [{"rank": "x" * n} for n in range(3)]
        ring = [
            (dist.isend, numbers(r).repeat(1 << 20), r + 1),
            (dist.irecv, numbers(9).repeat(1 << 20), r - 1),
        ]
        for work in dist.batch_isend_irecv(
            [dist.P2POp(f, x, peer % 3, group) for f, x, peer in ring]
        ):
            work.wait()
        assert ring[1][1].unique().tolist() == [(r - 1) % 3]
    assert seen >= {"all_reduce", "broadcast", "reduce", "scatter", "all_to_all_single"}


@pytest.mark.parametrize("async_op", [False, True])
def test_every_call(ranks, async_op):
    ranks(3).run(every_call, async_op)


def overlapping():
    """Rank 1 joins only once rank 0's call has returned."""
    with ours() as (group, _):
        dist.all_reduce(x := numbers(1), group=group)
        assert (x * 2).item() == 4  # loading this kernel later would wait for the running one
        if rank() == 1:
            dist.barrier()
        work = dist.all_reduce(x, group=group, async_op=True)
        if rank() == 0:
            assert (numbers(2) * 2).item() == 4 and not work.is_completed()
            dist.barrier()
        dist.all_reduce(x, group=group)  # which must follow it
        work.wait()
        if device() == "cuda":
            graph, _ = captured(lambda: dist.all_reduce(x, group=group, async_op=True).wait())
            graph.replay()
            x /= 2
        return x.item()


def test_async_calls_overlap_and_keep_their_order(ranks):
    assert ranks(2).run(overlapping) == [8, 8]


def with_a_mesh():
    from torch.distributed import _functional_collectives as functional
    from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard

    with ours() as (group, seen):
        mesh = DeviceMesh.from_group(group, device())
        partial = DTensor.from_local(numbers(1, 2, 3, 4).view(2, 2), mesh, [Partial()])
        rows = partial.redistribute(mesh, [Shard(0)])
        columns = rows.redistribute(mesh, [Shard(1)])
        assert columns.redistribute(mesh, [Replicate()]).to_local().tolist() == [[2, 4], [6, 8]]
        compiled = torch.compile(
            lambda x: functional.all_reduce(x, "sum", mesh), backend="aot_eager"
        )
        assert compiled(numbers(1)).item() == 2
    assert seen >= {"all_reduce", "reduce_scatter_tensor", "all_gather_into_tensor"}


def test_dtensor_and_functional_collectives(ranks):
    ranks(2).run(with_a_mesh)


def test_it_needs_no_import():
    program = """
import sys, torch, torch.distributed as dist
assert "commkit" not in sys.modules
dist.init_process_group("commkit", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(torch.ones(1))
print(dist.get_backend(), sys.modules["commkit"].available_backends(device="cpu"))
dist.destroy_process_group()
"""
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    printed = subprocess.check_output([sys.executable, "-c", program], text=True, env=env)
    assert printed == "commkit ['local', 'gloo']\n"


_worlds = itertools.count()


def sharded_tokens(backend, checkpoint, prompt, count):
    """In a world of this backend. Also returns how many calls commkit ran."""
    from transformers_tp import generate

    store = dist.PrefixStore(f"world {next(_worlds)}", dist.group.WORLD.get_group_store())
    own, ranks, local = (
        rank(),
        size(),
        torch.cuda.current_device() if device() == "cuda" else rank(),
    )
    dist.destroy_process_group()
    os.environ.update(RANK=str(own), LOCAL_RANK=str(local), WORLD_SIZE=str(ranks))
    dist.init_process_group(backend, store=store, rank=own, world_size=ranks)
    calls, real = [], eager.run
    with mock.patch.object(
        eager, "run", functools.wraps(real)(lambda *a: (calls.append(1), real(*a))[1])
    ):
        return *generate(checkpoint, prompt, count), len(calls)


@pytest.mark.gpu
def test_transformers_tensor_parallelism_on_the_gpu(tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_hidden_layers=30, **sizes, **heads)
    )
    model.save_pretrained(tmp_path)
    expected = model.generate(torch.tensor([[5, 6, 7]]), do_sample=False, max_new_tokens=12)
    with Ranks(3) as ranks:
        for tokens, _, calls in ranks.run(sharded_tokens, "commkit", str(tmp_path), [5, 6, 7], 12):
            assert tokens == expected[0, 3:].tolist() and calls >= 60 * 12
