"""moe_dispatch and moe_combine, on values that are worked out in the tests."""

import math
from unittest import mock

import expert_parallel
import pytest
import torch
from helpers import configured, device, rank

import commkit
from commkit import Dispatched, FP8PerGroup, moe_combine, moe_dispatch
from commkit.backends.shm_memory import SharedMemory
from commkit.cases.comparisons import require_same_bits

# Of 5 experts, rank 0 holds 0 and 1, rank 1 holds 2 and 3, and rank 2 holds 4.
IDS = [[[0, 1], [4, 2], [-1, -1]], [], [[3, 5], [-1, 3]]]
SIZES = {"num_experts": 5, "max_tokens": 3}


def own_tokens(width=8):
    """Token t of rank r holds 10 r + t + 1."""
    ids = torch.tensor(IDS[rank()], dtype=torch.int64, device=device()).view(-1, 2)
    values = 10.0 * rank() + torch.arange(len(ids), device=device()) + 1
    return values[:, None].repeat(1, width).bfloat16(), ids, ids.float() / 8


def round_trip(x, ids, weights, out=None):
    got = moe_dispatch(x, ids, weights, **SIZES, out=out)
    delivered = (got.expert_ids >= 0).any(1, keepdim=True)
    return got, moe_combine(torch.where(delivered, got.tensor * (rank() + 1), torch.nan), got)


def literal(compiled):
    torch._dynamo.reset()
    run = torch.compile(round_trip, fullgraph=True, dynamic=True) if compiled else round_trip
    got, combined = run(*own_tokens())
    rows = (got.expert_ids >= 0).any(1).nonzero()[:, 0]
    assert torch.equal(got.weights[rows] * 8, got.expert_ids[rows].float())
    assert (got.expert_ids == -1).all(1).sum() == 9 - len(rows)
    delivered = dict(zip(rows.tolist(), got.tensor[rows, 0].tolist(), strict=True))
    return delivered, ["nan" if math.isnan(x) else x for x in combined[:, 0].tolist()]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_round_trip_with_an_idle_rank_and_a_bad_id(ranks, compiled):
    assert ranks(3).run(literal, compiled) == [
        ({0: 1}, [1, 2 * 2 + 2 * 3, 0]),
        ({1: 2, 7: 22}, []),
        ({1: 2}, ["nan", 22 * 2]),
    ]


def by_expert(x, ids, weights, out=None):
    """Expert e multiplies by e + 1."""
    got = moe_dispatch(x, ids, weights, **SIZES, by_expert=True, out=out)
    return got, moe_combine(got.tensor * (got.expert_ids + 1), got)


def literal_by_expert(compiled):
    torch._dynamo.reset()
    run = torch.compile(by_expert, fullgraph=True, dynamic=True) if compiled else by_expert
    x, ids, _ = own_tokens()
    if rank() == 2:
        ids[0, 1] = 3  # named twice
    got, combined = run(x, ids, torch.tensor([0.5, 2], device=device()).repeat(len(x), 1))
    used = int(got.offsets[-1])
    assert (got.expert_ids[used:] == -1).all() and len(got.tensor) == [18, 18, 9][rank()]
    columns = got.expert_ids[:used, 0], got.tensor[:used, 0], got.weights[:used, 0]
    rows = list(zip(*(column.tolist() for column in columns), strict=True))
    return rows, got.offsets.tolist(), combined[:, 0].tolist()


@pytest.mark.parametrize("compiled", [False, True])
def test_rows_by_expert(ranks, compiled):
    assert ranks(3).run(literal_by_expert, compiled) == [
        ([(0, 1, 0.5), (1, 1, 2)], [1, 2], [0.5 + 2 * 2, 2 * (0.5 * 5 + 2 * 3), 0]),
        ([(2, 2, 2), (3, 21, 2.5), (3, 22, 2)], [1, 3], []),
        ([(4, 2, 0.5)], [1], [21 * 4 * 2.5, 22 * 4 * 2]),
    ]


def by_expert_into_larger_tensors():
    x, ids, _ = own_tokens()
    out = Dispatched(x.new_zeros((40, 8)), ids.new_zeros((40, 1), dtype=torch.int32))
    got, combined = by_expert(x, ids, None, out)
    assert got.tensor is out.tensor and (out.expert_ids[int(got.offsets[-1]) :] == -1).all()
    return combined[:, 0].nan_to_num(-1).tolist()


def test_an_out_by_expert_may_be_larger_and_weights_default_to_one(ranks):
    assert ranks(3).run(by_expert_into_larger_tensors) == [[3, 16, 0], [], [-1, 88]]


def with_a_scale_in_a_tensor():
    x, ids, _ = own_tokens(32)
    scale, quantisers = torch.tensor(4.0, device=device()), (commkit.FP8Static, commkit.NVFP4)
    for kind in quantisers:
        given, plain = (moe_dispatch(x, ids, **SIZES, quant=kind(each)) for each in (scale, 4.0))
        rows = (plain.expert_ids >= 0).any(1)
        require_same_bits(kind.__name__, given.tensor[rows], plain.tensor[rows])


def test_a_quantisers_scale_may_be_a_tensor(ranks):
    ranks(3).run(with_a_scale_in_a_tensor)


def bytes_sent():
    """Through shm, for one token and up to 4,096."""
    sizes, bind = [], SharedMemory.bind

    def noting(memory, call, kind, nbytes):
        run = bind(memory, call, kind, nbytes)
        return lambda *operands: (sizes.extend(nbytes), run(*operands))

    with configured(), mock.patch.object(SharedMemory, "bind", noting):
        x, ids = torch.ones(1, 64), torch.tensor([[0, 1]])
        commkit.all_reduce(x)
        sizes.clear()
        got = moe_dispatch(x, ids, num_experts=2, max_tokens=4096, by_expert=True)
        assert torch.equal(moe_combine(got.tensor, got), 2 * x)
    return sum(sizes)


def test_on_the_cpu_only_tokens_travel(cpu):
    assert all(0 < nbytes < 2000 for nbytes in cpu(2).run(bytes_sent))


def two_at_once_into_given_tensors():
    x, ids, weights = own_tokens()
    out = Dispatched(commkit.empty((9, 8), x.dtype), commkit.empty((9, 2), torch.int32))
    first = moe_dispatch(x, ids, **SIZES, out=out)
    second = moe_dispatch(
        -x, torch.zeros_like(ids), weights, (0, 1, 2), num_experts=1, max_tokens=4
    )
    assert first.tensor is out.tensor and first.expert_ids is out.expert_ids
    out.expert_ids.fill_(-1)  # as an engine does that turns them into local ids
    assert torch.equal(moe_combine(second.tensor, second), -x)
    assert moe_combine(out.tensor, out, out=x) is x
    return x[:, 0].nan_to_num(-1).tolist()


def test_two_dispatches_are_alive_at_once(ranks):
    assert ranks(3).run(two_at_once_into_given_tensors) == [[1, 4, 0], [], [-1, 22]]


def quantised_by_columns():
    x, ids, _ = own_tokens(256)
    got = moe_dispatch(x, ids, **SIZES, quant=FP8PerGroup(column_major=True))
    rows = (got.expert_ids >= 0).any(1)
    assert got.scale.stride() == (1, 12) and (got.tensor.float()[rows] == 448).all()
    sent = torch.tensor([[1.0], [2.0, 22.0], [2.0]][rank()])
    require_same_bits("scales", got.scale[rows, 1].cpu(), sent / torch.tensor(448.0))


def test_scales_take_the_layout_that_was_asked_for(ranks):
    ranks(3).run(quantised_by_columns)


def new_sizes():
    torch._dynamo.reset()

    def layer(x, ids, most):
        got = moe_dispatch(x, ids, num_experts=2, max_tokens=most)
        return moe_combine(got.tensor, got)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 9, 40):
        x = torch.randn(tokens + rank(), 16, device=device())
        ids = torch.arange(2, device=device()).repeat(len(x), 1)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert torch.equal(compiled(x, ids, tokens + 3), 2 * x)


def test_new_token_counts_do_not_recompile(ranks):
    ranks(2).run(new_sizes)


def mistakes():
    x, ids = torch.ones(2, 8), torch.zeros(2, 3, dtype=torch.int32)
    got = moe_dispatch(x, ids, **SIZES)
    for text, changes in {
        "max_tokens is 1, but tensor has 2": {"max_tokens": 1},
        "num_experts must lie": {"num_experts": 0},
        "num_experts must be an integer": {"num_experts": 5.0},
        "expert_ids must have dtype": {"expert_ids": ids.float()},
        "expert_ids must have 1 to 32": {"expert_ids": ids.repeat(1, 11)},
        "weights must have shape": {"weights": x},
        "scale has no meaning": {"scale": x, "quant": FP8PerGroup(8)},
        "quant must be a quantiser": {"quant": "fp8"},
        "quant.layout must be LINEAR": {"quant": commkit.MXFP8(commkit.ScaleLayout.SWIZZLED_8x4)},
        "only by_expert=True makes": {"out": Dispatched(got.tensor, got.expert_ids, offsets=ids)},
        r"at least W \* max_tokens": {"by_expert": True, "out": Dispatched(x, ids)},
        "out must be a Dispatched": {"out": x},
        "out.expert_ids must have shape": {"out": Dispatched(got.tensor, ids)},
        "out.scale is given": {"out": Dispatched(got.tensor, got.expert_ids, None, x)},
    }.items():
        with pytest.raises((TypeError, ValueError), match=text):
            moe_dispatch(**{"tensor": x, "expert_ids": ids, **SIZES, **changes})
    with pytest.raises(ValueError, match=r"expert_output must have shape \[6, H\]"):
        moe_combine(x, got)
    with pytest.raises(ValueError, match="must have come from moe_dispatch"):
        moe_combine(got.tensor, Dispatched(got.tensor, got.expert_ids))
    assert torch.equal(moe_combine(got.tensor, got), x)
    assert moe_combine(x[:0], moe_dispatch(x[:0], ids[:0], num_experts=1, max_tokens=0)).shape == (
        0,
        8,
    )


def test_mistakes_are_named_and_the_group_stays_usable(cpu):
    cpu(2).run(mistakes)


def large_results():
    def dispatched(value):
        x, ids = torch.full((1, 512), value), torch.arange(2)[None]
        return moe_dispatch(x, ids, num_experts=2, max_tokens=512).tensor

    row = dispatched(1.0)[0]
    second = dispatched(2.0)
    assert (row.unique().item(), second[0].unique().item()) == (1, 2)
    address = second.data_ptr()
    del second
    _taking_its_place = torch.empty(1024, 512)
    assert dispatched(3.0).data_ptr() == address
    assert row.unique().item() == 1


def test_a_large_result_is_reused_only_once_dropped(cpu):
    cpu(2).run(large_results)


def test_the_example_equals_the_unsharded_layer(ranks):
    assert ranks(3).run(expert_parallel.compare) == [0, 11, 22]
