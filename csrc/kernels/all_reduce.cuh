// Source, protocol, epilogue.
#pragma once
#include "core/kernel.cuh"

namespace commkit {

KERNEL(commkit_all_reduce, Arguments args) {
  Channel channel(args.team);
  RowReducer reducer;
  FOR_EACH_ROW(index, args) {
    const Tile tile(args, args.shard[0], index);
    if (index == block_index() / kCluster) begin_kernel();  // all above overlaps it
    Packets x;
    read_source(args, tile, x);
    Epilogue epilogue(args, tile);
    exchange(channel, tile, x);
    epilogue.finish(args, tile, x, reducer);
  }
  pad_scales(args.fusion);
  end_kernel(channel);
}

}  // namespace commkit
