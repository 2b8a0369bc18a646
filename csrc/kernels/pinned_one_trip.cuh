// An all-reduce of a few rows through host memory: source, one trip, epilogue.
#pragma once
#include "core/pipeline.cuh"
#include "pinned/one_trip.cuh"

namespace commkit {

KERNEL(Arguments args) {
  Board board(args.team);
  RowReducer reducer;
  const Tile tile(args.matrix, 0, block_index() / kCluster);
  begin_kernel(args.team);
  Packets x;
  read_source(args.source, tile, x);
  Epilogue epilogue(args.epilogue, tile);
  board.open();
  sum_in_one_trip(board, tile, x);
  epilogue.finish(args.epilogue, tile, x, reducer);
  pad_scales(args.epilogue.quantiser);
  board.close();
}

}  // namespace commkit
