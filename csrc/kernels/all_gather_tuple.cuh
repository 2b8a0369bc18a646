// The gathers of several tensors in one launch. The tiles of each follow those of the last.
#pragma once
#include "core/kernel.cuh"
#include "protocol/shards.cuh"

namespace commkit {

struct Arguments {
  const Element* input[kParts];
  Element* output[kParts];
  u64 width[kParts];  // of a token. Widths and numbers of tokens fit 32 bits.
  u64 most_tokens;
  Shard tokens[kRanks];
  Matrix matrix;  // its rows are the tiles of all parts
  Team team;
};

static_assert(kBoxes * 4 >= kShardBoxes * 5);

constexpr u32 kTileBytes = kThreads * kPackets * sizeof(Packet);

KERNEL(Arguments args) {
  Channel channel(args.team);
  begin_kernel(args.team);
  FOR_EACH_ROW(overall, args.matrix) {
    u32 part = 0, index = overall;
    const auto bytes_of = [&](u32 tokens) { return u64{tokens} * u32(args.width[part]); };
    for (; u64{index} * kTileBytes >= bytes_of(args.most_tokens); ++part) {
      index -= (bytes_of(args.most_tokens) + kTileBytes - 1) / kTileBytes;
    }
    const auto shard_of = [&](int j) {
      const Shard& tokens = args.tokens[j % kRanks];
      return Shard{bytes_of(tokens.begin), bytes_of(tokens.end), 0};
    };
    const auto tile_of = [&](int j) { return Tile(args.matrix, shard_of(j), index); };
    const Tile ours = tile_of(0).within(shard_of(0));
    Packets x;
    ours.read(args.input[part], x);
    begin_tile(channel);
    broadcast_row(channel, 0, ours, x);
    collect<kHearsItself, true>(channel, tile_of, 0, x, [&](int, const Tile& tile, Packets& row) {
      tile.write(args.output[part], row);
    });
  }
  end_kernel(channel);
}

}  // namespace commkit
