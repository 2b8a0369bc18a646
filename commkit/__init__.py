"""One import for all GPU communication in an LLM inference engine."""

from torch.distributed import ReduceOp

from commkit import reference
from commkit.auto import get_global_backend
from commkit.backends.base import CommBackend
from commkit.errors import CommError, CommTimeoutError, ConfigError, MismatchError, UnsupportedError
from commkit.fusion import (
    NVFP4,
    FP8PerGroup,
    FP8PerToken,
    FP8Static,
    FusedOutput,
    FusionOp,
    FusionParams,
    MoeFinalize,
    MoeReduce,
    ScaleLayout,
)
from commkit.inspection import available_backends, explain
from commkit.lifetime import empty, memory_usage, prepare, resume, shutdown, suspend, synchronize
from commkit.ops import (
    all_gather,
    all_gather_into_tensor,
    all_reduce,
    all_to_all_single,
    fused_all_gather,
    fused_all_reduce,
    fused_parallel_qknorm,
    fused_reduce_scatter,
    reduce_scatter,
    token_all_gather,
    token_reduce_scatter,
)
from commkit.selection.registry import register_backend
from commkit.version import __version__

__all__ = [
    "ReduceOp",
    "reference",
    "get_global_backend",
    "CommBackend",
    "CommError",
    "CommTimeoutError",
    "ConfigError",
    "MismatchError",
    "UnsupportedError",
    "NVFP4",
    "FP8PerGroup",
    "FP8PerToken",
    "FP8Static",
    "FusedOutput",
    "FusionOp",
    "FusionParams",
    "MoeFinalize",
    "MoeReduce",
    "ScaleLayout",
    "available_backends",
    "explain",
    "empty",
    "memory_usage",
    "prepare",
    "resume",
    "shutdown",
    "suspend",
    "synchronize",
    "all_gather",
    "all_gather_into_tensor",
    "all_reduce",
    "all_to_all_single",
    "fused_all_gather",
    "fused_all_reduce",
    "fused_parallel_qknorm",
    "fused_reduce_scatter",
    "reduce_scatter",
    "token_all_gather",
    "token_reduce_scatter",
    "register_backend",
    "__version__",
]
