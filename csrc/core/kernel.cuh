// What every kernel does before and after its rows.
#pragma once
#include "core/lane.cuh"

namespace commkit {

DEVICE void begin_kernel() {
  wait_for_prior_grid();
  if (kEarlySignal) launch_next_grid();
}

DEVICE void end_kernel(Lane& lane) {
  if (!kEarlySignal) launch_next_grid();
  lane.close();
}

}  // namespace commkit
