// Every rank gets every shard, bit for bit, and runs the epilogue on it.
#pragma once
#include "core/pipeline.cuh"
#include "protocol/shards.cuh"

namespace commkit {

static_assert(kBoxes * 4 >= kShardBoxes * 5);

KERNEL(Arguments args) {
  Channel channel(args.team);
  RowReducer reducer;
  begin_kernel(args.team);
  FOR_EACH_ROW(index, args.matrix) {
    const Tile ours = Tile(args.matrix, 0, index).within(args.matrix.shard[0]);
    Packets x;
    ours.read(args.source.input, x);
    begin_tile(channel);
    broadcast_row(channel, 0, ours, x);
    const auto finish = [&](int, const Tile& tile, Packets& row) {
      Epilogue(args.epilogue, tile).finish(args.epilogue, tile, row, reducer);
    };
    collect<kHearsItself, !kNeedsWholeRow>(channel, row_of(args.matrix, index), 0, x, finish);
  }
  pad_scales(args.epilogue.quantiser);
  end_kernel(channel);
}

}  // namespace commkit
