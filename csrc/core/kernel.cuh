// What every kernel does before and after its rows.
#pragma once
#include "core/lane.cuh"

namespace commkit {

// The signal only lets a dependent grid become resident: its own wait still lasts until all of our
// stores are done. A short kernel signals at once, to hide that launch; a long one would be
// crowded.
DEVICE void begin_kernel() {
  wait_for_prior_grid();
  if (kOneRow) launch_next_grid();
}

DEVICE void end_kernel(Lane& lane) {
  if (!kOneRow) launch_next_grid();
  lane.close();
}

}  // namespace commkit
