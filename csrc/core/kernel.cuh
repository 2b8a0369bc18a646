// What every kernel does after its rows.
#pragma once
#include "core/lane.cuh"

namespace commkit {

// An earlier signal would hide more of the next launch. But engines run kernels that read their
// input before they wait for it, and ours may still be waiting for a peer then.
DEVICE void end_kernel(Lane& lane) {
  launch_next_grid();
  lane.close();
}

}  // namespace commkit
