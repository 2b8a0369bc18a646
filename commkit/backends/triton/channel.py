"""The channel and mailbox protocol of csrc/core and csrc/transport, in Triton.

These kernels share a workspace with the CUDA ones, so counters, sentinels and faults mean the same.
Everything is addressed in 32-bit words.
"""

import triton
import triton.language as tl

from commkit.memory import reports

SENTINEL, ESCAPE = tl.constexpr(-1), tl.constexpr(-2)
THREADS = tl.constexpr(128)
EPOCH, OWNER_TAG = tl.constexpr(1 << 16), tl.constexpr((1 << 16) - 1)
TIMEOUT, OVERLAP = tl.constexpr(reports.TIMEOUT), tl.constexpr(reports.OVERLAP)
MISMATCH = tl.constexpr(reports.MISMATCH)
# Words of a window's header, and of the host's report.
FAULT, REPORTED, LAUNCHES, LAUNCH_ID, MISSING = (tl.constexpr(word) for word in range(5))
REPORT_OP, REPORT_SEQUENCE, REPORT_MISSING, REPORT_CALL = map(tl.constexpr, (1, 2, 3, 6))
RELAXED = tl.constexpr("st.relaxed.sys.global.b32")
RELEASE = tl.constexpr("st.release.sys.global.b32")
# The interpreter runs no PTX.
ON_GPU = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def ptx(text: tl.constexpr) -> None:
    if ON_GPU:
        tl.inline_asm_elementwise(text + " mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)


@triton.jit
def ptx_store(instruction: tl.constexpr, at: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    if ON_GPU:
        text: tl.constexpr = "{ .reg .pred p; setp.ne.u32 p, $3, 0; @p " + instruction
        kinds: tl.constexpr = "=r,l,l,r" if value.dtype == tl.int64 else "=r,l,r,r"
        operands = [at, value, mask.to(tl.int32)]
        tl.inline_asm_elementwise(
            text + " [$1], $2; mov.u32 $0, 0; }", kinds, operands, tl.int32, False, 1
        )
    else:
        tl.store(at, value, mask)


@triton.jit
def pick(values: tl.tensor, places: tl.tensor, place: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(places == place, values, 0), 0)


@triton.jit
def unless(fault: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Widens the integer, since the interpreter mistypes a broadcast boolean."""
    return mask & (tl.zeros(mask.shape, tl.int32) + fault == 0)


@triton.jit
def new_wait() -> tl.tuple:
    """How often it has polled, and when it first looked at the clock."""
    return tl.full((), 0, tl.int32), tl.full((), 0, tl.int32)


@triton.jit
def after_poll(team: tl.tuple, wait: tl.tuple, late: tl.tensor) -> tl.tuple:
    """Whether to poll again, a fault word, and the wait. `late` must span the block."""
    window, _, rank, timeout_ticks = team
    polls, since = wait
    fault = tl.full((), 0, tl.int32)
    if polls % 64 == 63:
        now = polls
        if ON_GPU:
            now = (tl.extra.cuda.globaltimer() >> 20).to(tl.int32)
        since = tl.where(since == 0, now | 1, since)
        fault = tl.load(window + FAULT, volatile=True)
        overdue = (fault == 0) & ((now | 1) - since > timeout_ticks)
        fault = tl.where(overdue, TIMEOUT | rank << 8, fault)
    # One reduction gives every thread the same answer: 0 done, 1 wait, above that a fault.
    verdict = tl.max(tl.where(late, fault + 1, 0))
    return verdict == 1, tl.maximum(verdict - 1, 0), (polls + 1, since)


@triton.jit
def await_epoch(
    team: tl.tuple, target: tl.tensor, fault: tl.tensor, behind: tl.tensor, RANKS: tl.constexpr
) -> tl.tensor:
    control, ranks = team[0] + team[1], tl.arange(0, THREADS)
    waiting, wait = behind & (fault == 0), new_wait()
    while waiting:
        seen = tl.atomic_or(control + 1 + ranks, 0, ranks < RANKS, "acquire", "sys")
        waiting, fault, wait = after_poll(team, wait, (ranks < RANKS) & (seen - target < 0))
    return fault


@triton.jit
def _called(team: tl.tuple, epoch: tl.tensor, RANKS: tl.constexpr) -> tl.tensor:
    """Where the ranks' hashes for this epoch lie in a window."""
    return team[1] + 2 + (4 + (epoch >> 16 & 1)) * RANKS


@triton.jit
def _with_lap_bit(call: tl.tensor, epoch: tl.tensor) -> tl.tensor:
    return call | (epoch + EPOCH) >> 17 & 1


@triton.jit
def await_calls(
    team: tl.tuple, call: tl.tensor, epoch: tl.tensor, fault: tl.tensor, RANKS: tl.constexpr
) -> tl.tensor:
    """Until every rank has announced our call for this epoch. Returns a fault word."""
    ranks, own = tl.arange(0, THREADS), _with_lap_bit(call, epoch)
    called = team[0] + _called(team, epoch, RANKS) + ranks % RANKS
    waiting, wait = fault == 0, new_wait()
    while waiting:
        difference = tl.where(ranks % RANKS == team[2], 0, tl.load(called, volatile=True) ^ own)
        waiting, fault, wait = after_poll(team, wait, difference & 1 != 0)
        if not waiting:
            differs = (fault == 0) & (tl.max((difference != 0).to(tl.int32)) > 0)
            fault = tl.where(differs, MISMATCH | team[2] << 8, fault)
    return fault


@triton.jit
def announce(
    team: tl.tuple,
    call: tl.tensor,
    peers: tl.tensor,
    epoch: tl.tensor,
    fault: tl.tensor,
    STORE: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    window, control, rank, _ = team
    due = unless(fault, tl.arange(0, peers.shape[0]) < RANKS)
    everyone = 0 * due.to(tl.int32)
    called = window + peers + _called(team, epoch, RANKS) + rank
    ptx_store(RELAXED, called, _with_lap_bit(call, epoch) + everyone, due)
    ptx_store(STORE, window + peers + control + 1 + rank, epoch + everyone, due)


@triton.jit
def open_channel(
    team: tl.tuple, call: tl.tensor, peers: tl.tensor, launch_id: tl.tensor, RANKS: tl.constexpr
) -> tl.tuple:
    """The first epoch, and a fault word. One atomic claims the channel and reads its state."""
    window, control, rank, _ = team
    words, counts = tl.arange(0, 16), tl.program_id(0) == 0
    at = tl.where(words < 12, control + words, words - 12)
    wanted = (
        (words <= RANKS) | (words == 12 + FAULT) | (words >= tl.where(counts, 12 + LAUNCHES, 16))
    )
    seen = tl.atomic_or(window + at, (words == 0).to(tl.int32), wanted, "acquire", "sys")

    state, fault = pick(seen, words, 0), pick(seen, words, 12 + FAULT)
    counts_launch_id = counts & (launch_id & 1 == 0)
    overtook = counts_launch_id & (launch_id != pick(seen, words, 12 + LAUNCH_ID) + 2)
    fault = tl.where(
        (fault == 0) & ((state & OWNER_TAG != 0) | overtook), OVERLAP | rank << 8, fault
    )
    tl.store(window + LAUNCHES, pick(seen, words, 12 + LAUNCHES) + 1, counts)
    tl.store(window + LAUNCH_ID, launch_id, counts_launch_id)

    last = state - (state & OWNER_TAG)
    behind = tl.max(((words >= 1) & (words <= RANKS) & (seen - last < 0)).to(tl.int32), 0) > 0
    fault = await_epoch(team, last, fault, behind, RANKS)
    announce(team, call, peers, last + EPOCH, fault, RELAXED, RANKS)
    return last + EPOCH, fault


@triton.jit
def advance(
    team: tl.tuple,
    call: tl.tensor,
    peers: tl.tensor,
    epoch: tl.tensor,
    fault: tl.tensor,
    RANKS: tl.constexpr,
) -> tl.tuple:
    fault = await_epoch(team, epoch, fault, fault == 0, RANKS)
    tl.debug_barrier()
    epoch = tl.where(fault == 0, epoch + EPOCH, epoch)
    announce(team, call, peers, epoch, fault, RELEASE, RANKS)
    return epoch, fault


@triton.jit
def receive(team: tl.tuple, inbox: tl.tensor, due: tl.tensor, fault: tl.tensor) -> tl.tuple:
    """The words where `due`, SENTINEL if they never came, and a fault word."""
    words = tl.full(inbox.shape, SENTINEL, tl.int32)
    waiting, wait = fault == 0, new_wait()
    while waiting:
        words = tl.load(inbox, due, other=0, volatile=True)
        waiting, fault, wait = after_poll(team, wait, words == SENTINEL)
    tl.store(inbox, SENTINEL, unless(fault, due))
    return words, fault


@triton.jit
def close_channel(
    team: tl.tuple,
    peers: tl.tensor,
    epoch: tl.tensor,
    fault: tl.tensor,
    report: tl.tensor,
    op: tl.tensor,
    call: tl.tensor,
    RANKS: tl.constexpr,
) -> None:
    """After a barrier."""
    window, control, rank, _ = team
    tl.store(window + control, epoch, fault == 0)
    if fault != 0:  # noqa: SIM102
        if tl.atomic_or(window + REPORTED, 1) == 0:
            ranks = tl.arange(0, peers.shape[0])
            others = (ranks < RANKS) & (ranks != rank)
            lag = tl.atomic_or(window + control + 1 + ranks, 0, others, "acquire", "sys") - epoch
            lag = tl.where(others, lag, 0)
            missing = tl.sum(tl.where((lag < 0) & (lag == tl.min(lag, 0)), 1 << ranks, 0), 0)
            told = tl.atomic_or(window + FAULT, 0, sem="acquire", scope="sys")
            if told != 0:
                fault, missing = told, tl.load(window + MISSING, volatile=True)
            news = unless(told, ranks < RANKS)
            tl.store(window + peers + MISSING, missing, news)
            tl.store(report + REPORT_MISSING, missing)
            tl.store(report + REPORT_OP, op)
            tl.store(report + REPORT_CALL, call)
            tl.store(report + REPORT_SEQUENCE, tl.load(window + LAUNCHES, volatile=True))
            tl.debug_barrier()
            everyone = ranks * 0
            ptx_store(RELEASE, report + everyone, fault + everyone, ranks == 0)
            ptx_store(RELEASE, window + peers + FAULT, fault + everyone, news)
