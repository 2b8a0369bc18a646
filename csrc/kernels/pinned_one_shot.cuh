// An all-reduce through host memory in which every rank reads every row: (W - 1) N bytes come down.
// It follows pinned/sum.cuh or pinned/int8_sum.cuh.
#pragma once
#include "core/pipeline.cuh"

namespace commkit {

KERNEL(Arguments args) {
  Board board(args.team);
  RowReducer reducer;
  begin_kernel(args.team);
  const auto post = [&](u32 index, Packets& x, bool opens) {
    const Tile tile(args.matrix, 0, index);
    read_source(args.source, tile, x);
    if (opens) board.open();
    post_addends(board, tile, x);
  };
  for_each_posted_row(board, args.matrix, post, [&](u32 index, Packets& x) {
    const Tile tile(args.matrix, 0, index);
    Epilogue epilogue(args.epilogue, tile);
    sum_addends(board, tile, x);
    epilogue.finish(args.epilogue, tile, x, reducer);
  });
  pad_scales(args.epilogue.quantiser);
  board.close();
}

}  // namespace commkit
