// Each rank sums its own shard and runs the epilogue on it.
#pragma once
#include "core/pipeline.cuh"
#include "protocol/scatter_sum.cuh"

namespace commkit {

static_assert(kBoxes >= kShardBoxes);

KERNEL(Arguments args) {
  Channel channel(args.team);
  RowReducer reducer;
  begin_kernel(args.team);
  FOR_EACH_ROW(index, args.matrix) {
    const Tile tile = Tile(args.matrix, 0, index).within(args.matrix.shard[0]);
    Epilogue epilogue(args.epilogue, tile);
    Packets x;
    scatter_sum(channel, args, index, x);
    if (tile.width) epilogue.finish(args.epilogue, tile, x, reducer);
  }
  pad_scales(args.epilogue.quantiser);
  end_kernel(channel);
}

}  // namespace commkit
