"""One import for all GPU communication in an LLM inference engine."""

from torch.distributed import ReduceOp

from commkit import reference
from commkit.api.inspection import available_backends, explain
from commkit.api.lifetime import (
    barrier,
    empty,
    memory_usage,
    prepare,
    register_backend,
    resume,
    shutdown,
    suspend,
    synchronize,
)
from commkit.api.overlap import Pending, start
from commkit.api.stats import Stats, stats
from commkit.backends.base import BackendLike, CommBackend, get_global_backend
from commkit.core.call import Call
from commkit.core.catalog import FUNCTIONS
from commkit.core.experts import Dispatched
from commkit.core.op import OPS
from commkit.errors import CommError, CommTimeoutError, ConfigError, MismatchError, UnsupportedError
from commkit.fusions.params import FusedOutput, FusionOp, FusionParams, NormOutput
from commkit.fusions.quantisers import (
    MXFP8,
    NVFP4,
    FP8PerGroup,
    FP8PerToken,
    FP8Static,
    Quantiser,
    ScaleLayout,
)
from commkit.fusions.sources import MoeFinalize, MoeReduce, Source
from commkit.group.group import Group
from commkit.group.membership import GroupLike
from commkit.ops.all_gather import all_gather, all_gather_into_tensor, gather
from commkit.ops.all_reduce import all_reduce
from commkit.ops.all_to_all import all_to_all_single
from commkit.ops.broadcast import broadcast
from commkit.ops.fused import (
    all_reduce_rms_norm,
    fused_all_gather,
    fused_all_reduce,
    fused_reduce_scatter,
)
from commkit.ops.merge_attention import merge_attention
from commkit.ops.moe_combine import moe_combine
from commkit.ops.moe_dispatch import moe_dispatch
from commkit.ops.point_to_point import recv, send
from commkit.ops.qk_norm import fused_parallel_qknorm
from commkit.ops.reduce_scatter import reduce_scatter, token_reduce_scatter
from commkit.ops.sharded_argmax import sharded_argmax
from commkit.ops.sharded_topk import sharded_topk
from commkit.ops.token_all_gather import token_all_gather
from commkit.selection.choice import Explanation
from commkit.version import __version__

FUNCTIONS.update({op.function: globals()[op.function] for op in OPS.values()})

__all__ = [
    "MXFP8",
    "NVFP4",
    "BackendLike",
    "Call",
    "CommBackend",
    "CommError",
    "CommTimeoutError",
    "ConfigError",
    "Dispatched",
    "Explanation",
    "FP8PerGroup",
    "FP8PerToken",
    "FP8Static",
    "FusedOutput",
    "FusionOp",
    "FusionParams",
    "Group",
    "GroupLike",
    "MismatchError",
    "MoeFinalize",
    "MoeReduce",
    "NormOutput",
    "Pending",
    "Quantiser",
    "ReduceOp",
    "ScaleLayout",
    "Source",
    "Stats",
    "UnsupportedError",
    "__version__",
    "all_gather",
    "all_gather_into_tensor",
    "all_reduce",
    "all_reduce_rms_norm",
    "all_to_all_single",
    "available_backends",
    "barrier",
    "broadcast",
    "empty",
    "explain",
    "fused_all_gather",
    "fused_all_reduce",
    "fused_parallel_qknorm",
    "fused_reduce_scatter",
    "gather",
    "get_global_backend",
    "memory_usage",
    "merge_attention",
    "moe_combine",
    "moe_dispatch",
    "prepare",
    "recv",
    "reduce_scatter",
    "reference",
    "register_backend",
    "resume",
    "send",
    "sharded_argmax",
    "sharded_topk",
    "shutdown",
    "start",
    "stats",
    "suspend",
    "synchronize",
    "token_all_gather",
    "token_reduce_scatter",
]
