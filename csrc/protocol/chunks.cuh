// Large messages go through the staging pool, with barriers in place of sentinels, so nothing is
// emptied. A block takes a chunk of rows through each phase, to spread the barriers.
#pragma once
#include "core/channel.cuh"

namespace commkit {

// Calls phases(for_rows) for each chunk. for_rows(work) calls work(index, place in the chunk).
// If kStaggered, half of the blocks start short, and so work while the others are at a barrier.
template <bool kStaggered, class Phases>
DEVICE void for_each_chunk(Channel& channel, const Matrix& matrix, Phases phases) {
  channel.open_for_staging();
  const u32 most = channel.team.tiles_per_epoch, stride = block_count();
  u32 chunk = kStaggered && 2 * block_index() < stride ? (most + 1) / 2 : most;
  for (u32 first = block_index(); first < matrix.rows; first += chunk * stride, chunk = most) {
    phases([&](auto work) {
      NO_UNROLL
      for (u32 place = 0; place < chunk && first + place * stride < matrix.rows; ++place) {
        work(first + place * stride, place);
      }
    });
  }
}

}  // namespace commkit
