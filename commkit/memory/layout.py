"""Where things lie in a workspace: a header, each channel's counters, then its two slots.

Most launches want many blocks with small tiles, and a few want the reverse, so channels come in
three sizes. A fourth pool, which the staged kernels leave dirty, has the rest of the
memory. csrc/core/channel.cuh says what a channel is.
"""

from dataclasses import dataclass
from functools import cache

from commkit.core.shapes import round_up

HEADER_BYTES = 128
_SLOT_BYTES = (40 << 10, 160 << 10, 640 << 10, 32 << 10)
# Of 120 MB, these give 132 SMs three small channels each, a middle one, and three for staging.
_SHARES = (32, 42, 20, 26)
POOLS = len(_SHARES)
_PAGE = 4096
_MOST_MERGED = 8  # so that the chunks of 16 blocks stay in the cache


@dataclass(frozen=True)
class Pool:
    channels: int
    slot_bytes: int
    controls: int
    mailboxes: int

    def merged(self, channels: int) -> "Pool":
        """The same memory as fewer channels. Their slots overlap those of this pool's."""
        channels = min(channels, self.channels)
        slot_bytes = self.slot_bytes * min(_MOST_MERGED, self.channels // channels)
        return Pool(channels, slot_bytes, self.controls, self.mailboxes)


@dataclass(frozen=True)
class Layout:
    control_bytes: int  # of one channel
    pools: tuple[Pool, ...]
    staging: Pool

    @property
    def mailboxes(self) -> int:
        """Before this offset a fresh workspace holds 0x00, and from it on 0xFF."""
        return self.pools[0].mailboxes

    def pool_for(self, tile_bytes: int, staged: bool) -> Pool | None:
        if staged:  # a staged kernel uses both slots of a channel as one
            return self.staging if tile_bytes <= 2 * self.staging.slot_bytes else None
        return next((pool for pool in self.pools if tile_bytes <= pool.slot_bytes), None)


def calls_offset(ranks: int) -> int:
    """Where a channel's counters end and the hashes of its calls begin; csrc/core/control.cuh."""
    return 8 + 16 * ranks


@cache
def lay_out(nbytes: int, ranks: int) -> Layout:
    control_bytes = round_up(calls_offset(ranks) + 8 * ranks, 128)
    unit = (nbytes - HEADER_BYTES - _PAGE) // sum(_SHARES)
    channels = [
        share * unit // (2 * slot + control_bytes)
        for share, slot in zip(_SHARES, _SLOT_BYTES, strict=True)
    ]
    controls = HEADER_BYTES
    mailboxes = round_up(HEADER_BYTES + sum(channels) * control_bytes, _PAGE)
    pools = []
    for count, slot in zip(channels, _SLOT_BYTES, strict=True):
        pools.append(Pool(count, slot, controls, mailboxes))
        controls += count * control_bytes
        mailboxes += count * 2 * slot
    return Layout(control_bytes, tuple(pools[:-1]), pools[-1])
