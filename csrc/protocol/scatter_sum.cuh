// Sends every shard's row to its owner, and leaves the sum of our own in x.
#pragma once
#include "core/pipeline.cuh"
#include "protocol/shards.cuh"
#include "protocol/sum.cuh"

namespace commkit {

DEVICE void scatter_sum(Channel& channel, const Arguments& args, u32 index, Packets& x) {
  scatter(
      channel, args.matrix, index,
      [&](const Tile& tile, Packets& row) { read_source(args.source, tile, row); },
      [&](int j, const Tile& tile, const Packets& row) {
        UNROLL for (int v = 0; v < kPackets; ++v) {
          if (j == 0) x[v] = row[v];
          else send(channel, j, channel.team.rank * kPackets + v, row[v], tile.has(v));
        }
      });
  const Tile ours(args.matrix, 0, index);
  sum_arrivals<false>(channel, x, [&](int v) { return ours.has(v); });
}

}  // namespace commkit
