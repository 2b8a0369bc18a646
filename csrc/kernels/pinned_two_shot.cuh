// An all-reduce through host memory in which one rank sums each warp's packets and posts the sums:
// 2 (W - 1) / W N bytes come down. An epoch carries one row's addends and the sums of the row
// before. It follows pinned/sum.cuh or pinned/int8_sum.cuh.
#pragma once
#include "core/pipeline.cuh"

namespace commkit {

static_assert(kBoxes >= 2 * kRowBoxes);

// Ranks take turns, warp after warp and row after row. 0 is us.
DEVICE u32 places_to_owner(const Team& team, u32 index) {
  const u32 block = index * kCluster + block_index() % kCluster;
  return places_to(team, (block * (kThreads / kWarp) + thread_index() / kWarp) % kRanks);
}

KERNEL(Arguments args) {
  Board board(args.team);
  RowReducer reducer;
  begin_kernel(args.team);
  u32 summed = 0;  // the row whose sums are on their way
  Packets sums;

  const auto post = [&](u32 index, Packets& x, bool opens) {
    const Tile tile(args.matrix, 0, index);
    read_source(args.source, tile, x);
    if (opens) board.open();
    if (places_to_owner(args.team, index)) post_addends(board, tile, x);
  };
  const auto finish = [&] {
    const Tile tile(args.matrix, 0, summed);
    Epilogue epilogue(args.epilogue, tile);
    const u32 j = places_to_owner(args.team, summed);
    if (j || board.fault) read_sums(board, j, tile, sums);
    epilogue.finish(args.epilogue, tile, sums, reducer);
  };
  for_each_posted_row(board, args.matrix, post, [&](u32 index, Packets& x) {
    const Tile tile(args.matrix, 0, index);
    if (!places_to_owner(args.team, index)) sum_and_post(board, tile, x);
    if (index != block_index() / kCluster) finish();
    summed = index;
    UNROLL for (int v = 0; v < kPackets; ++v) sums[v] = x[v];
  });
  board.publish();
  board.await_peers();
  finish();
  pad_scales(args.epilogue.quantiser);
  board.close();
}

}  // namespace commkit
