// Source, protocol, epilogue.
#pragma once
#include "core/pipeline.cuh"

namespace commkit {

KERNEL(Arguments args) {
  Channel channel(args.team);
  RowReducer reducer;
  FOR_EACH_ROW(index, args.matrix) {
    const Tile tile(args.matrix, 0, index);
    if (index == block_index() / kCluster) begin_kernel(args.team);  // all above overlaps it
    Packets x;
    read_source(args.source, tile, x);
    Epilogue epilogue(args.epilogue, tile);
    exchange(channel, tile, x);
    epilogue.finish(args.epilogue, tile, x, reducer);
  }
  pad_scales(args.epilogue.quantiser);
  end_kernel(channel);
}

}  // namespace commkit
