// Each rank sums its own shard and runs the epilogue on it.
#pragma once
#include "core/kernel.cuh"
#include "protocol/scatter_sum.cuh"

namespace commkit {

static_assert(kBoxes >= kShardBoxes);

KERNEL(commkit_reduce_scatter, Arguments args) {
  Channel channel(args.team);
  RowReducer reducer;
  begin_kernel();
  FOR_EACH_ROW(index, args) {
    const Tile tile = Tile(args, args.shard[0], index).within(args.shard[0]);
    Epilogue epilogue(args, tile);
    Packets x;
    scatter_sum(channel, args, index, x);
    if (tile.width) epilogue.finish(args, tile, x, reducer);
  }
  pad_scales(args.fusion);
  end_kernel(channel);
}

}  // namespace commkit
