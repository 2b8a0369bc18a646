"""What a caller passes to the fused ops, and what they return."""

from dataclasses import KW_ONLY, dataclass
from enum import IntEnum

from torch import Tensor


class FusionOp(IntEnum):
    NONE = 0
    RESIDUAL_RMS_NORM = 1
    RS_RESIDUAL_RMS_NORM = 2
    AG_DUAL_RMS_NORM = 3


class ScaleLayout(IntEnum):
    """How NVFP4 block scales lie in memory."""

    LINEAR = 0
    SWIZZLED_128x4 = 1
    SWIZZLED_8x4 = 2


@dataclass(frozen=True)
class FP8Static:
    """e4m3 with the caller's scale: a float, or a tensor of one element."""

    scale: float | Tensor


@dataclass(frozen=True)
class FP8PerToken:
    """e4m3 with one fp32 scale a row."""


@dataclass(frozen=True)
class FP8PerGroup:
    """e4m3 with one fp32 scale for each `group_size` columns."""

    group_size: int = 128
    power_of_two: bool = False
    column_major: bool = False


@dataclass(frozen=True)
class NVFP4:
    """e2m1, two to a byte, with one e4m3 scale for each 16 columns."""

    global_scale: float | Tensor
    layout: ScaleLayout = ScaleLayout.LINEAR


@dataclass(frozen=True)
class MoeReduce:
    """Adds `scales[e, t] * expert_outputs[e, t]` over the experts."""

    expert_outputs: Tensor
    scales: Tensor


@dataclass(frozen=True)
class MoeFinalize:
    """Adds `weights[t, k] * expert_rows[indices[t, k]]` over k; index -1 is skipped."""

    expert_rows: Tensor
    indices: Tensor
    weights: Tensor
    routed_scale: float = 1.0


Quantiser = FP8Static | FP8PerToken | FP8PerGroup | NVFP4
Moe = MoeReduce | MoeFinalize


@dataclass
class FusionParams:
    """The work to do around a collective; docs/fused-ops.md defines each field."""

    fusion_op: FusionOp = FusionOp.NONE
    _: KW_ONLY
    residual: Tensor | None = None
    norm_weight: Tensor | None = None
    eps: float = 1e-6
    norm_weight_2: Tensor | None = None
    eps_2: float = 1e-6
    add_in: Tensor | None = None
    residual_reduce_scattered: bool = False
    weight_bias: float = 0.0
    total_num_tokens: int = 0
    quant: Quantiser | None = None
    moe: Moe | None = None
    keep_norm: bool = True
    keep_reduced: bool = False


@dataclass
class FusedOutput:
    """The results of a fused op. Those that it does not produce are None."""

    norm: Tensor | None = None
    residual: Tensor | None = None
    reduced: Tensor | None = None
    quant: Tensor | None = None
    scale: Tensor | None = None
    gathered: Tensor | None = None
    norm_2: Tensor | None = None
