// Row `index` of shard j of the input goes to rank j, and that of the output comes from it.
#pragma once
#include "protocol/shards.cuh"

namespace commkit {

DEVICE void trade_row(Channel& channel, const Element* input, Element* output, const Matrix& sent,
                      const Matrix& received, u32 index) {
  Packets own;
  scatter(
      channel, sent, index, [&](const Tile& tile, Packets& x) { tile.read(input, x); },
      [&](int j, const Tile& tile, const Packets& x) {
        UNROLL for (int v = 0; v < kPackets; ++v) {
          if (j == 0) own[v] = x[v];
          else send_bits(channel, j, channel.team.rank * kPackets + v, x[v], tile.has(v));
        }
      });
  collect<false, true>(channel, row_of(received, index), 0, own,
                       [&](int, const Tile& tile, Packets& x) { tile.write(output, x); });
}

}  // namespace commkit
