"""Every op by name, with the facts that no call of it changes."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Traits(NamedTuple):
    id: int  # kernels name the op by it, so it never changes
    adds: bool  # it computes on the ranks' values, so their order shows in the result
    needs_rows: bool = False  # or else a kernel may cut the data as it likes
    takes_uneven_rows: bool = False
    on_pairs: bool = False  # it runs on the group of one pair, which no tuning covers
    family: str = ""  # the op whose routes and variable it shares, if not its own


CATALOG = {
    "all_gather": Traits(0, adds=False),
    "all_gather_into_tensor": Traits(1, adds=False),
    "token_all_gather": Traits(2, adds=False, takes_uneven_rows=True),
    "token_all_gather_tuple": Traits(
        3, adds=False, needs_rows=True, takes_uneven_rows=True, family="token_all_gather"
    ),
    "all_reduce": Traits(4, adds=True),
    "all_to_all_single": Traits(5, adds=False),
    "broadcast": Traits(6, adds=False),
    "reduce_scatter": Traits(7, adds=True),
    "token_reduce_scatter": Traits(8, adds=True, takes_uneven_rows=True),
    "fused_all_reduce": Traits(9, adds=True, needs_rows=True, takes_uneven_rows=True),
    "fused_all_gather": Traits(10, adds=False, needs_rows=True, takes_uneven_rows=True),
    "fused_reduce_scatter": Traits(11, adds=True, needs_rows=True, takes_uneven_rows=True),
    "gather": Traits(12, adds=False),
    "merge_attention": Traits(13, adds=True, needs_rows=True),
    "moe_combine": Traits(14, adds=True, needs_rows=True),
    "moe_dispatch": Traits(15, adds=False, needs_rows=True),
    "send": Traits(16, adds=False, on_pairs=True, family="broadcast"),
    "recv": Traits(17, adds=False, on_pairs=True, family="broadcast"),
    "fused_parallel_qknorm": Traits(18, adds=True, needs_rows=True),
    "all_reduce_rms_norm": Traits(
        19, adds=True, needs_rows=True, takes_uneven_rows=True, family="fused_all_reduce"
    ),
    "sharded_argmax": Traits(20, adds=True, needs_rows=True),
    "sharded_topk": Traits(21, adds=True, needs_rows=True),
    "moe_dispatch_by_expert": Traits(22, adds=False, needs_rows=True, family="moe_dispatch"),
    "moe_combine_by_expert": Traits(23, adds=True, needs_rows=True, family="moe_combine"),
    "all_reduce_int8": Traits(24, adds=True, needs_rows=True, family="all_reduce"),
}
OP_NAMES = {traits.id: name for name, traits in CATALOG.items()}

# The public function of each op. The package fills this, for the layers that cannot import `ops`.
FUNCTIONS: dict[str, Callable[..., Any]] = {}


def family_of(op: str) -> str:
    return CATALOG[op].family or op
