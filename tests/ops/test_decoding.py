"""merge_attention, sharded_argmax and the gather of a tuple, against what torch itself gives."""

import math

import pytest
import torch
from helpers import argmax_edges, device, rank, size

import commkit


def attention(q, k, v):
    scores = torch.einsum("thd,shd->ths", q, k)
    return torch.einsum("ths,shd->thd", scores.softmax(-1), v), scores.logsumexp(-1)


def split_context():
    torch.manual_seed(0)
    q, k, v = (torch.randn(n, 6, 16).to(device()) for n in (4, 30, 30))
    own = attention(q, *(x.split([21, 0, 9])[rank()] for x in (k, v)))
    own = own[0].masked_fill(own[1].isneginf()[..., None], torch.nan), own[1]
    whole = attention(q, k, v)
    torch.testing.assert_close(commkit.merge_attention(*own), whole)
    heads = tuple(x[:, 2 * rank() : 2 * rank() + 2] for x in whole)
    torch.testing.assert_close(commkit.merge_attention(*own, scatter_heads=True), heads)
    output, lse = commkit.merge_attention(q * torch.nan, torch.full_like(own[1], -math.inf))
    return output.unique().tolist(), lse.unique().tolist()


def test_merged_attention_is_attention_over_the_whole_context(ranks):
    assert ranks(3).run(split_context) == [([0], [-math.inf])] * 3


def marked_with_plus_infinity():
    output = torch.full((1, 1, 8), [2.0, 0.0, 4.0][rank()], device=device())
    lse = torch.full((1, 1), [1.5, math.inf, 1.5][rank()], device=device())
    return commkit.merge_attention(output, lse)[0].unique().tolist()


def test_a_rank_without_keys_may_say_so_as_flash_attention_does(ranks):
    assert ranks(3).run(marked_with_plus_infinity) == [[3]] * 3


def argmax_of_edges():
    problem = argmax_edges(device())
    values, indices = problem.run(rank())
    return str(values.tolist()), indices.tolist()


def test_argmax_on_ties_zeros_infinities_and_nans(ranks):
    assert ranks(3).run(argmax_of_edges) == [("[7.0, -0.0, -inf, nan, inf]", [1, 0, 0, 2, 3])] * 3


def gather_of_a_tuple():
    counts, own = [2, 1], [[1, 2], [3]][rank()]
    tensors = tuple(torch.tensor(own, device=device()).to(t) for t in (torch.bfloat16, torch.int64))
    given = torch.zeros(6, dtype=torch.int64, device=device())[::2]
    new, filled = commkit.token_all_gather(tensors, None, counts, out=(None, given))
    assert filled is given and new.dtype == torch.bfloat16
    return new.tolist(), given.tolist()


def test_a_tuple_is_gathered(ranks):
    assert ranks(2).run(gather_of_a_tuple) == [([1, 2, 3], [1, 2, 3])] * 2


def mistakes():
    x, counts = torch.ones(2, 3, 8), [2] * size()
    q, k = x[0, :, :6], x[0, :, 4:]
    for text, mistake in {
        "lse must have shape": lambda: commkit.merge_attention(x, x),
        "lse must have dtype": lambda: commkit.merge_attention(x, x[..., 0].half()),
        "2 ranks do not divide": lambda: commkit.merge_attention(x, x[..., 0], scatter_heads=True),
        "logits must have shape": lambda: commkit.sharded_argmax(x, 0),
        "vocab_start must lie": lambda: commkit.sharded_argmax(x[0], -1),
        "overlap": lambda: commkit.fused_parallel_qknorm(q, k, q[0].clone(), k[0].clone()),
        "empty tuple": lambda: commkit.token_all_gather((), None, counts),
        r"tensor\[1\] has 3 rows": lambda: commkit.token_all_gather((x, x[0]), None, counts),
        r"tensor\[1\] must be a tensor": lambda: commkit.token_all_gather((x, None), None, counts),
        "tuple of 2 tensors": lambda: commkit.token_all_gather((x, x), None, counts, out=x),
    }.items():
        with pytest.raises((TypeError, ValueError), match=text):
            mistake()
    return [each.tolist() for each in commkit.sharded_argmax(x[0, :1, :0], 0)]


def test_mistakes_are_named_and_the_group_stays_usable(cpu):
    assert cpu(2).run(mistakes) == [[[-math.inf], [-1]]] * 2
