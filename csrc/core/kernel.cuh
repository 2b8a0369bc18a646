// What every kernel does before and after its rows.
#pragma once
#include "core/lane.cuh"

namespace commkit {

// A dependent grid still waits for all of our stores, so the signal only lets it become resident.
// That pays for clusters, which are slow to start; other grids would just crowd the SMs.
constexpr bool kSignalsEarly = kCluster > 1 || kEarlySignal;

DEVICE void begin_kernel() {
  wait_for_prior_grid();
  if (kSignalsEarly) launch_next_grid();
}

DEVICE void end_kernel(Lane& lane) {
  if (!kSignalsEarly) launch_next_grid();
  lane.close();
}

}  // namespace commkit
