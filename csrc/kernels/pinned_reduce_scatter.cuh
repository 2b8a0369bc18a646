// Each rank sums its own shard, from the rows that its peers post for it in host memory.
#pragma once
#include "pinned/sum.cuh"

namespace commkit {

struct Arguments {
  const Element* input;
  Element* output;
  Matrix matrix;
  Team team;
};

static_assert(kBoxes >= kRanks * kPackets);

KERNEL(Arguments args) {
  Board board(args.team);
  const u32 rank = args.team.rank;
  begin_kernel(args.team);
  const auto post = [&](u32 index, Packets& own, bool opens) {
    Packets rows[kRanks];
    UNROLL for (int j = 0; j < kRanks; ++j) Tile(args.matrix, j, index).read(args.input, rows[j]);
    if (opens) board.open();
    UNROLL for (int j = 1; j < kRanks; ++j) {
      post_row(board, around_ring(rank, j) * kPackets, Tile(args.matrix, j, index), rows[j]);
    }
    UNROLL for (int v = 0; v < kPackets; ++v) own[v] = rows[0][v];
  };
  for_each_posted_row(board, args.matrix, post, [&](u32 index, Packets& x) {
    const Tile tile = Tile(args.matrix, 0, index).within(args.matrix.shard[0]);
    sum_posted_rows(board, rank * kPackets, tile, x);
    tile.write(args.output, x);
  });
  board.close();
}

}  // namespace commkit
