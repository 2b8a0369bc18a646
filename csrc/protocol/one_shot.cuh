// Every rank sends everything to every other and sums it all: one trip, (W - 1) N bytes.
#pragma once
#include "protocol/sum.cuh"

namespace commkit {

static_assert(kBoxes >= kRanks * kPackets);

DEVICE void begin_exchange(Channel& channel) { begin_tile(channel); }

DEVICE void exchange(Channel& channel, const Tile& tile, Packets& x) {
  in_turns(channel, [&] {
    UNROLL for (int v = 0; v < kPackets; ++v) {
      broadcast(channel, channel.team.rank * kPackets + v, x[v], tile.has(v));
    }
  });
  sum_arrivals<kHearsItself>(channel, x, [&](int v) { return tile.has(v); });
}

}  // namespace commkit
