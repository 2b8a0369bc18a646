"""vLLM's hand-off between the two halves of a batch, under --enable-dbo."""

import contextlib
from collections.abc import Iterator
from unittest import mock

from vllm.distributed import parallel_state
from vllm.v1.worker import ubatching

_SCHEDULE = "all-reduce-overlap"


def require_the_same_hand_off() -> None:
    """Watches what vLLM does around a plain sum of its tp group."""
    steps, group = mock.Mock(), mock.Mock()
    group.device_communicator.all_reduce = steps.all_reduce
    hooks = {name: getattr(steps, name) for name in dir(ubatching) if name.startswith("dbo_")}
    with mock.patch.multiple(ubatching, **hooks), mock.patch.object(parallel_state, "_TP", group):
        parallel_state.GroupCoordinator._all_reduce_out_place(group, None)
        theirs = list(steps.mock_calls)
        steps.reset_mock()
        with handed_off():
            steps.all_reduce(None)
    if theirs != steps.mock_calls:
        raise AttributeError(f"a split batch's sums are now handed off by {theirs}")


@contextlib.contextmanager
def handed_off() -> Iterator[None]:
    """In a split batch, the block runs on vLLM's stream for sums while the other half computes.

    vLLM does this around its plain sums, so every fused one must too, or both could be in flight.
    """
    ubatching.dbo_switch_to_comm_sync(_SCHEDULE)
    yield
    ubatching.dbo_yield_and_switch_from_comm_to_compute(_SCHEDULE)
