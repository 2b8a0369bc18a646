// Each packet goes to one rank, which sums it and sends it back: two trips, 2 (W - 1) / W N bytes.
#pragma once
#include "protocol/columns.cuh"
#include "protocol/sum.cuh"

namespace commkit {

static_assert(kBoxes >= 2 * kPackets && !kHearsItself);

DEVICE void exchange(Lane& lane, const Tile& tile, Packets& x) {
  begin_tile(lane);
  const u32 ours = lane.team.rank * kOwned;
  Packet sum[kOwned];
  UNROLL for (int v = 0; v < kPackets; ++v) {
    if (v % kRanks == 0) sum[v / kRanks] = x[v];
    else send(lane, v % kRanks, ours + v / kRanks, x[v], tile.has(v));
  }
  sum_arrivals<false>(lane, sum, [&](int u) { return tile.has(u * kRanks); });

  UNROLL for (int v = 0; v < kPackets; ++v) {
    x[v] = v % kRanks ? Packet{} : sum[v / kRanks];
    if (v % kRanks == 0) broadcast(lane, kPackets + ours + v / kRanks, x[v], tile.has(v));
  }
  receive(
      lane, x, [&](int v) { return kPackets + lane.rank_at(v % kRanks) * kOwned + v / kRanks; },
      [&](int v) { return v % kRanks && tile.has(v); });
}

}  // namespace commkit
