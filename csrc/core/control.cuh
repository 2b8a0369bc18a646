// The words of a window that are no data: its header, and each channel's counters.
#pragma once
#include "core/arguments.cuh"
#include "core/numbers.cuh"

namespace commkit {

// The start of every window. A launch reads the first four words as one packet.
struct Header {
  u32 fault;  // set by any rank, and never cleared
  u32 reported;
  u32 launches;
  u32 launch_id;  // of the last eager call
  u32 missing[kMaskWords];
  u32 watching;    // held by the one thread that tells the host of a long wait
  u64 watched_ns;  // when it last did
};

// Each rank writes its own entry of the tables, in every rank's window.
struct alignas(128) Control {
  u32 state;
  u32 entered[kRanks];
  u32 arrived[kRanks];
  u64 order_hash[kRanks];
  u32 called[2][kRanks];  // for alternate epochs: the call's hash, and a lap bit below it
};

DEVICE Header* header_of(const Team& team, u32 j = 0) {
  return reinterpret_cast<Header*>(team.window[j]);
}
// For the words that no peer touches. Atomics need them on this GPU.
DEVICE Header* own_header_of(const Team& team) { return reinterpret_cast<Header*>(team.state); }
DEVICE Control* control_of(const Team& team, u32 j = 0) {
  return reinterpret_cast<Control*>(team.window[j] + team.controls) + block_index();
}

// A channel's state is its last epoch, above the tag of the launch that is using it.
constexpr u32 kEpoch = 1 << 16;
constexpr u32 kOwnerTag = kEpoch - 1;

// Eight bits of the launch id and their complement, so that no tag holds all bits of another.
DEVICE u32 owner_tag_of(u32 launch_id) { return (launch_id & 0xFF) * 0x101 ^ 0xFF00; }

// What a rank announces in an epoch if its call is ours. The lap bit changes every two epochs.
DEVICE u32 call_in(const Team& team, u32 epoch) {
  return team.call | (epoch + kEpoch) / (2 * kEpoch) % 2;
}

DEVICE u32 around_ring(u32 from, u32 places) {
  return from + places < kRanks ? from + places : from + places - kRanks;
}

// Counters wrap.
DEVICE bool is_behind(u32 counter, u32 target) { return static_cast<i32>(counter - target) < 0; }

// Ranks are at most an epoch apart, so words of one parity and one lap are of one epoch.
DEVICE bool are_different_calls(u32 ours, u32 theirs) {
  return ours != theirs && (ours ^ theirs) % 2 == 0;
}

// Whether `rank` has made another call than we have, in this epoch or the last. It never waits.
DEVICE bool has_called_otherwise(const Team& team, u32 rank) {
  bool differs = false;
  UNROLL for (const u32* called : control_of(team)->called) {
    differs |= are_different_calls(load_relaxed(called + team.rank), load_relaxed(called + rank));
  }
  return differs;
}

// A word of the mask of the ranks that are furthest behind `epoch`. Any between them and us wait
// for them too.
DEVICE u32 find_missing(const Team& team, u32 epoch, u32 word) {
  u32 last = epoch, mask = 0;
  NO_UNROLL for (u32 rank = 0; rank < kRanks; ++rank) {
    const u32 theirs = load_relaxed(control_of(team)->entered + rank);
    if (rank == team.rank || !is_behind(theirs, epoch) || is_behind(last, theirs)) continue;
    if (theirs != last) mask = 0;
    last = theirs;
    if (rank / 32 == word) mask |= 1u << rank % 32;
  }
  return mask;
}

}  // namespace commkit
