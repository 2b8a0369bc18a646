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
  const u64 waited = from < now ? now - from : 0;
  store_relaxed(&header->watched_ns, from + waited);
  const u64 launch = load_relaxed(&header->launches);
  const u32 ticks = (now - since_ns) >> 20;
  const u32 epoch = load_relaxed(control_of(team)->entered + team.rank);
  NO_UNROLL for (u32 rank = 0; rank < kRanks; ++rank) {
    const bool is_late = is_behind(load_relaxed(control_of(team)->entered + rank), epoch);
    store_relaxed(report->is_late + rank, is_late);
    u64* total = report->waited_ns + rank;
    store_relaxed(total, load_relaxed(total, is_late) + waited, is_late);
  }
  store_relaxed(&report->stalled_op, team.op);
  store_relaxed(&report->stalled_call, team.call);
  store_relaxed(&report->stall, launch << 32 | ticks);
  store_release(&header->watching, 0);
  return load_relaxed(&report->cancelled);
}

}  // namespace commkit
