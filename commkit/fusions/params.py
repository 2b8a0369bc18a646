"""What a caller passes to the fused ops, and what they return."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from enum import IntEnum

from torch import Tensor

from commkit.fusions.quantisers import Quantiser
from commkit.fusions.sources import Source


class FusionOp(IntEnum):
    NONE = 0
    RESIDUAL_RMS_NORM = 1
    RS_RESIDUAL_RMS_NORM = 2
    AG_DUAL_RMS_NORM = 3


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
    moe: Source | None = None
    keep_norm: bool = True
    keep_reduced: bool = False
    scattered_num_tokens: Sequence[int] | None = None
    inner_norm_weight: Tensor | None = None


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


class NormOutput(FusedOutput):
    """What `all_reduce_rms_norm` returns, which always has these two."""

    norm: Tensor
    residual: Tensor
