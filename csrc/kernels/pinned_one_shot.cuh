// An all-reduce through host memory in which every rank reads every row: (W - 1) N bytes come down.
#pragma once
#include "core/pipeline.cuh"
#include "pinned/sum.cuh"

namespace commkit {

KERNEL(Arguments args) {
  Board board(args.team);
  RowReducer reducer;
  begin_kernel(args.team);
  const auto post = [&](u32 index, Packets& x, bool opens) {
    const Tile tile(args.matrix, 0, index);
    read_source(args.source, tile, x);
    if (opens) board.open();
    post_row(board, 0, tile, x);
  };
  for_each_posted_row(board, args.matrix, post, [&](u32 index, Packets& x) {
    const Tile tile(args.matrix, 0, index);
    Epilogue epilogue(args.epilogue, tile);
    sum_posted_rows(board, 0, tile, x);
    epilogue.finish(args.epilogue, tile, x, reducer);
  });
  pad_scales(args.epilogue.quantiser);
  board.close();
}

}  // namespace commkit
