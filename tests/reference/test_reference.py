"""The reference against values worked out from the contract."""

import pytest
import torch

from commkit import (
    MXFP8,
    NVFP4,
    FP8PerGroup,
    FP8PerToken,
    FP8Static,
    FusionOp,
    FusionParams,
    MoeFinalize,
    ScaleLayout,
    reference,
)
from commkit.cases.case import Case
from commkit.cases.problem import Problem


def test_the_sum_is_in_rank_order_from_zero():
    assert reference.all_reduce([torch.tensor(x) for x in (2.0**24, 1.0, 1.0)]) == 2**24
    assert reference.all_reduce([torch.tensor(x) for x in (1.0, 1.0, 2.0**24)]) == 2**24 + 2
    assert not reference.all_reduce([torch.tensor(-0.0)] * 2).signbit()


def test_residual_norm_with_moe():
    rows = torch.tensor([[1.0, 2.0], [100.0, 100.0]])
    moe = MoeFinalize(
        rows, torch.tensor([[0, -1]]), torch.tensor([[0.5, torch.nan]]), routed_scale=2.0
    )
    params = FusionParams(
        FusionOp.RESIDUAL_RMS_NORM,
        residual=torch.tensor([[-1.0, 3.0]]),
        norm_weight=torch.tensor([4.0, 9.0]),
        weight_bias=1.0,
        eps=0.0,
        moe=moe,
    )
    out = reference.fused_all_reduce([None, None], [params] * 2)[0]
    assert out.residual.tolist() == [[1.0, 7.0]]
    assert out.norm.tolist() == [pytest.approx([1.0, 14.0])]


def test_fp8():
    x = torch.tensor([[896.0, -34.0, 0.0, 3.0], [0.0] * 4])
    assert reference.quantise(x, FP8Static(0.5))[0].float()[0].tolist() == [448, -64, 0, 6]
    quant, scale = reference.quantise(x, FP8PerToken())
    assert quant.float()[0].tolist() == [448, -16, 0, 1.5]
    assert scale.flatten().tolist() == pytest.approx([2, 1 / (448 * 512)])
    _, scale = reference.quantise(x, FP8PerGroup(2, power_of_two=True, column_major=True))
    assert (scale.tolist(), scale.stride()) == ([[2, 2**-7], [2**-33] * 2], (1, 4))


def test_mxfp8():
    x = torch.zeros(1, 160)
    x[0, ::32], x[0, 1] = torch.tensor([448.0, 448.5, 0.0, 1e-40, torch.inf]), -3.0
    quant, scale = reference.quantise(x, MXFP8())
    assert scale.tolist() == [127, 128, 0, 0, 254] and scale.dtype == torch.uint8
    assert quant.float()[0, [0, 1, 32, 64, 128]].tolist() == [448, -3, 224, 0, 448]


def test_fp4_ties_go_to_even_codes():
    x = torch.tensor(
        [[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6, -0.5, -6, 0.26, 5.01, 0, 0, 0, 0] + [0] * 16]
    )
    quant, scale = reference.quantise(x, NVFP4(1.0))
    assert quant[0].tolist() == [0x20, 0x42, 0x64, 0x76, 0xF9, 0x71] + [0] * 10
    assert scale.float().tolist() == [1, 0]


@pytest.mark.parametrize(
    ("layout", "size", "offset"),
    [
        (ScaleLayout.LINEAR, 130 * 5, lambda m, k: m * 5 + k),
        (
            ScaleLayout.SWIZZLED_128x4,
            256 * 8,
            lambda m, k: m // 128 * 1024 + k // 4 * 512 + m % 32 * 16 + m % 128 // 32 * 4 + k % 4,
        ),
        (
            ScaleLayout.SWIZZLED_8x4,
            136 * 8,
            lambda m, k: m // 8 * 64 + k // 4 * 32 + m % 8 * 4 + k % 4,
        ),
    ],
)
def test_fp4_scale_layouts(layout, size, offset):
    scales = torch.randint(1, 16, (130, 5), generator=torch.Generator().manual_seed(0)).float()
    expected = torch.zeros(size)
    expected[offset(torch.arange(130)[:, None], torch.arange(5))] = scales
    _, scale = reference.quantise(6 * scales.repeat_interleave(16, 1), NVFP4(1.0, layout))
    assert torch.equal(scale.float(), expected)


@pytest.mark.parametrize(("field", "steps"), [("residual", 1), ("norm", 2), ("scale", 1)])
def test_the_checker_refuses_the_smallest_error_outside_the_contract(field, steps):
    problem = Problem(Case("fused_all_reduce", (2, 64), quant=FP8PerToken()), 2, "cpu")
    problem.check(0, result := problem.expected(0))
    getattr(result, field).view(torch.int16)[1, 0] += steps
    with pytest.raises(AssertionError, match=field):
        problem.check(0, result)


def test_the_parts_of_a_complex_sum_stay_apart():
    terms = [torch.tensor([1 + 2j]), torch.tensor([complex(torch.inf, 3)])]
    assert reference.all_reduce(terms).item() == complex(torch.inf, 5)
