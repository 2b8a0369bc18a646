// Sends every shard's row to its owner, and leaves the sum of our own in x.
#pragma once
#include "protocol/shards.cuh"
#include "protocol/sum.cuh"

namespace commkit {

DEVICE void scatter_sum(Lane& lane, const Arguments& args, u32 index, Packets& x) {
  scatter(
      lane, args, index, [&](const Tile& tile, Packets& row) { read_source(args, tile, row); },
      [&](int j, const Tile& tile, const Packets& row) {
        UNROLL for (int v = 0; v < kPackets; ++v) {
          if (j == 0) x[v] = row[v];
          else send(lane, j, lane.team.rank * kPackets + v, row[v], tile.has(v));
        }
      });
  const Tile ours(args, args.shard[0], index);
  sum_arrivals<false>(lane, x, [&](int v) { return ours.has(v); });
}

}  // namespace commkit
