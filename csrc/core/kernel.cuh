// What every kernel does before and after its rows.
#pragma once
#include "transport/mailbox.cuh"

namespace commkit {

// An early signal hides the next launch, but it is the user's choice: engines run kernels that
// read their input before they wait for it.
DEVICE void begin_kernel(const Team& team) {
  wait_for_prior_grid();
  if (team.signals_early) launch_next_grid();
}

// It gives no signal, which would not make the stores before it visible. Its end is the signal.
DEVICE void end_kernel(Channel& channel) {
  sync_block();
  channel.close();
  if constexpr (kResetsLast) {
    UNROLL for (u32 box = 0; box < kBoxes; ++box) {
      reset_mailbox(channel, box, channel.to_reset >> box & 1);
    }
  }
}

}  // namespace commkit
