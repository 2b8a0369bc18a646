"""Every op defined in plain torch, on a list of all ranks' inputs.

An op whose result is the same on all ranks returns it once; the others return a list by rank.
This package shares no arithmetic with the code that it checks: of commkit it uses only the fields
of the records that callers pass.
"""

from commkit.reference.collectives import (
    all_gather,
    all_gather_into_tensor,
    all_reduce,
    all_to_all_single,
    broadcast,
    gather,
    merge_attention,
    recv,
    reduce_scatter,
    sharded_argmax,
    sharded_topk,
    token_all_gather,
    token_reduce_scatter,
)
from commkit.reference.experts import moe_combine, moe_dispatch
from commkit.reference.fusions import (
    all_reduce_rms_norm,
    fused_all_gather,
    fused_all_reduce,
    fused_parallel_qknorm,
    fused_reduce_scatter,
)
from commkit.reference.quantisers import quantise

__all__ = [
    "all_gather",
    "all_gather_into_tensor",
    "all_reduce",
    "all_reduce_rms_norm",
    "all_to_all_single",
    "broadcast",
    "fused_all_gather",
    "fused_all_reduce",
    "fused_parallel_qknorm",
    "fused_reduce_scatter",
    "gather",
    "merge_attention",
    "moe_combine",
    "moe_dispatch",
    "quantise",
    "recv",
    "reduce_scatter",
    "sharded_argmax",
    "sharded_topk",
    "token_all_gather",
    "token_reduce_scatter",
]
