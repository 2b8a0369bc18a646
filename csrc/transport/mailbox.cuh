// Data is its own signal: a receiver polls a mailbox until no word is empty, then empties it.
//
// The empty word is a NaN in every float type, and so is the poison that a failed wait leaves. It
// travels as its neighbour, also a NaN. That is enough for numbers; for bits, a packet that holds
// either word is followed by a footnote that tells them apart.
#pragma once
#include "core/lane.cuh"
#include "core/tile.cuh"

namespace commkit {

constexpr u32 kEmpty = 0xFFFFFFFF;
constexpr u32 kEscape = kEmpty - 1;

DEVICE Packet empty_packet() { return {{kEmpty, kEmpty, kEmpty, kEmpty}}; }

DEVICE u32 top_word(Packet p) {
  return greater(greater(p.word[0], p.word[1]), greater(p.word[2], p.word[3]));
}
DEVICE bool is_incomplete(Packet p) { return top_word(p) == kEmpty; }

DEVICE Packet escaped(Packet p) {
  UNROLL for (int w = 0; w < 4; ++w) p.word[w] = lesser(p.word[w], kEscape);
  return p;
}

DEVICE void send(Lane& lane, u32 j, u32 box, Packet p, bool when = true) {
  store_relaxed(lane.mailbox(lane.team.window[j], box), escaped(p), when && !lane.fault);
}

// A short kernel leaves this until it has signalled the next grid, whose launch then hides it.
constexpr bool kEmptiesLast = kOneRow && kBoxes <= 32;

DEVICE void empty_mailbox(Lane& lane, u32 box, bool when) {
  store_relaxed(lane.mailbox(lane.team.window[0], box), empty_packet(), when && !lane.fault);
}

// Fills p[i] from mailbox box_of(i) wherever is_due(i), with all loads in flight together.
//
// Threads that leave a poll at different times stay apart: all that follows runs once for each
// part, and shuffles take a slow path. So where the whole warp waits, it leaves together.
template <bool kWholeWarp = true, int kCount, class BoxOf, class IsDue>
DEVICE void receive(Lane& lane, Packet (&p)[kCount], BoxOf box_of, IsDue is_due) {
  const auto inbox = [&](int i) { return lane.mailbox(lane.team.window[0], box_of(i)); };
  bool late[kCount], waiting;
  UNROLL for (int i = 0; i < kCount; ++i) late[i] = is_due(i);
  Deadline deadline;
  NO_UNROLL do {
    UNROLL for (int i = 0; i < kCount; ++i) load_relaxed(p[i], inbox(i), late[i]);
    if (deadline.ends_wait(lane.team, lane.fault)) {  // here the loads hide it
      UNROLL for (int i = 0; i < kCount; ++i) {
        if (is_due(i)) p[i] = empty_packet(), late[i] = false;
      }
    }
    waiting = false;
    UNROLL for (int i = 0; i < kCount; ++i) waiting |= late[i] &= is_incomplete(p[i]);
  } while (kWholeWarp ? sync_warp_any(waiting) : waiting);
  UNROLL for (int i = 0; i < kCount; ++i) {
    if constexpr (kEmptiesLast) lane.unemptied |= is_due(i) ? 1u << box_of(i) : 0;
    else empty_mailbox(lane, box_of(i), is_due(i));
  }
}

// Footnotes fill the last fifth of a tile's mailboxes, a word for each packet.
DEVICE u32* footnote_in(const Lane& lane, char* window, u32 box) {
  constexpr u32 kFirst = kBoxes - (kBoxes + 4) / 5;
  return lane.mailbox(window, kFirst + box / 4)->word + box % 4;
}
DEVICE bool needs_footnote(Packet p) { return top_word(p) >= kEscape; }

DEVICE u32 footnote_of(Packet p) {
  u32 note = 0;
  UNROLL for (int w = 0; w < 4; ++w) note |= u32{p.word[w] == kEmpty} << w;
  return note;
}

DEVICE void send_bits(Lane& lane, u32 j, u32 box, Packet p, bool when) {
  send(lane, j, box, p, when);
  if (RARELY(needs_footnote(p))) {
    store_relaxed(footnote_in(lane, lane.team.window[j], box), footnote_of(p), when && !lane.fault);
  }
}

template <int kCount, class BoxOf, class IsDue>
DEVICE void receive_bits(Lane& lane, Packet (&p)[kCount], BoxOf box_of, IsDue is_due) {
  receive(lane, p, box_of, is_due);
  bool any = false;
  UNROLL for (int i = 0; i < kCount; ++i) any |= needs_footnote(p[i]);
  if (!RARELY(any)) return;
  UNROLL for (int i = 0; i < kCount; ++i) {
    if (!is_due(i) || !needs_footnote(p[i])) continue;
    u32* at = footnote_in(lane, lane.team.window[0], box_of(i));
    u32 note = kEmpty;
    wait_until(lane.team, lane.fault, [&] { return (note = load_relaxed(at)) != kEmpty; });
    if (!lane.fault) store_relaxed(at, kEmpty);
    UNROLL for (int w = 0; w < 4; ++w) p[i].word[w] |= note >> w & 1 ? kEmpty : 0;
  }
}

}  // namespace commkit
