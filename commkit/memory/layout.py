"""Where things lie in a workspace: a header, each channel's counters, then its two slots.

Most launches want many blocks with small tiles, and a few want the reverse, so channels come in
three sizes. A fourth pool, which the staged kernels leave dirty, takes an equal share of the
memory. csrc/core/channel.cuh says what a channel is.
"""

from dataclasses import dataclass
from functools import cache

from commkit.call import round_up

HEADER_BYTES = 128
_SLOT_BYTES = (40 << 10, 160 << 10, 640 << 10, 32 << 10)
_PAGE = 4096


@dataclass(frozen=True)
class Pool:
    channels: int
    slot_bytes: int
    controls: int
    mailboxes: int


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


@cache
def lay_out(nbytes: int, ranks: int) -> Layout:
    control_bytes = round_up(8 + 16 * ranks, 128)
    share = (nbytes - HEADER_BYTES - _PAGE) // len(_SLOT_BYTES)
    channels = [share // (2 * slot + control_bytes) for slot in _SLOT_BYTES]
    controls, mailboxes = (
        HEADER_BYTES,
        round_up(HEADER_BYTES + sum(channels) * control_bytes, _PAGE),
    )
    pools = []
    for count, slot in zip(channels, _SLOT_BYTES, strict=True):
        pools.append(Pool(count, slot, controls, mailboxes))
        controls += count * control_bytes
        mailboxes += count * 2 * slot
    return Layout(control_bytes, tuple(pools[:-1]), pools[-1])
