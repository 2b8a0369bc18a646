"""The quantisers, with codes found by search and not by a conversion."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from commkit.fusions.quantisers import MXFP8, NVFP4, FP8PerGroup, FP8PerToken, FP8Static

T = TypeVar("T")
Quantised = tuple[Tensor, Tensor | None]


def by_class(value: object, table: dict[type, Callable[..., T]]) -> Callable[..., T]:
    for cls in type(value).__mro__:
        if cls in table:
            return table[cls]
    raise TypeError(f"expected one of {', '.join(cls.__name__ for cls in table)}, not {value!r}")


def _nearest(x: Tensor, magnitudes: Tensor, sign_bit: int) -> Tensor:
    """The code of the nearest magnitude, the even one at a tie. NaN gets all bits but the sign."""
    halfway = ((magnitudes[:-1] + magnitudes[1:]) / 2).to(x.device)
    low, high = (torch.bucketize(x.abs().contiguous(), halfway, right=r) for r in (False, True))
    codes = torch.where(low % 2 == 0, low, high) + sign_bit * x.signbit()
    return codes.masked_fill(x.isnan(), sign_bit - 1).to(torch.uint8)


def _e4m3(x: Tensor) -> Tensor:
    finite = torch.arange(127, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).float()
    return _nearest(x, finite, 128).view(torch.float8_e4m3fn)


def _over(x: Tensor | float, divisor: Tensor | float, like: Tensor) -> Tensor:
    """A correctly rounded fp32 quotient on any device: fp64 has over twice the precision."""
    a, b = (torch.as_tensor(v, dtype=torch.float32, device=like.device) for v in (x, divisor))
    return (a.double() / b.double()).float()


def _amax(x: Tensor, block: int) -> Tensor:
    return x.abs().reshape(len(x), x.shape[1] // block, block).max(-1).values


def _fp8_static(x: Tensor, quantiser: FP8Static) -> Quantised:
    return _e4m3(x * _over(1.0, quantiser.scale, x).reshape(())), None


def _fp8_scaled(x: Tensor, scale: Tensor) -> Quantised:
    return _e4m3(x / scale.repeat_interleave(x.shape[1] // scale.shape[1], 1)), scale


def _fp8_per_token(x: Tensor, quantiser: FP8PerToken) -> Quantised:
    return _fp8_scaled(x, _over(_amax(x, x.shape[1]), 448.0, x).clamp_min(1 / (448 * 512)))


def _ceil_log2(x: Tensor) -> Tensor:
    mantissa, exponent = torch.frexp(x.double())
    return exponent - (mantissa == 0.5).int()


def _fp8_per_group(x: Tensor, quantiser: FP8PerGroup) -> Quantised:
    scale = _over(_amax(x, quantiser.group_size), 448.0, x).clamp_min(1e-10)
    if quantiser.power_of_two:
        scale = torch.where(scale.isfinite(), _ceil_log2(scale).double().exp2().float(), scale)
    if quantiser.column_major:
        padded = scale.new_zeros((scale.shape[1], -(-len(x) // 4) * 4))
        scale = padded.T[: len(x)].copy_(scale)
    return _fp8_scaled(x, scale)


def _laid_out(scale: Tensor, layout: int) -> Tensor:
    """By the byte offsets of docs/fused-ops.md."""
    (rows, blocks), tile = scale.shape, (1, 128, 8)[layout]
    if tile == 1:
        return scale.reshape(-1)
    m, k = (torch.arange(n, device=scale.device) for n in (rows, blocks))
    quads, inner = -(-blocks // 4), m % 32 * 16 + m % 128 // 32 * 4 if tile == 128 else m % 8 * 4
    offsets = (m // tile * quads * tile * 4 + inner)[:, None] + k // 4 * tile * 4 + k % 4
    flat = offsets.new_zeros(-(-rows // tile) * tile * quads * 4, dtype=torch.uint8)
    flat[offsets] = scale.view(torch.uint8)
    return flat.view(scale.dtype)


def _nvfp4(x: Tensor, quantiser: NVFP4) -> Quantised:
    global_scale = _over(quantiser.global_scale, 1.0, x).reshape(())
    scale = _e4m3(global_scale * _over(_amax(x, 16), 6.0, x))
    stored = scale.float().repeat_interleave(16, 1)
    magnitudes = x.new_tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = _nearest(x * _over(global_scale, stored, x), magnitudes, 8) * (stored != 0)
    return codes[:, 0::2] + 16 * codes[:, 1::2], _laid_out(scale, quantiser.layout)


def _mxfp8(x: Tensor, quantiser: MXFP8) -> Quantised:
    amax = _amax(x, 32).double()
    exponent = (
        _ceil_log2(amax / 448).masked_fill(amax == 0, -127).masked_fill(~amax.isfinite(), 127)
    )
    exponent = exponent.clamp(-127, 127).double()
    scaled = x.double() * (-exponent).exp2().repeat_interleave(32, 1)
    return _e4m3(scaled.float()), _laid_out((exponent + 127).to(torch.uint8), quantiser.layout)


_QUANTISERS: dict[type, Callable[..., Quantised]] = {
    FP8Static: _fp8_static,
    FP8PerToken: _fp8_per_token,
    FP8PerGroup: _fp8_per_group,
    NVFP4: _nvfp4,
    MXFP8: _mxfp8,
}


def quantise(norm: Tensor, quantiser: object) -> Quantised:
    """The quantised rows of a [..., H] tensor, and their scales."""
    rows = norm.detach().float().reshape(-1, norm.shape[-1])
    quant, scale = by_class(quantiser, _QUANTISERS)(rows, quantiser)
    return quant.view(*norm.shape[:-1], quant.shape[1]), scale
