"""Quantisers: what a fused op turns its norm into. docs/fused-ops.md defines their arithmetic."""

import math
from abc import ABC, abstractmethod
from ctypes import Structure
from dataclasses import dataclass
from enum import IntEnum
from typing import ClassVar

import torch
from torch import Tensor

from commkit.core.call import PACKET_BYTES, KernelPart
from commkit.core.checks import REAL_DTYPES, as_flag, check_number, check_tensor, whole_number
from commkit.core.op import Output
from commkit.core.records import record
from commkit.core.shapes import Shape, round_up

E4M3 = torch.float8_e4m3fn
_E4M3_MAX, _E2M1_MAX = 448.0, 6.0
# Halfway between neighbouring e2m1 magnitudes; a tie goes to the even code.
_E2M1_TIES = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


class ScaleLayout(IntEnum):
    """How block scales lie in memory."""

    LINEAR = 0
    SWIZZLED_128x4 = 1
    SWIZZLED_8x4 = 2


_TILE_ROWS = {ScaleLayout.LINEAR: 1, ScaleLayout.SWIZZLED_128x4: 128, ScaleLayout.SWIZZLED_8x4: 8}


class Quantiser(ABC):
    """The base of FP8Static, FP8PerToken, FP8PerGroup, NVFP4 and MXFP8."""

    outputs: ClassVar[tuple[str, ...]] = ("quant", "scale")  # the fields of FusedOutput it fills

    def split(self) -> tuple["Quantiser", Tensor | None]:
        """Itself without a tensor, and the scale that it was given as one."""
        return self, None

    def with_scale(self, scale: Tensor) -> "Quantiser":
        """Undoes `split`."""
        raise TypeError(f"{type(self).__name__} takes no scale")

    @abstractmethod
    def kernel_part(self, width: int, dtype: torch.dtype) -> KernelPart:
        """Raises if the quantiser does not fit rows of `width`."""

    def check_scale(self, device: torch.device) -> None:  # noqa: B027
        """Checks the scale that it was given, if it takes one."""

    @abstractmethod
    def describe(self, leading: Shape, width: int) -> tuple[Output, ...]:
        """Its outputs, for rows of this shape."""

    @abstractmethod
    def set_arguments(self, args: Structure, rows: int, width: int) -> None:
        """Sets the kernel's arguments that are no pointers."""

    @abstractmethod
    def in_torch(self, x: Tensor) -> tuple[Tensor, ...]:
        """Its outputs, for fp32 rows."""


def _check_scale(name: str, scale: object, device: torch.device) -> None:
    if not isinstance(scale, Tensor):
        check_number(name, scale)
    elif check_tensor(name, scale, dtypes=REAL_DTYPES, device=device).numel() != 1:
        raise ValueError(f"{name} must have one element, not shape {list(scale.shape)}")


def _as_fp32(scale: Tensor) -> Tensor:
    """Any other than a float stays as it is, for the checks to name."""
    return scale.float() if scale.dtype in REAL_DTYPES else scale


def _scalar(value: float | Tensor, like: Tensor) -> Tensor:
    """A tensor, since on a GPU torch divides by a Python number with a rounded reciprocal."""
    return value.reshape(()) if isinstance(value, Tensor) else like.new_full((), value)


def _e4m3(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), torch.nan, x.clamp(-_E4M3_MAX, _E4M3_MAX)).to(E4M3)


def _in_blocks(x: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Rows cut into blocks, and the largest magnitude of each."""
    blocks = x.unflatten(1, (x.shape[1] // size, size))
    return blocks, blocks.abs().amax(-1)


def _next_power_of_two(x: Tensor) -> Tensor:
    raised = ((x.view(torch.int32) + 0x007FFFFF) & 0x7F800000).view(torch.float32)
    return torch.where(x.isnan(), x, raised)


@record
@dataclass(frozen=True)
class FP8Static(Quantiser):
    """e4m3 with the caller's scale: a float, or a tensor of one element."""

    outputs = ("quant",)

    scale: float | Tensor

    def split(self) -> tuple[Quantiser, Tensor | None]:
        if isinstance(self.scale, Tensor):
            return FP8Static(1.0), _as_fp32(self.scale)
        return self, None

    def with_scale(self, scale: Tensor) -> Quantiser:
        return FP8Static(scale)

    def kernel_part(self, width: int, dtype: torch.dtype) -> KernelPart:
        return KernelPart("quant/fp8_static")

    def check_scale(self, device: torch.device) -> None:
        _check_scale("quant.scale", self.scale, device)

    def describe(self, leading: Shape, width: int) -> tuple[Output, ...]:
        return (Output((*leading, width), E4M3),)

    def set_arguments(self, args: Structure, rows: int, width: int) -> None:
        args.given_scale_value = self.scale

    def in_torch(self, x: Tensor) -> tuple[Tensor, ...]:
        return (_e4m3(x * (_scalar(1.0, x) / _scalar(self.scale, x))),)


@record
@dataclass(frozen=True)
class FP8PerToken(Quantiser):
    """e4m3 with one fp32 scale a row."""

    def kernel_part(self, width: int, dtype: torch.dtype) -> KernelPart:
        return KernelPart("quant/fp8_per_token")

    def describe(self, leading: Shape, width: int) -> tuple[Output, ...]:
        return Output((*leading, width), E4M3), Output((math.prod(leading), 1), torch.float32)

    def set_arguments(self, args: Structure, rows: int, width: int) -> None:
        pass

    def in_torch(self, x: Tensor) -> tuple[Tensor, ...]:
        scale = x.abs().amax(-1, keepdim=True) / _scalar(_E4M3_MAX, x)
        scale = scale.clamp(min=1 / (_E4M3_MAX * 512))
        return _e4m3(x / scale), scale


@record
@dataclass(frozen=True)
class FP8PerGroup(Quantiser):
    """e4m3 with one fp32 scale for each `group_size` columns."""

    group_size: int = 128
    power_of_two: bool = False
    column_major: bool = False

    def split(self) -> tuple[Quantiser, Tensor | None]:
        """Makes the checks that equal values would pass by, as 128.0 is equal to 128."""
        whole_number("quant.group_size", self.group_size)
        as_flag("quant.power_of_two", self.power_of_two)
        as_flag("quant.column_major", self.column_major)
        return self, None

    def kernel_part(self, width: int, dtype: torch.dtype) -> KernelPart:
        size = int(self.group_size)
        if size < 1 or width % size:
            raise ValueError(f"quant.group_size must divide the hidden size {width}, and is {size}")
        flags = ("kPowerOfTwo", bool(self.power_of_two)), ("kColumnMajor", bool(self.column_major))
        fits = size * dtype.itemsize / PACKET_BYTES in (1, 2, 4, 8, 16, 32)
        refusal = None if fits else f"a group of {size} is not 1, 2, 4 ... 32 packets"
        return KernelPart("quant/fp8_per_group", (("kGroup", size), *flags), refusal)

    def describe(self, leading: Shape, width: int) -> tuple[Output, ...]:
        scales = math.prod(leading), width // int(self.group_size)
        return Output((*leading, width), E4M3), Output(scales, torch.float32, self.column_major)

    def set_arguments(self, args: Structure, rows: int, width: int) -> None:
        args.quant_rows, args.groups = rows, width // self.group_size

    def in_torch(self, x: Tensor) -> tuple[Tensor, ...]:
        groups, amax = _in_blocks(x, self.group_size)
        scale = (amax / _scalar(_E4M3_MAX, x)).clamp(min=1e-10)
        scale = _next_power_of_two(scale) if self.power_of_two else scale
        return _e4m3(groups / scale[..., None]).flatten(1), scale


class _BlockScaled(Quantiser):
    """One byte of scale for each `block` columns, in a ScaleLayout."""

    format_name: ClassVar[str]
    block: ClassVar[int]
    layout: ScaleLayout

    def kernel_part(self, width: int, dtype: torch.dtype) -> KernelPart:
        if not isinstance(self.layout, int) or self.layout not in _TILE_ROWS:
            raise ValueError(f"quant.layout must be a ScaleLayout, not {self.layout!r}")
        name = self.format_name
        if width % self.block:
            raise ValueError(
                f"quant: {name}'s block of {self.block} must divide the hidden size {width}"
            )
        return KernelPart(f"quant/{name.lower()}", (("kScaleRows", _TILE_ROWS[self.layout]),))

    def set_arguments(self, args: Structure, rows: int, width: int) -> None:
        args.quant_rows, args.blocks = rows, width // self.block

    def _padded(self, rows: int, blocks: int) -> Shape:
        tile = _TILE_ROWS[self.layout]
        return round_up(rows, tile), round_up(blocks, 1 if tile == 1 else 4)

    def _scale_layout(self, leading: Shape, width: int, dtype: torch.dtype) -> Output:
        return Output((math.prod(self._padded(math.prod(leading), width // self.block)),), dtype)

    def _arranged(self, scale: Tensor) -> Tensor:
        tile = _TILE_ROWS[self.layout]
        if tile == 1:
            return scale.flatten()
        padded = scale.new_zeros(self._padded(*scale.shape), dtype=torch.uint8)
        padded[: scale.shape[0], : scale.shape[1]] = scale.view(torch.uint8)
        band = min(tile, 32)
        tiles = padded.view(len(padded) // tile, tile // band, band, padded.shape[1] // 4, 4)
        return tiles.permute(0, 3, 2, 1, 4).flatten().view(scale.dtype)


@record
@dataclass(frozen=True)
class NVFP4(_BlockScaled):
    """e2m1, two to a byte, with one e4m3 scale for each 16 columns."""

    format_name = "NVFP4"
    block = 16

    global_scale: float | Tensor
    layout: ScaleLayout = ScaleLayout.LINEAR

    def split(self) -> tuple[Quantiser, Tensor | None]:
        if isinstance(self.global_scale, Tensor):
            return NVFP4(1.0, self.layout), _as_fp32(self.global_scale)
        return self, None

    def with_scale(self, scale: Tensor) -> Quantiser:
        return NVFP4(scale, self.layout)

    def check_scale(self, device: torch.device) -> None:
        _check_scale("quant.global_scale", self.global_scale, device)

    def describe(self, leading: Shape, width: int) -> tuple[Output, ...]:
        return Output((*leading, width // 2), torch.uint8), self._scale_layout(leading, width, E4M3)

    def set_arguments(self, args: Structure, rows: int, width: int) -> None:
        super().set_arguments(args, rows, width)
        args.given_scale_value = self.global_scale

    def in_torch(self, x: Tensor) -> tuple[Tensor, ...]:
        global_scale, (blocks, amax) = _scalar(self.global_scale, x), _in_blocks(x, self.block)
        scale = _e4m3(global_scale * (amax / _scalar(_E2M1_MAX, x)))
        stored = scale.float()[..., None]
        scaled = blocks * (global_scale / stored)
        magnitude, codes = scaled.abs(), scaled.signbit().to(torch.uint8) << 3
        for code, tie in enumerate(_E2M1_TIES):
            codes += magnitude >= tie if code % 2 else magnitude > tie
        codes = codes.masked_fill(scaled.isnan(), 7).masked_fill(stored == 0, 0).flatten(1)
        return codes[:, 0::2] | codes[:, 1::2] << 4, self._arranged(scale)


@record
@dataclass(frozen=True)
class MXFP8(_BlockScaled):
    """e4m3 with one power of two for each 32 columns, stored as its exponent plus 127."""

    format_name = "MXFP8"
    block = 32

    layout: ScaleLayout = ScaleLayout.LINEAR

    def describe(self, leading: Shape, width: int) -> tuple[Output, ...]:
        return Output((*leading, width), E4M3), self._scale_layout(leading, width, torch.uint8)

    def in_torch(self, x: Tensor) -> tuple[Tensor, ...]:
        blocks, amax = _in_blocks(x, self.block)
        # 448 is 1.75 * 2^8, so a larger mantissa than that carries into the exponent.
        codes = (((amax.view(torch.int32) + 0x001FFFFF) >> 23) - 8).clamp(min=0)
        codes = codes.masked_fill(~amax.isfinite(), 254)
        factor = ((254 - codes) << 23).clamp(min=1 << 22).view(torch.float32)
        return _e4m3(blocks * factor[..., None]).flatten(1), self._arranged(codes.to(torch.uint8))
