// A channel connects block b of every rank. Blocks of one rank never wait for each other, so a
// kernel advances however few of them are resident.
//
// A channel has two slots of mailboxes, used by alternate epochs. A rank announces each epoch that
// it enters, which guarantees that it has reset its mailboxes of all earlier epochs. The slot of
// epoch e may so be written once every rank has entered e - 1. Those announcements were sent an
// epoch ago, so the check normally costs no trip.
//
// With each epoch a rank also announces the hash of its call. Nothing that was received counts
// until every rank's hash has come and equals ours, which is polled for beside the data.
#pragma once
#include "core/fault.cuh"
#include "core/numbers.cuh"
#include "core/order_hash.cuh"

namespace commkit {

class Channel {
  static constexpr u32 kBoxBytes = kThreads * sizeof(Packet);

  u32 epoch_ = 0;
  u32 tiles_ = 0;   // used of this epoch; 0 until the channel is open
  u32 offset_ = 0;  // of this thread's first mailbox for the current tile
  u32 barriers_ = 0;
  bool has_counted_ = false;
  Order order_;

 public:
  const Team& team;
  u32 fault = kNone;  // a thread with a fault sends nothing and receives poison
  u32 to_reset = 0;  // a bit for each mailbox that is reset at the kernel's end
  u32 turn = 0;      // if kPaced and not 0, the one peer that sends now go to
  bool has_listened = false;  // to the peers' calls, which a rank that only sends does not

  DEVICE explicit Channel(const Team& team) : team(team) {}

  DEVICE u32 rank_at(u32 j) const { return around_ring(team.rank, j); }

  DEVICE Packet* mailbox(char* window, u32 box) const {
    return reinterpret_cast<Packet*>(window + offset_) + u64{box} * kThreads;
  }

  // Moves the whole block to empty mailboxes. Issue loads first: their latency hides this.
  DEVICE void next_tile() {
    if (tiles_ == 0) {
      open();
    } else if (tiles_ == team.tiles_per_epoch) {
      advance();
    } else {
      ++tiles_;
      offset_ += kBoxes * kBoxBytes;
      return;
    }
    tiles_ = 1;
    const u32 slot = block_index() * 2 + epoch_ / kEpoch % 2;
    offset_ = team.mailboxes + slot * team.slot_bytes + thread_index() * sizeof(Packet);
  }

  DEVICE bool has_begun_epoch() const { return tiles_ == 1; }

  DEVICE u32 own_call() const { return call_in(team, epoch_); }

  // What `rank` has announced for this epoch, or for the one two before.
  DEVICE u32 call_of(u32 rank, bool when) const { return load_relaxed(called(0) + rank, when); }

  // The same for a warp, whose threads share the ranks out. Thread i has rank_at(1 + i)'s.
  DEVICE u32 calls_of_peers(bool when) const {
    const auto peer = [&](u32 first) {
      return rank_at(1 + lesser<u32>(first + thread_index() % kWarp, kRanks - 2));
    };
    u32 call = call_of(peer(0), when);
    UNROLL for (u32 first = kWarp; first + 1 < kRanks; first += kWarp) {
      const u32 next = call_of(peer(first), when);
      call = call == own_call() ? next : call;
    }
    return call;
  }

  // The staging pool has no sentinels. Each channel has a part for each rank, whatever the kernel.
  DEVICE Packet* stage(u32 j, u32 part, u32 box) const {
    constexpr u32 kWarpBytes = kWarp * sizeof(Packet);
    const u32 channel_bytes = 2 * team.slot_bytes;
    const u32 part_bytes = channel_bytes / (kRanks * kWarpBytes) * kWarpBytes;
    const u32 at = team.mailboxes + block_index() * channel_bytes + part * part_bytes;
    return reinterpret_cast<Packet*>(team.window[j] + (at + box * kBoxBytes)) + thread_index();
  }

  // The channel's share of the staging pool as one part, at the same place in every window.
  DEVICE Packet* stage_whole(char* window, u32 box) const {
    const u32 at = team.mailboxes + block_index() * 2 * team.slot_bytes + box * kBoxBytes;
    return reinterpret_cast<Packet*>(window + at) + thread_index();
  }

  // A staged chunk has two barriers, and the second frees the parts that peers push to. A kernel
  // may leave out its last one; then the next waits here until all have ended that kernel.
  DEVICE void open_for_staging() {
    count_barriers();
    next_tile();
    if (sync_block_any(barriers_ % 2)) await_peers(), ++barriers_;
  }

  // Until every rank has entered this epoch, and so has ended its last launch.
  DEVICE void await_peers() { await_in_block(control()->entered, epoch_); }

  // A barrier over the channel's blocks that orders all their accesses.
  DEVICE void barrier() {
    count_barriers();
    ++barriers_;
    share_fault();
    announce<true>(&Control::arrived, barriers_);
    await_in_block(control()->arrived, barriers_);
  }

  DEVICE void share_fault() {
    if (sync_block_any(fault != kNone) && !fault) fault = kSibling;
  }

  // After a barrier, so that every warp has opened.
  DEVICE void close() {
    if (tiles_ == 0) return;
    order_.extend(team, fault);
    if (RARELY(!has_listened && block_index() == 0)) compare_calls_without_waiting();
    store_relaxed(&control()->state, epoch_, thread_index() == 0 && !fault);
    if (RARELY(fault)) report_fault(team, fault, epoch_);
  }

 private:
  DEVICE Control* control(u32 j = 0) const { return control_of(team, j); }
  DEVICE u32* called(u32 j) const { return control(j)->called[epoch_ / kEpoch % 2]; }

  // Each warp opens the channel for itself: one round trip to the cache, one vote, no barrier.
  // The first thread also claims it, and the tag tells its claim from another launch's.
  DEVICE void open() {
    Header* header = header_of(team);
    const bool leads = thread_index() == 0;
    const u32 tag = owner_tag_of(team.launch_id);
    const u32 claimed = atomic_or(&control()->state, tag, leads);
    const u32 looked = load_relaxed(&control()->state, !leads);
    Packet news = {};
    load_relaxed(news, reinterpret_cast<const Packet*>(header), true);
    const bool counts = leads && block_index() == 0;
    const bool counts_launch_id = counts && is_eager(team.launch_id);
    const u32 foreign = leads ? kOwnerTag : kOwnerTag & ~tag;
    order_.look(team);
    const u32 seen = first_look(control()->entered);

    const auto [told, reported, launches, launch_id] = news.word;
    const u32 state = claimed | looked, last_epoch = state & ~kOwnerTag;
    const bool overtook = counts_launch_id & (team.launch_id != launch_id + 2);
    const bool overlaps = overtook | ((state & foreign) != 0);
    epoch_ = last_epoch + kEpoch;
    store_relaxed(&header->launches, launches + 1, counts);
    store_relaxed(&header->launch_id, team.launch_id, counts_launch_id);
    if (RARELY(sync_warp_any(told | overlaps | is_behind(seen, last_epoch)) || kRanks > kWarp)) {
      fault = !told && overlaps ? found_here(team, kOverlap) : told;
      // At once: other warps may have missed the claim, and wait for data that is not theirs.
      if (fault) report_fault(team, fault, epoch_);
      await(control()->entered, last_epoch, seen);
      if (sync_warp_any(fault != kNone) && !fault) fault = kSibling;
    }
    announce_call();
    announce<false>(&Control::entered, epoch_);  // the last kernel's end has released its stores
    order_.tell_if_alike(team, fault);
  }

  DEVICE void count_barriers() {
    if (!has_counted_) barriers_ = load_relaxed(control()->arrived + team.rank);
    has_counted_ = true;
  }

  DEVICE void advance() {
    await_peers();
    if (!fault) epoch_ += kEpoch;
    announce_call();
    announce<true>(&Control::entered, epoch_);
  }

  DEVICE void announce_call() const {
    UNROLL for (u32 first = 0; first < kRanks; first += kThreads) {
      const u32 j = first + thread_index();
      store_relaxed(called(j < kRanks ? j : 0) + team.rank, own_call(), !fault && j < kRanks);
    }
  }

  // Of two ranks that both only send, at least one sees here, by its next launch, if they differed.
  DEVICE void compare_calls_without_waiting() {
    NO_UNROLL for (u32 rank = thread_index(); rank < kRanks && !fault; rank += kThreads) {
      if (has_called_otherwise(team, rank)) fault = found_here(team, kMismatch);
    }
  }

  template <bool kRelease>
  DEVICE void announce(u32 (Control::*counters)[kRanks], u32 count) const {
    UNROLL for (u32 first = 0; first < kRanks; first += kThreads) {
      const u32 j = first + thread_index();
      u32* ours = (control(j < kRanks ? j : 0)->*counters) + team.rank;
      if constexpr (!kRelease) store_relaxed(ours, count, !fault && j < kRanks);
      else if (!fault && j < kRanks) store_release(ours, count);
    }
  }

  static DEVICE u32 first_look(const u32* counters) {
    return load_acquire(counters + lesser<u32>(thread_index() % kWarp, kRanks - 1));
  }

  DEVICE void await_in_block(const u32* counters, u32 target) {
    if (thread_index() < kWarp) {
      const bool has_heard = kRanks == 1 || calls_of_peers(true) == own_call();
      await(counters, target, first_look(counters));
      NO_UNROLL for (u32 j = 1 + thread_index(); !has_heard && !fault && j < kRanks; j += kWarp) {
        fault = await_call(team, called(0) + rank_at(j), own_call());
      }
    }
    has_listened = true;
    share_fault();
  }

  // A warp waits, one thread a rank.
  DEVICE void await(const u32* counters, u32 target, u32 seen) {
    UNROLL for (u32 first = 0; first < kRanks; first += kWarp) {
      const u32 rank = first + thread_index() % kWarp;
      if (first > 0) seen = load_acquire(counters + rank, rank < kRanks);
      if (RARELY((rank < kRanks) & is_behind(seen, target) & !fault)) {
        fault = await_counter(team, counters + rank, target);
      }
    }
  }
};

}  // namespace commkit
