// Shard j of the input goes to rank j, and shard j of the output comes from it.
#pragma once
#include "core/kernel.cuh"
#include "protocol/shards.cuh"

namespace commkit {

struct Arguments {
  const Element* input;
  Element* output;
  Matrix matrix;
  Team team;
};

static_assert(kBoxes * 4 >= kShardBoxes * 5);

KERNEL(Arguments args) {
  Channel channel(args.team);
  begin_kernel(args.team);
  FOR_EACH_ROW(index, args.matrix) {
    Packets own;
    scatter(
        channel, args.matrix, index,
        [&](const Tile& tile, Packets& x) { tile.read(args.input, x); },
        [&](int j, const Tile& tile, const Packets& x) {
          UNROLL for (int v = 0; v < kPackets; ++v) {
            if (j == 0) own[v] = x[v];
            else send_bits(channel, j, channel.team.rank * kPackets + v, x[v], tile.has(v));
          }
        });
    collect<false, true>(channel, args.matrix, index, 0, own,
                         [&](int, const Tile& tile, Packets& x) { tile.write(args.output, x); });
  }
  end_kernel(channel);
}

}  // namespace commkit
