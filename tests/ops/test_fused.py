"""The forms of the fused norm, on values that are worked out in the tests."""

import pytest
import torch
from helpers import device, rank

import commkit
from commkit import FusedOutput, FusionOp, FusionParams, all_reduce_rms_norm


def rows(value, count=3, dtype=torch.bfloat16):
    return torch.full((count, 64), value, dtype=dtype, device=device())


def values(*tensors):
    return [x.unique().tolist() for x in tensors]


def literal_forms():
    x, weight = rows(rank() + 1), rows(5)[0]
    out = all_reduce_rms_norm(x, weight, eps=0)
    assert values(out.residual, out.norm) == [[3], [5]]
    wide = rows(257, dtype=torch.float32)[0]  # which bf16 does not hold
    out = all_reduce_rms_norm(x, wide, rows(-7), eps=0, weight_bias=-256)
    assert values(out.residual, out.norm) == [[-4], [-1]]

    given = {"residual": rows(2), "norm_weight": weight, "add_in": rows(4)[0], "eps": 0}
    params = FusionParams(FusionOp.RESIDUAL_RMS_NORM, inner_norm_weight=rows(10)[0], **given)
    out = commkit.fused_all_reduce(x, rank(), None, None, params)
    assert values(out.residual, out.norm) == [[16], [5]]

    given["residual"] = rows(2, (0, 3)[rank()])
    params = FusionParams(FusionOp.RS_RESIDUAL_RMS_NORM, scattered_num_tokens=[0, 3], **given)
    out = commkit.fused_reduce_scatter(x, rank(), None, None, params)
    assert values(out.residual, out.norm) == ([[9], [5]] if rank() else [[], []])


def test_each_form_on_literal_values(ranks):
    ranks(2).run(literal_forms)


def into_given_tensors(compiled):
    def layer(x, weight, residual, out):
        return all_reduce_rms_norm(x, weight, residual, eps=0, out=out)

    layer = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    weight, residual, norm = rows(5)[0], rows(1), rows(0)
    for total in (3, 5):  # the second call takes the remembered route
        out = layer(rows(1), weight, residual, FusedOutput(norm, residual))
        assert out.residual is residual and out.norm is norm
        assert values(residual, norm) == [[total], [5]]

    x, strided = rows(1), rows(0, 6)[::2]
    out = layer(x, weight, rows(1), FusedOutput(x, strided))
    assert values(x, strided, strided._base[1::2]) == [[5], [3], [0]]
    assert values(layer(rows(1), weight, None, FusedOutput(norm)).residual) == [[2]]


@pytest.mark.parametrize("compiled", [False, True])
def test_out_is_written_and_may_be_an_input(ranks, compiled):
    ranks(2).run(into_given_tensors, compiled)


def bad_outputs():
    x, weight, both = rows(1), rows(5)[0], rows(0)
    for out, text in (
        (FusedOutput(both, both), "out.residual and out.norm overlap"),
        (FusedOutput(rows(0, 4)), r"out.norm must have shape \[3, 64\]"),
        (FusedOutput(quant=both), "out.quant is given, but this call makes only norm, residual"),
        (FusedOutput(both[0].expand(3, 64)), "must not be an expanded view"),
        (both, "out must be a FusedOutput, not Tensor"),
    ):
        with pytest.raises((TypeError, ValueError), match=text):
            all_reduce_rms_norm(x, weight, out=out)
    assert values(both, commkit.all_reduce(x)) == [[0], [2]]


def outputs_of_one_signature():
    """Where they lie is looked at in every call."""
    x, weight, residual, memory = rows(1), rows(5)[0], rows(1), rows(1, 4)

    def norm(out, x=x, weight=weight, residual=residual):
        out = all_reduce_rms_norm(x, weight, residual, eps=0, out=FusedOutput(*out))
        return values(out.norm, out.residual)

    assert norm((rows(0), rows(0))) == [[5], [3]]
    assert norm((rows(0), memory[1:]), residual=memory[:3]) == [[5], [3]]
    assert norm((rows(0), memory[:3]), x=memory.fill_(1)[1:]) == [[5], [3]]
    assert norm((rows(0), memory[:3]), weight=memory.fill_(5)[2]) == [[5], [3]]
    with pytest.raises(ValueError, match="overlap"):
        norm((memory[:3], memory[1:]))
    with torch.inference_mode():
        frozen = rows(0)
    with pytest.raises(ValueError, match="inference mode"):
        norm((frozen, rows(0)))


def test_a_remembered_route_minds_overlaps(ranks):
    ranks(2).run(outputs_of_one_signature)


def test_a_bad_out_is_named_before_anything_is_sent(cpu):
    cpu(2).run(bad_outputs)


def q_and_k_that_overlap():
    qkv = rows(1)
    with pytest.raises(ValueError, match="k and q overlap"):
        commkit.fused_parallel_qknorm(qkv[:, :32], qkv[:, 16:48], qkv[0, :32], qkv[0, :32])
    weight = rows(3)[0, :32]
    commkit.fused_parallel_qknorm(qkv[:, :32], qkv[:, 32:], weight, weight, eps=0)
    return values(qkv)


def test_q_and_k_may_be_neighbours_and_must_not_overlap(ranks):
    assert ranks(2).run(q_and_k_that_overlap) == [[[3]]] * 2
