// Ranks split the columns of every row, so any number of rows is balanced, and a block still ends
// with a whole row for its epilogue.
#pragma once
#include "transport/mailbox.cuh"

namespace commkit {

constexpr int kOwned = kPackets / kRanks;  // x[u * kRanks + j] is summed by the rank j places on
static_assert(kPackets % kRanks == 0);

// Turning by row and warp spreads a row's unfilled end over all ranks.
DEVICE void arrange(const Lane& lane, Tile& tile) {
  const u32 turn = (lane.team.rank + tile.row + thread_index() / kWarp) % kRanks;
  UNROLL for (u32 v = 0; v < kPackets; ++v) {
    const u32 place = v % kRanks + turn, wrapped = place < kRanks ? place : place - kRanks;
    tile.column[v] = Tile::column_of(v / kRanks * kRanks + wrapped);
  }
}

}  // namespace commkit
