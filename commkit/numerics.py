"""The arithmetic of one rank, in plain torch: the reference, and the path for CPU tensors."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from commkit.call import NVFP4_BLOCK, SCALE_TILE_ROWS, round_up
from commkit.fusion import NVFP4, FP8PerGroup, FP8PerToken, FP8Static, Moe, MoeReduce, Quantiser

E4M3 = torch.float8_e4m3fn
_E4M3_MAX, _E2M1_MAX = 448.0, 6.0
# Halfway between neighbouring e2m1 magnitudes; a tie goes to the even code.
_E2M1_TIES = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
_COMBINE: dict[str, Callable[..., Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
REDUCE_OPS = tuple(_COMBINE)
_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)
# torch has no arithmetic on these, but it has on their signed twins.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def can_reduce(dtype: torch.dtype, op: str) -> bool:
    if dtype == torch.bool or dtype in _SIGNED:
        return op != "AVG"
    if dtype.is_complex:
        return op in ("SUM", "AVG", "PRODUCT")
    if dtype.is_floating_point:
        return not op.startswith("B") and dtype != torch.float4_e2m1fn_x2
    return dtype in _INTEGERS


@torch.no_grad()
def reduce_in_order(terms: Sequence[Tensor], op: str = "SUM") -> Tensor:
    """Floats below fp32 are combined in fp32 and rounded once; all else in its own type."""
    dtype = terms[0].dtype
    if signed := _SIGNED.get(dtype):
        flip = torch.iinfo(signed).min if op in ("MIN", "MAX") else 0  # keeps the order
        return (reduce_in_order([x.view(signed) ^ flip for x in terms], op) ^ flip).view(dtype)
    wide = torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype
    total = terms[0].to(wide, copy=True)
    if op in ("SUM", "AVG") and (dtype.is_floating_point or dtype.is_complex):
        total += 0.0  # the sum starts at +0, so it is never -0
    for term in terms[1:]:
        _COMBINE[op](total, term.to(wide), out=total)
    if op == "AVG":
        whole = not (dtype.is_floating_point or dtype.is_complex)
        total = total.div(len(terms), rounding_mode="trunc" if whole else None)
    return total.to(dtype)


def combine_experts(moe: Moe, shared: Tensor | None) -> Tensor:
    if isinstance(moe, MoeReduce):
        table = moe.expert_outputs
        total = table.new_zeros(table.shape[1:], dtype=torch.float32)
        for rows, scales in zip(table, moe.scales, strict=True):
            total += scales.float()[:, None] * rows.float()
    else:
        table = moe.expert_rows
        total = table.new_zeros((len(moe.indices), table.shape[1]), dtype=torch.float32)
        readable = table if len(table) else table.new_zeros((1, table.shape[1]))
        for index, weight in zip(moe.indices.T, moe.weights.T, strict=True):
            exists = (index >= 0) & (index < len(table))
            term = weight.float()[:, None] * readable[index * exists].float()
            otherwise = torch.where(index == -1, 0.0, torch.nan)
            total += torch.where(exists[:, None], term, otherwise[:, None])
        total *= moe.routed_scale
    return (total if shared is None else total + shared.float()).to(table.dtype)


def add_residual(reduced: Tensor, add_in: Tensor | None, residual: Tensor | None) -> Tensor:
    total = reduced.float()
    for term in (add_in, residual):
        if term is not None:
            total = total + term.float()
    return total.to(reduced.dtype)


def sum_of_squares(x: Tensor) -> Tensor:
    """In fp64, so that the order in which torch adds does not show in fp32."""
    return x.double().square().sum(-1, keepdim=True)


def scale_rows(
    x: Tensor, mean_square: Tensor, weight: Tensor, eps: float, bias: float = 0.0
) -> Tensor:
    inverse_rms = (mean_square + eps).rsqrt().float()
    return (x.float() * inverse_rms * (bias + weight.float())).to(x.dtype)


def rms_norm(x: Tensor, weight: Tensor, eps: float, bias: float) -> Tensor:
    return scale_rows(x, sum_of_squares(x) / x.shape[-1], weight, eps, bias)


def _scalar(value: float | Tensor, like: Tensor) -> Tensor:
    """As a tensor: on a GPU, torch divides by a Python number with a rounded reciprocal."""
    if isinstance(value, Tensor):
        return value.to(like.device, torch.float32).reshape(())
    return like.new_full((), value, dtype=torch.float32)


def _e4m3(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), torch.nan, x.clamp(-_E4M3_MAX, _E4M3_MAX)).to(E4M3)


def _e2m1(x: Tensor) -> Tensor:
    magnitude, codes = x.abs(), x.signbit().to(torch.uint8) << 3
    for code, tie in enumerate(_E2M1_TIES):
        codes += magnitude >= tie if code % 2 else magnitude > tie
    return codes.masked_fill(x.isnan(), 7)


def _fp8_in_groups(x: Tensor, size: int, floor: float, power_of_two: bool) -> tuple[Tensor, Tensor]:
    groups = x.unflatten(1, (x.shape[1] // size, size))
    scale = (groups.abs().amax(-1) / _scalar(_E4M3_MAX, x)).clamp(min=floor)
    if power_of_two:
        raised = ((scale.view(torch.int32) + 0x007FFFFF) & 0x7F800000).view(torch.float32)
        scale = torch.where(scale.isnan(), scale, raised)
    return _e4m3(groups / scale[..., None]).flatten(1), scale


def _nvfp4(x: Tensor, quantiser: NVFP4) -> tuple[Tensor, Tensor]:
    global_scale = _scalar(quantiser.global_scale, x)
    blocks = x.unflatten(1, (x.shape[1] // NVFP4_BLOCK, NVFP4_BLOCK))
    scale = _e4m3(global_scale * (blocks.abs().amax(-1) / _scalar(_E2M1_MAX, x)))
    stored = scale.float()[..., None]
    codes = _e2m1(blocks * (global_scale / stored)).masked_fill(stored == 0, 0).flatten(1)
    packed = codes[:, 0::2] | codes[:, 1::2] << 4

    tile = SCALE_TILE_ROWS[quantiser.layout]
    if tile == 1:
        return packed, scale.flatten()
    rows, columns = round_up(scale.shape[0], tile), round_up(scale.shape[1], 4)
    padded = x.new_zeros((rows, columns), dtype=torch.uint8)
    padded[: scale.shape[0], : scale.shape[1]] = scale.view(torch.uint8)
    band = min(tile, 32)
    tiles = padded.view(rows // tile, tile // band, band, columns // 4, 4)
    return packed, tiles.permute(0, 3, 2, 1, 4).flatten().view(E4M3)


def column_major_scales(rows: int, groups: int, like: Tensor) -> Tensor:
    strides = (1, round_up(rows, 4))
    return like.new_empty_strided((rows, groups), strides, dtype=torch.float32)


def quantise(norm: Tensor, quantiser: Quantiser) -> tuple[Tensor, Tensor | None]:
    """The quantised rows of a [T, H] tensor, and their scales."""
    x = norm.float()
    if isinstance(quantiser, FP8Static):
        return _e4m3(x * (_scalar(1.0, x) / _scalar(quantiser.scale, x))), None
    if isinstance(quantiser, FP8PerToken):
        return _fp8_in_groups(x, x.shape[1], 1 / (_E4M3_MAX * 512), False)
    if isinstance(quantiser, FP8PerGroup):
        quant, scale = _fp8_in_groups(x, quantiser.group_size, 1e-10, quantiser.power_of_two)
        if quantiser.column_major:
            scale = column_major_scales(len(x), scale.shape[1], x).copy_(scale)
        return quant, scale
    return _nvfp4(x, quantiser)
