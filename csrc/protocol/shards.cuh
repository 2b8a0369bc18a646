// The two halves for data of which each rank owns a shard. A tile is row `index` of every shard.
#pragma once
#include "transport/mailbox.cuh"

namespace commkit {

constexpr int kShardBoxes = kRanks * kPackets;

// Unrolled, batches find their shards by constants. That pays over many rows, if the code is short.
constexpr bool kUnrollsBatches = !kOneRow && !kRagged && kRanks <= 2 * kShardsAtOnce;

// Reads each shard's row with read(tile, x) and hands it to deliver(j, tile, x), some at a time.
template <class Read, class Deliver>
DEVICE void scatter(Channel& channel, const Matrix& matrix, u32 index, Read read, Deliver deliver) {
  for (int first = 0; first < kRanks; first += kShardsAtOnce) {
    Packets x[kShardsAtOnce];
    UNROLL for (int s = 0; s < kShardsAtOnce; ++s) {
      if (first + s < kRanks) read(Tile(matrix, first + s, index), x[s]);
    }
    if (first == 0) begin_tile(channel);
    UNROLL for (int s = 0; s < kShardsAtOnce; ++s) {
      if (first + s < kRanks) deliver(first + s, Tile(matrix, first + s, index), x[s]), end_turn();
    }
  }
}

DEVICE void broadcast_row(Channel& channel, u32 boxes, const Tile& tile, const Packets& x) {
  in_turns(channel, [&] {
    UNROLL for (int v = 0; v < kPackets; ++v) {
      broadcast_bits(channel, boxes + channel.team.rank * kPackets + v, x[v], tile.has(v));
    }
  });
}

// Row `index` of each shard j.
DEVICE auto row_of(const Matrix& matrix, u32 index) {
  return [&matrix, index](int j) { return Tile(matrix, j % kShards, index); };
}

// Hands each shard's tile_of(j) to use(j, tile, x) with every bit kept; ours is `own`. kIsShort
// says that `use` is little code.
template <bool kOwnArrives, bool kIsShort, class TileOf, class Use>
DEVICE void collect(Channel& channel, TileOf tile_of, u32 boxes, const Packets& own, Use use) {
  UNROLL_BY(kUnrollsBatches && kIsShort ? 2 : 1)
  for (int first = 0; first < kRanks; first += kShardsAtOnce) {
    const auto j_of = [&](int i) { return first + i / kPackets; };
    Packet p[kShardsAtOnce * kPackets];
    UNROLL for (int i = 0; i < kShardsAtOnce * kPackets; ++i) {
      p[i] = j_of(i) == 0 ? own[i % kPackets] : Packet{};
    }
    receive_bits(
        channel, p,
        [&](int i) { return boxes + channel.rank_at(j_of(i)) * kPackets + i % kPackets; },
        [&](int i) {
          return j_of(i) < kRanks && (kOwnArrives || j_of(i) > 0) &&
                 tile_of(j_of(i)).has(i % kPackets);
        });
    UNROLL for (int s = 0; s < kShardsAtOnce; ++s) {
      if (first + s >= kRanks) continue;
      const Tile tile = tile_of(first + s);
      Packets x;
      UNROLL for (int v = 0; v < kPackets; ++v) x[v] = p[s * kPackets + v];
      if (tile.width) use(first + s, tile, x);
    }
  }
}

}  // namespace commkit
