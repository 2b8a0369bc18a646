"""Reduce-scatter and all-gather in Triton. Sizes are run-time values, so they compile nothing."""

import itertools
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from commkit.backends.triton import channel, order_hash
from commkit.core.call import PACKET_BYTES, Call
from commkit.core.shapes import ceil_div
from commkit.kernels.kernel import WARP
from commkit.kernels.tilings import Hardware, blocks_for
from commkit.memory.layout import Layout

_TILE_WORDS = 4096  # over all ranks; a gather's escape masks take a word for each packet
_TILES_PER_EPOCH = tl.constexpr(2)
_BLOCKS_PER_SM, _SM_REGISTERS = 4, 1 << 16
_STREAMED = tl.constexpr("evict_first")  # keeps the mailboxes in the cache
_ELEMENTS = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}
_RUN_TIME = ["multicast", "rank", "launch_id", "op", "timeout_ticks", "controls", "mailboxes"]
_RUN_TIME += ["call", "tiles", "run", *(f"end{owner}" for owner in range(8))]


@triton.jit
def _escaped(words: tl.tensor) -> tl.tensor:
    return tl.where(words == channel.SENTINEL, channel.ESCAPE, words)


@triton.jit
def _widen(half: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    return half.to(tl.int16).to(ELEMENT, bitcast=True).to(tl.float32)


@triton.jit
def _narrow(x: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    if tl.bfloat16 == ELEMENT and not channel.ON_GPU:  # the interpreter would truncate
        bits = x.to(tl.int32, bitcast=True)
        return tl.where(x != x, 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 & 0xFFFF)
    else:
        return x.to(ELEMENT).to(tl.uint16, bitcast=True).to(tl.int32)


@triton.jit
def _sum_in_order(words: tl.tensor, ELEMENT: tl.constexpr, RANKS: tl.constexpr) -> tl.tensor:
    senders = tl.arange(0, words.shape[0])[:, None]
    low, high = tl.zeros((words.shape[1],), tl.float32), tl.zeros((words.shape[1],), tl.float32)
    for sender in tl.static_range(RANKS):
        term = channel.pick(words, senders, sender)
        if tl.float32 == ELEMENT:
            low += term.to(tl.float32, bitcast=True)
        else:
            low += _widen(term, ELEMENT)
            high += _widen(term >> 16, ELEMENT)
    if tl.float32 == ELEMENT:
        return low.to(tl.int32, bitcast=True)
    else:
        return _narrow(low, ELEMENT) | _narrow(high, ELEMENT) << 16


@triton.jit
def _broadcast(
    window: tl.tensor,
    peers: tl.tensor,
    multicast: tl.tensor,
    at: tl.tensor,
    words: tl.tensor,
    due: tl.tensor,
    others: tl.tensor,
    MULTICAST: tl.constexpr,
) -> None:
    if MULTICAST:
        channel.ptx("fence.proxy.alias;")
        channel.ptx_store("multimem.st.relaxed.sys.global.b32", window + multicast + at, words, due)
    else:
        tl.store(window + peers[:, None] + at, words, due & others)


@triton.jit
def _escape_masks(words: tl.tensor, marker: tl.constexpr) -> tl.tensor:
    """For each packet, a bit for each word that equals the marker."""
    packets = tl.reshape(words, (words.shape[0], words.shape[1] // 4, 4))
    return tl.sum(tl.where(packets == marker, 1 << tl.arange(0, 4), 0), 2)


# fmt: off
@triton.jit(do_not_specialize=_RUN_TIME)
def rsag_kernel(
    source: tl.tensor, target: tl.tensor, window: tl.tensor, distances: tl.tensor,
    report: tl.tensor, multicast: tl.int64, rank: tl.int32, launch_id: tl.int32, op: tl.int32,
    call: tl.int32, timeout_ticks: tl.int32, controls: tl.int32, mailboxes: tl.int32,
    tiles: tl.int32, run: tl.int64, end0: tl.int64, end1: tl.int64, end2: tl.int64, end3: tl.int64,
    end4: tl.int64, end5: tl.int64, end6: tl.int64, end7: tl.int64,
    RANKS: tl.constexpr, ROWS: tl.constexpr, WORDS: tl.constexpr, CONTROL: tl.constexpr,
    SLOT: tl.constexpr, ELEMENT: tl.constexpr, INTERLEAVE: tl.constexpr, MULTICAST: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    # fmt: on
    """Gathers if ELEMENT is None. Offsets come in packets, which shows that they are aligned."""
    ranks, columns = tl.arange(0, ROWS), tl.arange(0, WORDS)[None, :]
    rows = ranks[:, None]
    begin, end = tl.zeros((ROWS, 1), tl.int64), tl.zeros((ROWS, 1), tl.int64)
    own_size = tl.full((), 0, tl.int64)
    ends = (own_size, end0, end1, end2, end3, end4, end5, end6, end7)
    for owner in tl.static_range(RANKS):
        begin = tl.where(rows == owner, ends[owner], begin)
        end = tl.where(rows == owner, ends[owner + 1], end)
        own_size = tl.where(rank == owner, ends[owner + 1] - ends[owner], own_size)
    others = (rows < RANKS) & (rows != rank)
    peers = tl.load(distances + ranks) * 4
    team = (window, controls * 4 + tl.program_id(0) * CONTROL, rank, timeout_ticks)
    if DEPENDENT:
        channel.ptx("griddepcontrol.wait;")
    order_hashes = order_hash.look(team, RANKS)

    epoch, fault = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32)
    tile, turn = tl.program_id(0), tl.full((), 0, tl.int32)
    while tile < tiles:
        at = tile.to(tl.int64) * WORDS + columns
        in_shard, in_ours = at < (end - begin) * 4, at < own_size * 4
        if ELEMENT is None:
            x = tl.load(source + at, in_ours, 0, eviction_policy=_STREAMED)
        else:
            x = tl.load(source + begin * 4 + at, in_shard, 0, eviction_policy=_STREAMED)
        if turn == 0:
            epoch, fault = channel.open_channel(team, call, peers, launch_id, RANKS)
        elif turn % _TILES_PER_EPOCH == 0:
            epoch, fault = channel.advance(team, call, peers, epoch, fault, RANKS)
        slot = mailboxes * 4 + (tl.program_id(0) * 2 + (epoch & channel.EPOCH != 0)) * SLOT
        boxes = slot + turn % _TILES_PER_EPOCH * (ROWS * WORDS // 4 * 5)
        outbox, inbox = boxes + rank * WORDS + columns, window + boxes + rows * WORDS + columns

        if ELEMENT is None:
            due, sent = channel.unless(fault, in_ours), _escaped(x)
            _broadcast(window, peers, multicast * 4, outbox, sent, due, others, MULTICAST)
            notes = boxes + ROWS * WORDS + tl.arange(0, WORDS // 4)[None, :]
            if tl.max((sent == channel.ESCAPE).to(tl.int32)) > 0:
                noted = channel.unless(fault, _escape_masks(sent, channel.ESCAPE) != 0)
                ours, note = notes + rank * (WORDS // 4), _escape_masks(x, channel.SENTINEL)
                _broadcast(window, peers, multicast * 4, ours, note, noted, others, MULTICAST)
            fault = channel.await_calls(team, call, epoch, fault, RANKS)
            words, fault = channel.receive(team, inbox, in_shard & (others | MULTICAST), fault)
            if tl.max((words == channel.ESCAPE).to(tl.int32)) > 0:
                theirs = window + notes + rows * (WORDS // 4)
                awaited = _escape_masks(words, channel.ESCAPE) != 0
                heard, fault = channel.receive(team, theirs, awaited, fault)
                bits = heard[:, :, None] >> tl.arange(0, 4) & 1
                words |= tl.reshape(bits | heard[:, :, None] >> 31, (ROWS, WORDS))  # or poison
            place = begin * 4 + at
            if INTERLEAVE:
                packet = tile.to(tl.int64) * (WORDS // 4) + columns // 4
                place = ((packet // run) * (RANKS - 1) + rows) * run * 4 + at
                place = tl.max_contiguous(tl.multiple_of(place, (1, 4)), (1, 4))
            words = tl.where(rows == rank, x, words)
            tl.store(target + place, words, in_shard, eviction_policy=_STREAMED)
        else:
            sent = channel.unless(fault, in_shard & others)
            tl.store(window + peers[:, None] + outbox, _escaped(x), sent)
            fault = channel.await_calls(team, call, epoch, fault, RANKS)
            words, fault = channel.receive(team, inbox, in_ours & others, fault)
            total = _sum_in_order(tl.where(rows == rank, x, words), ELEMENT, RANKS)
            tl.store(target + at, total[None, :], in_ours, eviction_policy=_STREAMED)
        tile, turn = tile + tl.num_programs(0), turn + 1

    tl.debug_barrier()
    if tl.program_id(0) == 0:
        fault = order_hash.extend(team, peers, order_hashes, launch_id, fault, RANKS)
    channel.close_channel(team, peers, epoch, fault, report, op, call, RANKS)


@dataclass(frozen=True)
class RsagPlan:
    blocks: int
    arguments: dict[str, object]  # all but the tensors, and what tells the rank and the call


def tile_widths(call: Call) -> list[int]:
    """Words of a shard, from short messages to long ones. A sum stays within a thread."""
    widest = _TILE_WORDS // triton.next_power_of_2(len(call.counts))
    least = 4 * channel.THREADS.value if call.adds else 0
    return [max(least, widest // parts) for parts in (4, 2, 1)]


def plan(call: Call, hardware: Hardware, layout: Layout, multicast: bool, pdl: bool) -> RsagPlan:
    """For a scatter or a gather whose shards are whole packets."""
    ranks, pool = len(call.counts), layout.pools[0]
    rows = triton.next_power_of_2(ranks)
    sizes = [size * call.dtype.itemsize // PACKET_BYTES for size in call.sizes()]
    ends = [*itertools.accumulate(sizes), *[0] * (8 - ranks)]
    blocks_per_sm = 3 if ranks == 4 else _BLOCKS_PER_SM  # as measured on a shared GPU
    most = hardware.most_blocks(blocks_per_sm, pool.channels)
    widths, few = tile_widths(call), min(most, 2 * hardware.sms)
    words = next((width for width in widths if 4 * max(sizes) <= few * width), widths[-1])
    tiles = ceil_div(4 * max(sizes), words)
    arguments = {
        **{f"end{owner}": end for owner, end in enumerate(ends)},
        "controls": pool.controls // PACKET_BYTES,
        "mailboxes": pool.mailboxes // PACKET_BYTES,
        "tiles": tiles,
        "run": call.stripe * call.dtype.itemsize // PACKET_BYTES,
        "RANKS": ranks,
        "ROWS": rows,
        "WORDS": words,
        "CONTROL": layout.control_bytes // 4,
        "SLOT": pool.slot_bytes // 4,
        "ELEMENT": _ELEMENTS[call.dtype] if call.adds else None,
        "INTERLEAVE": bool(call.stripe),
        "MULTICAST": multicast and not call.adds,
        "DEPENDENT": pdl,
        "enable_fp_fusion": False,
        "num_warps": channel.THREADS.value // WARP,
        # A block that is not resident would take all of its tiles after the others are done.
        "maxnreg": _SM_REGISTERS // (_BLOCKS_PER_SM * channel.THREADS.value),
    }
    return RsagPlan(blocks_for(tiles, most), arguments)
