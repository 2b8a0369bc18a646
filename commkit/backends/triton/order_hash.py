"""The order hashes of csrc/core/order_hash.cuh, in Triton. Only the first program follows them."""

import triton
import triton.language as tl

from commkit.backends.triton import channel
from commkit.memory import reports

REORDERED = tl.constexpr(reports.REORDERED)
COUNT_BITS, COUNT = tl.constexpr(16), tl.constexpr((1 << 16) - 1)
HAD_PARTED = tl.constexpr(-(1 << 63))
_STORE = tl.constexpr("st.relaxed.sys.global.b64")


@triton.jit
def _order_hashes_in(window: tl.tensor, control: tl.tensor, RANKS: tl.constexpr) -> tl.tensor:
    return (window + control + 2 + 2 * RANKS).to(tl.pointer_type(tl.int64))


@triton.jit
def _count_in(order_hash: tl.tensor) -> tl.tensor:
    return order_hash.to(tl.int32) << (32 - COUNT_BITS)


@triton.jit
def _extended(order_hash: tl.tensor, launch_id: tl.tensor) -> tl.tensor:
    mixed = launch_id.to(tl.int64) * 0x9E3779B1 & 0xFFFFFFFF
    mixed ^= mixed >> 15
    replayed = order_hash + (mixed * mixed << COUNT_BITS)
    return tl.where(launch_id & 1 == 0, order_hash & COUNT, replayed) + 1


@triton.jit
def _once_as_long_as(
    team: tl.tuple, order_hash: tl.tensor, due: tl.tensor, fault: tl.tensor, RANKS: tl.constexpr
) -> tl.tuple:
    heard = _order_hashes_in(team[0], team[1], RANKS) + tl.arange(0, channel.THREADS)
    theirs = tl.zeros((channel.THREADS,), tl.int64)
    waiting, wait = fault == 0, channel.new_wait()
    while waiting:
        theirs = tl.load(heard, due, other=0, volatile=True)
        is_shorter = due & (_count_in(theirs) - _count_in(order_hash) < 0)
        waiting, fault, wait = channel.after_poll(team, wait, is_shorter)
    return theirs, fault


@triton.jit
def look(team: tl.tuple, RANKS: tl.constexpr) -> tl.tuple:
    """Our order hash, and each rank's."""
    order_hashes, ranks = _order_hashes_in(team[0], team[1], RANKS), tl.arange(0, channel.THREADS)
    ours = tl.load(order_hashes + team[2], tl.program_id(0) == 0, other=0, volatile=True)
    follows = channel.unless(tl.program_id(0), ranks < RANKS)
    return ours, tl.load(order_hashes + ranks, follows, other=0, volatile=True)


@triton.jit
def extend(
    team: tl.tuple,
    peers: tl.tensor,
    order_hashes: tl.tuple,
    launch_id: tl.tensor,
    fault: tl.tensor,
    RANKS: tl.constexpr,
) -> tl.tensor:
    """After a barrier. Returns a fault word."""
    window, control, rank, _ = team
    ours, theirs = order_hashes
    longer, ranks = _extended(ours, launch_id), tl.arange(0, peers.shape[0])
    told = _order_hashes_in(window + peers, control, RANKS) + rank
    unlike = (tl.arange(0, channel.THREADS) < RANKS) & (theirs != ours)
    if tl.max(unlike.to(tl.int32)) == 0:
        channel.ptx_store(_STORE, told, longer + 0 * peers, channel.unless(fault, ranks < RANKS))
    else:
        before, fault = _once_as_long_as(team, ours, unlike, fault, RANKS)
        parted = unlike & (before != ours) & (_count_in(before) == _count_in(ours))
        parted = channel.unless(~launch_id & 1, parted)
        parted_bits = tl.sum(tl.where(parted, 1 << (tl.arange(0, channel.THREADS) % 32), 0), 0)
        news = tl.where(parted_bits >> ranks & 1 != 0, longer ^ HAD_PARTED, longer)
        channel.ptx_store(_STORE, told, news, channel.unless(fault, ranks < RANKS))
        after, fault = _once_as_long_as(team, longer, parted, fault, RANKS)
        after = tl.where(parted, after, before)
        rejoined = (unlike & (after == longer ^ HAD_PARTED)) | (parted & (after == longer))
        if (fault == 0) & (tl.max(rejoined.to(tl.int32)) > 0):
            fault = REORDERED | rank << 8
    return fault
