"""The trails of csrc/core/trail.cuh, in Triton. Only the first program follows them."""

import triton
import triton.language as tl

from commkit.kernels import triton_lane as lane
from commkit.memory import workspace

REORDERED = tl.constexpr(workspace.REORDERED)
COUNT_BITS, COUNT = tl.constexpr(16), tl.constexpr((1 << 16) - 1)
HAD_PARTED = tl.constexpr(-(1 << 63))
_STORE = tl.constexpr("st.relaxed.sys.global.b64")


@triton.jit
def _trails_in(window: tl.tensor, control: tl.tensor, RANKS: tl.constexpr) -> tl.tensor:
    return (window + control + 2 + 2 * RANKS).to(tl.pointer_type(tl.int64))


@triton.jit
def _count_in(trail: tl.tensor) -> tl.tensor:
    return trail.to(tl.int32) << (32 - COUNT_BITS)


@triton.jit
def _extended(trail: tl.tensor, ticket: tl.tensor) -> tl.tensor:
    mixed = ticket.to(tl.int64) * 0x9E3779B1 & 0xFFFFFFFF
    mixed ^= mixed >> 15
    replayed = trail + (mixed * mixed << COUNT_BITS)
    return tl.where(ticket & 1 == 0, trail & COUNT, replayed) + 1


@triton.jit
def _once_as_long_as(
    team: tl.tuple, trail: tl.tensor, due: tl.tensor, fault: tl.tensor, RANKS: tl.constexpr
) -> tl.tuple:
    heard = _trails_in(team[0], team[1], RANKS) + tl.arange(0, lane.THREADS)
    theirs = tl.zeros((lane.THREADS,), tl.int64)
    waiting, wait = fault == 0, lane.new_wait()
    while waiting:
        theirs = tl.load(heard, due, other=0, volatile=True)
        is_shorter = due & (_count_in(theirs) - _count_in(trail) < 0)
        waiting, fault, wait = lane.after_poll(team, wait, is_shorter)
    return theirs, fault


@triton.jit
def look(team: tl.tuple, RANKS: tl.constexpr) -> tl.tuple:
    """Our trail, and each rank's."""
    trails, ranks = _trails_in(team[0], team[1], RANKS), tl.arange(0, lane.THREADS)
    ours = tl.load(trails + team[2], tl.program_id(0) == 0, other=0, volatile=True)
    follows = lane.unless(tl.program_id(0), ranks < RANKS)
    return ours, tl.load(trails + ranks, follows, other=0, volatile=True)


@triton.jit
def extend(
    team: tl.tuple,
    peers: tl.tensor,
    trails: tl.tuple,
    ticket: tl.tensor,
    fault: tl.tensor,
    RANKS: tl.constexpr,
) -> tl.tensor:
    """After a barrier. Returns a fault word."""
    window, control, rank, _ = team
    ours, theirs = trails
    longer, ranks = _extended(ours, ticket), tl.arange(0, peers.shape[0])
    told = _trails_in(window + peers, control, RANKS) + rank
    unlike = (tl.arange(0, lane.THREADS) < RANKS) & (theirs != ours)
    if tl.max(unlike.to(tl.int32)) == 0:
        lane.ptx_store(_STORE, told, longer + 0 * peers, lane.unless(fault, ranks < RANKS))
    else:
        before, fault = _once_as_long_as(team, ours, unlike, fault, RANKS)
        parted = unlike & (before != ours) & (_count_in(before) == _count_in(ours))
        parted = lane.unless(~ticket & 1, parted)
        parted_bits = tl.sum(tl.where(parted, 1 << (tl.arange(0, lane.THREADS) % 32), 0), 0)
        news = tl.where(parted_bits >> ranks & 1 != 0, longer ^ HAD_PARTED, longer)
        lane.ptx_store(_STORE, told, news, lane.unless(fault, ranks < RANKS))
        after, fault = _once_as_long_as(team, longer, parted, fault, RANKS)
        after = tl.where(parted, after, before)
        met = (unlike & (after == longer ^ HAD_PARTED)) | (parted & (after == longer))
        if (fault == 0) & (tl.max(met.to(tl.int32)) > 0):
            fault = REORDERED | rank << 8
    return fault
