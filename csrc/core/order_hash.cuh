// Two graphs on two streams can run in opposite orders on two ranks and never overlap.
//
// To detect that, the first channel of each rank publishes an order hash: a count of its launches,
// below a sum over those replayed since the last eager call. Hashes may differ, since ranks need
// not capture alike. If they differ and then agree again, the ranks have run the same launches in
// different orders.
#pragma once
#include "core/fault.cuh"

namespace commkit {

constexpr int kCountBits = 16;
constexpr u64 kHadParted = u64{1} << 63;  // flipped in what a rank tells a peer

DEVICE bool is_eager(u32 launch_id) { return launch_id % 2 == 0; }

DEVICE u32 count_in(u64 order_hash) { return static_cast<u32>(order_hash) << (32 - kCountBits); }

DEVICE u64 extended(u64 order_hash, u32 launch_id) {
  u32 mixed = launch_id * 0x9E3779B1;  // so that different launches have different sums
  mixed ^= mixed >> 15;
  const u64 replayed = order_hash + (u64{mixed} * mixed << kCountBits);
  return (is_eager(launch_id) ? order_hash % (1 << kCountBits) : replayed) + 1;
}

// For a peer whose hash differed from ours. Each rank reads before it publishes, so at least one of
// the two sees whether they differed before this launch. Returns the fault, if any.
OUT_OF_LINE u32 compare_order_hashes(const Team& team, u64 ours, const u64* heard, u64* told) {
  u32 fault = kNone;
  const auto once_as_long_as = [&](u64 order_hash) {
    u64 theirs = 0;
    wait_until(team, fault, [&] {
      return !is_behind(count_in(theirs = load_relaxed(heard)), count_in(order_hash));
    });
    return theirs;
  };
  const u64 before = once_as_long_as(ours), next = extended(ours, team.launch_id);
  const bool had_parted =
      before != ours && count_in(before) == count_in(ours) && !is_eager(team.launch_id);
  store_relaxed(told, had_parted ? next ^ kHadParted : next, !fault);
  const u64 after = had_parted ? once_as_long_as(next) : before;
  const bool have_joined = after == (next ^ kHadParted) || (had_parted && after == next);
  return have_joined && !fault ? found_here(team, kReordered) : fault;
}

// One launch's three steps. In the first block, thread j follows the rank j places on.
class Order {
  u64 own_ = 0, theirs_ = 0;
  bool has_told_ = false;

  static DEVICE bool follows() { return block_index() == 0 && thread_index() < kRanks; }

 public:
  DEVICE void look(const Team& team) {
    const u64* hashes = control_of(team)->order_hash;
    own_ = load_relaxed(hashes + team.rank, follows());
    theirs_ = load_relaxed(hashes + around_ring(team.rank, thread_index()), follows());
  }

  // At the start, since a kernel's end waits for its stores to cross the link. A peer that is in
  // this launch already has found that we were alike, or it would have marked its hash.
  DEVICE void tell_if_alike(const Team& team, u32 fault) {
    const bool follows_peer = follows() && thread_index() > 0;
    const u64 next = extended(own_, team.launch_id);
    has_told_ = follows_peer && !fault && (theirs_ == own_ || theirs_ == next);
    u64* told = control_of(team, follows_peer ? thread_index() : 0)->order_hash + team.rank;
    store_relaxed(told, next, has_told_);
  }

  // After a barrier that follows `look`. The usual case has no branch.
  DEVICE void extend(const Team& team, u32& fault) {
    UNROLL for (u32 first = 0; first < kRanks; first += kThreads) {
      const u32 j = first + thread_index();
      const bool is_due = block_index() == 0 && j < kRanks && !fault;
      u64* told = control_of(team, j < kRanks ? j : 0)->order_hash + team.rank;
      store_relaxed(told, extended(own_, team.launch_id), is_due && j == 0);
      if (RARELY(is_due && j > 0 && !(first == 0 && has_told_))) {
        const u64* heard = control_of(team)->order_hash + around_ring(team.rank, j);
        fault = compare_order_hashes(team, own_, heard, told);
      }
    }
  }
};

}  // namespace commkit
