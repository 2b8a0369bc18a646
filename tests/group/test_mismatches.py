"""Ranks that make different calls get an error, on CPU and CUDA tensors."""

import pytest
import torch
import torch.distributed as dist
from helpers import captured, configured, device, full, rank

import commkit


def rows(count, width=64, dtype=torch.bfloat16):
    return torch.ones(count, width, dtype=dtype, device=device())


def own(*choices):
    return choices[rank()]


def own_dtype():
    return own(torch.bfloat16, torch.float16)


def another_op():
    own(commkit.all_reduce, commkit.all_gather)(rows(2))


def another_dtype():
    commkit.all_reduce(rows(2, dtype=own_dtype()))


def another_width():
    commkit.all_gather(rows(4, own(102, 101)))


def another_fusion():
    commkit.all_reduce_rms_norm(rows(2), full(1), quant=own(None, commkit.FP8PerToken()))


def no_rows_against_some():
    commkit.all_reduce(rows(own(0, 1)))
    commkit.all_reduce(rows(1))


def another_reduction():
    commkit.all_reduce(rows(2), op=own(dist.ReduceOp.MAX, dist.ReduceOp.MIN))


def dispatch(experts=8, dtype=torch.bfloat16):
    ids = torch.zeros(2, 2, dtype=torch.int32, device=device())
    commkit.moe_dispatch(rows(2, dtype=dtype), ids, None, num_experts=experts, max_tokens=2)


def other_experts():
    dispatch(experts=own(4, 8))


def a_dispatch_of_another_dtype():
    dispatch(dtype=own_dtype())


def a_merge_of_another_dtype():
    output = rows(4, dtype=own_dtype()).view(2, 2, 64)
    commkit.merge_attention(output, rows(2, 2, torch.float32))


def a_tuple_of_another_dtype():
    commkit.token_all_gather((rows(1, dtype=own_dtype()), rows(1)), None, (1, 1))


def two_roots():
    commkit.broadcast(rows(1), rank())
    commkit.all_reduce(rows(1))


def error_of(calls):
    with configured(timeout=20):
        commkit.all_reduce(rows(1))
        with pytest.raises(commkit.MismatchError) as caught:
            calls()
            commkit.synchronize()
        dist.barrier()
    return str(caught.value)


@pytest.mark.parametrize(
    "calls",
    [
        another_op,
        another_dtype,
        another_fusion,
        no_rows_against_some,
        other_experts,
        a_dispatch_of_another_dtype,
        a_merge_of_another_dtype,
        a_tuple_of_another_dtype,
        two_roots,
    ],
)
def test_every_rank_is_told(ranks, calls):
    assert all("different calls" in error for error in ranks(2).run(error_of, calls))


def test_another_reduction_on_shm(cpu):
    assert "op=MAX); rank 1: " in cpu(2).run(error_of, another_reduction)[0]


def test_the_error_has_the_callers_function_and_shape(ranks):
    errors = ranks(2).run(error_of, another_width)
    assert "all_gather([4, 102], torch.bfloat16" in errors[0]
    assert "all_gather([4, 101], torch.bfloat16" in errors[1]


def on_triton():
    commkit.all_reduce(rows(2, dtype=own_dtype()), backend="triton_rsag")


@pytest.mark.gpu
def test_on_triton(gpu):
    assert all("different calls" in error for error in gpu(2).run(error_of, on_triton))


def replayed(backend):
    with configured(timeout=20):
        xs = rows(8), rows(8, dtype=torch.float16)
        for x in xs:
            commkit.all_reduce(x, backend=backend)
        graph, out = captured(lambda: commkit.all_reduce(xs[rank()], backend=backend))
        graph.replay()
        with pytest.raises(commkit.MismatchError) as caught:
            commkit.synchronize()
        dist.barrier()
        return out.isnan().all().item(), str(caught.value)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "backend", ["ipc:one_shot", "ipc:two_shot", "ipc:staged", "pinned:one_shot", "pinned:copies"]
)
def test_in_a_graph(gpu, backend):
    outcomes = gpu(2).run(replayed, backend)
    assert all(is_poisoned for is_poisoned, _ in outcomes)
    both = "rank 0: all_reduce([8, 64], torch.bfloat16); rank 1: all_reduce([8, 64], torch.float16)"
    assert any(both in error for _, error in outcomes), outcomes
