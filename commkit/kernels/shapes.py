"""How work is spread over threads and blocks. No choice here changes a bit of any result.

Thresholds lie a factor of two apart, so `prepare` meets every shape by sampling token counts.
"""

from dataclasses import dataclass

from commkit.call import ceil_div, round_up
from commkit.kernels.kernel import WARP, Shape

_MAX_THREADS = 1024
_MAX_PACKETS = 8  # a thread, unless a protocol needs a multiple that is larger
_MAX_CLUSTER = 4


@dataclass(frozen=True)
class Hardware:
    """What all ranks have."""

    sms: int
    capability: int
    strict: bool = False  # launch no more blocks than SMs, for COMMKIT_MAX_SMS


def _blocks_per_sm(threads: int, held: int, most: int) -> int:
    """As many as the register file allows, for threads that hold that many packets."""
    return max(1, min(most, (1024 if held <= 2 else 768 if held <= 4 else 512) // threads))


def flat_shape(hardware: Hardware, packets: int, multiple: int, fan: int) -> Shape:
    """For data without rows: the smallest tile that covers `packets` in one wave of blocks.

    A thread holds a `multiple` of packets, and each brings `fan` packets with it.
    """
    most = max(multiple, min(_MAX_PACKETS, 2 * _MAX_PACKETS // fan) // multiple * multiple)
    if fan > 2 * _MAX_PACKETS:
        return Shape(64, multiple, blocks_per_sm=4)
    if packets <= hardware.sms * 64 * multiple:
        return Shape(64, multiple, blocks_per_sm=4, one_row=True)
    if packets <= hardware.sms * 2 * 128 * multiple:
        return Shape(128, multiple, blocks_per_sm=4, one_row=True)
    held = multiple
    while held < most and packets > hardware.sms * 4 * 128 * held:
        held = min(most, 2 * held)
    waves = packets / (hardware.sms * 4 * 128 * most)
    # With several waves, a fourth block only pushes mailboxes out of the cache.
    return Shape(128, held, blocks_per_sm=3 if waves > 1 and held == 8 else 4, streamed=waves > 0.5)


def row_shape(
    hardware: Hardware, rows: int, row_packets: int, multiple: int, fan: int, may_cluster: bool
) -> Shape | None:
    """For a block, or a cluster, that needs a whole row. None if the row is too long."""

    def threads_for(held: int, cluster: int = 1) -> int:
        return round_up(ceil_div(row_packets, held * cluster), WARP)

    # Few rows leave SMs idle, and one SM moves only so many bytes a cycle. Clusters take at most
    # half of the SMs: on a shared GPU, they can starve each other.
    if may_cluster and hardware.capability >= 90:
        cluster = min(
            _MAX_CLUSTER, hardware.sms // (2 * rows), ceil_div(row_packets, 128 * multiple)
        )
        cluster = 1 << cluster.bit_length() >> 1
        if cluster > 1 and threads_for(multiple, cluster) <= 512:
            return Shape(threads_for(multiple, cluster), multiple, cluster, one_row=True)

    most = max(multiple, _MAX_PACKETS // multiple * multiple)
    wanted = 1024 if rows <= hardware.sms else 512 if rows <= 2 * hardware.sms else 256
    held = multiple
    while held < most and threads_for(held) > wanted:
        held = min(most, 2 * held)
    threads = threads_for(held)
    if threads > _MAX_THREADS:
        return None
    sizes = {"one_row": rows <= hardware.sms, "streamed": rows > 2 * hardware.sms}
    return Shape(threads, held, blocks_per_sm=_blocks_per_sm(threads, held, 3), **sizes)


def qk_shape(hardware: Hardware, tokens: int, pieces: int, ranks: int) -> Shape | None:
    """For QK-norm, whose rows are `pieces` warps of packets."""
    held = ceil_div(pieces, 16)
    if held > _MAX_PACKETS:
        return None
    threads = max(ceil_div(pieces, held) * WARP, round_up(ranks, WARP))
    most, at_once = min(_MAX_PACKETS // held, threads // ranks), 1
    while True:
        blocks_per_sm = _blocks_per_sm(threads, at_once * held, 8)
        one_row = tokens <= hardware.sms * blocks_per_sm * at_once
        if one_row or 2 * at_once > most:
            return Shape(threads, held, 1, blocks_per_sm, at_once, one_row=one_row)
        at_once *= 2
