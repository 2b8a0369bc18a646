// How a wait ends when a peer never comes, and how the host and the other ranks learn of it.
#pragma once
#include "core/arguments.cuh"

namespace commkit {

// The start of every window. A launch reads the first four words as one packet.
struct Header {
  u32 fault;  // set by any rank, and never cleared
  u32 reported;
  u32 launches;
  u32 launch_id;  // of the last eager call
  u32 missing[kMaskWords];
};

// A fault word is one of these, with the rank that found it above the low byte.
enum Fault : u32 {
  kNone = 0,
  kTimeout = 1,
  kOverlap = 2,    // two ops in flight on the group
  kMismatch = 3,   // ranks passed different tensors to the direct path
  kReordered = 4,  // ranks replayed the same launches in different orders
  kSibling = 5,    // another thread of the block has the cause
};

DEVICE Header* header_of(const Team& team, u32 j = 0) {
  return reinterpret_cast<Header*>(team.window[j]);
}
DEVICE u32 found_here(const Team& team, Fault fault) { return fault | team.rank << 8; }

DEVICE bool is_eager(u32 launch_id) { return launch_id % 2 == 0; }

// Counters wrap.
DEVICE bool is_behind(u32 counter, u32 target) { return static_cast<i32>(counter - target) < 0; }

// The end of one wait. A short wait never looks at the clock.
class Deadline {
  static constexpr u32 kPollsPerLook = 256;
  u32 polls_ = 0;
  u32 since_ = 0;  // the first look, in ticks of 2^20 ns

 public:
  // Call it once a poll. Whether the thread has a fault, old or new, and so must stop waiting.
  DEVICE bool ends_wait(const Team& team, u32& fault) {
    const bool looks = kBounded && ++polls_ % kPollsPerLook == 0;
    if (!RARELY(looks | (fault != kNone))) return false;
    if (kBounded && !fault) fault = look(team);
    return fault;
  }

 private:
  DEVICE u32 look(const Team& team) {
    const u32 now = static_cast<u32>(now_ns() >> 20) | 1;
    const u32 told = load_relaxed(&header_of(team)->fault);
    if (since_ == 0) since_ = now;
    return !told && now - since_ > team.timeout_ticks ? found_here(team, kTimeout) : told;
  }
};

template <class HasCome>
DEVICE void wait_until(const Team& team, u32& fault, HasCome has_come) {
  NO_UNROLL for (Deadline deadline; !has_come() && !deadline.ends_wait(team, fault);) {}
}

// Returns the fault, if any.
OUT_OF_LINE u32 await_counter(const Team& team, const u32* counter, u32 target) {
  u32 fault = kNone;
  wait_until(team, fault, [&] { return !is_behind(load_acquire(counter), target); });
  return fault;
}

// The missing ranks are those furthest behind `epoch`; any between them and us wait for them too.
DEVICE u32 find_missing(const Team& team, const u32* entered, u32 epoch, u32 word) {
  u32 last = epoch, mask = 0;
  NO_UNROLL for (u32 rank = 0; rank < kRanks; ++rank) {
    const u32 theirs = load_relaxed(entered + rank);
    if (rank == team.rank || !is_behind(theirs, epoch) || is_behind(last, theirs)) continue;
    if (theirs != last) mask = 0;
    last = theirs;
    if (rank / 32 == word) mask |= 1u << rank % 32;
  }
  return mask;
}

// The first thread with a cause tells the host, and the peers unless it was told by one.
OUT_OF_LINE void report_fault(const Team& team, u32 fault, const u32* entered, u32 epoch) {
  Header* header = header_of(team);
  if (fault == kSibling || atomic_or(&header->reported, 1)) return;
  const u32 told = load_acquire(&header->fault);
  NO_UNROLL for (u32 word = 0; word * 32 < kRanks; ++word) {
    const u32 missing =
        told ? load_relaxed(header->missing + word) : find_missing(team, entered, epoch, word);
    store_relaxed(team.report->missing + word, missing);
    NO_UNROLL for (u32 j = 1; !told && j < kRanks; ++j) {
      store_relaxed(header_of(team, j)->missing + word, missing);
    }
  }
  store_relaxed(&team.report->op, team.op);
  store_relaxed(&team.report->sequence, load_relaxed(&header->launches));
  store_release(&team.report->fault, told ? told : fault);
  NO_UNROLL for (u32 j = 0; !told && j < kRanks; ++j) {
    store_release(&header_of(team, j)->fault, fault);
  }
}

}  // namespace commkit
