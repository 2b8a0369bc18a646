// Each packet goes to one rank, which sums it and sends it back: two trips, 2 (W - 1) / W N bytes.
//
// Ranks split the columns of every row, so any number of rows is balanced, and a block still ends
// with a whole row for its epilogue.
#pragma once
#include "protocol/sum.cuh"

namespace commkit {

constexpr int kOwned = kPackets / kRanks;  // x[u * kRanks + j] is summed by the rank j places on
static_assert(kPackets % kRanks == 0 && kBoxes >= 2 * kPackets && !kHearsItself);

// Turning by row and warp spreads a row's unfilled end over all ranks.
DEVICE void arrange(const Lane& lane, Tile& tile) {
  const u32 turn = (lane.team.rank + tile.row + thread_index() / kWarp) % kRanks;
  UNROLL for (u32 v = 0; v < kPackets; ++v) {
    const u32 place = v % kRanks + turn;
    tile.column[v] = Tile::column_of(v / kRanks * kRanks + (place < kRanks ? place : place - kRanks));
  }
}

DEVICE void exchange(Lane& lane, const Tile& tile, Packets& x) {
  begin_tile(lane);
  const u32 ours = lane.team.rank * kOwned;
  Packet sum[kOwned];
  UNROLL for (int v = 0; v < kPackets; ++v) {
    if (v % kRanks == 0) sum[v / kRanks] = x[v];
    else if (tile.has(v)) send(lane, v % kRanks, ours + v / kRanks, x[v]);
  }
  sum_arrivals<false>(lane, sum, [&](int u) { return tile.has(u * kRanks); });

  UNROLL for (int v = 0; v < kPackets; ++v) {
    x[v] = v % kRanks ? Packet{} : sum[v / kRanks];
    if (v % kRanks == 0 && tile.has(v)) broadcast(lane, kPackets + ours + v / kRanks, x[v]);
  }
  receive(
      lane, x, [&](int v) { return kPackets + lane.rank_at(v % kRanks) * kOwned + v / kRanks; },
      [&](int v) { return v % kRanks && tile.has(v); });
}

}  // namespace commkit
