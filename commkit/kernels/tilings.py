"""How work is spread over threads and blocks. No choice here changes a bit of any result.

The thresholds were measured with 2 to 8 ranks on one H100 or H200 under MPS.
"""

from typing import NamedTuple

from commkit.core.config import Config
from commkit.core.shapes import ceil_div, round_up
from commkit.kernels.kernel import WARP, Tiling

_MAX_THREADS = 1024
_MAX_PACKETS = 8  # a thread, unless a protocol needs a multiple that is larger
_MAX_CLUSTER = 4
_ROOMY_SMS = 64  # half of a Hopper GPU
_PACKETS_PER_SM = 3072  # in flight, to keep the memory busy


class Hardware(NamedTuple):
    """What all ranks have."""

    sms: int
    capability: int
    strict: bool = False  # launch no more blocks than SMs, for COMMKIT_MAX_SMS
    signals_early: bool = False  # for COMMKIT_PDL=early
    channels: int = 1 << 20  # that the workspace has for small tiles
    may_signal: bool = True  # unless COMMKIT_PDL is off

    @classmethod
    def under(cls, config: Config, sms: int, capability: int) -> "Hardware":
        limit = config.max_sms
        return cls(
            min(sms, limit or sms),
            capability,
            strict=bool(limit),
            signals_early=config.signals_early,
            may_signal=config.pdl,
        )

    def most_blocks(self, per_sm: int, channels: int) -> int:
        return min(channels, self.sms * (1 if self.strict else per_sm))

    def wave(self, per_sm: int) -> int:
        """The blocks with small tiles that can run at once."""
        return min(self.channels, self.sms * per_sm)


def blocks_for(rows: int, most: int) -> int:
    """No more than the fewest waves need."""
    return rows if rows <= most else ceil_div(rows, ceil_div(rows, most))


def _power_of_two(most: int) -> int:
    return 1 << most.bit_length() >> 1


def packet_choices(least: int = 1, multiple: int = 1) -> list[int]:
    """The packets that a thread may hold: doubling from `least`, up to a `multiple`."""
    most = max(multiple, _MAX_PACKETS // multiple * multiple)
    return sorted({min(least << shift, most) for shift in range(_MAX_PACKETS.bit_length())})


def flat_tiling(hardware: Hardware, packets: int, choices: list[int], fan: int) -> Tiling:
    """For data without rows: the smallest tile that covers `packets` in one wave of blocks.

    Each packet that a thread holds takes `fan` mailboxes.
    """
    if fan > 2 * _MAX_PACKETS:
        return Tiling(64, choices[0], blocks_per_sm=4)
    threads = 256 if fan <= 2 else 128 if fan <= 4 else 64
    if choices[0] == 1 and packets <= hardware.wave(2) * threads:
        return Tiling(threads, 1, blocks_per_sm=2 if threads == 256 else 4, one_row=True)
    choices = [held for held in choices if held * fan <= 2 * _MAX_PACKETS]
    for held in choices:
        if packets <= hardware.wave(4) * 128 * held:
            return Tiling(
                128, held, blocks_per_sm=4, streamed=held == choices[-1] > 1, one_row=True
            )
    # With several waves, a fourth block only pushes mailboxes out of the cache.
    return Tiling(128, choices[-1], blocks_per_sm=4 if fan == 1 else 3, streamed=True)


def row_tiling(
    hardware: Hardware, rows: int, row_packets: int, choices: list[int], may_cluster: bool
) -> Tiling | None:
    """For a block, or a cluster, that needs a whole row. None if the row is too long."""

    def threads_for(held: int, cluster: int = 1) -> int:
        return round_up(ceil_div(row_packets, held * cluster), WARP)

    # Few rows leave SMs idle, and one SM moves only so many bytes a cycle. In a small share of a
    # GPU, clusters can starve another rank's, so there they take at most half of the SMs.
    if may_cluster and hardware.capability >= 90:
        least = choices[0]
        widest = _power_of_two(min(_MAX_CLUSTER, ceil_div(row_packets, 128 * least)))
        cluster = min(widest, _power_of_two(hardware.sms // (2 * rows)))
        has_room = hardware.sms >= _ROOMY_SMS and not hardware.strict and 2 * rows <= hardware.sms
        if has_room and cluster < widest and least == 1 and threads_for(1, widest) <= 256:
            return Tiling(threads_for(1, widest), 1, widest, blocks_per_sm=3, one_row=True)
        if cluster > 1 and threads_for(least, cluster) <= 512:
            return Tiling(threads_for(least, cluster), least, cluster, one_row=True)

    rows_per_sm = ceil_div(rows, hardware.sms)
    wanted = 512 if rows_per_sm <= 2 else 256
    fewest = {1: 1, 2: 2}.get(rows_per_sm, 4) if row_packets >= 512 else 1
    fitting = (held for held in choices if held >= fewest and threads_for(held) <= wanted)
    held = next(fitting, choices[-1])
    threads = threads_for(held)
    if threads > _MAX_THREADS:
        return None
    # The register file allows fewer threads that hold more packets.
    room = _MAX_THREADS if held <= 2 else 896 if held <= 4 else 512
    most = 4 if rows_per_sm > 4 and held == choices[0] <= 4 else 3
    if rows_per_sm > 2:  # short rows need more blocks to keep as many bytes in flight
        most = max(most, min(6, _PACKETS_PER_SM // (threads * held)))
    # Alone on its SM, a block may take every register. But rows that need nearly every SM would
    # then take two waves as soon as other work holds a few.
    fills_the_sms = 4 * rows > 3 * hardware.sms
    if rows_per_sm == 1 and held > (2 if fills_the_sms else 1):
        most = 1
    blocks_per_sm = max(1, min(most, room // threads))
    sizes = {"one_row": rows_per_sm <= blocks_per_sm, "streamed": rows_per_sm > 1}
    return Tiling(threads, held, blocks_per_sm=blocks_per_sm, **sizes)


def qk_tiling(hardware: Hardware, tokens: int, pieces: int, ranks: int) -> Tiling | None:
    """For QK-norm, whose rows are `pieces` warps of packets. More warps trade the sums."""
    held = ceil_div(pieces, 16)
    if held > _MAX_PACKETS:
        return None

    def holding(at_once: int) -> Tiling:
        threads = ceil_div(pieces, held) * WARP + round_up(at_once * ranks, WARP)
        blocks_per_sm = max(1, min(8, (_MAX_THREADS if held <= 4 else 512) // threads))
        one_row = tokens <= hardware.wave(blocks_per_sm) * at_once
        return Tiling(threads, held, 1, blocks_per_sm, at_once, not one_row, one_row)

    at_once = 1
    while 2 * at_once * held <= 4 and tokens > hardware.wave(2) * at_once:
        at_once *= 2
    # Eight tokens at once spill registers, which pays only if one wave is then enough.
    tiling = holding(at_once)
    if not tiling.one_row and held == 1 and ranks <= WARP and holding(8).one_row:
        return holding(8)
    return tiling


def in_switch_tiling(packets: int, blocks: int) -> Tiling:
    """So few blocks keep a link busy only with many bytes in flight each. Not measured."""
    choices = packet_choices()
    return Tiling(512, next((n for n in choices if packets <= blocks * 512 * n), choices[-1]))
