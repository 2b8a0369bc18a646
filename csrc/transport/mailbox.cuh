// Lamport-style mailboxes: data is its own signal. A receiver polls until no word of a packet is
// the sentinel, then resets the mailbox to the sentinel.
//
// The sentinel is a NaN in every float type, and is also the poison that a failed wait leaves. A
// data word that equals it is sent as the escape word, another NaN, so sums lose at most a NaN's
// payload. Ops that move bits follow a packet that holds either word with an escape mask, which
// says which words were the sentinel.
#pragma once
#include "core/channel.cuh"
#include "core/tile.cuh"

namespace commkit {

constexpr u32 kSentinel = 0xFFFFFFFF;
constexpr u32 kEscape = kSentinel - 1;

DEVICE Packet sentinel_packet() { return {{kSentinel, kSentinel, kSentinel, kSentinel}}; }

DEVICE u32 top_word(Packet p) {
  return greater(greater(p.word[0], p.word[1]), greater(p.word[2], p.word[3]));
}
DEVICE bool is_incomplete(Packet p) { return top_word(p) == kSentinel; }

DEVICE Packet escaped(Packet p) {
  UNROLL for (int w = 0; w < 4; ++w) p.word[w] = lesser(p.word[w], kEscape);
  return p;
}

// Without a PCIe switch, stores to several peers at once collapse. The whole block calls these.
DEVICE void end_turn() {
  if constexpr (kPaced) sync_block();
}

// If kPaced, `sends` runs once for each peer, and only its sends to that peer count.
template <class Sends>
DEVICE void in_turns(Channel& channel, Sends sends) {
  if constexpr (kPaced) {
    NO_UNROLL for (channel.turn = 1; channel.turn < kRanks; ++channel.turn) sends(), end_turn();
    channel.turn = 0;
  } else {
    sends();
  }
}

DEVICE bool has_turn(const Channel& channel, u32 j) {
  return !kPaced || !channel.turn || channel.turn == j;
}

DEVICE void send(Channel& channel, u32 j, u32 box, Packet p, bool when = true) {
  if (!has_turn(channel, j)) return;
  store_relaxed(channel.mailbox(channel.team.window[j], box), escaped(p), when && !channel.fault);
}

// Where kRanks neighbouring threads each trade with one rank: from thread j to the thread of
// rank_at(j) that trades with us. Thread 0 sends nothing.
DEVICE void send_to_twin(Channel& channel, u32 j, u32 box, Packet p) {
  Packet* theirs = channel.mailbox(channel.team.window[j], box) - j + (kRanks - j);
  store_relaxed(theirs, escaped(p), j && has_turn(channel, j) && !channel.fault);
}

// A short kernel leaves this until its results are on their way.
constexpr bool kResetsLast = kOneRow && kBoxes <= 32;

DEVICE void reset_mailbox(Channel& channel, u32 box, bool when) {
  Packet* at = channel.mailbox(channel.team.window[0], box);
  store_relaxed(at, sentinel_packet(), when && !channel.fault);
}

struct NothingIsWithdrawn {
  static constexpr bool kMayWithdraw = false;
};

// Whose calls a receiver must have heard before it trusts what has come.
//
// Threads that leave a poll at different times stay apart: all that follows runs once for each
// part, and shuffles take a slow path. So where the whole warp waits, it leaves together.
struct AllPeers {
  static DEVICE bool any(bool vote) { return sync_warp_any(vote); }
  DEVICE u32 look(const Channel& channel, bool when) const { return channel.calls_of_peers(when); }
};
struct OneRank {  // for a thread that waits alone
  u32 rank;
  static DEVICE bool any(bool vote) { return vote; }
  DEVICE u32 look(const Channel& channel, bool when) const { return channel.call_of(rank, when); }
};

// Fills p[i] from mailbox box_of(i) wherever is_due(i), with all loads in flight together. After
// each poll, withdrawals.note(p) may learn that some will not come, which then are no longer due.
// If a sender has made another call, the wait goes on until its deadline finds that.
template <int kCount, class BoxOf, class IsDue, class Senders = AllPeers,
          class Withdrawals = NothingIsWithdrawn>
DEVICE void receive(Channel& channel, Packet (&p)[kCount], BoxOf box_of, IsDue is_due,
                    Senders senders = {}, Withdrawals* withdrawals = nullptr) {
  const auto inbox = [&](int i) { return channel.mailbox(channel.team.window[0], box_of(i)); };
  bool late[kCount], waiting = false;
  UNROLL for (int i = 0; i < kCount; ++i) waiting |= late[i] = is_due(i);
  bool is_unheard = kRanks > 1 && Senders::any(waiting);
  channel.has_listened |= is_unheard;
  Deadline deadline;
  NO_UNROLL do {
    const u32 call = senders.look(channel, is_unheard);
    UNROLL for (int i = 0; i < kCount; ++i) load_relaxed(p[i], inbox(i), late[i]);
    if (deadline.ends_wait(channel.team, channel.fault)) {  // here the loads hide it
      UNROLL for (int i = 0; i < kCount; ++i) {
        if (is_due(i)) p[i] = sentinel_packet(), late[i] = false;
      }
    }
    if constexpr (Withdrawals::kMayWithdraw) {
      withdrawals->note(p);
      UNROLL for (int i = 0; i < kCount; ++i) late[i] &= is_due(i);
    }
    is_unheard = Senders::any(is_unheard & (call != channel.own_call()));
    waiting = is_unheard & !channel.fault;
    UNROLL for (int i = 0; i < kCount; ++i) waiting |= late[i] &= is_incomplete(p[i]);
  } while (Senders::any(waiting));
  UNROLL for (int i = 0; i < kCount; ++i) {
    if constexpr (kResetsLast) channel.to_reset |= is_due(i) ? 1u << box_of(i) : 0;
    else reset_mailbox(channel, box_of(i), is_due(i));
  }
}

// The other half of send_to_twin. Thread 0 receives nothing.
DEVICE void receive_from_twin(Channel& channel, u32 j, Packet (&p)[1]) {
  const OneRank sender{channel.rank_at(j)};
  receive(channel, p, [](int) { return 0; }, [&](int) { return j > 0; }, sender);
  channel.has_listened = true;
}

// Escape masks fill the last fifth of a tile's mailboxes, a word for each packet.
DEVICE u32* escape_mask_in(const Channel& channel, char* window, u32 box) {
  constexpr u32 kFirst = kBoxes - (kBoxes + 4) / 5;
  return channel.mailbox(window, kFirst + box / 4)->word + box % 4;
}
DEVICE bool needs_escape_mask(Packet p) { return top_word(p) >= kEscape; }

DEVICE u32 escape_mask_of(Packet p) {
  u32 mask = 0;
  UNROLL for (int w = 0; w < 4; ++w) mask |= u32{p.word[w] == kSentinel} << w;
  return mask;
}

DEVICE void send_escape_mask(Channel& channel, u32 j, u32 box, Packet p, bool when) {
  if (!has_turn(channel, j)) return;
  u32* at = escape_mask_in(channel, channel.team.window[j], box);
  store_relaxed(at, escape_mask_of(p), when && !channel.fault);
}

DEVICE void send_bits(Channel& channel, u32 j, u32 box, Packet p, bool when) {
  send(channel, j, box, p, when);
  if (RARELY(needs_escape_mask(p))) send_escape_mask(channel, j, box, p, when);
}

// To each peer j for which goes(j).
template <class Goes>
DEVICE void send_bits_to_some(Channel& channel, u32 box, Packet p, Goes goes) {
  UNROLL for (int j = 1; j < kRanks; ++j) send(channel, j, box, p, goes(j));
  if (!RARELY(needs_escape_mask(p))) return;
  NO_UNROLL for (int j = 1; j < kRanks; ++j) send_escape_mask(channel, j, box, p, goes(j));
}

template <int kCount, class BoxOf, class IsDue, class Withdrawals = NothingIsWithdrawn>
DEVICE void receive_bits(Channel& channel, Packet (&p)[kCount], BoxOf box_of, IsDue is_due,
                         Withdrawals* withdrawals = nullptr) {
  receive(channel, p, box_of, is_due, AllPeers{}, withdrawals);
  bool any = false;
  UNROLL for (int i = 0; i < kCount; ++i) {
    any |= needs_escape_mask(p[i]) & (!Withdrawals::kMayWithdraw || is_due(i));
  }
  if (!RARELY(any)) return;
  UNROLL for (int i = 0; i < kCount; ++i) {
    if (!is_due(i) || !needs_escape_mask(p[i])) continue;
    u32* at = escape_mask_in(channel, channel.team.window[0], box_of(i));
    u32 mask = kSentinel;
    wait_until(channel.team, channel.fault, [&] { return (mask = load_relaxed(at)) != kSentinel; });
    if (!channel.fault) store_relaxed(at, kSentinel);
    UNROLL for (int w = 0; w < 4; ++w) p[i].word[w] |= mask >> w & 1 ? kSentinel : 0;
  }
}

}  // namespace commkit
