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
    "NVFP4",
    "CommBackend",
    "CommError",
    "CommTimeoutError",
    "ConfigError",
    "FP8PerGroup",
    "FP8PerToken",
    "FP8Static",
    "FusedOutput",
    "FusionOp",
    "FusionParams",
    "MismatchError",
    "MoeFinalize",
    "MoeReduce",
    "ReduceOp",
    "ScaleLayout",
    "UnsupportedError",
    "__version__",
    "all_gather",
    "all_gather_into_tensor",
    "all_reduce",
    "all_to_all_single",
    "available_backends",
    "empty",
    "explain",
    "fused_all_gather",
    "fused_all_reduce",
    "fused_parallel_qknorm",
    "fused_reduce_scatter",
    "get_global_backend",
    "memory_usage",
    "prepare",
    "reduce_scatter",
    "reference",
    "register_backend",
    "resume",
    "shutdown",
    "suspend",
    "synchronize",
    "token_all_gather",
    "token_reduce_scatter",
]
