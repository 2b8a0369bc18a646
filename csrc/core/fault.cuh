// How a wait ends when a peer never comes or makes another call, and how the host and the other
// ranks learn of it.
#pragma once
#include "core/stall.cuh"

namespace commkit {

// A fault word is one of these, with the rank that found it above the low byte.
enum Fault : u32 {
  kNone = 0,
  kTimeout = 1,
  kOverlap = 2,    // two ops in flight on the group
  kMismatch = 3,   // ranks made different calls, or passed different tensors or splits
  kReordered = 4,  // ranks replayed the same launches in different orders
  kSibling = 5,    // another thread of the block has the cause
  kCancelled = 6,  // the program has aborted the group
};

DEVICE u32 found_here(const Team& team, Fault fault) { return fault | team.rank << 8; }

// Why a wait must end, if it must. Each look compares the call of one more rank.
DEVICE u32 look_for_fault(const Team& team, u64 since_ns, u32 looks) {
  const u64 now = now_ns();
  const u32 told = load_relaxed(&header_of(team)->fault);
  const bool differs = has_called_otherwise(team, looks % kRanks);
  if (told) return told;
  if (differs) return found_here(team, kMismatch);
  if ((now - since_ns) >> 20 > team.timeout_ticks) return found_here(team, kTimeout);
  return keep_watch(team, since_ns, now) ? found_here(team, kCancelled) : kNone;
}

// A call takes some 20 registers beside the data, so a kernel with fewer than 128 a thread would
// spill. The others run faster without that code in their polls.
constexpr bool kCallsToLook = kThreads * kBlocksPerSm <= 512;
OUT_OF_LINE u32 look_for_fault_out_of_line(const Team& team, u64 since_ns, u32 looks) {
  return look_for_fault(team, since_ns, looks);
}

// The end of one wait. A short wait never looks at the clock.
class Deadline {
  static constexpr u32 kPollsPerLook = 256;
  u32 polls_ = 0;
  u64 since_ns_ = 0;  // the first look

 public:
  // Call it once a poll. Whether the thread has a fault, old or new, and so must stop waiting.
  DEVICE bool ends_wait(const Team& team, u32& fault) {
    const bool looks = kBounded && ++polls_ % kPollsPerLook == 0;
    if (!RARELY(looks | (fault != kNone))) return false;
    if (kBounded && !fault) {
      if (since_ns_ == 0) since_ns_ = now_ns();
      constexpr auto look = kCallsToLook ? look_for_fault_out_of_line : look_for_fault;
      fault = look(team, since_ns_, polls_ / kPollsPerLook);
    }
    return fault;
  }
};

template <class HasCome>
DEVICE void wait_until(const Team& team, u32& fault, HasCome has_come) {
  NO_UNROLL for (Deadline deadline; !has_come() && !deadline.ends_wait(team, fault);) {}
}

// These two return the fault, if any.
OUT_OF_LINE u32 await_counter(const Team& team, const u32* counter, u32 target) {
  u32 fault = kNone;
  wait_until(team, fault, [&] { return !is_behind(load_acquire(counter), target); });
  return fault;
}
OUT_OF_LINE u32 await_call(const Team& team, const u32* called, u32 expected) {
  u32 fault = kNone;
  wait_until(team, fault, [&] { return load_relaxed(called) == expected; });
  return fault;
}

// The first thread with a cause tells the host, and the peers unless it was told by one.
OUT_OF_LINE void report_fault(const Team& team, u32 fault, u32 epoch) {
  Header* header = header_of(team);
  if (fault == kSibling || atomic_or(&own_header_of(team)->reported, 1)) return;
  const u32 told = load_acquire(&header->fault);
  NO_UNROLL for (u32 word = 0; word * 32 < kRanks; ++word) {
    const u32 missing =
        told ? load_relaxed(header->missing + word) : find_missing(team, epoch, word);
    store_relaxed(team.report->missing + word, missing);
    NO_UNROLL for (u32 j = 1; !told && j < kRanks; ++j) {
      store_relaxed(header_of(team, j)->missing + word, missing);
    }
  }
  NO_UNROLL for (u32 word = 0; word < 2 * kRanks; ++word) {
    const u32 parity = word / kRanks, rank = word % kRanks;
    store_relaxed(&team.report->called[parity][rank],
                  load_relaxed(&control_of(team)->called[parity][rank]));
  }
  store_relaxed(&team.report->op, team.op);
  store_relaxed(&team.report->call, team.call);
  store_relaxed(&team.report->sequence, load_relaxed(&own_header_of(team)->launches));
  store_release(&team.report->fault, told ? told : fault);
  NO_UNROLL for (u32 j = 0; !told && j < kRanks; ++j) {
    store_release(&header_of(team, j)->fault, fault);
  }
}

}  // namespace commkit
