"""Each op's choice of kernel, and the plan that follows from it."""

from functools import lru_cache

from commkit.core.call import Call
from commkit.core.size_classes import size_class
from commkit.errors import UnsupportedError
from commkit.kernels.plans import KernelSpec, Plan, Target, fit, why_no_float_sum
from commkit.kernels.specs.all_reduce import AllReduceSpec
from commkit.kernels.specs.decoding import MergeAttentionSpec, ShardedArgmaxSpec
from commkit.kernels.specs.experts import MoeCombineSpec, MoeDispatchSpec
from commkit.kernels.specs.fused import FusedAllReduceSpec, FusedSpec
from commkit.kernels.specs.gathers import (
    BroadcastSpec,
    GatherSpec,
    TokenGatherSpec,
    TupleGatherSpec,
)
from commkit.kernels.specs.int8_wire import Int8AllReduceSpec
from commkit.kernels.specs.qk_norm import QkNormSpec
from commkit.kernels.specs.scatters import AllToAllSpec, ScatterSpec, TokenScatterSpec
from commkit.kernels.specs.steps import (
    Int8WireSpec,
    SortByExpertSpec,
    TopkCandidatesSpec,
    TopkMergeSpec,
    WeighExpertsSpec,
)

_ALL_REDUCE, _GATHER, _SCATTER = AllReduceSpec(), GatherSpec(), ScatterSpec()
_TOKEN_GATHER, _TOKEN_SCATTER = TokenGatherSpec(), TokenScatterSpec()
SPECS: dict[str, KernelSpec] = {
    "all_reduce": _ALL_REDUCE,
    "all_reduce_int8": Int8AllReduceSpec(),
    "all_gather": _GATHER,
    "all_gather_into_tensor": _GATHER,
    "gather": _GATHER,
    "token_all_gather": _TOKEN_GATHER,
    "token_all_gather_tuple": TupleGatherSpec(),
    "reduce_scatter": _SCATTER,
    "token_reduce_scatter": _TOKEN_SCATTER,
    "all_to_all_single": AllToAllSpec(),
    "broadcast": BroadcastSpec(),
    "fused_all_reduce": FusedAllReduceSpec(_ALL_REDUCE),
    "fused_reduce_scatter": FusedSpec(_TOKEN_SCATTER),
    "fused_all_gather": FusedSpec(_TOKEN_GATHER),
    "fused_parallel_qknorm": QkNormSpec(),
    "merge_attention": MergeAttentionSpec(),
    "sharded_argmax": ShardedArgmaxSpec(),
    "moe_dispatch": MoeDispatchSpec(),
    "moe_combine": MoeCombineSpec(),
}
# The steps of compositions that exchange nothing, by the protocol that asks for them.
STEPS: dict[str, KernelSpec] = {
    "sort_by_expert": SortByExpertSpec(),
    "weigh_experts": WeighExpertsSpec(),
    "topk_candidates": TopkCandidatesSpec(),
    "topk_merge": TopkMergeSpec(),
    "int8_encode": Int8WireSpec(from_wire=False, to_wire=True),
    "int8_add": Int8WireSpec(from_wire=True, to_wire=True),
    "int8_decode": Int8WireSpec(from_wire=True, to_wire=False),
}


def protocols_of(call: Call) -> tuple[str, ...]:
    return SPECS[call.op].protocols(call) if call.op in SPECS else ()


def plan(call: Call, protocol: str, target: Target) -> Plan:
    """The one launch that serves a call with elements. UnsupportedError says why there is none."""
    found = plan_or_refusal(size_class(call), protocol, target)
    if isinstance(found, str):
        raise UnsupportedError(found)
    return found


@lru_cache(4096)
def plan_or_refusal(largest: Call, protocol: str, target: Target) -> Plan | str:
    if refusal := why_no_float_sum(largest):
        return refusal
    spec = STEPS.get(protocol) or SPECS.get(largest.op)
    if spec is None:
        return f"it has no {largest.op} of its own"
    try:
        return fit(largest, spec, spec.kernel(largest, protocol, target), target)
    except UnsupportedError as error:
        return str(error)
