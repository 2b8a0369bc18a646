// Every rank gets every shard through host memory, bit for bit. A broadcast has one shard with
// rows.
#pragma once
#include "pinned/board.cuh"

namespace commkit {

struct Arguments {
  const Element* input;
  Element* output;
  Matrix matrix;
  Team team;
};

KERNEL(Arguments args) {
  Board board(args.team);
  const Shard& shard = args.matrix.shard[0];
  begin_kernel(args.team);
  const auto post = [&](u32 index, Packets& x, bool opens) {
    const Tile tile = Tile(args.matrix, 0, index).within(shard);
    tile.read(args.input, x);
    if (opens) board.open();
    post_row(board, 0, tile, x);
  };
  for_each_posted_row(board, args.matrix, post, [&](u32 index, const Packets& own) {
    const bool is_in_place = args.output + shard.begin == args.input;
    if (!is_in_place) Tile(args.matrix, 0, index).write(args.output, own);
    NO_UNROLL for (int first = 1; first < kRanks; first += kShardsAtOnce) {
      Packets rows[kShardsAtOnce] = {};
      UNROLL for (int s = 0; s < kShardsAtOnce; ++s) {
        const u32 j = first + s;
        if (j < kRanks) read_row(board, j, 0, Tile(args.matrix, j, index), rows[s]);
      }
      UNROLL for (int s = 0; s < kShardsAtOnce; ++s) {
        if (first + s < kRanks) Tile(args.matrix, first + s, index).write(args.output, rows[s]);
      }
    }
  });
  board.close();
}

}  // namespace commkit
