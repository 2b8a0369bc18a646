"""Which sums travel as int8. That changes their bits, so no timing or tuning file decides it."""

from commkit.core.call import FLOATS, Call
from commkit.core.wire import with_int8_wire
from commkit.group.group import Group
from commkit.group.topology import Topology

_LEAST_BYTES = 1 << 20  # below this the extra passes cost more than the bytes


def _has_a_slow_link(topology: Topology) -> bool:
    if not topology.on_gpu:
        return len(topology.hosts) > 1
    return topology.link in ("pcie", "network") or topology.crosses_host_memory


def on_its_wire(call: Call, group: Group, follows_variable: bool = True) -> Call:
    """The call to route. COMMKIT_WIRE reaches only sums that have left the choice open."""
    wire = call.shared.wire
    if wire is None and follows_variable:
        is_float_sum = call.dtype in FLOATS and call.reduce_op == "SUM"
        can_pay = call.nbytes >= _LEAST_BYTES and _has_a_slow_link(group.topology)
        wire = group.config.wire if is_float_sum and can_pay else "full"
    return with_int8_wire(call) if wire == "int8" else call
