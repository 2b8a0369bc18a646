// What a long wait tells the host while it lasts: for whom it waits, and how long it has.
#pragma once
#include "core/control.cuh"

namespace commkit {

constexpr u64 kWatchPeriodNs = 50'000;

// One thread of a GPU at a time does this, so the report needs no atomics and no time counts twice.
// Returns whether the host has cancelled the group.
DEVICE bool keep_watch(const Team& team, u64 since_ns, u64 now) {
  Header* header = own_header_of(team);
  if (now < load_relaxed(&header->watched_ns) + kWatchPeriodNs) return false;
  if (atomic_or(&header->watching, 1)) return false;
  Report* report = team.report;
  const u64 from = greater(load_acquire(&header->watched_ns), since_ns);
  const u32 epoch = load_relaxed(control_of(team)->entered + team.rank);
  NO_UNROLL for (u32 rank = 0; from < now && rank < kRanks; ++rank) {
    if (!is_behind(load_relaxed(control_of(team)->entered + rank), epoch)) continue;
    store_relaxed(report->waited_ns + rank, load_relaxed(report->waited_ns + rank) + now - from);
  }
  NO_UNROLL for (u32 word = 0; word * 32 < kRanks; ++word) {
    store_relaxed(report->late + word, find_missing(team, epoch, word));
  }
  store_relaxed(&report->stalled_op, team.op);
  store_relaxed(&report->stalled_call, team.call);
  const u64 launch = load_relaxed(&header->launches);
  store_relaxed(&report->stall, launch << 32 | (now - since_ns) >> 20);
  const bool is_cancelled = load_relaxed(&report->cancelled);
  store_relaxed(&header->watched_ns, greater(from, now));
  store_release(&header->watching, 0);
  return is_cancelled;
}

}  // namespace commkit
