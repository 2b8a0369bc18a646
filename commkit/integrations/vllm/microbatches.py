"""vLLM's hand-off between the two halves of a batch, under --enable-dbo."""

import contextlib
from collections.abc import Iterator

from vllm.v1.worker import ubatching

_SCHEDULE = "all-reduce-overlap"


@contextlib.contextmanager
def handed_off() -> Iterator[None]:
    """In a split batch, the block runs on vLLM's stream for sums while the other half computes.

    vLLM does this around its plain sums, so every fused one must too, or both could be in flight.
    """
    ubatching.dbo_switch_to_comm_sync(_SCHEDULE)
    yield
    ubatching.dbo_yield_and_switch_from_comm_to_compute(_SCHEDULE)
